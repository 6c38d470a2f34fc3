"""Expand method variants, a grid, sources and seeds into runs."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, Self

import msgspec

from promea.config.recipes import AUTO_BACKBONE
from promea.config.settings import DEFAULT_TABLE_CONFIG, SourceConfig, TrainConfig, parse_config
from promea.data.augmentation import Augmentation
from promea.data.domain import join_domain_names
from promea.data.layouts.detection import MultiDomainDataset
from promea.data.source_domain import SourceFiles, find_source
from promea.engine.resolved_config import resolve_config
from promea.engine.run_identity import FILE_SETTINGS
from promea.errors import format_names, require
from promea.experiments.sweeps.config import SweepConfig
from promea.experiments.sweeps.input_files import SweepDataset, hash_file_stats, make_absolute
from promea.experiments.sweeps.results import PROMPT_SETTINGS, RunResult
from promea.experiments.sweeps.studies import ZERO_SHOT_METHOD, MethodVariant
from promea.formats.run import RunIdentity
from promea.methods.base import NoOptions
from promea.methods.registry import get_method_name, hash_method_sources, is_method_file, load_method_type
from promea.prompts.preparation import PromptOptions
from promea.utils.storage import hash_json, hash_path

DATA_SETTINGS = ("source", "class_map", *vars(DEFAULT_TABLE_CONFIG), "skip_bad_files")
CLIP_SETTINGS = ("clip", "clip_weights")
STORED_HASH_LENGTH = len("sha256:") + 32


@dataclass(frozen=True)
class PlannedRun:
    identity: RunIdentity | None
    """None for zero-shot CLIP, which trains no model."""
    description: RunResult
    """The run's result without scores."""
    settings: TrainConfig
    data: Path
    files: Mapping[str, Path]
    """The absolute path of each file or directory that a setting names, by the name of the setting."""
    input_fingerprint: str
    """`_hash_inputs` at the time of planning."""
    pixel_bytes: int

    def compute_hash(self) -> str:
        """Combine the hash of the identity with the precision and the images that are scored."""
        result, model = self.description, self.description.settings
        if identity := self.identity:  # the two timm names of an OpenAI CLIP backbone give the same model
            settings = msgspec.structs.replace(identity.settings, backbone=identity.recipe.backbone)
            model = {"id": msgspec.structs.replace(identity, settings=settings).compute_hash()}
        return hash_json([model, result.source, result.precision, result.fingerprints, result.target_images])

    def with_absolute_paths(self) -> Self:
        """Return a copy that does not depend on the working directory."""
        paths = {name: type(getattr(self.settings, name))(path) for name, path in self.files.items()}
        return replace(self, settings=replace(self.settings, **paths))

    def check_unchanged(self) -> None:
        dataset = SweepDataset(self.data, self.settings.class_map, self.settings)
        require(
            _hash_inputs(dataset, self.files) == self.input_fingerprint,
            "the data or another input file of this run changed after the sweep began: start the sweep again",
        )


