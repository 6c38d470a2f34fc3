"""Start or resume a training run, and save its model."""

import dataclasses
import json
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import nn

from promea.config.recipes import Recipe
from promea.config.settings import RuntimeConfig, TrainConfig
from promea.data.augmentation import Augmentation
from promea.data.duplicates.signatures import ImageIdentities
from promea.data.source_domain import RecordedSource, SourceFiles, find_source, open_source
from promea.engine.activation_memory import select_recomputed_blocks
from promea.engine.calibration import calibrate_classifier
from promea.engine.parent_model import inherit_settings, inherit_weights
from promea.engine.resolved_config import (
    ResolvedConfig,
    apply_overrides,
    resolve_config,
    resolve_default_backbone,
)
from promea.engine.run_directory import RunDirectory
from promea.engine.run_identity import list_differences
from promea.engine.tensorboard_logger import require_tensorboard
from promea.engine.train_step import TrainStep
from promea.engine.trainer import Trainer, ValidationCallback
from promea.errors import require
from promea.formats.run import MachineRecord, Overrides, PlanRecord, RecipeRecord, RunIdentity, RunRecord
from promea.methods.base import Method, Task
from promea.methods.registry import METHODS, check_method, format_method_label, get_method_name
from promea.models.classifier import ModelConfig
from promea.models.custom_backbone import CUSTOM_BACKBONE_NAME, create_custom_network
from promea.models.network import Network, create_network
from promea.models.serialization import (
    SourceImageIdentities,
    load_model,
    load_model_config,
    load_source_identities,
    save_model,
)
from promea.runtime.compilation import should_compile
from promea.runtime.device import DeviceContext, create_device_context
from promea.runtime.distributed import SINGLE_PROCESS, DistributedContext, init_distributed
from promea.runtime.environment import get_library_versions
from promea.utils.progress import log

# Each rank needs the minimum of a single-process run.
MIN_IMAGES_PER_RANK, MIN_BATCH_SIZE_PER_RANK = 2, 4


def run_training(
    data: str | Path,
    output_directory: Path,
    settings: TrainConfig,
    runtime: RuntimeConfig,
    *,
    validation_callback: ValidationCallback | None = None,
    custom_backbone: nn.Module | None = None,
    keep_recorded_method: bool = False,
    selects_backbone: bool = False,
) -> None:
    """Train or resume a run, and save its model in `output_directory`. The RNG state is preserved.

    Under torchrun, every process makes this call.

    Args:
        validation_callback: called on rank 0 after each validation, also if a resumed run repeats it.
        custom_backbone: the module to train, in the place of a timm backbone.
        keep_recorded_method: resume with the run's own method instead of `settings.method`.
        selects_backbone: make "auto" the default backbone wherever it applies.
    """
    if custom_backbone is not None:
        require(
            settings.backbone in (None, CUSTOM_BACKBONE_NAME),
            f"expected either a backbone name or a module, but got both: backbone={settings.backbone!r}",
        )
        settings = dataclasses.replace(settings, backbone=CUSTOM_BACKBONE_NAME)
    run_directory = RunDirectory(output_directory)
    with init_distributed() as distributed, ExitStack() as stack:
        # Processes exchange only built-in types.
        content = distributed.run_on_main_process(lambda: msgspec.to_builtins(run_directory.read_record()))
        record = msgspec.convert(content, RunRecord) if content else None
        # A custom method's file is never executed just because a record names it.
        if record and keep_recorded_method and record.settings.method in METHODS:
            settings = dataclasses.replace(settings, method=record.settings.method)
        with distributed.propagate_errors():
            if settings.tensorboard:
                require_tensorboard()
            check_method(settings.method)
            parent = load_model_config(settings.init_from) if settings.init_from else None
            if parent:
                settings = inherit_settings(settings, parent)
            if selects_backbone:
                settings = resolve_default_backbone(settings, record)
            runtime = distributed.assign_local_device(runtime)
            hardware = create_device_context(runtime)
            files = find_source(data, settings, RecordedSource.from_record(record) if record else None)
            config = resolve_config(settings, files, custom_backbone)
            config.method_type.check(files.classes, settings, config.options)
            if distributed.is_main_process:
                stack.enter_context(run_directory.acquire_lock())
                run_directory.check_same_run(config.identity)
        _check_same_job(distributed, config.identity, hardware.device)
        if distributed.run_on_main_process(lambda: run_directory.is_finished):
            log.info("%s is already finished", output_directory)
            distributed.run_on_main_process(run_directory.discard_checkpoint)
            return

        stack.enter_context(hardware.use_device())
        stack.enter_context(
            torch.random.fork_rng([hardware.device] if hardware.device.type == "cuda" else [])
        )
        if record:  # it keeps its recipe, even if this release resolves its settings differently
            config = dataclasses.replace(config, recipe=Recipe(**msgspec.structs.asdict(record.recipe)))
        overrides = record.overrides if record else _plan_run(config, files, hardware, distributed)
        config = apply_overrides(config, overrides)
        settings, recipe = config.settings, config.recipe
        with distributed.run_main_process_first():
            torch.manual_seed(settings.seed)
            network = _create_network(config, recipe, len(files.classes), custom_backbone)
            source = open_source(
                files,
                recipe.image_size,
                settings.skip_bad_files,
                runtime,
                hardware,
                distributed.local_world_size,
                recipe.resize,
            )
            if settings.init_from:
                inherit_weights(network, load_model(settings.init_from, custom_backbone), source, hardware)
            method = config.method_type.create(
                network, Task(source, settings, recipe, hardware), config.options
            )
            trainer = create_trainer(method, config.augmentation, run_directory, runtime, distributed)
        trainer.validation_callback = validation_callback
        new_record = _create_record(config.identity, overrides, trainer)
        distributed.run_on_main_process(lambda: run_directory.initialize_files(new_record))
        classifier = trainer.train_model()
        seen_images = SourceImageIdentities(*map(files.identities.select, source.split))
        name_weights = method.name_weights
        del trainer, method, network  # calibrating and saving make more copies of the weights
        if settings.init_from and parent:
            classifier.config = dataclasses.replace(classifier.config, adaptation=parent.adaptation)
            pairs = zip(seen_images, load_source_identities(settings.init_from), strict=True)
            seen_images = SourceImageIdentities(*map(ImageIdentities.concatenate, pairs))
        distributed.run_on_main_process(
            lambda: calibrate_classifier(classifier, source, hardware, name_weights)
        )
        distributed.run_on_main_process(lambda: save_model(classifier, seen_images, output_directory))
        distributed.run_on_main_process(run_directory.discard_checkpoint)


