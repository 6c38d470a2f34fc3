"""Random fields, blurs and resampling for square float32 images (N, C, S, S).

Per-image parameters are (N, 1, 1, 1). Lengths are in pixels at `PAPER_IMAGE_SIZE`, and scale with S.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from promea import ops
from promea.ops.amplitude import correlate
from promea.ops.spectral.reference import compute_frequency_radius

PAPER_IMAGE_SIZE = 224


def get_pixel_scale(images: Tensor) -> float:
    return images.shape[-1] / PAPER_IMAGE_SIZE


def compute_frequencies(images: Tensor) -> Tensor:
    """Return the radial frequency of each entry of the half spectrum, in cycles per image."""
    return compute_frequency_radius(images.shape[2:], device=images.device) * images.shape[-1]


def create_power_law_field(noise: Tensor, exponent: Tensor) -> Tensor:
    """Give white `noise` the amplitude frequency ** -exponent, zero mean and unit variance."""
    return _shape_noise(noise, compute_frequencies(noise).clamp(min=1) ** -exponent)


def create_smooth_field(noise: Tensor, sigma: Tensor) -> Tensor:
    """Give white `noise` the amplitude of a Gaussian kernel, zero mean and unit variance."""
    scaled_frequencies = math.pi / PAPER_IMAGE_SIZE * sigma * compute_frequencies(noise)
    return _shape_noise(noise, torch.exp(-2 * scaled_frequencies.square()))


def apply_gaussian_blur(images: Tensor, sigma: Tensor, max_sigma: float) -> Tensor:
    distances = _compute_kernel_distances(images, 3 * max_sigma)
    return _blur_images(images, torch.exp(-0.5 * (distances / sigma[:, 0]).square()))


def apply_disk_blur(images: Tensor, radius: Tensor, max_radius: float) -> Tensor:
    edge_distances = (radius[:, 0] - _compute_kernel_distances(images, max_radius)) * get_pixel_scale(images)
    return _blur_images(images, (edge_distances + 0.5).clamp(0, 1))


def apply_motion_blur(
    images: Tensor, length: Tensor, sigma: Tensor, angle: Tensor, max_length: int
) -> Tensor:
    """Average along a line that starts at each pixel, with half-Gaussian weights."""
    scale = get_pixel_scale(images)
    radius = math.ceil(max_length * scale)
    size = 2 * radius + 1
    steps = torch.arange(max_length + 1, device=images.device)
    weights = (torch.exp(-0.5 * (steps / sigma).square()) * (steps <= length)).flatten(1)
    x, y = ((direction * steps * scale).round().long() + radius for direction in (angle.cos(), angle.sin()))
    kernels = weights.new_zeros(len(images), size * size).scatter_add_(1, (y * size + x).flatten(1), weights)
    return _blur_images(images, kernels.view(-1, size, size))


def create_identity_grid(images: Tensor) -> Tensor:
    """Return the (S, S, 2) pixel centers in the coordinates of `grid_sample`."""
    image_size = images.shape[-1]
    centers = torch.linspace(1 / image_size - 1, 1 - 1 / image_size, image_size, device=images.device)
    return torch.stack(torch.meshgrid(centers, centers, indexing="xy"), dim=2)


def create_displaced_grid(offsets: Tensor) -> Tensor:
    """Return the sampling grid that displaces each pixel by the x and y `offsets` (N, 2, S, S)."""
    return create_identity_grid(offsets) + torch.stack(offsets.unbind(1), dim=3) * (2 / PAPER_IMAGE_SIZE)


def resample_images(images: Tensor, grid: Tensor, mode: str = "bilinear") -> Tensor:
    return functional.grid_sample(images, grid, mode, padding_mode="reflection", align_corners=False)


def zoom_images(images: Tensor, factor: Tensor) -> Tensor:
    return resample_images(images, create_identity_grid(images) / factor)


def _shape_noise(noise: Tensor, amplitude: Tensor) -> Tensor:
    return functional.layer_norm(ops.recombine(noise, amplitude), noise.shape[2:], eps=1e-20)


def _compute_kernel_distances(images: Tensor, max_radius: float) -> Tensor:
    """Return the distance of each kernel entry from the center, in pixels at `PAPER_IMAGE_SIZE`."""
    radius = math.ceil(max_radius * get_pixel_scale(images))
    steps = torch.arange(-radius, radius + 1, device=images.device) / get_pixel_scale(images)
    return torch.hypot(steps, steps[:, None])


def _blur_images(images: Tensor, kernels: Tensor) -> Tensor:
    return correlate(images, kernels / kernels.sum((1, 2), keepdim=True))
