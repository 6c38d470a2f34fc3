"""Rewrite a trained backbone so that it only serves, and faster."""

import torch
from torch import fx, nn
from torch.nn.utils import fuse_conv_bn_eval

from promea.models.tracing import trace_backbone


def fuse_conv_bn(backbone: nn.Module) -> nn.Module:
    """Fold BatchNorm into convolutions, if the backbone can be traced. The backbone is changed in place."""
    if trace := trace_backbone(backbone.eval()):
        graph, targets, _ = trace
        for node in list(graph.nodes):
            _fuse_batch_norm_node(node, targets)
        backbone = fx.GraphModule(targets, graph).eval()
    return backbone.to(memory_format=torch.channels_last)


def _fuse_batch_norm_node(node: fx.Node, targets: dict[str, nn.Module | torch.Tensor]) -> None:
    norm = targets[str(node.target)] if node.op == "call_module" else None
    if type(norm) is not nn.BatchNorm2d or norm.running_mean is None:
        return
    (previous,) = node.all_input_nodes
    convolution = targets[str(previous.target)] if previous.op == "call_module" else None
    if type(convolution) is nn.Conv2d and len(previous.users) == 1:
        # A new name for each use, because one convolution may be called before several BatchNorms.
        previous.target = f"folded_{previous.name}"
        targets[previous.target] = fuse_conv_bn_eval(convolution, norm)
        node.replace_all_uses_with(previous)
        node.graph.erase_node(node)


def cast_weights(backbone: nn.Module, dtype: torch.dtype) -> None:
    """Cast once what autocast would cast at every call."""
    for layer in backbone.modules():
        if type(layer) in (nn.Conv2d, nn.Linear):
            layer.to(dtype)