class Planner:
    def __init__(self, data: Path, target_images: int | None) -> None:
        self.data, self.target_images = data, target_images
        self._read_dataset = cache(lambda class_map, table: SweepDataset(data, class_map, table))
        self._find_source = cache(lambda config: find_source(data, config))
        self._hash_path = cache(hash_path)
        self._load_options_type = cache(
            lambda method: NoOptions if method == ZERO_SHOT_METHOD else load_method_type(method).options_type
        )

    def plan_runs(
        self,
        variants: Sequence[MethodVariant],
        settings: TrainConfig,
        config: SweepConfig,
        seeds: Sequence[int],
    ) -> list[PlannedRun]:
        """Return the distinct runs, ordered by seed so that complete tables are available early."""
        points = list(self._expand_grid(variants, settings, config.get_grid()))
        folds = _list_folds(self._get_dataset(points[0][0]).dataset, config, settings.source_names)
        runs = [self._plan_run(replace(point, source=fold), axes) for point, axes in points for fold in folds]
        seeded_runs = (_replace_seed(run, seed) for seed in seeds for run in runs)
        return list({run.compute_hash(): run for run in seeded_runs}.values())

    def _get_dataset(self, settings: TrainConfig) -> SweepDataset:
        return self._read_dataset(settings.class_map, settings.get_table_config())

    def _expand_grid(
        self, variants: Sequence[MethodVariant], settings: TrainConfig, grid: Mapping[str, Sequence[Any]]
    ) -> Iterator[tuple[TrainConfig, list[str]]]:
        """Yield the settings of each point, and the names of the axes that vary for its method."""
        base, shared_axes = _qualify_keys(_flatten_settings(vars(settings))), _qualify_keys(grid)
        self._check_option_names(base | shared_axes, [variant.method for variant in variants])
        for variant in variants:
            self._check_option_names(_qualify_keys(variant.grid), [variant.method])
            axes = shared_axes | _qualify_keys(variant.grid)
            applicable = self._load_options_type(variant.method).__dataclass_fields__
            # Validation scores of different splits do not compare, so a report selects no split.
            ignored = {"split_seed", *(f"options.{name}" for name in variant.options)}
            ignored |= set(PROMPT_SETTINGS) if not self._uses_prompts(variant.method) else set()
            varied = [name for name, values in axes.items() if len(values) > 1 and name not in ignored]
            for point in itertools.product(*axes.values()):
                values = _unflatten_settings(base | dict(zip(axes, point, strict=True)))
                defaults = variant.recipe_defaults.get(str(values["recipe"]), {})
                options = {**defaults, **values["options"], **variant.options}
                values["options"] = {name: value for name, value in options.items() if name in applicable}
                values |= {"method": variant.method, "styles": variant.styles or values["styles"]}
                yield parse_config(TrainConfig, values, "setting"), varied

    def _check_option_names(self, values: Mapping[str, Any], methods: Sequence[str]) -> None:
        known = sorted({name for x in methods for name in self._load_options_type(x).__dataclass_fields__})
        for name in _unflatten_settings(values)["options"]:
            message = f"{name!r} is no setting, and no option of these methods; their options: "
            require(name in known, message + (format_names(known, 60) or "none"))

    def _uses_prompts(self, method: str) -> bool:
        return is_method_file(method) or issubclass(self._load_options_type(method), PromptOptions)

    def _plan_run(self, requested: TrainConfig, grid_axes: Sequence[str]) -> PlannedRun:
        message = "a sweep compares methods on one fixed backbone, but got backbone='auto': give a timm name"
        require(requested.backbone != AUTO_BACKBONE, message)
        dataset = self._get_dataset(requested)
        data_settings = {name: getattr(requested, name) for name in DATA_SETTINGS}
        source = self._find_source(SourceConfig(split_seed=requested.split_seed, **data_settings))
        for target in dataset.domains:
            target.get_class_indices(source.classes)  # raises if the source lacks a class of the target
        names = source.domain_names
        message = f"the sources {format_names(names)} leave no domain to score"
        require(len(names) < len(dataset.domains), message)
        requested = self._reset_unused_settings(replace(requested, source=names))
        settings, files = _resolve_input_files(requested)

        identity, values = _resolve_settings(settings, source, self._hash_path)
        default_settings = TrainConfig(method=settings.method, recipe=settings.recipe)
        _, defaults = _resolve_settings(default_settings, source, self._hash_path)
        changes = {name: value for name, value in values.items() if value != defaults.get(name)}
        changes.pop("recipe.explicit_defaults", None)  # it is no setting that a table could name
        changes |= {name: Path(getattr(requested, name)).name for name in FILE_SETTINGS if name in files}
        for name in values.keys() & {*files, "method_file"}:
            values[name] = values[name][:STORED_HASH_LENGTH]
        description = RunResult(
            method=get_method_name(settings.method),
            source=source.name,
            seed=settings.seed,
            recipe=settings.recipe if identity else "",
            changes=changes,
            settings=values,
            data=dataset.record,
            target_images=self.target_images,
            revision=identity.revision if identity else 1,
            sources=list(names) if len(names) > 1 else [],
            grid=sorted(values.keys() & grid_axes) if identity else [],
        )
        pixel_bytes = 3 * len(source.paths) * settings.resolve_recipe(source.training_count).image_size ** 2
        fingerprint = _hash_inputs(dataset, files)
        return PlannedRun(identity, description, settings, self.data, files, fingerprint, pixel_bytes)

    def _reset_unused_settings(self, settings: TrainConfig) -> TrainConfig:
        """Restore the defaults of settings that the method ignores, so that they cause no second run."""
        if (method := settings.method) == ZERO_SHOT_METHOD:
            used = {name: getattr(settings, name) for name in (*DATA_SETTINGS, *CLIP_SETTINGS)}
            return TrainConfig(method=method, **used)
        if self._uses_prompts(method):
            return settings
        return replace(settings, **{name: getattr(TrainConfig, name) for name in PROMPT_SETTINGS})


