"""Which values identify a run, for resuming and for sweeps. `formats.run.RunIdentity` is their schema."""

import dataclasses
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
from torch import nn

from promea.config.recipes import RECIPE_OVERRIDES, Recipe
from promea.config.settings import TrainConfig
from promea.data.augmentation import Augmentation
from promea.data.source_domain import SourceFiles
from promea.formats.run import DataRecord, SettingsRecord
from promea.methods.registry import (
    get_method_name,
    hash_method_sources,
    is_method_file,
)
from promea.models.custom_backbone import compute_backbone_fingerprint

FILE_SETTINGS = ("weights", "clip", "clip_weights", "language_model", "prepared_styles", "init_from")


def create_settings_record(
    settings: TrainConfig,
    source_name: str,
    options: Any,
    augmentation: Augmentation,
    recipe: Recipe,
    custom_backbone: nn.Module | None,
    hash_path: Callable[[Path], str],
) -> SettingsRecord:
    """`recipe` supplies the defaults of the settings that override it."""
    # `data.fingerprint` covers the class map and the table settings, which the record therefore omits.
    values: dict[str, Any] = {
        name: getattr(settings, name, None) for name in SettingsRecord.__struct_fields__
    }
    values |= {name: getattr(recipe, name) for name in RECIPE_OVERRIDES}
    values["backbone"] = settings.backbone or recipe.backbone
    for name in FILE_SETTINGS:
        if values[name] != getattr(TrainConfig, name) and Path(values[name]).exists():
            values[name] = hash_path(Path(values[name]))
    values |= {
        "source": source_name,
        "method": get_method_name(settings.method),
        "options": dataclasses.asdict(options),
        "augmentation": dataclasses.asdict(augmentation),
        "method_file": hash_method_sources(settings.method) if is_method_file(settings.method) else None,
        "module": None if custom_backbone is None else compute_backbone_fingerprint(custom_backbone),
    }
    # The round trip makes the values equal to those that are read from `run.json`.
    return msgspec.convert(json.loads(json.dumps(values, default=str)), SettingsRecord)


def create_data_record(files: SourceFiles) -> DataRecord:
    validation_count = len(files.paths) - files.training_count
    return DataRecord(files.fingerprint, files.training_count, validation_count, files.bit_depth)


def list_differences(recorded: Any, current: Any, name: str = "") -> list[str]:
    """Describe each difference between two JSON values. A key that only one has is a difference."""
    if isinstance(recorded, dict) and isinstance(current, dict):
        pairs = (
            (key, recorded.get(key, msgspec.UNSET), current.get(key, msgspec.UNSET))
            for key in recorded | current
        )
        return [line for key, old, new in pairs for line in list_differences(old, new, key)]
    if recorded == current:
        return []
    if name == "fingerprint":
        return ["data: the source's images, labels or split have changed"]
    return [f"{name}: was {recorded!r}, is now {current!r}"]