def _check_same_job(distributed: DistributedContext, identity: RunIdentity, device: torch.device) -> None:
    local_job = json.dumps(msgspec.to_builtins(identity) | {"device": device.type})
    main_job = distributed.run_on_main_process(lambda: local_job)
    with distributed.propagate_errors():
        # The settings and the recipe repeat some keys.
        differences = "; ".join(dict.fromkeys(list_differences(json.loads(main_job), json.loads(local_job))))
        require(not differences, f"the run differs from that of process 0: {differences}")


def _plan_run(
    config: ResolvedConfig, files: SourceFiles, hardware: DeviceContext, distributed: DistributedContext
) -> Overrides:
    arguments = files, config.settings, config.options, config.recipe, hardware
    content = distributed.run_on_main_process(
        lambda: msgspec.to_builtins(config.method_type.plan_run(*arguments))
    )
    overrides = msgspec.convert(content, Overrides)
    for note in overrides.notes:
        log.info("%s", note)
    return overrides


def _create_record(identity: RunIdentity, overrides: Overrides, trainer: Trainer) -> RunRecord:
    method, train_step = trainer.method, trainer.train_step
    recipe = msgspec.convert(method.task.recipe, RecipeRecord, from_attributes=True)
    return RunRecord(
        **msgspec.structs.asdict(msgspec.structs.replace(identity, recipe=recipe)),
        id=identity.compute_hash(),
        resolved_options=method.get_resolved_options(),
        overrides=overrides,
        plan=PlanRecord(train_step.total_steps, trainer.images_per_step, method.views_per_image()),
        machine=MachineRecord(
            str(method.task.hardware), train_step.compiler.enabled, trainer.distributed.world_size
        ),
        versions=get_library_versions(),
    )


def _create_network(
    config: ResolvedConfig, recipe: Recipe, num_classes: int, custom_backbone: nn.Module | None
) -> Network:
    if custom_backbone is not None:
        return create_custom_network(custom_backbone, num_classes, recipe.image_size)
    requested_size = config.identity.settings.image_size
    if recipe.image_size == config.identity.recipe.image_size != requested_size:
        log.warning(
            f"Using image_size={recipe.image_size} instead of {requested_size}, which is not a multiple of "
            f"the patch size of {recipe.backbone}: the remaining pixels would be ignored"
        )
    weights = None if config.settings.init_from else config.settings.weights
    return create_network(recipe.backbone, num_classes, recipe.image_size, weights)


def create_trainer(
    method: Method[Any],
    augmentation: Augmentation,
    run_directory: RunDirectory,
    runtime: RuntimeConfig,
    distributed: DistributedContext = SINGLE_PROCESS,
) -> Trainer:
    task, world_size = method.task, distributed.world_size
    source, settings, recipe, hardware = task.source, task.settings, task.recipe, task.hardware
    views_per_image, size = method.views_per_image(), source.image_size
    images_per_step = recipe.get_images_per_step(views_per_image)
    max_ranks = min(images_per_step // MIN_IMAGES_PER_RANK, recipe.batch_size // MIN_BATCH_SIZE_PER_RANK)
    require(
        world_size <= max_ranks,
        f"batch_size={recipe.batch_size} ({images_per_step} images per step) supports at most {max_ranks} "
        f"processes, but got {world_size}: raise --batch-size, or start fewer",
    )
    total_steps = settings.steps or recipe.get_total_steps(len(source.split.train), views_per_image)
    view_count = round(total_steps * images_per_step * views_per_image)
    processes = f", in each of {world_size} processes" if world_size > 1 else ""
    label = format_method_label(settings.method, settings.recipe)
    log.info(
        f"Training {label} on {source.name!r}: {len(source.split.train):,} images, "
        f"{len(source.classes)} classes, {view_count:,} views at {size} px; {hardware}{processes}"
    )
    # A view costs about three passes of inference.
    compiled = should_compile(runtime, hardware.device, 3 * view_count * size**2 / world_size)
    name, classes, bit_depth = get_method_name(settings.method), tuple(source.classes), source.store.bit_depth
    sources = source.domain_names if len(source.domain_names) > 1 else ()
    model_config = ModelConfig(
        classes,
        recipe.backbone,
        size,
        name,
        source.name,
        method.alignment,
        bit_depth,
        source.store.resize,
        sources=sources,
    )
    recomputed_blocks = () if compiled else select_recomputed_blocks(method, runtime)
    train_step = TrainStep(method, augmentation, total_steps, compiled, distributed, recomputed_blocks)
    return Trainer(train_step, model_config, run_directory, images_per_step)
