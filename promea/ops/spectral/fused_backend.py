"""The base class of the backends whose single kernel runs both FFTs and the arithmetic between them.

It fills in the `KernelParams` of csrc/core/kernel_params.h. Kernels receive tensors as addresses and do
not check their shapes.
"""

import math
from abc import abstractmethod

import torch
from torch import Tensor

import promea._C as _C  # Imported after torch, so that both use torch's OpenMP runtime.
from promea.ops.spectral.interface import (
    AlignContext,
    Alignment,
    AlignOptions,
    AlignResult,
    Gradients,
    NeedsInputGrad,
    RecombineOperands,
    RecombineResult,
    SpectralBackend,
    allocate_alignment,
)
from promea.ops.spectral.reference import Aligned
from promea.ops.spectral.torch_fft_backend import matmul_float32

_SCALAR_TYPES = {torch.float32: _C.FLOAT32, torch.float16: _C.FLOAT16, torch.bfloat16: _C.BFLOAT16}


class FusedBackend(SpectralBackend):
    @abstractmethod
    def launch_kernel(self, params: _C.KernelParams) -> None: ...

    def launch_with_reduction(self, params: _C.KernelParams, x: Tensor, bank: Tensor) -> None:
        """Launch a kernel that may reduce over each image, with a buffer for the GPU blocks' partial sums."""
        moments = bank.new_empty(*x.shape[:2], 2 * bank.shape[0] + 2)
        params.moments = moments.data_ptr()
        self.launch_kernel(params)

    def compute_bank_grad(
        self, params: _C.KernelParams, spectrum: Tensor, bank: Tensor, weights: Tensor | None
    ) -> Tensor:
        """Launch a backward kernel and return the gradient of `bank`. `weights` is None for `align`."""
        rows = allocate_amplitude_grad(params, spectrum, weights is None).flatten(1)
        if weights is not None:
            self.launch_with_reduction(params, spectrum, bank)
            return matmul_float32(weights.T, rows).view_as(bank)
        coefficients = bank.new_empty(3 * len(spectrum), len(bank))
        squared_radii = bank.new_empty(*bank.shape[2:])
        params.coefficients, params.squared_radii = coefficients.data_ptr(), squared_radii.data_ptr()
        self.launch_with_reduction(params, spectrum, bank)
        norm_term = coefficients[len(rows) :].sum(0).view(-1, 1, 1, 1) * squared_radii
        grad_bank = matmul_float32(coefficients[: len(rows)].T, rows).view_as(bank)
        return grad_bank.addcmul_(bank, norm_term, value=-1)

    def recombine(self, x: Tensor, operands: RecombineOperands, save: bool) -> RecombineResult:
        params = _create_params(_C.RECOMBINE, x, *operands)
        output, spectrum = _allocate_output(params, x), _allocate_spectrum(params, x) if save else None
        self.launch_kernel(params)
        return output, spectrum

    def recombine_backward(
        self, grad: Tensor, spectrum: Tensor, operands: RecombineOperands, needs_grad: NeedsInputGrad
    ) -> Gradients:
        amplitude, weights, _ = operands
        params = _create_params(_C.RECOMBINE_BACKWARD, grad, *operands)
        params.spectrum = spectrum.data_ptr()
        grad_x, grad_weights = _allocate_output(params, grad) if needs_grad.x else None, None
        if weights is None:
            per_image = allocate_amplitude_grad(params, spectrum, False) if needs_grad.amplitude else None
            self.launch_kernel(params)
            return Gradients(grad_x, None if per_image is None else per_image.sum_to_size(amplitude.shape))
        if needs_grad.weights:
            grad_weights = torch.empty_like(weights)
            params.weights_grad = grad_weights.data_ptr()
        if needs_grad.amplitude:
            grad_bank = self.compute_bank_grad(params, spectrum, amplitude, weights)
            return Gradients(grad_x, grad_bank, grad_weights)
        self.launch_with_reduction(params, grad, amplitude)
        return Gradients(grad_x, None, grad_weights)

    def align(self, x: Tensor, bank: Tensor, options: AlignOptions, save: bool) -> AlignResult:
        alignment = allocate_alignment(x.shape[0], bank)
        params = _create_params(_C.ALIGN, x, bank, alignment.weights, options.eps)
        set_alignment(params, alignment, options)
        output, spectrum = _allocate_output(params, x), _allocate_spectrum(params, x) if save else None
        self.launch_with_reduction(params, x, bank)
        return output, spectrum, alignment

    def align_backward(self, grads: Aligned, context: AlignContext, needs_grad: NeedsInputGrad) -> Gradients:
        spectrum, bank, alignment, options = context
        params = _create_params(_C.ALIGN_BACKWARD, grads.output, bank, alignment.weights, options.eps)
        set_alignment(params, alignment, options)
        params.spectrum = spectrum.data_ptr()
        params.weights_grad, params.similarity_grad = grads.weights.data_ptr(), grads.similarity.data_ptr()
        grad_x = _allocate_output(params, grads.output) if needs_grad.x else None
        if needs_grad.amplitude:
            return Gradients(grad_x, self.compute_bank_grad(params, spectrum, bank, None))
        self.launch_with_reduction(params, grads.output, bank)
        return Gradients(grad_x, None)


def set_amplitude(params: _C.KernelParams, amplitude: Tensor, weights: Tensor | None) -> None:
    amplitude_count, channels, height, column_count = amplitude.shape
    params.amplitude = amplitude.data_ptr()
    if channels > 1:
        params.amplitude_channel_stride = height * column_count
    if weights is not None:
        params.weights, params.style_count = weights.data_ptr(), amplitude_count
    elif amplitude_count > 1:
        params.amplitude_batch_stride = channels * height * column_count


def set_alignment(params: _C.KernelParams, alignment: Alignment, options: AlignOptions) -> None:
    params.similarity, params.cosines = alignment.similarity.data_ptr(), alignment.cosines.data_ptr()
    params.image_scale, params.bank_scale = alignment.image_scale.data_ptr(), alignment.bank_scale.data_ptr()
    params.temperature, params.softmax = options.temperature, options.softmax
    params.threshold = math.inf if options.threshold is None else options.threshold


def allocate_amplitude_grad(params: _C.KernelParams, spectrum: Tensor, with_magnitudes: bool) -> Tensor:
    """Allocate the result of `FrequencyKernels.compute_amplitude_grad` as an output of `params`."""
    batch_size, *item_shape, _ = spectrum.shape
    out = spectrum.new_empty(2 * batch_size if with_magnitudes else batch_size, *item_shape)
    params.amplitude_grad = out.data_ptr()
    if with_magnitudes:
        params.weighted_magnitudes = out.data_ptr() + out.nbytes // 2
    return out


def _create_params(
    operation: int, x: Tensor, amplitude: Tensor, weights: Tensor | None, eps: float
) -> _C.KernelParams:
    params = _C.KernelParams(operation, _SCALAR_TYPES[x.dtype], x.shape, x.stride(), x.data_ptr(), eps)
    set_amplitude(params, amplitude, weights)
    return params


def _allocate_output(params: _C.KernelParams, x: Tensor) -> Tensor:
    output = torch.empty_like(x, memory_format=torch.contiguous_format)
    params.output = output.data_ptr()
    return output


def _allocate_spectrum(params: _C.KernelParams, x: Tensor) -> Tensor:
    spectrum = x.new_empty(*x.shape[:3], x.shape[3] // 2 + 1, 2, dtype=torch.float32)
    params.spectrum = spectrum.data_ptr()
    return spectrum
