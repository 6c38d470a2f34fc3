"""Batched filters for the stylizations, on square float32 images (N, C, S, S)."""

import torch
from torch import Tensor
from torch.nn import functional

SAMPLES_PER_SIDE = 32  # quantiles and palettes are computed on a grid of about this size


def blur_images(images: Tensor, sigma: Tensor | float, size: int | None = None) -> Tensor:
    """Apply a Gaussian blur with a scalar or per-image (N, 1, 1, 1) `sigma`, and resize to `size`.

    Two matrix products cost the same for any `sigma`, and on a CPU less than a depthwise convolution.
    """
    sigma = sigma if isinstance(sigma, Tensor) else images.new_full((), sigma)
    kernel = _build_gaussian_matrix(size or images.shape[3], images.shape[3], sigma)
    return kernel @ images @ kernel.mT


def compute_local_mean(images: Tensor, fraction: float) -> Tensor:
    """Apply a wide blur over `fraction` of the image size, computed on a coarse grid."""
    size = images.shape[3]
    return blur_images(blur_images(images, 0.8 * fraction * size, round(1 / fraction)), 0.6, size)


def smooth_noise(noise: Tensor, size: int, sigma: Tensor) -> Tensor:
    """Resize white noise to smooth fields of unit variance. `sigma` is in pixels of `noise`."""
    kernel = functional.normalize(_build_gaussian_matrix(size, noise.shape[3], sigma), dim=3)
    return kernel @ noise @ kernel.mT


def compute_gradients(images: Tensor) -> tuple[Tensor, Tensor]:
    """Return the central differences (grad_y, grad_x), not divided by their two-pixel step."""
    padded = functional.pad(images, (1, 1, 1, 1), mode="replicate")
    return padded[..., 2:, 1:-1] - padded[..., :-2, 1:-1], padded[..., 1:-1, 2:] - padded[..., 1:-1, :-2]


def subsample_pixels(images: Tensor) -> Tensor:
    """Return the pixels (N, C, P) on a sparse grid."""
    step = max(1, images.shape[3] // SAMPLES_PER_SIDE)
    return images[..., step // 2 :: step, step // 2 :: step].flatten(2)


def compute_upper_quantile(images: Tensor, fraction: Tensor) -> Tensor:
    """Return the value (N, 1, 1, 1) that `fraction` (N, 1, 1, 1) of each one-channel image exceeds."""
    values = subsample_pixels(images).sort(dim=2, descending=True).values[..., None]
    return values.gather(2, (fraction * (values.shape[2] - 1)).long())


def _build_gaussian_matrix(output_size: int, input_size: int, sigma: Tensor) -> Tensor:
    centers = (torch.arange(output_size, device=sigma.device) + 0.5) * (input_size / output_size) - 0.5
    distances = (centers[:, None] - torch.arange(input_size, device=sigma.device)).square()
    # Without the clamp, the tails would be denormal numbers, which a CPU multiplies very slowly.
    return (distances * (-0.5 / sigma.square())).clamp(min=-25).softmax(-1)
