"""A backbone as data: its torch.nn layers and the order of their calls.

A saved model that has this opens without the class that built it, and without importing timm, which takes
longer than all the rest of a first prediction. A description can name only what is listed here, so it runs
no code of its own.
"""

import copy
import inspect
import json
import operator
import re
from collections.abc import Callable, Container
from typing import Any

import torch
from torch import fx, nn
from torch.nn import functional

from promea.models.graph_blocks import BlockSpan, Call, ValueReference, assemble_blocks
from promea.models.tracing import Trace, trace_backbone
from promea.runtime.pretrained import SkipInitialization

# Each keeps its arguments as attributes of the same names.
ALLOWED_LAYERS: dict[str, type[nn.Module]] = {
    kind.__name__: kind
    for kind in (
        *(
            nn.Conv2d,
            nn.Linear,
            nn.BatchNorm1d,
            nn.BatchNorm2d,
            nn.InstanceNorm2d,
            nn.GroupNorm,
            nn.LayerNorm,
        ),
        *(nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Mish, nn.Sigmoid, nn.Tanh),
        *(nn.Hardsigmoid, nn.Hardswish, nn.MaxPool2d, nn.AvgPool2d, nn.AdaptiveAvgPool2d),
        *(nn.AdaptiveMaxPool2d, nn.Dropout, nn.Dropout2d, nn.Flatten, nn.Identity),
    )
}
ALLOWED_FUNCTIONS: dict[str, Callable[..., Any]] = {
    f"{prefix}.{name}": getattr(home, name)
    for prefix, home, names in [
        ("operator", operator, "add sub mul truediv"),
        ("torch", torch, "cat flatten mean relu sigmoid"),
        ("functional", functional, "relu gelu silu max_pool2d avg_pool2d adaptive_avg_pool2d"),
    ]
    for name in names.split()
}
ALLOWED_METHODS = frozenset({"contiguous", "flatten", "mean", "relu", "reshape", "sigmoid", "size", "view"})
# torch.fx writes names into Python source, so they hold nothing but these characters.
_NAME_PATTERN = re.compile(r"[A-Za-z0-9]\w*", re.ASCII)


def serialize_graph(backbone: nn.Module, image_size: int) -> str | None:
    """JSON from which `build` makes a backbone with the same answers, or None if there is no such JSON."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        original = copy.deepcopy(backbone).cpu().to(memory_format=torch.contiguous_format).eval()
        if (trace := trace_backbone(original)) is None:
            return None
        try:
            description = json.dumps(_serialize_trace(trace), allow_nan=False)
            rebuilt = deserialize_graph(description).eval()
            rebuilt.load_state_dict(original.state_dict())
            # A trace can miss what a module does, such as a branch on the type of its input.
            images = torch.randn(2, 3, image_size, image_size)
            return description if torch.equal(rebuilt(images.clone()), original(images)) else None
        except (LookupError, TypeError, ValueError, RuntimeError):  # it uses what is not listed
            return None


def deserialize_graph(description: str) -> nn.Module:
    """The backbone, whose weights are left for the caller to load."""
    content = json.loads(description)
    with SkipInitialization():
        layers = {
            _check_path(path): ALLOWED_LAYERS[kind](**_decode_keywords(arguments))
            for path, (kind, arguments) in content["layers"].items()
        }
    allowed_names: dict[str, Container[str]] = {
        "call_module": layers,
        "call_function": ALLOWED_FUNCTIONS,
        "call_method": ALLOWED_METHODS,
    }
    calls: list[Call] = []
    for kind, name, arguments, keywords in content["calls"]:
        if name not in allowed_names.get(kind, ()):
            raise ValueError(f"its backbone calls {name!r}, which a saved model may not")
        target = ALLOWED_FUNCTIONS[name] if kind == "call_function" else name
        calls.append(
            Call(len(calls) + 1, kind, target, _decode_argument(list(arguments)), _decode_keywords(keywords))
        )
    spans = None  # earlier versions recorded no blocks
    if "blocks" in content:
        spans = [
            BlockSpan(_check_path(path), start, stop, tuple(inputs), output)
            for path, start, stop, inputs, output in content["blocks"]
        ]
    return assemble_blocks(layers, calls, content["output"]["result"], spans)


def _serialize_trace(trace: Trace) -> dict[str, Any]:
    images, *calls, output = trace.graph.nodes
    numbers = {node: number for number, node in enumerate([images, *calls])}
    names = {function: name for name, function in ALLOWED_FUNCTIONS.items()}

    def encode(value: Any) -> Any:
        return fx.map_arg(value, lambda node: {"result": numbers[node]})

    return {
        "layers": {
            path: _serialize_layer(layer)
            for path, layer in trace.targets.items()
            if isinstance(layer, nn.Module)
        },
        "calls": [[n.op, names.get(n.target, n.target), encode(n.args), encode(n.kwargs)] for n in calls],
        "output": encode(output.args[0]),
        "blocks": [
            [call.path, call.start, call.stop, [numbers[node] for node in call.inputs], numbers[call.output]]
            for call in trace.block_calls
            if all(map(_NAME_PATTERN.fullmatch, call.path.split(".")))
        ],
    }


def _serialize_layer(layer: nn.Module) -> tuple[str, dict[str, Any]]:
    """Defaults are left out, because another release of torch may lack some of the arguments."""
    arguments = {}
    for name, parameter in inspect.signature(ALLOWED_LAYERS[type(layer).__name__]).parameters.items():
        if hasattr(layer, name):
            value = layer.bias is not None if name == "bias" else getattr(layer, name)
            if value != parameter.default:
                arguments[name] = value
    return type(layer).__name__, arguments


def _decode_keywords(values: dict[str, Any]) -> dict[str, Any]:
    return {_check_name(name): _decode_argument(value) for name, value in values.items()}


def _decode_argument(value: Any) -> Any:
    if isinstance(value, dict):
        return ValueReference(operator.index(value["result"]))
    if isinstance(value, list):
        return tuple(map(_decode_argument, value))
    return _check_name(value) if isinstance(value, str) else value


def _check_path(path: str) -> str:
    return ".".join(map(_check_name, path.split(".")))


def _check_name(text: str) -> str:
    if not _NAME_PATTERN.fullmatch(text):
        raise ValueError(f"its backbone has the name {text!r}, which a saved model may not")
    return text
