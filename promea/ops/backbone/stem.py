"""The BatchNorm and max pooling of a ResNet stem in training, with one pass over its feature map each way.

BatchNorm and the ReLU after it are monotonic in each channel, so the pooling can run first.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from promea.ops.backbone import convolution
from promea.ops.backbone.extension import allocate_channels_last, get_kernels, to_channels_last


class _BatchNormMaxPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, norm: Any) -> Tensor:
        batch_size, channels, height, width = x.shape
        shape, pixel_count = (batch_size, channels, height // 2, width // 2), x.numel() // channels
        pooled, taps = allocate_channels_last(shape, x.dtype), allocate_channels_last(shape, torch.uint8)
        sums = weight.new_empty(batch_size, 2, channels)
        addresses = map(Tensor.data_ptr, (x, taps, weight, pooled, sums))
        get_kernels(x.dtype).batch_norm_max_pool(x.shape, *addresses, torch.get_num_threads())

        first_moment, second_moment = sums.double().sum(0) / pixel_count
        mean, variance = first_moment.float(), (second_moment - first_moment.square()).clamp_min(0).float()
        norm.running_mean.lerp_(mean, norm.momentum)
        norm.running_var.lerp_(variance * (pixel_count / (pixel_count - 1)), norm.momentum)
        norm.num_batches_tracked += 1
        ctx.eps = norm.eps
        ctx.save_for_backward(x, taps, pooled, weight, mean, variance)
        return torch.batch_norm(pooled, weight, bias, mean, variance, False, 0, norm.eps, False)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        x, taps, pooled, weight, mean, variance = ctx.saved_tensors
        grad_pooled, grad_weight, grad_bias = torch.ops.aten.native_batch_norm_backward(
            to_channels_last(grad_y, x.dtype),
            pooled,
            weight,
            mean,
            variance,
            None,
            None,
            False,
            ctx.eps,
            [True] * 3,
        )
        # The gradient through the mean and the variance is an affine function of each pixel.
        inverse_std = (variance + ctx.eps).rsqrt()
        factor = -weight * inverse_std / (x.numel() // len(weight))
        slope = factor * inverse_std * grad_weight
        affine_coefficients = torch.stack([slope, factor * grad_bias - slope * mean])
        grad_x = torch.empty_like(x)
        operands = x, taps, to_channels_last(grad_pooled, x.dtype), affine_coefficients, grad_x
        get_kernels(x.dtype).batch_norm_max_pool_backward(
            x.shape, *map(Tensor.data_ptr, operands), torch.get_num_threads()
        )
        return grad_x, grad_weight, grad_bias, None


@contextmanager
def fuse_resnet_stems(model: nn.Module, dtype: torch.dtype) -> Iterator[None]:
    """Within the context, `bn1` of each timm ResNet in `model` also pools inputs of `dtype`."""
    resnets: list[Any] = [module for module in model.modules() if _has_fusable_stem(module)]
    for resnet in resnets:
        resnet.bn1.forward = partial(_batch_norm_max_pool, resnet.bn1, resnet.maxpool, dtype)
        resnet.maxpool.forward = lambda x: x
    try:
        yield
    finally:
        for resnet in resnets:
            del resnet.bn1.forward, resnet.maxpool.forward


def is_stem_max_pool(layer: object) -> bool:
    if type(layer) is not nn.MaxPool2d or layer.return_indices or layer.ceil_mode:
        return False
    return (layer.kernel_size, layer.stride, layer.padding, layer.dilation) == (3, 2, 1, 1)


def _has_fusable_stem(module: Any) -> bool:
    # Compared by name, so that a custom backbone does not import timm.
    if (type(module).__module__, type(module).__name__) != ("timm.models.resnet", "ResNet"):
        return False
    norm = module.bn1
    return (
        (type(norm), type(module.act1)) == (nn.BatchNorm2d, nn.ReLU)
        and is_stem_max_pool(module.maxpool)
        and bool(norm.training and norm.affine and norm.track_running_stats and norm.momentum)
        and norm.num_features % convolution.CHANNEL_BLOCK == 0
    )


def _batch_norm_max_pool(norm: nn.BatchNorm2d, pool: nn.MaxPool2d, dtype: torch.dtype, x: Tensor) -> Tensor:
    is_supported = x.is_cpu and (x.dtype, norm.weight.dtype) == (dtype, torch.float32)
    if is_supported and norm.training and norm.track_running_stats and x.shape[2] % 2 == x.shape[3] % 2 == 0:
        return _BatchNormMaxPool.apply(to_channels_last(x, dtype), norm.weight, norm.bias, norm)
    return nn.MaxPool2d.forward(pool, nn.BatchNorm2d.forward(norm, x))
