"""The `cpu`, `cpu-pass` and `cuda` backends, which launch the kernels of `promea._C`."""

import os

import torch
from torch import Tensor

import promea._C as _C
from promea.ops.kernel_validation import KernelUnavailableError
from promea.ops.spectral import fused_backend
from promea.ops.spectral.interface import Alignment, AlignOptions, RecombineOperands, allocate_alignment
from promea.ops.spectral.torch_fft_backend import CosineGrads, FrequencyKernels, TorchFftBackend


class CpuBackend(fused_backend.FusedBackend):
    def __init__(self, device: torch.device) -> None:
        supported_names = _C.list_instruction_sets()
        name = os.environ.get("PROMEA_ISA") or supported_names[0]
        if name not in supported_names:
            raise ValueError(f"PROMEA_ISA is {name!r}, but this processor has {', '.join(supported_names)}")
        self.instruction_set = supported_names.index(name)
        self.description = f"fused transform, {name}"

    def supports_input(self, x: Tensor, style_count: int) -> bool:
        _, _, height, width = x.shape
        return max(height, width) <= _C.MAX_FFT_LENGTH

    def launch_kernel(self, params: _C.KernelParams) -> None:
        _C.launch_cpu(params, self.instruction_set, torch.get_num_threads())

    def launch_with_reduction(self, params: _C.KernelParams, x: Tensor, bank: Tensor) -> None:
        self.launch_kernel(params)

    def compute_bank_grad(
        self, params: _C.KernelParams, spectrum: Tensor, bank: Tensor, weights: Tensor | None
    ) -> Tensor:
        grad_bank = torch.empty_like(bank)
        params.bank_grad = grad_bank.data_ptr()
        self.launch_kernel(params)
        return grad_bank


class CpuFrequencyKernels(FrequencyKernels):
    """The CPU kernel without its FFTs. It serves the lengths above `MAX_FFT_LENGTH`."""

    def __init__(self, device: torch.device) -> None:
        self.launch_kernel = CpuBackend(device).launch_kernel

    def recombine(self, spectrum: Tensor, operands: RecombineOperands, width: int, out: Tensor) -> None:
        params = _create_spectrum_params(_C.RECOMBINE, spectrum, width, operands.eps)
        fused_backend.set_amplitude(params, operands.amplitude, operands.weights)
        params.output = out.data_ptr()
        self.launch_kernel(params)

    def compute_weights(self, spectrum: Tensor, bank: Tensor, options: AlignOptions, width: int) -> Alignment:
        alignment = allocate_alignment(spectrum.shape[0], bank)
        params = _create_spectrum_params(_C.ALIGN, spectrum, width, options.eps)
        fused_backend.set_amplitude(params, bank, alignment.weights)
        fused_backend.set_alignment(params, alignment, options)
        self.launch_kernel(params)
        return alignment

    def compute_amplitude_grad(
        self, spectrum: Tensor, grad: Tensor, eps: float, width: int, with_magnitudes: bool
    ) -> Tensor:
        params = _create_spectrum_params(_C.RECOMBINE_BACKWARD, grad, width, eps)
        params.spectrum = spectrum.data_ptr()
        out = fused_backend.allocate_amplitude_grad(params, spectrum, with_magnitudes)
        self.launch_kernel(params)
        return out

    def compute_spectrum_grad(
        self, spectrum: Tensor, grad: Tensor, operands: RecombineOperands, width: int, cos_grads: CosineGrads
    ) -> None:
        params = _create_spectrum_params(_C.RECOMBINE_BACKWARD, grad, width, operands.eps)
        fused_backend.set_amplitude(params, operands.amplitude, operands.weights)
        params.spectrum, params.output = spectrum.data_ptr(), grad.data_ptr()
        if cos_grads is not None:
            params.bank_grad_coefficients = cos_grads[0].data_ptr()
            params.magnitude_grad_coefficients = cos_grads[1].data_ptr()
        self.launch_kernel(params)


class CudaBackend(fused_backend.FusedBackend):
    def __init__(self, device: torch.device) -> None:
        if _C.CUDA_UNAVAILABLE_REASON:
            raise KernelUnavailableError(_C.CUDA_UNAVAILABLE_REASON)
        if (capability := torch.cuda.get_device_capability(device)) < (8, 0):
            raise KernelUnavailableError(f"it requires compute capability (8, 0) or later, got {capability}")
        self.device_index = device.index
        with torch.cuda.device(self.device_index):
            max_bytes = _C.initialize_cuda(self.device_index)
        self.description = f"fused transform, for planes that fit in {max_bytes // 1024} KiB of shared memory"

    def supports_input(self, x: Tensor, style_count: int) -> bool:
        _, channels, height, width = x.shape
        return _C.cuda_supports_input(self.device_index, channels, height, width, style_count)

    def launch_kernel(self, params: _C.KernelParams) -> None:
        with torch.cuda.device(index := self.device_index):
            _C.launch_cuda(params, index, torch.cuda.current_stream(index).cuda_stream)


def load_cpu_pass_backend(device: torch.device) -> TorchFftBackend:
    return TorchFftBackend(CpuFrequencyKernels(device))


def _create_spectrum_params(operation: int, spectrum: Tensor, width: int, eps: float) -> _C.KernelParams:
    shape = (*spectrum.shape[:3], width)
    return _C.KernelParams(operation, _C.SPECTRUM, shape, spectrum.stride()[:4], spectrum.data_ptr(), eps)
