"""The spectral operators in plain `torch.fft`: the definition that every backend is tested against."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

Mixing = Literal["softmax", "cosine"]

# An image whose radius-weighted energy is at most this fraction of its energy is treated as constant,
# because the rest of its spectrum is rounding noise.
FLAT_ENERGY_FRACTION = 1e-11


class Aligned(NamedTuple):
    """The result of `align`: `output` with the shape of `x`, `weights` (B, K) and `similarity` (B,)."""

    output: Tensor
    weights: Tensor
    similarity: Tensor


def compute_frequency_radius(
    size: Sequence[int], *, device: torch.device | None = None, dtype: torch.dtype = torch.float32
) -> Tensor:
    """Return each half-spectrum bin's distance from the zero frequency, in cycles per sample."""
    squared_radius = torch.fft.rfftfreq(size[-1], device=device, dtype=dtype).square()
    for length in reversed(size[:-1]):
        frequency = torch.fft.fftfreq(length, device=device, dtype=dtype)
        squared_radius = frequency.square().view(-1, *[1] * squared_radius.ndim) + squared_radius
    return squared_radius.sqrt()


def recombine(x: Tensor, amplitude: Tensor, *, ndim: int = 2, eps: float = 1e-4) -> Tensor:
    spectrum = _compute_spectrum(x, ndim)
    scale = amplitude * torch.rsqrt(spectrum.real.square() + spectrum.imag.square() + eps**2)
    recombined = spectrum * scale
    if ndim == 2:
        make_hermitian_(recombined, x.shape[-1])
    return torch.fft.irfftn(recombined, s=x.shape[-ndim:], norm="ortho")


def make_hermitian_(spectrum: Tensor, width: int) -> Tensor:
    """Keep the Hermitian part of a complex half spectrum (..., H, width // 2 + 1), in place.

    A CPU's inverse FFT does this implicitly. cuFFT's is undefined unless row (H - i) % H holds the
    conjugate of row i, in column 0 and in column width / 2.
    """
    edges = spectrum[..., :1] if width % 2 else spectrum[..., :: width // 2]
    edges.copy_((edges + edges.flip(-2).roll(1, -2).conj_physical()) / 2)
    return spectrum


def mix_recombine(x: Tensor, bank: Tensor, weights: Tensor, *, ndim: int = 2, eps: float = 1e-4) -> Tensor:
    return recombine(x, torch.tensordot(weights, expand_bank(bank, x), dims=1), ndim=ndim, eps=eps)


def align(
    x: Tensor,
    bank: Tensor,
    *,
    ndim: int = 2,
    eps: float = 1e-4,
    temperature: float = 0.07,
    threshold: float | None = None,
    mixing: Mixing = "softmax",
) -> Aligned:
    radius = compute_frequency_radius(x.shape[-ndim:], device=x.device, dtype=x.dtype)
    magnitude = _compute_spectrum(x, ndim).abs()
    images, styles = (magnitude * radius).flatten(1), (expand_bank(bank, x) * radius).flatten(1)
    min_energy = FLAT_ENERGY_FRACTION * magnitude.square().flatten(1).sum(1)
    image_scale = compute_inverse_norm(images.square().sum(1), min_energy)
    cosines = images @ styles.T * image_scale[:, None] * compute_inverse_norm(styles.square().sum(1))
    weights = compute_mixing_weights(cosines, temperature, mixing == "softmax")
    similarity = cosines.mean(1)
    output = mix_recombine(x, bank, weights, ndim=ndim, eps=eps)
    if threshold is not None:
        output = torch.where((similarity >= threshold).view(-1, *[1] * (x.ndim - 1)), x, output)
    return Aligned(output, weights, similarity)


def compute_inverse_norm(energy: Tensor, min_energy: Tensor | float = 0.0) -> Tensor:
    """Return `energy ** -0.5`, or zero with a zero gradient where `energy <= min_energy`."""
    is_zero = energy <= min_energy
    return energy.masked_fill(is_zero, 1).rsqrt().masked_fill(is_zero, 0)


def compute_mixing_weights(cosines: Tensor, temperature: float, softmax: bool) -> Tensor:
    return (cosines / temperature).softmax(1) if softmax else cosines / cosines.shape[1]


def expand_bank(bank: Tensor, x: Tensor) -> Tensor:
    """Broadcast each entry of `bank` to the half spectrum of one item of the batch `x`."""
    entries = bank.view(bank.shape[0], *[1] * (x.ndim - bank.ndim), *bank.shape[1:])
    return entries.expand(-1, *x.shape[1:-1], x.shape[-1] // 2 + 1)


def _compute_spectrum(x: Tensor, ndim: int) -> Tensor:
    return torch.fft.rfftn(x, dim=tuple(range(-ndim, 0)), norm="ortho")
