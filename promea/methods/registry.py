"""Map `--method` to a subclass of `Method`. A built-in method is added to `METHODS`."""

import importlib
import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from promea.config.recipes import RECIPES
from promea.config.settings import parse_config
from promea.errors import PromeaError, format_names
from promea.methods.custom_method_loader import execute_method_file
from promea.methods.custom_method_loader import hash_method_sources as hash_method_sources

if TYPE_CHECKING:
    from promea.methods.base import Method

METHODS = {
    "erm": "promea.methods.erm:Erm",
    "ada": "promea.methods.comparison.ada:Ada",
    "augmix": "promea.methods.comparison.augmix:AugMix",
    "padain": "promea.methods.comparison.padain:PermutedAdaIn",
    "sagnet": "promea.methods.comparison.sagnet:SagNet",
    "mixstyle": "promea.methods.comparison.mixstyle:MixStyle",
    "l2d": "promea.methods.comparison.l2d:L2d",
    "fact": "promea.methods.comparison.fact:Fact",
    "acvc": "promea.methods.comparison.acvc:Acvc",
    "pro-randconv": "promea.methods.comparison.pro_randconv:ProRandConv",
    "mad": "promea.methods.comparison.mad:Mad",
    "cada": "promea.methods.comparison.cada:Cada",
    "unifreqsdg": "promea.methods.comparison.unifreqsdg:UniFreqSdg",
    "stydesty": "promea.methods.comparison.stydesty:StyDeSty",
    "promea": "promea.methods.promea:Promea",
    "promea-plus": "promea.methods.plus.method:PromeaPlus",
}
# Built without their authors' code or full paper.
APPROXIMATIONS = frozenset({"pro-randconv", "mad", "cada", "unifreqsdg"})
# These follow their authors' algorithm only under the paper recipes.
APPROXIMATIONS_OUTSIDE_PAPER_RECIPES = frozenset({"stydesty"})


def get_method_name(method: str) -> str:
    """Return the name that a run records. For a method file, that is its base name."""
    return Path(method).name if is_method_file(method) else method


def is_approximation(method: str, recipe: str | None = None) -> bool:
    """Without a `recipe`, return whether the method is an approximation under every recipe."""
    simplified_recipes = {name for name, create_recipe in RECIPES.items() if not create_recipe(1).match_paper}
    return method in APPROXIMATIONS or (
        method in APPROXIMATIONS_OUTSIDE_PAPER_RECIPES and recipe in simplified_recipes
    )


def format_method_label(method: str, recipe: str | None = None) -> str:
    """Return the display name."""
    return f"{method} (approximation)" if is_approximation(method, recipe) else get_method_name(method)


def parse_options(method: str, method_type: "type[Method[Any]]", values: Mapping[str, Any]) -> Any:
    """Return `method_type.options_type(**values)`. The error for a foreign option names its method."""
    for name in (name.replace("-", "_") for name in values):
        if not _has_option(method_type, name) and (
            owners := [other for other in METHODS if _has_option(load_method_type(other), name)]
        ):
            raise PromeaError(
                f"method={method!r} has no option {name!r}, which belongs to {format_names(owners)}: "
                f"give --method {owners[-1]}, or one of its own options "
                f"({format_names(method_type.options_type.__dataclass_fields__, 40) or 'it has none'})"
            )
    return parse_config(method_type.options_type, values, f"option of {method}")


def _has_option(method_type: "type[Method[Any]]", name: str) -> bool:
    return name in method_type.options_type.__dataclass_fields__


def is_method_file(method: str) -> bool:
    return method.endswith(".py")


def check_method(method: str) -> None:
    """Raise `PromeaError` for an unknown name or a missing file, without importing the method."""
    if is_method_file(method):
        if not Path(method).is_file():
            raise PromeaError(f"the method file {method!r} does not exist")
    elif method not in METHODS:
        labels = format_names(map(format_method_label, METHODS), len(METHODS))
        raise PromeaError(f"unknown method {method!r}; expected a .py file or one of: {labels}")


def load_method_type(method: str) -> "type[Method[Any]]":
    """Import a method of `METHODS`, or the one that a Python file defines."""
    check_method(method)
    if is_method_file(method):
        return _load_custom_method_type(Path(method))
    module, _, attribute = METHODS[method].partition(":")
    return getattr(importlib.import_module(module), attribute)


def _load_custom_method_type(path: Path) -> "type[Method[Any]]":
    from promea.methods.base import Method

    module = execute_method_file(path)
    method_types = [
        member
        for _, member in inspect.getmembers(module, inspect.isclass)
        if issubclass(member, Method) and member.__module__ == module.__name__
    ]
    if len(method_types) != 1:
        raise PromeaError(f"{str(path)!r} must define one subclass of Method, but has {len(method_types)}")
    return method_types[0]
