"""The `triton` backend: cuFFT, with the kernels of kernels/spectral.py between the FFTs."""

from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from promea.kernels import spectral as kernels
from promea.ops.kernel_validation import require_close
from promea.ops.spectral.interface import Alignment, AlignOptions, RecombineOperands, allocate_alignment
from promea.ops.spectral.reference import FLAT_ENERGY_FRACTION
from promea.ops.spectral.torch_fft_backend import CosineGrads, FrequencyKernels, TorchFftBackend
from promea.ops.triton_launch import BLOCK_PIXELS, THREAD_COUNT, get_strided_arguments, launch_kernel

# Each thread accesses two bins (16 bytes) of each image.
BLOCK_IMAGES, BLOCK_BINS = 4, 2 * THREAD_COUNT
# A program of `cosine_sums_kernel` reduces BLOCK_STYLES styles over STEP_COUNT bins per thread.
BLOCK_STYLES, STEP_COUNT = 8, 8
# Offsets within one image are 32-bit, and one program holds all weights of an image.
MAX_IMAGE_NUMEL = 2**29
MAX_STYLE_COUNT = 2**16


class TritonBackend(TorchFftBackend):
    def supports_input(self, x: Tensor, style_count: int) -> bool:
        return x.shape[1:].numel() <= MAX_IMAGE_NUMEL and style_count <= MAX_STYLE_COUNT

    def apply_gate(self, x: Tensor, similarity: Tensor, threshold: float, out: Tensor) -> None:
        batch_size, channels, pixel_count = out.flatten(2).shape
        grid = (batch_size * channels * cdiv(pixel_count, BLOCK_PIXELS),)
        arguments = *get_strided_arguments(x), out, similarity, float(threshold), channels, pixel_count
        launch_kernel(kernels.gate_kernel, grid, *arguments, BLOCK_SIZE=BLOCK_PIXELS)


class TritonFrequencyKernels(FrequencyKernels):
    def recombine(self, spectrum: Tensor, operands: RecombineOperands, width: int, out: Tensor) -> None:
        arguments = out, *_get_amplitude_arguments(operands)
        _launch_per_bin(kernels.recombine_kernel, spectrum, *arguments, STYLE_COUNT=operands.style_count)
        _make_hermitian(out, width)

    def compute_weights(self, spectrum: Tensor, bank: Tensor, options: AlignOptions, width: int) -> Alignment:
        batch_size, style_count, bin_count = len(spectrum), len(bank), bank.shape[1:].numel()
        chunk_count = cdiv(bin_count, STEP_COUNT * THREAD_COUNT)
        sums = bank.new_empty(chunk_count, batch_size + 1, style_count + 2)
        launch_kernel(
            kernels.cosine_sums_kernel,
            (chunk_count * cdiv(batch_size, BLOCK_IMAGES), cdiv(style_count, BLOCK_STYLES)),
            *(spectrum, bank, sums, batch_size, style_count, bin_count, spectrum.shape[2], width),
            BLOCK_STYLES=BLOCK_STYLES,
            BLOCK_IMAGES=BLOCK_IMAGES,
            BLOCK_BINS=THREAD_COUNT,
            STEP_COUNT=STEP_COUNT,
        )
        alignment, totals = allocate_alignment(batch_size, bank), sums.sum(0) if chunk_count > 1 else sums
        launch_kernel(
            kernels.cosine_weights_kernel,
            (batch_size,),
            *(totals, *alignment, float(options.temperature), FLAT_ENERGY_FRACTION, batch_size, style_count),
            SOFTMAX=options.softmax,
            BLOCK_STYLES=next_power_of_2(style_count),
            num_warps=1 if style_count <= 256 else 8,
        )
        return alignment

    def compute_amplitude_grad(
        self, spectrum: Tensor, grad: Tensor, eps: float, width: int, with_magnitudes: bool
    ) -> Tensor:
        out = spectrum.new_empty(len(spectrum) * (2 if with_magnitudes else 1), *spectrum.shape[1:4])
        arguments = grad, out, float(eps), spectrum.shape[2], width
        _launch_per_bin(kernels.amplitude_grad_kernel, spectrum, *arguments, WITH_MAGNITUDES=with_magnitudes)
        return out

    def compute_spectrum_grad(
        self, spectrum: Tensor, grad: Tensor, operands: RecombineOperands, width: int, cos_grads: CosineGrads
    ) -> None:
        coefficients = map(Tensor.contiguous, cos_grads) if cos_grads else (None, None)
        arguments = grad, *_get_amplitude_arguments(operands), *coefficients, spectrum.shape[2], width
        _launch_per_bin(kernels.spectrum_grad_kernel, spectrum, *arguments, STYLE_COUNT=operands.style_count)
        _make_hermitian(grad, width)


def load_triton_backend(device: torch.device) -> TritonBackend:
    backend = TritonBackend(TritonFrequencyKernels())
    # The common self-test sets no threshold, so it does not cover `gate_kernel`.
    x = torch.arange(96, dtype=torch.float32, device=device).view(2, 3, 4, 4)
    similarity, out = torch.arange(2, dtype=torch.float32, device=device), torch.zeros_like(x)
    backend.apply_gate(x, similarity, 0.5, out)
    require_close([out], [x * similarity.view(2, 1, 1, 1)], tolerance=0)
    return backend


def _launch_per_bin(kernel: Any, spectrum: Tensor, *arguments: Any, **constants: Any) -> None:
    batch_size, bin_count = len(spectrum), spectrum.shape[1:4].numel()
    grid = (cdiv(batch_size, BLOCK_IMAGES) * cdiv(bin_count, BLOCK_BINS),)
    constants.update(BLOCK_IMAGES=BLOCK_IMAGES, BLOCK_BINS=BLOCK_BINS)
    launch_kernel(kernel, grid, spectrum, *arguments, batch_size, bin_count, **constants)


def _make_hermitian(spectrum: Tensor, width: int) -> None:
    batch_size, channels, height = spectrum.shape[:3]
    # A single row is a real multiple of a real signal's FFT, so it is already Hermitian.
    if height > 1:
        pair_count = batch_size * channels * (height // 2 + 1) * (2 - width % 2)
        grid, arguments = (cdiv(pair_count, THREAD_COUNT),), (spectrum, pair_count, height, width)
        launch_kernel(kernels.make_hermitian_kernel, grid, *arguments, BLOCK_SIZE=THREAD_COUNT)


def _get_amplitude_arguments(operands: RecombineOperands) -> tuple[Tensor, int, int, Tensor | None, float]:
    """Return the amplitude, its batch stride, its period in bins, the weights and eps."""
    amplitude, weights, eps = operands
    period = amplitude.shape[1:].numel()
    return amplitude, period if len(amplitude) > 1 else 0, period, weights, float(eps)
