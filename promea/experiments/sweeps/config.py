"""The options of a sweep, apart from those of training. Imports no torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from promea.config.settings import Alignment
from promea.errors import format_names, require
from promea.experiments.sweeps.studies import STUDIES, ZERO_SHOT_METHOD, MethodVariant, StudyName
from promea.methods.registry import check_method, get_method_name

AXIS_FLAGS = {"method": "--methods", "source": "--sources", "seed": "--seeds"}


@dataclass(frozen=True, kw_only=True)
class SweepConfig:
    """Which runs to train, and how to score them."""

    study: StudyName | None = None
    """A predefined experiment: one of the paper's, or the ablation of promea-plus. --methods, --sources and
    --seeds restrict it."""
    methods: tuple[str, ...] = ()
    """Method names, .py files, or zero-shot-clip. Without a study, the default is erm and promea."""
    protocol: Literal["single-source", "leave-one-domain-out"] = "single-source"
    """Train on one domain and score the others, or train on all but one and score that one."""
    sources: tuple[str, ...] = ()
    """Under single-source, the domains to train on, one at a time. By default every domain."""
    targets: tuple[str, ...] = ()
    """Under leave-one-domain-out, the domains to leave out, one at a time. By default every domain."""
    seeds: tuple[int, ...] = ()
    """By default 0, and in a study 0 1 2."""
    grid: Mapping[str, Any] = field(default_factory=dict)
    """Lists of values, by the name of a setting or of a method's option. A mapping under a method's name
    is a grid for that method alone."""
    target_images: int | None = None
    """Score a fixed sample of this many images per domain. By default all images."""
    curves: bool = False
    """Record target accuracy during training, for display only."""
    alignment: Alignment | None = None
    """The mode of the printed scores, for models that have it. Every mode is stored. By default each
    model's default mode."""

    def __post_init__(self) -> None:
        count = self.target_images
        require(count is None or count >= 1, f"target_images must be 1 or more, not {count}")
        if self.protocol == "single-source":
            require(not self.targets, f"targets={self.targets} requires --protocol leave-one-domain-out")
        else:
            require(not self.sources, f"{self.protocol} chooses the sources: select its folds with --targets")
        method_grids = [grid for grid in self.grid.values() if isinstance(grid, Mapping)]
        for name, values in (item for grid in (self.get_grid(), *method_grids) for item in grid.items()):
            require(name not in AXIS_FLAGS, f"grid cannot vary {name}: use {AXIS_FLAGS.get(name)}")
            require(name not in ("options", "augmentation"), f"grid cannot vary {name}: name one of its keys")
            is_list = isinstance(values, list | tuple) and len(values) > 0
            require(is_list, f"grid needs a list of values for {name!r}, not {values!r}")

    def get_grid(self) -> dict[str, Any]:
        """Return the entries of `grid` that apply to every method."""
        return {name: values for name, values in self.grid.items() if not isinstance(values, Mapping)}

    def select_variants(self) -> list[MethodVariant]:
        """Return the study's variants of `methods`, or all its variants if `methods` is empty."""
        study, selected = STUDIES[self.study], []
        known = format_names(dict.fromkeys(variant.method for variant in study.variants))
        for method in dict.fromkeys(self.methods):
            if method != ZERO_SHOT_METHOD:
                check_method(method)
            variants = [variant for variant in study.variants if variant.method == method]
            message = f"study {self.study!r} has no method {method!r}; expected one of {known}"
            require(bool(variants) or study.allows_other_methods, message)
            selected += variants or [MethodVariant(method)]
        selected = selected or list(study.variants)
        grids = {get_method_name(key): grid for key, grid in self.grid.items() if isinstance(grid, Mapping)}
        methods = dict.fromkeys(get_method_name(variant.method) for variant in selected)
        for name in grids:
            require(
                name in methods, f"grid has a table for {name!r}; the methods are {format_names(methods)}"
            )
        return [replace(variant, grid=grids.get(get_method_name(variant.method), {})) for variant in selected]


@dataclass(frozen=True, kw_only=True)
class LaunchConfig:
    """Where the runs execute."""

    launcher: Literal["local", "slurm", "submitit-local", "ray"] = "local"
    """This machine, a Slurm array, submitit's local executor to test that, or a running Ray cluster."""
    resources: Mapping[str, Any] = field(default_factory=dict)
    """The resources that each run requests from Slurm or Ray."""
    workers: int | None = None
    """The number of concurrent runs. On this machine by default one per visible GPU, or else one per core."""
    dry_run: bool = False
    """List the unfinished runs, and train nothing."""

    def __post_init__(self) -> None:
        require(self.workers is None or self.workers >= 1, f"workers must be 1 or more, not {self.workers}")
        message = f"resources={dict(self.resources)} requires --launcher slurm or ray, not local"
        require(self.launcher != "local" or not self.resources, message)
