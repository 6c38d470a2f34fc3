from collections.abc import Sequence
from types import ModuleType

from torch import Tensor

RECOMBINE: int
ALIGN: int
RECOMBINE_BACKWARD: int
ALIGN_BACKWARD: int
FLOAT32: int
FLOAT16: int
BFLOAT16: int
SPECTRUM: int
MAX_FFT_LENGTH: int
CUDA_UNAVAILABLE_REASON: str

class KernelParams:
    """See csrc/core/kernel_params.h. Tensors are addresses, and all fields are initialized to zero."""

    def __init__(
        self, operation: int, dtype: int, shape: Sequence[int], strides: Sequence[int], x: int, eps: float, /
    ) -> None: ...
    @property
    def address(self) -> int: ...
    output: int
    spectrum: int
    amplitude: int
    amplitude_batch_stride: int
    amplitude_channel_stride: int
    style_count: int
    weights: int
    eps: float
    temperature: float
    threshold: float
    softmax: bool
    similarity: int
    cosines: int
    image_scale: int
    bank_scale: int
    moments: int
    amplitude_grad: int
    weighted_magnitudes: int
    bank_grad_coefficients: int
    magnitude_grad_coefficients: int
    weights_grad: int
    similarity_grad: int
    coefficients: int
    squared_radii: int
    bank_grad: int

def list_instruction_sets() -> list[str]: ...
def launch_cpu(params: KernelParams, instruction_set: int, thread_count: int, /) -> None: ...
def augment(
    images: Tensor, warp: Tensor, color: Tensor, normalization: Tensor, out: Tensor, thread_count: int, /
) -> None: ...
def encode(images: Tensor, normalization: Tensor, out: Tensor, thread_count: int, /) -> None: ...
def recolour(x: Tensor, color: Tensor, normalization: Tensor, out: Tensor, thread_count: int, /) -> None: ...
def recolour_backward(
    grad: Tensor, x: Tensor, color: Tensor, normalization: Tensor, out: Tensor, thread_count: int, /
) -> None: ...

# Defined only if CUDA_UNAVAILABLE_REASON is empty.
def initialize_cuda(device: int, /) -> int: ...
def cuda_supports_input(device: int, channels: int, height: int, width: int, style_count: int, /) -> bool: ...
def launch_cuda(params: KernelParams, device: int, stream: int, /) -> None: ...

# The backbone kernels, each defined only if the processor supports it. See csrc/backbone/bindings.cpp.
avx2: ModuleType
vnni: ModuleType
