"""Test-time alignment: give an image or a feature vector the amplitude of the most similar mix of styles."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor, nn

from promea import ops

AlignmentSpace = Literal["image", "feature"]
Mixing = Literal["softmax", "cosine"]


@dataclass(frozen=True)
class AlignerConfig:
    style_names: tuple[str, ...]
    space: AlignmentSpace
    """What is aligned. The methods' option `reading` sets it."""
    mixing: Mixing
    temperature: float
    threshold: float = 0.0
    """The gate aligns the inputs whose similarity to the styles is below this."""
    flatness_threshold: float | None = None
    """The mode "selective" blends the images whose flat pixel fraction exceeds this; if None, no image."""


class Aligner(nn.Module):
    bank: Tensor
    """One amplitude per style: (K, 3, H, W // 2 + 1) for images, or (K, D // 2 + 1) for features."""

    def __init__(self, config: AlignerConfig, bank: Tensor) -> None:
        super().__init__()
        self.config = config
        self.register_buffer("bank", bank)

    def forward(self, x: Tensor, gated: bool = False) -> ops.Aligned:
        config = self.config
        ndim, threshold = 2 if config.space == "image" else 1, config.threshold if gated else None
        return ops.align(
            x, self.bank, ndim=ndim, temperature=config.temperature, threshold=threshold, mixing=config.mixing
        )
