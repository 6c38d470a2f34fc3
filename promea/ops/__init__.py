"""Tensor operators with fused CPU and GPU kernels.

This module exports the spectral operators, which replace a signal's Fourier amplitude and keep its phase.
`augment` has the pixel operators, `amplitude` the Fourier operators for augmentation, and `backbone` the
CPU kernels for a backbone's layers.
"""

from promea.ops.spectral.operators import align, mix_recombine, recombine
from promea.ops.spectral.reference import Aligned

__all__ = ["Aligned", "align", "mix_recombine", "recombine"]
