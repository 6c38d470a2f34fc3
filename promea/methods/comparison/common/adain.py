"""Adaptive instance normalization (AdaIN): replace the per-channel statistics, or style, of feature maps."""

from typing import NamedTuple

import torch
from torch import Tensor


class Style(NamedTuple):
    """Spatial mean and standard deviation of each image and channel, both (N, C, 1, 1) in float32."""

    mean: Tensor
    std: Tensor

    def permute(self, permutation: Tensor) -> "Style":
        return Style(self.mean[permutation], self.std[permutation])

    def detach(self) -> "Style":
        return Style(self.mean.detach(), self.std.detach())


def compute_style(maps: Tensor, eps: float) -> Style:
    """Return the statistics of `maps` (N, C, H, W). `eps` is added to the unbiased variance."""
    # On a CPU, var_mean of a channels-last map is several times slower than these sums.
    maps = maps.float()
    mean = maps.mean((2, 3), keepdim=True)
    centered = maps - mean
    variance = (centered * centered).sum((2, 3), keepdim=True) / max(1, maps.shape[2] * maps.shape[3] - 1)
    return Style(mean, (variance + eps).sqrt())


def replace_style(maps: Tensor, source: Style, target: Style, apply_mask: Tensor | None = None) -> Tensor:
    """Normalize `maps` by `source` and denormalize by `target`, unless the scalar `apply_mask` is false."""
    scale = target.std / source.std
    shift = target.mean - source.mean * scale
    if apply_mask is not None:
        scale, shift = scale.where(apply_mask, 1.0), shift.where(apply_mask, 0.0)
    return (maps * scale + shift).to(maps.dtype)


def can_skip(maps: Tensor, apply_mask: Tensor) -> bool:
    """Return whether `maps` is 1 x 1, and so has no style, or `apply_mask` is known to be false.

    `apply_mask` is read only in eager mode on a CPU, where that needs no synchronization or graph break.
    """
    if maps.shape[2] * maps.shape[3] == 1:
        return True
    return apply_mask.is_cpu and not torch.compiler.is_compiling() and not bool(apply_mask)
