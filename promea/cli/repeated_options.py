"""Merge or reject repeated options before parsing, because the parser keeps only the last occurrence."""

import dataclasses
import re
import typing
from collections.abc import Iterator, Sequence
from typing import Annotated, Literal

import tyro

from promea.errors import PromeaError

Arity = Literal["one", "many"]

_OPTION = re.compile(r"--|-[A-Za-z]")


def merge_repeated_options(command_type: type, arguments: Sequence[str]) -> list[str]:
    """Join the values of a repeated list option. Raise `PromeaError` for two values of a scalar option."""
    arities = dict(_find_arities(command_type))
    groups: list[list[str]] = []
    first_groups: dict[str, list[str]] = {}
    for group in _split_groups(arguments):
        name = group[0].partition("=")[0].replace("_", "-")
        first = first_groups.setdefault(name, group) if name in arities else group
        values = _get_values(group)
        if first is not group and arities[name] == "many":
            first += values
            continue
        first_values = _get_values(first)
        if values and first_values and values[0] != first_values[0]:
            raise PromeaError(f"{name} takes one value, but was given {first_values[0]!r} and {values[0]!r}")
        groups.append(group)
    return [argument for group in groups for argument in group]


def _find_arities(command_type: type) -> Iterator[tuple[str, Arity]]:
    """Flags without a value, and options that the parser itself appends to, may be repeated as they are."""
    hints = typing.get_type_hints(command_type, include_extras=True)
    for field in dataclasses.fields(command_type):
        hint = hints[field.name]
        value_type, *markers = typing.get_args(hint) if typing.get_origin(hint) is Annotated else [hint]
        if isinstance(value_type, type) and dataclasses.is_dataclass(value_type):
            yield from _find_arities(value_type)
        elif value_type is not bool and not any(
            marker is tyro.conf.UseAppendAction or marker is tyro.conf.Suppress for marker in markers
        ):
            name = next((marker.name for marker in markers if getattr(marker, "name", None)), field.name)
            variants = [value_type, *typing.get_args(value_type)]  # `tuple[int, ...] | None` is a list too
            is_list = any(typing.get_origin(variant) in (tuple, list) for variant in variants)
            yield f"--{name.replace('_', '-')}", "many" if is_list else "one"


def _split_groups(arguments: Sequence[str]) -> list[list[str]]:
    """Group each option with the arguments that follow it. Everything after `--` is positional."""
    groups: list[list[str]] = []
    for argument in arguments:
        if not groups or (groups[-1][0] != "--" and _OPTION.match(argument)):
            groups.append([])
        groups[-1].append(argument)
    return groups


def _get_values(group: Sequence[str]) -> list[str]:
    _, equals, attached_value = group[0].partition("=")
    return [attached_value, *group[1:]] if equals else list(group[1:])
