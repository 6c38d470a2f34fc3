"""Launching of Triton kernels. Block sizes are fixed, so a launch neither autotunes nor synchronizes."""

from typing import Any

import torch
from torch import Tensor

THREAD_COUNT = 128  # Triton's default of four warps
BLOCK_PIXELS = 4 * THREAD_COUNT
# From Triton 3.10 on, multiply-add fusion is off by default.
COMPILE_OPTIONS = {"enable_fp_fusion": True}


def launch_kernel(kernel: Any, grid: tuple[int, ...], x: Tensor, *arguments: Any, **constants: Any) -> None:
    # Triton launches on the current device, regardless of the device of the tensors.
    with torch.cuda.device_of(x):
        kernel[grid](x, *arguments, **COMPILE_OPTIONS, **constants)


def get_strided_arguments(x: Tensor) -> tuple[Tensor, *tuple[int, ...]]:
    """Return `x` as (N, C, H * W) and its three strides. Copies only if the pixel stride is not uniform."""
    x = x.flatten(2)
    return x, *x.stride()
