"""Orthonormal opponent colours, in which images are restyled: luminance, red-green and yellow-blue."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from promea.ops.augment import recolour


class OpponentColors(nn.Module):
    from_rgb: Tensor
    to_rgb: Tensor

    def __init__(self) -> None:
        super().__init__()
        axes = functional.normalize(torch.tensor([[1.0, 1, 1], [1, -1, 0], [1, 1, -2]]), dim=1)
        self.register_buffer("from_rgb", functional.pad(axes, (0, 1)), persistent=False)
        self.register_buffer("to_rgb", functional.pad(axes.T, (0, 1)), persistent=False)

    def to_network_inputs(self, images: Tensor, encoding: Tensor, dtype: torch.dtype) -> Tensor:
        """Back to RGB, clamped to [0, 1], and encoded for a network."""
        return recolour(images, self.to_rgb, encoding, dtype=dtype, channels_last=True)
