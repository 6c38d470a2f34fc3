"""Views that imitate another camera, scanner, stain or production line."""

import math
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from promea import ops
from promea.ops.amplitude import amplitude
from promea.ops.spectral.reference import compute_frequency_radius

MAX_ZOOM = 1.4
# Standard deviations of the optical densities' mixing matrix, of log gamma and of the log channel gains.
STAIN_STD, GAMMA_STD, GAIN_STD = 0.04, 0.25, 0.08
MAX_BLUR = 0.015
"""The largest standard deviation of the blur, as a fraction of the image size."""
MAX_GRAIN = 0.2
SPECK_DENSITIES = (0.08, 0.25)
MAX_VIGNETTE_DENSITY = 3.0


class InstrumentEffects(NamedTuple):
    """The strength of each effect, where 0 disables it and 1 is the default."""

    turns: float = 1.0
    """Rotation by any angle."""
    zoom: float = 1.0
    stain: float = 1.0
    """Stain and color casts."""
    tone: float = 1.0
    """Gamma."""
    blur: float = 1.0
    grain: float = 1.0
    specks: float = 1.0
    """Dark debris and mottling."""
    vignette: float = 1.0
    """Dark corners, from a lens's gradual falloff to a field stop's sharp edge."""

    def emphasize_geometry(self, is_geometric: bool) -> Self:
        """Return the effects without specks, or else with specks and only mild other changes."""
        if is_geometric:
            return self._replace(specks=0.0)
        return self._replace(turns=0.0, zoom=0.3 * self.zoom, blur=0.3 * self.blur, grain=0.5 * self.grain)


NO_EFFECTS = InstrumentEffects(*[0.0] * len(InstrumentEffects._fields))


def imitate_instrument(images: Tensor, effects: InstrumentEffects) -> Tensor:
    """Apply random `effects` to RGB `images` (N, 3, S, S) in [0, 1], using the device's default generator."""
    count, _, size, _ = images.shape
    uniform = torch.rand(7, count, 1, 1, 1, device=images.device)
    normal = torch.randn(count, 3, 5, device=images.device)
    radius = compute_frequency_radius((size, size), device=images.device)
    if effects.specks:  # the upper tail of a field whose contrast varies across the image
        low_pass = (-((radius * size / 34) ** 2)).exp()
        field = _sample_field(images, radius.clamp(min=12 / size) ** (-0.8 - uniform[5]) * low_pass)
        field = field * (_sample_field(images, radius.clamp(min=3 / size)[None] ** -2 * low_pass) / 2).exp()
        low, high = SPECK_DENSITIES
        images = images * (-effects.specks * (low + (high - low) * uniform[6]) * (field - 0.3).relu()).exp()
    if effects.turns or effects.zoom:
        angle = effects.turns * math.pi * (2 * uniform[0].flatten() - 1)
        scale = MAX_ZOOM ** (effects.zoom * (2 * uniform[1].flatten() - 1))
        cos, sin, zero = scale * angle.cos(), scale * angle.sin(), torch.zeros_like(angle)
        warps = torch.stack([cos, -sin, zero, sin, cos, zero], dim=1).unflatten(1, (2, 3))
        grid = functional.affine_grid(warps, list(images.shape), align_corners=False)
        # `promea.ops.augment` repeats the border, whose streaks no instrument produces.
        images = functional.grid_sample(images, grid, padding_mode="reflection", align_corners=False)

    # Stains mix linearly in optical density, where gamma is a factor and a gain is an offset.
    mixing = torch.eye(3, device=images.device) + effects.stain * STAIN_STD * normal[..., :3]
    gamma = (effects.tone * GAMMA_STD * normal[:, :1, 3:4]).exp()
    log_gains = effects.stain * GAIN_STD * normal[..., 4, None, None]
    log_images = torch.einsum("ndc,nchw->ndhw", gamma * mixing, images.clamp(min=1 / 255).log())
    if effects.vignette:
        log_images = log_images - effects.vignette * _sample_vignette(images)
    images = (log_images + log_gains).exp()

    if effects.blur:  # half of the images stay sharp
        sigma = effects.blur * MAX_BLUR * size * (2 * uniform[2] - 1).relu()
        images = ops.recombine(images, amplitude(images) * (-2 * (math.pi * sigma * radius) ** 2).exp())
    if effects.grain:  # from sensor noise to coarse blotches
        field = _sample_field(images, radius.clamp(min=4 / size) ** (-0.5 - uniform[3]))
        images = images * (effects.grain * MAX_GRAIN * uniform[4].square() * field).exp()
    return images.clamp(0, 1)


def _sample_vignette(images: Tensor) -> Tensor:
    """Return optical densities (N, 1, S, S) that rise toward the corners, and are 0 for half the images."""
    uniform = torch.rand(3, len(images), 1, 1, 1, device=images.device)
    x = torch.linspace(-1, 1, images.shape[-1], device=images.device)
    edge_radius, edge_width = 1.1 + 0.25 * uniform[0], 0.005 * 40 ** uniform[1]
    density = MAX_VIGNETTE_DENSITY * (2 * uniform[2] - 1).relu().sqrt()
    return density * ((x.hypot(x[:, None]) - edge_radius) / edge_width).sigmoid()


def _sample_field(images: Tensor, amplitudes: Tensor) -> Tensor:
    """Return random fields (N, 1, S, S) with these Fourier `amplitudes`, standardized."""
    field = ops.recombine(torch.randn_like(images[:, :1]), amplitudes)
    std, mean = torch.std_mean(field, (2, 3), keepdim=True)
    return (field - mean) / std
