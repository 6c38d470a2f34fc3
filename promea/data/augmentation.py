"""Random crops, flips and colour changes, drawn for a whole batch as the matrices that `augment` takes."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from promea.errors import PromeaError

LUMA_WEIGHTS = (0.299, 0.587, 0.114)
MAX_ASPECT_RATIO = 4 / 3
# The mean luminance comes from a grid of about this many pixels a side.
LUMA_SAMPLES_PER_AXIS = 32


@dataclass(frozen=True)
class Augmentation:
    """The base augmentation that every method trains with."""

    min_area: float = 0.8
    """Smallest share of an image's area that a crop keeps; 1 turns cropping off."""
    jitter: float = 0.4
    """Brightness, contrast and saturation are each scaled by a factor within this distance of 1."""
    hue: float = 0.1
    """Largest change of hue, as a share of a full turn; at most 0.5."""
    grey: float = 0.1
    """Probability that an image is turned grey."""
    flip: float = 0.5
    """Probability that an image is mirrored left to right."""

    def __post_init__(self) -> None:
        if not 0 < self.min_area <= 1:
            raise PromeaError(f"min_area must be above 0 and at most 1, not {self.min_area}")
        for name, limit in (("jitter", 1), ("hue", 0.5), ("grey", 1), ("flip", 1)):
            if not 0 <= getattr(self, name) <= limit:
                raise PromeaError(f"{name} must be between 0 and {limit}, not {getattr(self, name)}")

    def draw(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Draw a warp (N, 2, 3) and a colour map (N, 3, 4) for uint8 images (N, H, W, 3).

        Nothing passes between host and device, so a CUDA graph can capture the call.
        """
        uniform = torch.rand(images.shape[0], 10, device=images.device, dtype=torch.float32)
        return self._sample_warp(uniform[:, :5]), self._sample_color_matrix(uniform[:, 5:], images)

    def _sample_warp(self, uniform: Tensor) -> Tensor:
        signed = 2 * uniform - 1
        area = 1 - (1 - self.min_area) * uniform[:, 0]
        # An aspect beyond 1 / area would push a side out of the image.
        aspect = area.reciprocal().clamp(max=MAX_ASPECT_RATIO) ** signed[:, 1]
        size = torch.stack([area * aspect, area / aspect], dim=1).sqrt()
        warp = torch.cat([size.diag_embed(), ((1 - size) * signed[:, 2:4])[..., None]], dim=2)
        warp[:, 0, 0].mul_(torch.where(uniform[:, 4] < self.flip, -1, 1))
        return warp

    def _sample_color_matrix(self, uniform: Tensor, images: Tensor) -> Tensor:
        factors = (1 - self.jitter) + 2 * self.jitter * uniform[:, :3]
        brightness, contrast, saturation = factors[..., None, None].unbind(1)
        saturation = saturation * (uniform[:, 3, None, None] >= self.grey)

        # A rotation about the grey axis is the circulant matrix (1 + 2 cos(angle + 2 pi (j - i) / 3)) / 3.
        thirds = torch.linspace(0, 2 / 3, 3, device=uniform.device, dtype=uniform.dtype)
        turns = (uniform[:, 4, None, None] - 0.5) * (2 * self.hue) + (thirds - thirds[:, None])
        rotation = torch.cos(2 * math.pi * turns) * (2 / 3) + 1 / 3

        # Filled on the device, because torch.tensor would copy from the host.
        luma = torch.stack([uniform.new_full((), weight) for weight in LUMA_WEIGHTS])
        down, across = (max(1, side // LUMA_SAMPLES_PER_AXIS) for side in images.shape[1:3])
        sample = images[:, down // 2 :: down, across // 2 :: across].mean((1, 2), dtype=torch.float32)
        mean = (sample * luma).sum(1)[:, None, None] / 255

        matrix = torch.lerp(luma, rotation, saturation) * contrast
        offset = ((1 - contrast) * mean).expand(-1, 3, 1)
        return torch.cat([matrix, offset], dim=2) * brightness
