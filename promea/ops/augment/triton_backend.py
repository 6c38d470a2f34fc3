"""The GPU backend of the pixel operators: launches the kernels of kernels/augment.py."""

from typing import Any

import torch
from torch import Tensor
from triton import cdiv

from promea.kernels import augment as kernels
from promea.ops.augment.backends import AugmentBackend
from promea.ops.triton_launch import BLOCK_PIXELS, get_strided_arguments, launch_kernel


class TritonAugmentBackend(AugmentBackend):
    dtypes = (torch.float32, torch.bfloat16, torch.float16)

    def augment(
        self, images: Tensor, warp: Tensor, color: Tensor, normalization: Tensor, out: Tensor
    ) -> None:
        _launch_per_pixel(kernels.augment_kernel, out, images, *images.shape[1:3], warp, color, normalization)

    def encode(self, images: Tensor, normalization: Tensor, out: Tensor) -> None:
        _launch_per_pixel(kernels.encode_kernel, out, images, normalization)

    def recolour(self, x: Tensor, color: Tensor, normalization: Tensor, out: Tensor) -> None:
        _launch_per_pixel(kernels.recolour_kernel, out, *get_strided_arguments(x), color, normalization)

    def recolour_backward(
        self, grad: Tensor, x: Tensor, color: Tensor, normalization: Tensor, out: Tensor
    ) -> None:
        arguments = *get_strided_arguments(grad), *get_strided_arguments(x), color, normalization
        _launch_per_pixel(kernels.recolour_backward_kernel, out, *arguments)


def _launch_per_pixel(kernel: Any, out: Tensor, *arguments: Any) -> None:
    pixel_count = out.shape[2:].numel()
    grid = (len(out) * cdiv(pixel_count, BLOCK_PIXELS),)
    arguments = *arguments, out, pixel_count
    launch_kernel(kernel, grid, *arguments, CHANNELS_LAST=not out.is_contiguous(), BLOCK_SIZE=BLOCK_PIXELS)
