"""The low-frequency band of square channels-last feature maps, as two small real matrix products.

Coefficient (i, j) of a band has the frequencies ((i + 1) // 2, (j + 1) // 2), in cycles per map. Scaling
all coefficients of one frequency by the same gain changes its amplitude and keeps its phase.
"""

import math

import torch
from torch import Tensor


def get_band_frequencies(max_frequency: int) -> Tensor:
    return torch.arange(1, 2 * max_frequency + 2) // 2


def build_fourier_basis(size: int, max_frequency: int) -> Tensor:
    """Return orthonormal rows: the constant, then the cosine and sine of frequencies 1 to `max_frequency`."""
    if not 0 <= 2 * max_frequency < size:
        raise ValueError(f"max_frequency must be in [0, size / 2) for size={size}, got {max_frequency}")
    positions = torch.arange(size, dtype=torch.float64)
    angles = get_band_frequencies(max_frequency)[:, None] * positions * 2 * math.pi / size
    basis = angles.cos()
    basis[2::2] = angles[2::2].sin()
    return (basis / basis.norm(dim=1, keepdim=True)).float()


def to_band(feature_maps: Tensor, basis: Tensor) -> Tensor:
    """Return the coefficients (N, K, K, C) of `feature_maps` (N, C, size, size)."""
    return _transform_spatial_axes(basis, feature_maps.permute(0, 2, 3, 1))


def from_band(band: Tensor, basis: Tensor) -> Tensor:
    """Return the feature maps that have the coefficients `band` and no higher frequencies."""
    return _transform_spatial_axes(basis.T, band).permute(0, 3, 1, 2)


def _transform_spatial_axes(matrix: Tensor, x: Tensor) -> Tensor:
    (batch_size, _, _, channels), (out_size, in_size) = x.shape, matrix.shape
    rows = torch.bmm(matrix.expand(batch_size, -1, -1), x.reshape(batch_size, in_size, -1))
    output = torch.bmm(matrix.expand(batch_size * out_size, -1, -1), rows.view(-1, in_size, channels))
    return output.view(batch_size, out_size, out_size, channels)
