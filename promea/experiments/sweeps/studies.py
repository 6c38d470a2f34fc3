"""The predefined studies, and the method variants that they train."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from promea.methods.registry import METHODS

BASELINE_METHOD = "erm"
PLUS_METHOD = "promea-plus"
ZERO_SHOT_METHOD = "zero-shot-clip"
"""Scored like a method, but never trained."""

StudyName = Literal["comparison", "loss-ablation", "alignment", "sensitivity", "stability", "ingredients"]


@dataclass(frozen=True)
class MethodVariant:
    """A method with fixed values for some of its options. It runs for every source and seed."""

    method: str
    options: Mapping[str, Any] = field(default_factory=dict)
    styles: tuple[str, ...] = ()
    """Style words that replace the sweep's."""
    recipe_defaults: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """By recipe, the options that apply unless `options` or the user sets them."""
    grid: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    """Axes that are added to the sweep's grid, or replace its axes of the same name."""


@dataclass(frozen=True)
class Study:
    variants: Sequence[MethodVariant]
    seeds: Sequence[int] = (0, 1, 2)
    curves: bool = False
    allows_other_methods: bool = False


LOSS_ABLATION = {
    "expanded images only": MethodVariant("promea", {"beta": 0.0, "diversity": 0.0}),
    "mixed images only": MethodVariant("promea", {"alpha": 0.0, "diversity": 0.0}),
    "expanded and mixed images": MethodVariant("promea", {"diversity": 0.0}),
    "both, and the diversity loss": MethodVariant("promea"),
}
_CONTROL_STYLES = ("statue", "mosaic", "embroidery", "origami", "toy", "hologram", "map", "neon")
INGREDIENTS = {
    PLUS_METHOD: MethodVariant(PLUS_METHOD),
    "erm with the same head start and pull": MethodVariant(PLUS_METHOD, {"styles": 0.0, "renderings": 0.0}),
    # The remaining stylization takes both fractions, so that the number of restyled views is unchanged.
    "without renderings": MethodVariant(PLUS_METHOD, {"styles": 0.75, "renderings": 0.0}),
    "without prompt styles": MethodVariant(PLUS_METHOD, {"styles": 0.0, "renderings": 0.75}),
    "without the head start": MethodVariant(PLUS_METHOD, {"head": "random"}),
    "without the anchor": MethodVariant(PLUS_METHOD, {"anchor": 0.0}),
    "without the pull": MethodVariant(PLUS_METHOD, {"pull": 0.0}),
    "without doodles": MethodVariant(PLUS_METHOD, {"doodles": 0.0}),
    "control: random vectors for prompts": MethodVariant(PLUS_METHOD, {"prompts": "random"}),
    "control: no word for a photo, painting, cartoon or sketch": MethodVariant(
        PLUS_METHOD, {"template": "an image of a"}, _CONTROL_STYLES
    ),
}
_SENSITIVITY_GRID = {
    "alpha": (0.1, 0.6),
    "beta": (0.2, 0.8),
    "diversity": (0.001, 0.1),
    "warm_up": (0.1, 0.6),
}
# The paper varies one value at a time around a warm-up of 10 epochs, whereas its main results use 25.
SENSITIVITY = [
    MethodVariant("promea", options, recipe_defaults={"paper": {"warm_up": 10 / 75}})
    for options in ({}, *({name: value} for name, values in _SENSITIVITY_GRID.items() for value in values))
]
_ERM, _PROMEA = MethodVariant(BASELINE_METHOD), MethodVariant("promea")
_COMPARISON = [MethodVariant(method) for method in (*METHODS, ZERO_SHOT_METHOD) if method != PLUS_METHOD]
STUDIES: dict[StudyName | None, Study] = {
    None: Study([_ERM, _PROMEA], seeds=(0,), allows_other_methods=True),
    "comparison": Study(_COMPARISON, allows_other_methods=True),
    "loss-ablation": Study([_ERM, *LOSS_ABLATION.values()]),
    # Every run is scored in every alignment mode, so this study needs no additional runs.
    "alignment": Study([_ERM, _PROMEA]),
    "sensitivity": Study([_ERM, *SENSITIVITY]),
    "stability": Study([_ERM, MethodVariant("l2d"), _PROMEA], curves=True, allows_other_methods=True),
    "ingredients": Study([_ERM, *INGREDIENTS.values()]),
}
