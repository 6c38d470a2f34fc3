"""Rebuild a backbone's blocks from its flat list of calls, so that hooks on the blocks fire.

Values are numbered: 0 is the input, and each call's result has the call's number.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

from torch import Tensor, nn

from promea.errors import PromeaError


@dataclass(frozen=True)
class ValueReference:
    number: int


class Call(NamedTuple):
    number: int
    kind: str
    """call_module, call_function or call_method."""
    target: Any
    """A module's path, a function, or a method's name."""
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]


class BlockSpan(NamedTuple):
    """The block at `path` makes the calls from number `start` up to `stop`."""

    path: str
    start: int
    stop: int
    inputs: tuple[int, ...]
    output: int


class LayerContainer(nn.Module):
    """Holds layers under their original names, and can be indexed as an `nn.Sequential`."""

    def __getitem__(self, index: int) -> nn.Module:
        names = list(self._modules)
        return self.get_submodule(str(index) if str(index) in names else names[index])


class InlinedBlock(LayerContainer):
    """A block whose calls its parent makes."""

    def _reject_hook(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise PromeaError(
            "a hook on this module would never fire, because the saved model calls its layers directly: "
            "register it on one of them, or on the enclosing block"
        )

    register_forward_hook = register_forward_pre_hook = _reject_hook
    register_backward_hook = register_full_backward_hook = register_full_backward_pre_hook = _reject_hook


class Block(LayerContainer):
    def __init__(self, span: BlockSpan) -> None:
        super().__init__()
        self._input_numbers, self._output_number = span.inputs, span.output
        self._calls: tuple[Call, ...] = ()

    def forward(self, *inputs: Tensor) -> Tensor:
        values = dict(zip(self._input_numbers, inputs, strict=True))
        for number, kind, target, arguments, keywords in self._calls:
            arguments = _resolve_references(arguments, values)
            if kind == "call_method":
                function, arguments = getattr(arguments[0], target), arguments[1:]
            else:
                function = self.get_submodule(target) if kind == "call_module" else target
            values[number] = function(
                *arguments, **{name: _resolve_references(x, values) for name, x in keywords.items()}
            )
        return values[self._output_number]


def assemble_blocks(
    layers: dict[str, nn.Module], calls: list[Call], output: int, spans: Sequence[BlockSpan] | None
) -> Block:
    """Return the backbone. Without `spans`, blocks are inferred where their limits are unambiguous."""
    if not all(0 <= number < call.number for call in calls for number in _find_references(call)):
        raise ValueError("its backbone uses a result before computing it")
    spans = list(_infer_spans(calls)) if spans is None else spans
    call_counts = Counter(span.path for span in spans)
    root = Block(BlockSpan("", 1, len(calls) + 1, (0,), output))
    modules, positions = dict(layers), {}
    for call in reversed(calls):
        if call.kind == "call_module":
            positions[call.target] = call.number
    # Inner blocks first: each replaces its calls in the list by one call of itself.
    for span in sorted(spans, key=lambda span: -span.path.count(".")):
        inside = [call for call in calls if span.start <= call.number < span.stop]
        outside = [call for call in calls if not span.start <= call.number < span.stop]
        if call_counts[span.path] == 1 and _is_self_contained(span, inside, outside, output):
            block = modules[span.path] = Block(span)
            block._calls = tuple(
                call._replace(target=call.target.removeprefix(f"{span.path}."))
                if call.kind == "call_module"
                else call
                for call in inside
            )
            positions[span.path] = span.start
            block_call = Call(
                span.output, "call_module", span.path, tuple(map(ValueReference, span.inputs)), {}
            )
            calls = sorted([*outside, block_call], key=lambda call: call.number)
    root._calls = tuple(calls)

    for path in sorted(modules, key=lambda path: (positions[path], path.count("."))):
        *parent_names, name = path.split(".")
        parent: nn.Module = root
        for parent_name in parent_names:
            if parent_name not in parent._modules:
                parent.add_module(parent_name, InlinedBlock())
            parent = parent.get_submodule(parent_name)
        parent.add_module(name, modules[path])
    return root


def _is_self_contained(span: BlockSpan, inside: list[Call], outside: list[Call], model_output: int) -> bool:
    """Whether the block alone calls its layers, and exchanges only its inputs and output with the rest."""
    numbers = {call.number for call in inside}
    used_outside = {model_output, *(number for call in outside for number in _find_references(call))}
    return (
        span.output in numbers
        and used_outside & numbers <= {span.output}
        and all(set(_find_references(call)) <= {*numbers, *span.inputs} for call in inside)
        and all(_is_layer_call_under(call, span.path) for call in inside if call.kind == "call_module")
        and not any(_is_layer_call_under(call, span.path) for call in outside)
    )


def _infer_spans(calls: list[Call]) -> Iterator[BlockSpan]:
    """A function call just before or after a block's layers may or may not belong to it."""
    layer_paths = [call.target.split(".") for call in calls if call.kind == "call_module"]
    for path in dict.fromkeys(".".join(names[:end]) for names in layer_paths for end in range(1, len(names))):
        numbers = [call.number for call in calls if _is_layer_call_under(call, path)]
        start, stop = numbers[0], numbers[-1] + 1
        if all(call.kind == "call_module" for call in calls if call.number in (start - 1, stop)):
            references = (number for call in calls[start - 1 : stop - 1] for number in _find_references(call))
            inputs = tuple(dict.fromkeys(number for number in references if number < start))
            yield BlockSpan(path, start, stop, inputs, stop - 1)


def _is_layer_call_under(call: Call, path: str) -> bool:
    return call.kind == "call_module" and call.target.startswith(f"{path}.")


def _find_references(call: Call) -> Iterator[int]:
    pending = [*call.arguments, *call.keywords.values()]
    for value in pending:
        if isinstance(value, ValueReference):
            yield value.number
        elif isinstance(value, tuple):
            pending += value


def _resolve_references(value: Any, values: dict[int, Any]) -> Any:
    if isinstance(value, ValueReference):
        return values[value.number]
    return tuple(_resolve_references(item, values) for item in value) if isinstance(value, tuple) else value
