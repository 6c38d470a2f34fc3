"""Parse command dataclasses, NAME=VALUE pairs and config files."""

import json
import tomllib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import tyro

from promea.cli import COMMANDS
from promea.cli.repeated_options import merge_repeated_options
from promea.errors import PromeaError, require

RunArgument = Annotated[Path, tyro.conf.Positional, tyro.conf.arg(metavar="RUN", help="A run directory.")]
DataArgument = Annotated[
    Path,
    tyro.conf.Positional,
    tyro.conf.arg(metavar="DATA", help="A directory of classes or of domains, or a table of images."),
]
# One value per occurrence, so that a positional argument may follow it.
SourceOption = Annotated[
    tyro.conf.UseAppendAction[tuple[str, ...]],
    tyro.conf.arg(
        metavar="NAME", help="The training domain; repeat it for several. Required if DATA has more than one."
    ),
]
NameValuePairs = Annotated[tuple[str, ...], tyro.conf.arg(metavar="NAME=VALUE ...")]


def parse_command[T](command_type: type[T], name: str, arguments: Sequence[str]) -> T:
    return tyro.cli(
        command_type,
        prog=f"promea {name}",
        description=COMMANDS[name][1],
        args=merge_repeated_options(command_type, arguments),
        config=(tyro.conf.OmitArgPrefixes, tyro.conf.FlagCreatePairsOff, tyro.conf.DisallowNone),
    )


def parse_pairs(pairs: Sequence[str]) -> dict[str, Any]:
    """Parse NAME=VALUE pairs. A value is JSON or a float if it parses as one, and otherwise a string."""
    return _collect_values((name, _parse_value(text)) for name, text in _split_pairs(pairs))


def parse_list_pairs(pairs: Sequence[str]) -> dict[str, list[Any]]:
    """Parse NAME=V1,V2 pairs. The values of a repeated name are concatenated."""
    lists: dict[str, list[Any]] = {}
    for name, text in _split_pairs(pairs):
        # Try one JSON list first, so that a value can itself be a list or contain a comma.
        if not isinstance(values := _parse_value(f"[{text}]"), list):
            values = map(_parse_value, text.split(","))
        lists.setdefault(name, []).extend(values)
    return lists


def _collect_values(items: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Raise `PromeaError` if a name has two values. Hyphens and underscores in names are equivalent."""
    values: dict[str, Any] = {}
    first_values: dict[str, Any] = {}
    for name, value in items:
        first_value = first_values.setdefault(name.replace("-", "_"), value)
        if first_value is not value and first_value != value:
            raise PromeaError(f"{name} takes one value, but was given {first_value!r} and {value!r}")
        values[name] = value
    return values


def _split_pairs(pairs: Sequence[str]) -> Iterator[tuple[str, str]]:
    for pair in pairs:
        name, equals, text = pair.partition("=")
        require(bool(equals), f"expected NAME=VALUE, but got {pair!r}")
        yield name, text


def _parse_value(text: str) -> Any:
    for parse in (json.loads, float):
        with suppress(ValueError):
            return parse(text)
    return text


def get_provided_options(options: object, arguments: Sequence[str]) -> dict[str, Any]:
    """Return the fields of the parsed dataclass `options` whose flag is in `arguments`."""
    flags = {argument.partition("=")[0].replace("_", "-") for argument in arguments}
    return {name: value for name, value in vars(options).items() if f"--{name.replace('_', '-')}" in flags}


def read_config(path: Path) -> dict[str, Any]:
    """Read settings from a TOML file. A relative path is resolved against the file if it exists there."""
    try:
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise PromeaError(f"{str(path)!r} is not a TOML file in UTF-8: {error}") from error
    values = {
        name.replace("-", "_"): _collect_values(value.items()) if isinstance(value, dict) else value
        for name, value in _collect_values(values.items()).items()
    }
    model_settings = ("weights", "clip", "clip_weights", "language_model")
    for name in ("class_map", "image_root", "prepared_styles", "init_from", *model_settings):
        if isinstance(values.get(name), str) and (path.parent / values[name]).exists():
            values[name] = str(path.parent / values[name])
    return values
