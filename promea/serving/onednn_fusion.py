"""Fuse convolutions for a CPU as torch.compile's frozen graphs do, without half a minute of compilation.

Each convolution gets prepacked weights, and is fused with the residual sum and the ReLU that follow it.
Those that promea's int16 kernels support run on them.
"""

import operator

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from promea.ops.backbone import convolution
from promea.ops.backbone.linear import PackedConvolution, supports_convolution
from promea.ops.backbone.stem import is_stem_max_pool
from promea.serving.fusion import replace_node

onednn = torch.ops.mkldnn


class FusedConvolution(nn.Module):
    def __init__(
        self, layer: nn.Conv2d, input_shape: list[int], dtype: torch.dtype, relu: bool, has_kernels: bool
    ) -> None:
        super().__init__()
        self.geometry = (list(layer.padding), list(layer.stride), list(layer.dilation), layer.groups)
        self.dtype, self.relu = dtype, relu
        self.winograd_parameters, self.packed_convolution = None, None
        if has_kernels and convolution.supports_input(input_shape, layer.weight, *self.geometry):
            bias = None if layer.bias is None else layer.bias.detach()
            self.winograd_parameters = layer.weight.detach(), bias  # in float32
        if has_kernels and dtype == torch.float32 and supports_convolution(layer):
            self.packed_convolution = PackedConvolution(layer, "ReLU" if relu else None)
        else:
            self.weight = onednn._reorder_convolution_weight(
                layer.weight.to(dtype), *self.geometry, input_shape
            )
            self.bias = None if layer.bias is None else layer.bias.to(dtype)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if self.winograd_parameters and convolution.supports_input(x.shape, self.winograd_parameters[0]):
            return convolution.winograd_conv2d(
                x.to(self.dtype), *self.winograd_parameters, residual, relu=self.relu
            )
        if self.packed_convolution:
            return self.packed_convolution(x, residual)
        x = x.to(self.dtype, memory_format=torch.channels_last)
        operands = (self.weight, self.bias, *self.geometry)
        if residual is None:
            return onednn._convolution_pointwise(x, *operands, "relu" if self.relu else "none", [], "")
        residual = residual.contiguous(memory_format=torch.channels_last)
        activation = "relu" if self.relu else None
        return onednn._convolution_pointwise.binary(x, residual, *operands, "add", None, activation, [], None)


def apply_stride2_max_pool(x: Tensor) -> Tensor:
    """MaxPool2d(3, stride=2, padding=1) for non-negative maps of even size, without computing indices."""
    # Non-negative floats have the order of their bit patterns, and integers are compared without conversion.
    bits = x.view(torch.int16 if x.element_size() == 2 else torch.int32)
    for _ in range(2):
        even, odd = bits[:, :, ::2], bits[:, :, 1::2]
        bits = torch.maximum(even, odd)
        bits[:, :, 1:].clamp_min_(odd[:, :, :-1])
        bits = bits.transpose(2, 3)
    return bits.view(x.dtype)


def fuse_convolutions(
    backbone: nn.Module, batch_size: int, image_size: int, kernel_dtype: torch.dtype | None
) -> None:
    """Rewrite the graph in place, and pack the weights for inputs of this size."""
    # On other processors oneDNN is not reliably faster than torch's default.
    is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    if not (isinstance(backbone, fx.GraphModule) and is_x86 and torch.backends.mkldnn.is_available()):
        return
    graph = backbone.graph
    for node in list(graph.nodes):
        if type(_get_layer(backbone, node)) is nn.Identity:
            replace_node(node, node.all_input_nodes[0])
    _record_shapes(backbone, torch.zeros(1, 3, image_size, image_size))

    # In reverse, so that a sum is fused into the later of its two convolutions, when both operands exist.
    for node in reversed(list(graph.nodes)):
        layer = _get_layer(backbone, node)
        if type(layer) is nn.Conv2d and layer.padding_mode == "zeros" and not isinstance(layer.padding, str):
            _fuse_convolution(backbone, node, layer, batch_size, kernel_dtype)
    for node in graph.nodes:
        if _is_max_pool_after_relu(backbone, node):
            node.op, node.target = "call_function", apply_stride2_max_pool
    backbone.delete_all_unused_submodules()
    backbone.recompile()


def _record_shapes(backbone: fx.GraphModule, images: Tensor) -> None:
    # torch's ShapeProp would import sympy, which takes longer than all of this. `Interpreter.run` would
    # create tqdm's named semaphore, which a forked server process leaks.
    interpreter = fx.Interpreter(backbone)
    for node in backbone.graph.nodes:
        result = interpreter.env[node] = images if node.op == "placeholder" else interpreter.run_node(node)
        node.meta["tensor"] = (result.shape, result.dtype) if isinstance(result, Tensor) else None


def _fuse_convolution(
    backbone: fx.GraphModule,
    node: fx.Node,
    layer: nn.Conv2d,
    batch_size: int,
    kernel_dtype: torch.dtype | None,
) -> None:
    output_shape, dtype = node.meta["tensor"]
    if dtype == torch.bfloat16 and not onednn._is_mkldnn_bf16_supported():
        return  # torch emulates bf16 on this CPU, and oneDNN cannot pack such weights
    input_shape = [batch_size, *node.all_input_nodes[0].meta["tensor"][0][1:]]
    # A 1 x 1 map has an ambiguous memory format, on which the fused sum of torch 2.11 fails.
    sum_node = _get_only_user(node) if min(output_shape[2:]) > 1 else None
    if sum_node is not None and sum_node.target is operator.add and len(sum_node.all_input_nodes) == 2:
        (residual,) = (operand for operand in sum_node.all_input_nodes if operand is not node)
        if residual < node and residual.meta["tensor"] == node.meta["tensor"]:
            replace_node(sum_node, node)
            node.args = (*node.args, residual)
    user, has_relu = _get_only_user(node), False
    if user is not None and (type(_get_layer(backbone, user)) is nn.ReLU or user.target is functional.relu):
        replace_node(user, node)
        has_relu = True
    # A new name for each call, because a layer may be called twice.
    node.target = f"fused_{node.name}"
    backbone.add_submodule(
        node.target, FusedConvolution(layer, input_shape, dtype, has_relu, dtype == kernel_dtype)
    )


def _is_max_pool_after_relu(backbone: fx.GraphModule, node: fx.Node) -> bool:
    if not is_stem_max_pool(_get_layer(backbone, node)):
        return False
    input_node = node.all_input_nodes[0]
    fused = _get_layer(backbone, input_node)
    return (
        isinstance(fused, FusedConvolution)
        and fused.relu
        and len(input_node.users) == 1
        and all(length % 2 == 0 for length in input_node.meta["tensor"][0][2:])
    )


def _get_layer(backbone: fx.GraphModule, node: fx.Node) -> nn.Module | None:
    return backbone.get_submodule(str(node.target)) if node.op == "call_module" else None


def _get_only_user(node: fx.Node) -> fx.Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None
