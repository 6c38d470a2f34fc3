"""FX graphs that access a backbone's intermediate outputs, so that the saved backbone stays unmodified.

The graphs share the backbone's layers. Plain objects hold them, because as submodules of a method they
would register every parameter twice.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, fx, nn

from promea.errors import PromeaError, get_first_line
from promea.models.network import Network
from promea.models.stages import find_stage

OutputHook = Callable[[int, Tensor], Tensor]


class StageInfo(NamedTuple):
    module_path: str
    num_channels: int
    map_size: int
    flop_fraction: float
    """The fraction of the backbone's multiplications that precede the stage's output."""


class SplitBackbone(NamedTuple):
    trunk: nn.Module
    """Maps inputs to a stage's feature maps."""
    tail: nn.Module
    """Maps those feature maps to pooled features."""


def measure_stage(backbone: nn.Module, number: int, image_size: int) -> StageInfo:
    """Run one forward pass, and raise `PromeaError` unless stage `number` outputs one square feature map."""
    path, num_channels = find_stage(backbone, number)
    flops: list[int] = []
    stage_outputs: list[tuple[torch.Size, int]] = []

    def record_output(name: str, layer: nn.Module, inputs: Any, output: Tensor) -> None:
        if isinstance(layer, nn.Conv2d | nn.Linear):
            flops.append(layer.weight[0].numel() * output.numel())
        if name == path:
            stage_outputs.append((output.shape, sum(flops)))

    hooks = [m.register_forward_hook(partial(record_output, name)) for name, m in backbone.named_modules()]
    with torch.no_grad():
        backbone.eval()(next(backbone.parameters()).new_zeros(1, 3, image_size, image_size))
    backbone.train()
    for hook in hooks:
        hook.remove()
    map_size = stage_outputs[0][0][-1] if stage_outputs else 0
    if [shape for shape, _ in stage_outputs] != [(1, num_channels, map_size, map_size)]:
        raise _create_backbone_error(backbone, f"stage {number} does not output one NCHW feature map")
    return StageInfo(path, num_channels, map_size, stage_outputs[0][1] / sum(flops))


class HookedNetwork:
    """A network in which `hook(index, output)` replaces the output of the backbone's `layer_paths[index]`."""

    def __init__(self, network: Network, layer_paths: list[str]) -> None:
        root, graph, layer_indices = _trace_modules(network.backbone, layer_paths)
        with graph.inserting_after(next(iter(graph.nodes))):
            hook = graph.placeholder("hook")
        for node, index in layer_indices.items():
            users = list(node.users)
            with graph.inserting_after(node):
                replacement = graph.call_function(_call_hook, (hook, index, node))
            for user in users:
                user.replace_input_with(node, replacement)
        self.network, self.graph = network, fx.GraphModule(root, graph)

    def compute_logits(self, inputs: Tensor, hook: OutputHook) -> Tensor:
        return self.network.compute_logits(self.graph(inputs, hook).float())


def split_backbone(backbone: nn.Module, layer_path: str) -> SplitBackbone:
    """Split `backbone` at the output of the module `layer_path`."""
    root, graph, (split_node,) = _trace_modules(backbone, [layer_path])
    trunk, tail = fx.Graph(), fx.Graph()
    subgraph = trunk
    copies: dict[fx.Node, fx.Node] = {}
    for node in graph.nodes:
        if not all(input_node in copies for input_node in node.all_input_nodes):
            raise _create_backbone_error(backbone, f"a skip connection bypasses {layer_path}")
        copies[node] = subgraph.node_copy(node, copies.__getitem__)
        if node is split_node:
            trunk.output(copies[node])
            subgraph, copies = tail, {node: tail.placeholder("maps")}
    return SplitBackbone(fx.GraphModule(root, trunk), fx.GraphModule(root, tail))


def _trace_modules(backbone: nn.Module, paths: list[str]) -> tuple[nn.Module, fx.Graph, dict[fx.Node, int]]:
    """Trace into the ancestors of `paths` only, so that the other modules need not be traceable.

    `fx.Tracer.trace` would patch `nn.Module` for all threads, and `models.tracing` freezes the parameters and
    training flags of custom layers. So this runs shallow copies of the modules, which record their calls.
    """
    # The wrapper's prefix is part of the keys in SagNet's checkpoints.
    root, paths = nn.Sequential(backbone), [f"0.{path}" for path in paths]
    tracer = fx.Tracer()
    tracer.root, tracer.graph, tracer.tensor_attrs = root, fx.Graph(), {}

    class ParameterProxies(dict):
        def __getitem__(self, name: str) -> Any:
            parameter = super().__getitem__(name)
            return None if parameter is None else tracer.proxy(cast(fx.Node, tracer.create_arg(parameter)))

    def record_call(name: str, /, *args: Any, **kwargs: Any) -> fx.Proxy:
        return tracer.create_proxy("call_module", name, args, kwargs)

    try:
        copies: dict[Any, nn.Module] = {module: copy.copy(module) for module in root.modules()}
        for name, module in root.named_modules():
            state = vars(copies[module])
            state["_modules"] = {key: copies.get(child) for key, child in module._modules.items()}
            state["_parameters"] = ParameterProxies(module._parameters)
            if not any(path.startswith(f"{name}.") for path in paths):
                state["_call_impl"] = partial(record_call, name)
        tracer.graph.output(tracer.create_arg(copies[backbone](tracer.proxy(tracer.graph.placeholder("x")))))
    except Exception as error:  # a forward method that cannot take proxies may raise any exception
        raise _create_backbone_error(backbone, get_first_line(error)) from error
    calls = tracer.graph.find_nodes(op="call_module")
    return root, tracer.graph, {node: paths.index(node.target) for node in calls if node.target in paths}


def _call_hook(hook: OutputHook, index: int, output: Tensor) -> Tensor:
    return hook(index, output)


def _create_backbone_error(backbone: nn.Module, cause: str) -> PromeaError:
    return PromeaError(
        f"this method cannot access the intermediate outputs of {type(backbone).__name__} ({cause}): "
        "choose another --backbone, such as a ResNet"
    )
