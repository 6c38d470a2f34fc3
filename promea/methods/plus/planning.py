"""Plan a promea-plus run from its source: the backbone, how much of it to train, and the augmentation."""

import math
from dataclasses import replace
from typing import Any

import msgspec
import torch

from promea.config.recipes import ADAMW_LEARNING_RATE, ADAMW_WEIGHT_DECAY, AUTO_BACKBONE, Recipe
from promea.config.settings import TrainConfig
from promea.data.source_domain import SourceFiles
from promea.formats.run import Overrides
from promea.methods.plus.augmentation_check import AugmentationCheck, locate_probe_weights
from promea.methods.plus.backbone_selection import (
    SAMPLE_SIZE,
    BackboneProbe,
    Candidate,
    Selection,
    list_candidates,
)
from promea.methods.plus.feature_cache import count_tokens
from promea.methods.plus.options import PlusOptions, list_live_view_settings
from promea.methods.plus.source_sample import SourceSample
from promea.models.custom_backbone import CUSTOM_BACKBONE_NAME
from promea.models.fine_tuning import inspect_backbone
from promea.models.network import create_meta_backbone, resolve_backbone
from promea.runtime.device import DeviceContext
from promea.utils.storage import compute_cached

CACHE_VERSION = 2  # increment when the same source and settings would give another plan
VIEW_COUNT = 3
FROZEN_FRACTION = 0.75
BATCH_SIZE = 16
MIN_TRAINING_VIEWS = 1440
VIEWS_PER_CACHED_IMAGE = 3.2
# The number of cached images is this factor times the square root of the source's size, and at least 256.
CACHED_IMAGE_FACTORS = {"quick": 12, "standard": 25}
MIN_CACHED_IMAGES = 256
GPU_IMAGE_FACTOR = 8
MAX_CACHE_BYTES = {"cpu": 1_200_000_000, "cuda": 4_000_000_000}


@torch.no_grad()
def plan_run(
    files: SourceFiles, settings: TrainConfig, options: PlusOptions, recipe: Recipe, hardware: DeviceContext
) -> Overrides:
    """Return what the source's training images call for. Settings that the user changed are kept."""
    candidates, notes = [Candidate(recipe.backbone, recipe.image_size)], []
    if settings.backbone == AUTO_BACKBONE and (names := list_live_view_settings(settings, options)):
        notes = [f"Using {recipe.backbone}, because these settings presume its training: {', '.join(names)}"]
    elif settings.backbone == AUTO_BACKBONE:
        candidates, notes = list_candidates(settings, options, recipe.image_size)
    probe_weights, probe_notes = locate_probe_weights(settings, options, recipe)

    def compute_plan() -> Any:
        plan = _create_plan(files, settings, options, recipe, hardware, candidates, probe_weights)
        return msgspec.to_builtins(plan)

    if settings.weights == "pretrained" and settings.backbone != CUSTOM_BACKBONE_NAME:
        relevant_settings = replace(settings, seed=0, tensorboard=False)
        inputs = (
            relevant_settings,
            options,
            recipe,
            candidates,
            probe_weights,
            hardware.device.type,
            hardware.arithmetic,
        )
        content = compute_cached("plans", [CACHE_VERSION, files.fingerprint, repr(inputs)], compute_plan)
    else:  # a weights file can change under the same path
        content = compute_plan()
    plan = msgspec.convert(content, Overrides)
    return msgspec.structs.replace(plan, notes=[*notes, *probe_notes, *plan.notes])


