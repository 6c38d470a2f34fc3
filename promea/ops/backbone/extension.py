"""Access to the compiled backbone kernels, and the memory layout that they require."""

from typing import Any

import torch
from torch import Tensor

from promea.ops.kernel_validation import CPU, KernelUnavailableError

# By the dtype of their feature maps: the submodule of `promea._C`, and what it requires.
INSTRUCTION_SETS = {torch.bfloat16: ("vnni", "AVX-512 with VNNI and BF16"), torch.float32: ("avx2", "AVX2")}


def get_kernels(dtype: torch.dtype) -> Any:
    import promea._C as _C

    name, requirement = INSTRUCTION_SETS[dtype]
    if not hasattr(_C, name):
        raise KernelUnavailableError(f"it requires {requirement}")
    return getattr(_C, name)


def to_channels_last(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype).contiguous(memory_format=torch.channels_last)


def allocate_channels_last(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=CPU, memory_format=torch.channels_last)


def get_address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()
