"""3 x 3 convolutions on a CPU with Winograd's F(4 x 4, 3 x 3), which needs a quarter of the products.

Feature maps are bfloat16 or float32, weights float32, and products int16, which rounds less than bfloat16.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from promea.ops.backbone.extension import allocate_channels_last, get_address, get_kernels, to_channels_last

TILE_SIZE = 4
CHANNEL_BLOCK = 32
# Every call transforms the weights. With fewer tiles, that costs more than the convolution saves.
MIN_TILE_COUNT = 16


def supports_input(shape: Sequence[int], weight: Tensor, *geometry: Any) -> bool:
    """Whether `winograd_conv2d` applies and is faster. `geometry` is stride, padding, dilation and groups."""
    if len(shape) != 4 or weight.shape[1:] != (shape[1], 3, 3) or weight.dtype != torch.float32:
        return False
    batch_size, in_channels, height, width = shape
    tiles_per_image = -(-height // TILE_SIZE) * -(-width // TILE_SIZE)
    return (
        all(value in (1, (1, 1), [1, 1]) for value in geometry)
        and in_channels % CHANNEL_BLOCK == len(weight) % CHANNEL_BLOCK == 0
        and batch_size * tiles_per_image >= MIN_TILE_COUNT
        and 2 * height * width > tiles_per_image * TILE_SIZE**2
        and weight.is_cpu
    )


def winograd_conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    relu: bool = False,
    transposed: bool = False,
) -> Tensor:
    """Compute `conv2d(x, weight, bias, padding=1) + residual` without autograd.

    With `transposed`, the convolution is `conv_transpose2d`, which gives the gradient of the input.
    """
    x, weight = to_channels_last(x, x.dtype), to_channels_last(weight, torch.float32)
    y = allocate_channels_last((len(x), weight.shape[transposed], *x.shape[2:]), x.dtype)
    if x.shape[1] != weight.shape[not transposed]:
        raise ValueError(f"x must have {weight.shape[not transposed]} channels, got {x.shape[1]}")
    if residual is not None and residual.shape != y.shape:
        raise ValueError(f"residual must have shape {tuple(y.shape)}, got {tuple(residual.shape)}")
    bias = None if bias is None else bias.float().contiguous()
    residual = None if residual is None else to_channels_last(residual, x.dtype)
    operands = x.data_ptr(), weight.data_ptr(), transposed, get_address(bias), get_address(residual)
    get_kernels(x.dtype).winograd_conv2d(
        x.shape, y.shape[1], *operands, relu, y.data_ptr(), torch.get_num_threads()
    )
    return y


def winograd_conv2d_backward_weight(x: Tensor, grad_y: Tensor) -> Tensor:
    x, grad_y = to_channels_last(x, x.dtype), to_channels_last(grad_y, x.dtype)
    grad_weight = allocate_channels_last((grad_y.shape[1], x.shape[1], 3, 3), torch.float32)
    addresses = x.data_ptr(), grad_y.data_ptr(), grad_weight.data_ptr()
    get_kernels(x.dtype).winograd_conv2d_backward_weight(
        x.shape, len(grad_weight), *addresses, torch.get_num_threads()
    )
    return grad_weight