def _create_plan(
    files: SourceFiles,
    settings: TrainConfig,
    options: PlusOptions,
    recipe: Recipe,
    hardware: DeviceContext,
    candidates: list[Candidate],
    probe_weights: str | None,
) -> Overrides:
    check = AugmentationCheck(files, settings, options, recipe, probe_weights, hardware.device)
    if image_size := check.recipe_overrides.get("image_size"):
        candidates = [Candidate(*resolve_backbone(name, image_size)) for name, _ in candidates]
    selection, notes = Selection(candidates[0], False, {}, ""), []
    cacheable = [candidate for candidate in candidates if _is_cacheable(candidate, settings, options, recipe)]
    if cacheable and not settings.init_from:
        clips = [x for x in cacheable if inspect_backbone(create_meta_backbone(x.name), settings).is_clip]
        sample = SourceSample(files, SAMPLE_SIZE, hardware.device)
        if len(sample.class_indices) > 1:  # otherwise, loading the source reports the unreadable files
            probe = BackboneProbe(sample, files.classes, settings, options, check.resize, hardware)
            selection = probe.select_backbone(candidates, clips[0] if clips else None)
    name, image_size = selection.candidate
    recipe_overrides: dict[str, Any] = {"backbone": name, "image_size": image_size}
    option_overrides: dict[str, Any] = {}
    if selection.candidate in cacheable:
        cached_recipe, option_overrides = _plan_cached_training(selection, files, settings, options, hardware)
        recipe_overrides |= cached_recipe
        extent = "only its head" if cached_recipe["freeze"] == 1 else "its last blocks and its head"
    else:
        extent = "all of it"
    if settings.backbone == AUTO_BACKBONE or selection.accuracies:
        for backbone, accuracies in selection.accuracies.items():
            notes.append(
                f"Probed {backbone}: " + ", ".join(f"{test} {x:.1f}%" for test, x in accuracies.items())
            )
        reason = f", because {selection.reason}" if selection.reason else ""
        notes.append(f"Selected {name} at {image_size} px{reason}. Training {extent}")
    # A head that starts from text is fitted on unaugmented images.
    if option_overrides.get("cached_views") != 1:
        check.check_transforms(is_cached=selection.candidate in cacheable)
    return Overrides(
        recipe=check.recipe_overrides | recipe_overrides,
        augmentation=check.augmentation_overrides,
        options=check.option_overrides | option_overrides,
        probe_accuracies=check.accuracies,
        backbone_accuracies=selection.accuracies,
        notes=[*notes, *check.messages],
    )


def _is_cacheable(candidate: Candidate, settings: TrainConfig, options: PlusOptions, recipe: Recipe) -> bool:
    """Whether `CachedPromeaPlus` can train `candidate`, and no setting asks for live views."""
    from timm.models.vision_transformer import Block, VisionTransformer

    if candidate.name == CUSTOM_BACKBONE_NAME or settings.weights == "random" or recipe.match_paper:
        return False
    model: Any = create_meta_backbone(candidate.name)
    return (
        type(model) is VisionTransformer
        and type(model.blocks[-1]) is Block
        and model.num_prefix_tokens > 0
        and not set(list_live_view_settings(settings, options)) - {"weights"}
    )


def _plan_cached_training(
    selection: Selection,
    files: SourceFiles,
    settings: TrainConfig,
    options: PlusOptions,
    hardware: DeviceContext,
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the overrides of the recipe and of the options."""
    (name, image_size), device_type = selection.candidate, hardware.device.type
    freeze = (1.0 if selection.uses_text else FROZEN_FRACTION) if settings.freeze is None else settings.freeze
    view_count = options.cached_views or (1 if selection.uses_text and freeze == 1 else VIEW_COUNT)
    factor = CACHED_IMAGE_FACTORS[settings.recipe] * (GPU_IMAGE_FACTOR if device_type == "cuda" else 1)
    image_count = max(
        MIN_CACHED_IMAGES, round(factor * math.sqrt(files.training_count)), 4 * len(files.classes)
    )
    model: Any = create_meta_backbone(name)
    token_count = count_tokens(model, image_size) + 1
    max_image_count = MAX_CACHE_BYTES[device_type] // (2 * view_count * token_count * model.embed_dim)
    if max_image_count < 4 * len(files.classes) and settings.freeze is None:
        freeze = 1.0  # too many classes for their tokens to fit
    image_count = options.cached_images or min(image_count, image_count if freeze == 1 else max_image_count)
    image_count = min(image_count, files.training_count)

    properties = inspect_backbone(model, settings)
    views = max(MIN_TRAINING_VIEWS, round(VIEWS_PER_CACHED_IMAGE * image_count))
    batch_size = settings.batch_size or BATCH_SIZE
    learning_rate = settings.learning_rate or ADAMW_LEARNING_RATE * properties.rate_scale
    if freeze == 1 and settings.steps is None and not settings.init_from:
        views, learning_rate = batch_size, 0.0  # the fitted head is final: one step only reports its loss
    recipe = {
        "freeze": freeze,
        "optimizer": "adamw",
        "learning_rate": learning_rate,
        "weight_decay": ADAMW_WEIGHT_DECAY if settings.weight_decay is None else settings.weight_decay,
        "batch_size": batch_size,
        "views": views,
        # Validation runs the whole backbone, and only the late steps can be selected.
        "min_validation_steps": settings.steps or math.ceil(views / batch_size),
    }
    return recipe, {"cached_views": view_count, "cached_images": image_count}
