"""Fourier operators for augmentation. None has a gradient.

They are registered as custom operators because the compiler generates no code for complex tensors.
"""

import torch
from torch import Tensor
from torch.nn import functional

from promea.ops.custom_op import define_operator
from promea.ops.spectral.reference import make_hermitian_

# `correlate` pads to a multiple of this size, because lengths with small factors have fast FFTs.
FFT_SIZE_MULTIPLE = 16


def amplitude(x: Tensor) -> Tensor:
    """Compute `abs(rfft2(x, norm="ortho"))`, so that `recombine(x, amplitude(x))` equals `x`.

    Args:
        x: float32 images (N, C, H, W).

    Returns:
        The amplitudes (N, C, H, W // 2 + 1).
    """
    return torch.ops.promea.amplitude(x)


def scale_phase(x: Tensor, factors: Tensor) -> Tensor:
    """Multiply the Fourier phases of each image, taken in [-pi, pi], by a factor.

    Args:
        x: float32 images (N, C, H, W).
        factors: One factor per image, (N,).

    Returns:
        Images (N, C, H, W).
    """
    return torch.ops.promea.scale_phase(x, factors)


def correlate(x: Tensor, kernels: Tensor) -> Tensor:
    """Cross-correlate each image with a centered kernel, with replicate padding.

    Args:
        x: float32 images (N, C, H, W).
        kernels: One kernel per image, (N, K, K) with an odd K.

    Returns:
        Images (N, C, H, W).
    """
    return torch.ops.promea.correlate(x, kernels)


def _compute_amplitude(x: Tensor) -> Tensor:
    spectrum = torch.fft.rfft2(x, norm="ortho")
    # Several times faster on a CPU than the complex abs.
    return (spectrum.real.square() + spectrum.imag.square()).sqrt_().contiguous()


def _scale_phase(x: Tensor, factors: Tensor) -> Tensor:
    spectrum = torch.fft.rfft2(x)
    scaled = torch.polar(spectrum.abs(), spectrum.angle() * factors[:, None, None, None])
    return torch.fft.irfft2(make_hermitian_(scaled, x.shape[3]), x.shape[2:]).contiguous()


def _correlate_images(x: Tensor, kernels: Tensor) -> Tensor:
    radius = kernels.shape[2] // 2
    bottom, right = (radius + -(length + 2 * radius) % FFT_SIZE_MULTIPLE for length in x.shape[2:])
    padded = functional.pad(x, (radius, right, radius, bottom), mode="replicate")
    size = padded.shape[2:]
    product = torch.fft.rfft2(padded) * torch.fft.rfft2(kernels[:, None], size).conj_physical()
    return torch.fft.irfft2(product, size)[..., : x.shape[2], : x.shape[3]].contiguous()


define_operator("amplitude", _compute_amplitude, lambda x: x.new_empty(*x.shape[:-1], x.shape[-1] // 2 + 1))
define_operator("scale_phase", _scale_phase, lambda x, factors: x.new_empty(x.shape))
define_operator("correlate", _correlate_images, lambda x, kernels: x.new_empty(x.shape))
