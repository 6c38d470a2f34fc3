"""Run the convolutions and linear layers of any module on the backbone kernels, with autograd."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from promea.ops.backbone.convolution import supports_input, winograd_conv2d, winograd_conv2d_backward_weight
from promea.ops.backbone.extension import to_channels_last
from promea.ops.backbone.linear import MIN_FEATURES, PackedLinear

# Every call quantizes the weight. With fewer rows, that costs more than the product saves.
MIN_ROW_COUNT = 64


class BackboneKernelMode(TorchFunctionMode):
    """`kernel_dtype` selects the kernels, or none. bfloat16 applies only where autocast is enabled."""

    def __init__(self, kernel_dtype: torch.dtype | None) -> None:
        super().__init__()
        self.kernel_dtype = kernel_dtype

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.conv2d and len(args) == 7 and not types and args[0].is_cpu:
            x, weight, bias, *geometry = args
            dtype = torch.bfloat16 if torch.is_autocast_enabled("cpu") else x.dtype
            if dtype == self.kernel_dtype and supports_input(x.shape, weight, *geometry):
                return _WinogradConv2d.apply(to_channels_last(x, dtype), weight, bias)
            # oneDNN's bfloat16 weight gradient is wrong for a strided convolution of an input of width 1.
            if torch.is_autocast_enabled("cpu") and x.shape[-1] == 1 and weight.shape[-1] > 1:
                with torch.autocast("cpu", enabled=False):
                    return func(x.float(), weight, bias, *geometry).bfloat16()
        elif func is functional.linear and len(args) == 3 and not types and args[0].is_cpu:
            x, weight, _ = args
            if (
                x.dtype == weight.dtype == self.kernel_dtype == torch.float32
                and weight.ndim == 2
                and min(weight.shape) >= MIN_FEATURES
                and x.shape[:-1].numel() >= MIN_ROW_COUNT
            ):
                return _Int16Linear.apply(*args)
        return func(*args, **(kwargs or {}))


class _Int16Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        return PackedLinear(weight, bias, torch.float32)(x)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_x, needs_weight, needs_bias = _get_required_grads(ctx)
        rows = grad_y.reshape(-1, len(weight))
        return (
            PackedLinear(weight.T, None, torch.float32)(grad_y) if needs_x else None,
            PackedLinear(x.reshape(len(rows), -1).T, None, torch.float32)(rows.T) if needs_weight else None,
            rows.sum(0) if needs_bias else None,
        )


class _WinogradConv2d(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return winograd_conv2d(x, weight, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_x, needs_weight, needs_bias = _get_required_grads(ctx)
        grad_y = to_channels_last(grad_y, x.dtype)
        return (
            winograd_conv2d(grad_y, weight, transposed=True) if needs_x else None,
            winograd_conv2d_backward_weight(x, grad_y) if needs_weight else None,
            grad_y.sum((0, 2, 3), dtype=torch.float32) if needs_bias else None,
        )


def _get_required_grads(ctx: Any) -> Iterator[bool]:
    """Like `ctx.needs_input_grad`, but false for an input that `backward(inputs=...)` excludes.

    torch has no public query for this. Adversarial updates exclude the weights, whose gradient has as many
    products as that of `x`, so `needs_input_grad` would double the cost of their backward pass.
    """
    for node, _ in [*ctx.next_functions, (None, 0)][:3]:
        try:
            yield node is not None and torch._C._will_engine_execute_node(node)  # type: ignore[attr-defined]
        except RuntimeError:  # raised for a leaf among the inputs of autograd.grad
            yield True
