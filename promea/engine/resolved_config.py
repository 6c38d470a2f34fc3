"""Resolve a run's configuration before anything is built."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec
from torch import nn

from promea.config.recipes import (
    ADAMW_LEARNING_RATE,
    ADAMW_WEIGHT_DECAY,
    AUTO_BACKBONE,
    RECIPE_OVERRIDES,
    Recipe,
)
from promea.config.settings import DEFAULT_METHOD, TrainConfig, parse_config
from promea.data.augmentation import Augmentation
from promea.data.source_domain import SourceFiles
from promea.engine.run_identity import create_data_record, create_settings_record
from promea.errors import require
from promea.formats.run import Overrides, RecipeRecord, RunIdentity, RunRecord
from promea.methods.base import Method
from promea.methods.registry import (
    load_method_type,
    parse_options,
)
from promea.models.custom_backbone import CUSTOM_BACKBONE_NAME
from promea.models.fine_tuning import BackboneProperties, inspect_backbone
from promea.models.network import create_meta_backbone, resolve_backbone
from promea.utils import storage


@dataclass(frozen=True)
class ResolvedConfig:
    settings: TrainConfig
    method_type: type[Method[Any]]
    options: Any
    """An instance of `method_type.options_type`."""
    augmentation: Augmentation
    recipe: Recipe
    identity: RunIdentity


def resolve_default_backbone(settings: TrainConfig, record: RunRecord | None) -> TrainConfig:
    """Default to the backbone "auto" where it applies, unless the run in `record` started without it."""
    is_default = (
        settings.backbone is None and settings.method == DEFAULT_METHOD and settings.weights == "pretrained"
    )
    applies = is_default and not settings.resolve_recipe(1).match_paper
    if applies and (record is None or record.settings.backbone == AUTO_BACKBONE):
        return replace(settings, backbone=AUTO_BACKBONE)
    return settings


def resolve_config(
    settings: TrainConfig,
    files: SourceFiles,
    custom_backbone: nn.Module | None = None,
    hash_path: Callable[[Path], str] = storage.hash_path,
) -> ResolvedConfig:
    """Fill in every default. This hashes the files that `settings` names, and builds and writes nothing."""
    method_type = load_method_type(settings.method)
    options = parse_options(settings.method, method_type, settings.options)
    augmentation = parse_config(Augmentation, settings.augmentation, "augmentation setting")
    recipe = settings.resolve_recipe(files.training_count)
    require(
        settings.backbone != AUTO_BACKBONE or (method_type.plans_fine_tuning and not recipe.match_paper),
        "backbone='auto' requires method='promea-plus' and the recipe 'quick' or 'standard', but got "
        f"{settings.method!r} and {settings.recipe!r}",
    )

    record = create_settings_record(
        settings, files.name, options, augmentation, recipe, custom_backbone, hash_path
    )
    if custom_backbone is None:
        backbone, image_size = resolve_backbone(recipe.backbone, recipe.image_size)
        recipe = replace(recipe, backbone=backbone, image_size=image_size)
    architecture = create_meta_backbone(recipe.backbone) if custom_backbone is None else custom_backbone
    properties = inspect_backbone(architecture, settings)
    recipe = _resolve_fine_tuning(recipe, settings, properties, method_type)
    identity = RunIdentity(
        settings=record,
        data=create_data_record(files),
        recipe=msgspec.convert(recipe, RecipeRecord, from_attributes=True),
        revision=method_type.get_revision(properties),
    )
    return ResolvedConfig(settings, method_type, options, augmentation, recipe, identity)


def _resolve_fine_tuning(
    recipe: Recipe, settings: TrainConfig, backbone: BackboneProperties, method_type: type[Method[Any]]
) -> Recipe:
    """Resolve the optimizer, the frozen blocks and the head's initialization."""
    require(
        settings.freeze in (None, 0, 1) or settings.backbone != CUSTOM_BACKBONE_NAME,
        f"freeze={settings.freeze} requires a timm backbone: use requires_grad_(False) on a module",
    )
    changes: dict[str, Any] = {"freeze": settings.freeze or 0.0}
    if backbone.needs_clipping or settings.backbone == AUTO_BACKBONE:
        unset_overrides: dict[str, Any] = dict.fromkeys(RECIPE_OVERRIDES)
        defaults = replace(settings, **unset_overrides).resolve_recipe(1)
        names = (name for name in RECIPE_OVERRIDES if getattr(settings, name) == getattr(defaults, name))
        changes["explicit_defaults"] = tuple(names)
    # An explicit learning rate is taken to be for SGD, at which rate AdamW would diverge.
    prefers_adamw = backbone.needs_clipping and settings.learning_rate is None and not recipe.match_paper
    is_automatic = settings.optimizer == "auto" and not method_type.plans_fine_tuning
    if uses_adamw := settings.optimizer == "adamw" or (is_automatic and prefers_adamw):
        changes |= {
            "optimizer": "adamw",
            "learning_rate": settings.learning_rate or ADAMW_LEARNING_RATE * backbone.rate_scale,
            "weight_decay": ADAMW_WEIGHT_DECAY if settings.weight_decay is None else settings.weight_decay,
        }
    prefers_probe = settings.weights != "random" and bool(uses_adamw or settings.freeze)
    if not method_type.plans_fine_tuning and (
        settings.head_init == "probe" or (settings.head_init == "auto" and prefers_probe)
    ):
        changes["head_init"] = "probe"
    return replace(recipe, **changes)


def apply_overrides(config: ResolvedConfig, overrides: Overrides) -> ResolvedConfig:
    """Return the configuration to train with. Its identity stays that of the request."""
    augmentation = {**config.settings.augmentation, **overrides.augmentation}
    options = replace(config.options, **overrides.options) if overrides.options else config.options
    return replace(
        config,
        settings=replace(config.settings, augmentation=augmentation),
        options=options,
        augmentation=replace(config.augmentation, **overrides.augmentation),
        recipe=replace(config.recipe, **overrides.recipe),
    )
