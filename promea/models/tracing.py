"""Trace a backbone without modifying global state.

`torch.fx.symbolic_trace` replaces `nn.Module.__call__` while it runs, which breaks modules on other threads.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.nn.modules import module as module_globals

# Raised by a `forward` that uses a proxy as a real tensor, in a branch, a loop or a library call.
_UNTRACEABLE_ERRORS = (ValueError, TypeError, RuntimeError, AssertionError, AttributeError, LookupError)


class BlockCall(NamedTuple):
    """One call of a module that was traced through, with tensors as its arguments and result."""

    path: str
    start: int
    stop: int
    """The call added the nodes with indices in `range(start, stop)`."""
    inputs: list[fx.Node]
    output: fx.Node


class Trace(NamedTuple):
    graph: fx.Graph
    targets: dict[str, nn.Module | Tensor]
    """The targets of the graph's `call_module` and `get_attr` nodes, by name."""
    block_calls: list[BlockCall]


def trace_backbone(backbone: nn.Module) -> Trace | None:
    """Return None if `backbone` has hooks or cannot be traced. No other thread may use it meanwhile."""
    if has_forward_hooks(backbone):
        return None
    tracer = _Tracer(fx.Graph())
    modules = {path: module for path, module in backbone.named_modules() if path}
    instance_forwards = {module: vars(module).get("forward") for module in modules.values()}
    for path, module in modules.items():
        is_layer = type(module).__module__.startswith("torch.nn") and not isinstance(module, nn.Sequential)
        call, target = (tracer.call_layer, module) if is_layer else (tracer.call_block, module.forward)
        vars(module)["forward"] = partial(call, path, target)
    try:
        with torch.no_grad():
            output = backbone.forward(tracer.proxy(tracer.graph.placeholder("images")))
            tracer.graph.output(tracer.create_arg(output))
    except _UNTRACEABLE_ERRORS:
        return None
    finally:
        for module, instance_forward in instance_forwards.items():
            del vars(module)["forward"]
            if instance_forward is not None:
                vars(module)["forward"] = instance_forward
    return Trace(tracer.graph, tracer.targets, tracer.block_calls)


def has_forward_hooks(root: nn.Module) -> bool:
    return bool(module_globals._global_forward_hooks or module_globals._global_forward_pre_hooks) or any(
        module._forward_hooks or module._forward_pre_hooks for module in root.modules()
    )


class _Tracer(fx.proxy.GraphAppendingTracer):
    def __init__(self, graph: fx.Graph) -> None:
        super().__init__(graph)
        self.targets: dict[str, nn.Module | Tensor] = {}
        self.block_calls: list[BlockCall] = []

    def create_arg(self, a: Any) -> Any:
        if not isinstance(a, Tensor):
            return super().create_arg(a)
        name = f"_constant_{len(self.targets)}"
        self.targets[name] = a
        return self.create_node("get_attr", name, (), {})

    def call_layer(self, path: str, layer: nn.Module, /, *args: Any, **kwargs: Any) -> fx.Proxy:
        self.targets[path] = layer
        return self.create_proxy("call_module", path, args, kwargs)

    def call_block(self, path: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        start = len(self.graph.nodes)
        output = forward(*args, **kwargs)
        if isinstance(output, fx.Proxy):
            inputs = [value.node for value in (*args, *kwargs.values()) if isinstance(value, fx.Proxy)]
            self.block_calls.append(BlockCall(path, start, len(self.graph.nodes), inputs, output.node))
        return output
