"""Pixel operators that produce a network's input in one pass: `augment`, `encode` and `recolour`.

A color matrix is a float32 (3, 4) matrix `[M | b]` that maps a pixel `p` to `M p + b`. Matrices must be
on the device of the images and must not require a gradient.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from promea.ops.augment.backends import REFERENCE_BACKEND, select_backend
from promea.ops.custom_op import define_operator


def augment(
    images: Tensor,
    warp: Tensor,
    colour: Tensor,
    encoding: Tensor,
    *,
    dtype: torch.dtype = torch.float32,
    channels_last: bool = False,
) -> Tensor:
    """Scale images to [0, 1], warp them, apply `colour`, clamp to [0, 1] and apply `encoding`.

    Args:
        images: uint8 (N, H, W, 3).
        warp: float32 (N, 2, 3), as in `affine_grid(align_corners=False)`. Sampling is bilinear with
            border padding.
        colour: One color matrix per image, (N, 3, 4).
        encoding: The normalization matrix (3, 4).
        dtype: The floating-point dtype of the output.
        channels_last: Whether the output has the channels-last memory format.

    Returns:
        A tensor (N, 3, H, W) without a gradient.

    Raises:
        TypeError: An argument has the wrong dtype.
        ValueError: An argument has the wrong shape or device, or a matrix requires a gradient.
    """
    _check_images(images)
    _check_matrix("warp", warp, (images.shape[0], 2, 3), images)
    _check_matrix("colour", colour, (images.shape[0], 3, 4), images)
    _check_output_options(encoding, dtype, images)
    return torch.ops.promea.augment(images, warp, colour, encoding, dtype, channels_last)


def encode(
    images: Tensor, encoding: Tensor, *, dtype: torch.dtype = torch.float32, channels_last: bool = False
) -> Tensor:
    """Scale images to [0, 1] and apply `encoding`.

    Args:
        images: uint8 (N, H, W, 3).
        encoding: The normalization matrix (3, 4).
        dtype: The floating-point dtype of the output.
        channels_last: Whether the output has the channels-last memory format.

    Returns:
        A tensor (N, 3, H, W) without a gradient.

    Raises:
        TypeError: An argument has the wrong dtype.
        ValueError: An argument has the wrong shape or device, or `encoding` requires a gradient.
    """
    _check_images(images)
    _check_output_options(encoding, dtype, images)
    return torch.ops.promea.encode(images, encoding, dtype, channels_last)


def recolour(
    x: Tensor,
    colour: Tensor,
    encoding: Tensor,
    *,
    dtype: torch.dtype = torch.float32,
    channels_last: bool = False,
) -> Tensor:
    """Apply `colour`, clamp to [0, 1] and apply `encoding`.

    Args:
        x: Floating-point images (N, 3, H, W) with any strides.
        colour: A color matrix (3, 4).
        encoding: The normalization matrix (3, 4).
        dtype: The floating-point dtype of the output.
        channels_last: Whether the output has the channels-last memory format.

    Returns:
        A tensor (N, 3, H, W) that is differentiable with respect to `x` only.

    Raises:
        TypeError: An argument has the wrong dtype.
        ValueError: An argument has the wrong shape or device, or a matrix requires a gradient.
    """
    if x.dtype not in REFERENCE_BACKEND.dtypes:
        raise TypeError(f"x must be floating point, got {x.dtype}")
    if x.ndim != 4 or x.shape[1] != 3:
        raise ValueError(f"x must have shape (N, 3, H, W), got {tuple(x.shape)}")
    _check_matrix("colour", colour, (3, 4), x)
    _check_output_options(encoding, dtype, x)
    return torch.ops.promea.recolour(x, colour, encoding, dtype, channels_last)


def _check_images(images: Tensor) -> None:
    if images.dtype != torch.uint8:
        raise TypeError(f"images must be uint8, got {images.dtype}")
    if images.ndim != 4 or images.shape[3] != 3:
        raise ValueError(f"images must have shape (N, H, W, 3), got {tuple(images.shape)}")


def _check_matrix(name: str, matrix: Tensor, shape: tuple[int, ...], images: Tensor) -> None:
    if matrix.dtype != torch.float32:
        raise TypeError(f"{name} must be float32, got {matrix.dtype}")
    if matrix.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, got {tuple(matrix.shape)}")
    if matrix.device != images.device:
        raise ValueError(f"{name} is on {matrix.device}, expected the device of the images, {images.device}")
    if matrix.requires_grad:
        raise ValueError(f"{name} has requires_grad=True, but the operator has no gradient for it; detach it")


def _check_output_options(encoding: Tensor, dtype: torch.dtype, images: Tensor) -> None:
    _check_matrix("encoding", encoding, (3, 4), images)
    if dtype not in REFERENCE_BACKEND.dtypes:
        raise TypeError(f"dtype must be floating point, got {dtype}")


def _allocate_output(x: Tensor, dtype: torch.dtype, channels_last: bool) -> Tensor:
    memory_format = torch.channels_last if channels_last else torch.contiguous_format
    return torch.empty(x.shape, dtype=dtype, device=x.device, memory_format=memory_format)


def _allocate_output_for_images(images: Tensor, *arguments: Any) -> Tensor:
    return _allocate_output(images.permute(0, 3, 1, 2), *arguments[-2:])


def _run_augment(
    images: Tensor, warp: Tensor, colour: Tensor, encoding: Tensor, dtype: torch.dtype, channels_last: bool
) -> Tensor:
    out = _allocate_output_for_images(images, dtype, channels_last)
    if out.numel():
        inputs = images.contiguous(), warp.contiguous(), colour.contiguous(), encoding.contiguous()
        select_backend(out).augment(*inputs, out)
    return out


def _run_encode(images: Tensor, encoding: Tensor, dtype: torch.dtype, channels_last: bool) -> Tensor:
    out = _allocate_output_for_images(images, dtype, channels_last)
    if out.numel():
        select_backend(out).encode(images.contiguous(), encoding.contiguous(), out)
    return out


def _run_recolour(
    x: Tensor, colour: Tensor, encoding: Tensor, dtype: torch.dtype, channels_last: bool
) -> Tensor:
    out = _allocate_output(x, dtype, channels_last)
    if out.numel():
        select_backend(out, x).recolour(x, colour.contiguous(), encoding.contiguous(), out)
    return out


def _run_recolour_backward(grad: Tensor, x: Tensor, colour: Tensor, encoding: Tensor) -> Tensor:
    out = x.new_empty(x.shape)
    if out.numel():
        select_backend(out, grad).recolour_backward(grad, x, colour.contiguous(), encoding.contiguous(), out)
    return out


@once_differentiable
def _compute_recolour_grads(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return torch.ops.promea.recolour_backward(grad, *ctx.saved_tensors), None, None, None, None


define_operator("augment", _run_augment, _allocate_output_for_images)
define_operator("encode", _run_encode, _allocate_output_for_images)
define_operator("recolour_backward", _run_recolour_backward, lambda grad, x, *matrices: x.new_empty(x.shape))
torch.library.register_autograd(
    define_operator("recolour", _run_recolour, lambda x, *arguments: _allocate_output(x, *arguments[-2:])),
    _compute_recolour_grads,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs[:3]),
)