def _list_folds(
    dataset: MultiDomainDataset, config: SweepConfig, source_names: tuple[str, ...]
) -> list[tuple[str, ...]]:
    """Return the source domains of each run."""
    names = dataset.domain_names
    if config.protocol == "single-source":
        return [source_names] if source_names else [(name,) for name in config.sources or names]
    require(not source_names, f"{config.protocol} chooses the sources: select its folds with --targets")
    targets = [dataset.get_domain(name).name for name in config.targets or names]
    return [tuple(name for name in names if name != target) for target in targets]


def _replace_seed(run: PlannedRun, seed: int) -> PlannedRun:
    """No other resolved value depends on the seed."""
    if run.identity is None:
        return run
    settings = msgspec.structs.replace(run.identity.settings, seed=seed)
    identity = msgspec.structs.replace(run.identity, settings=settings)
    description = msgspec.structs.replace(run.description, seed=seed)
    return replace(run, identity=identity, description=description, settings=replace(run.settings, seed=seed))


def _resolve_settings(
    settings: TrainConfig, source: SourceFiles, hash_path: Callable[[Path], str]
) -> tuple[RunIdentity | None, dict[str, Any]]:
    """Return the run's identity, and the flat form of it that a result stores as `settings`."""
    if settings.method == ZERO_SHOT_METHOD:
        values = {name: getattr(settings, name) for name in CLIP_SETTINGS}
        hashes = {name: hash_path(Path(values[name])) for name in values if _is_file_setting(settings, name)}
        return None, values | hashes
    identity = resolve_config(settings, source, hash_path=hash_path).identity
    values = _flatten_settings(msgspec.to_builtins(identity.settings))
    recipe = msgspec.json.decode(msgspec.json.encode(identity.recipe))  # with lists, as in a stored result
    values |= {f"recipe.{name}": value for name, value in recipe.items() if name not in values}
    values |= {"styles": list(settings.styles), "backbone": identity.recipe.backbone}
    omitted = {"method", "source", "seed", "recipe"} | {
        x for x in ("method_file", "module", "init_from") if not values[x]
    }
    return identity, {key: values[key] for key in values if key not in omitted}


def _is_file_setting(settings: TrainConfig, name: str) -> bool:
    value = getattr(settings, name)
    return value != getattr(TrainConfig, name) and (Path(value).exists() or Path(value).is_absolute())


def _resolve_input_files(settings: TrainConfig) -> tuple[TrainConfig, dict[str, Path]]:
    """Select the source's file in a directory of prepared styles, and return `PlannedRun.files`."""
    require(not settings.init_from, "a sweep does not support init_from, whose model may have seen a target")
    if path := settings.prepared_styles:
        path = path / f"{join_domain_names(settings.source_names)}.safetensors" if path.is_dir() else path
        require(path.is_file(), f"prepared_styles={str(path)!r} does not exist; `promea styles` writes it")
        settings = replace(settings, prepared_styles=path)
    names = [name for name in FILE_SETTINGS if _is_file_setting(settings, name)]
    names += [name for name in ("class_map", "image_root") if getattr(settings, name)]
    names += ["method"] if is_method_file(settings.method) else []
    files = {name: make_absolute(Path(getattr(settings, name)).expanduser()) for name in names}
    for name, path in files.items():
        require(path.exists(), f"{name}={str(path)!r} does not exist")
    return settings, files


def _hash_inputs(dataset: SweepDataset, files: Mapping[str, Path]) -> str:
    """`image_root` is omitted: `dataset` covers its images, and it may contain the sweep's output."""
    stats = hash_file_stats(path for name, path in files.items() if name != "image_root")
    method_hash = hash_method_sources(str(files["method"])) if "method" in files else None
    return hash_json([dataset.stat_fingerprint, stats, method_hash])


def _qualify_keys(values: Mapping[str, Any]) -> dict[str, Any]:
    return {_qualify_name(name): value for name, value in values.items()}


def _qualify_name(name: str) -> str:
    """Resolve a bare name as a setting, then as an augmentation setting, then as an option."""
    name = name.replace("-", "_")
    if name.startswith(("options.", "augmentation.")) or name in TrainConfig.__dataclass_fields__:
        return name
    return f"augmentation.{name}" if name in Augmentation.__dataclass_fields__ else f"options.{name}"


def _flatten_settings(nested: Mapping[str, Any]) -> dict[str, Any]:
    values = dict(nested)
    for table in ("augmentation", "options"):
        values |= {f"{table}.{name}": value for name, value in values.pop(table).items()}
    return values


def _unflatten_settings(flat: Mapping[str, Any]) -> dict[str, Any]:
    values: dict[str, Any] = {"augmentation": {}, "options": {}}
    for name, value in flat.items():
        table, dot, key = name.partition(".")
        (values[table] if dot else values)[key or name] = value
    return values
