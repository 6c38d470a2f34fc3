"""ProMEA's amplitude styles plus stronger stylizations, regularized toward the pretrained network.

The loss is the cross-entropy of all views, plus a distillation term between the features of the restyled
views and the pretrained backbone's features of the unaugmented images.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from promea.config.settings import TrainConfig
from promea.errors import require
from promea.methods.base import Batch, Method, Task, Update
from promea.methods.plus.cached_method import CachedPromeaPlus
from promea.methods.plus.distillation import TeacherFeatureCache, compute_distillation_loss
from promea.methods.plus.foreground import compute_source_statistics
from promea.methods.plus.head_debiasing import HeadDebiaser
from promea.methods.plus.head_initialization import initialize_head
from promea.methods.plus.options import PlusOptions, resolve_options
from promea.methods.plus.planning import plan_run
from promea.methods.plus.restyler import Restyler
from promea.methods.promea import PromeaOptions
from promea.models.aligner import Aligner, AlignerConfig
from promea.models.custom_backbone import CUSTOM_BACKBONE_NAME
from promea.models.fine_tuning import (
    BackboneProperties,
    freeze_lowest_blocks,
    get_trainable_state,
    interpolate_weights,
)
from promea.models.network import Network
from promea.prompts.clip import Clip
from promea.prompts.preparation import load_prepared_styles, prepare_styles
from promea.runtime.device import disable_autocast


class PromeaPlus(Method[PlusOptions]):
    options_type = PlusOptions
    plans_fine_tuning = True
    plan_run = staticmethod(plan_run)

    def __init__(self, network: Network, task: Task, options: PlusOptions) -> None:
        super().__init__(network.to(task.hardware.device), task, options)
        config, source, backbone = task.settings, task.source, self.backbone_properties
        statistics = compute_source_statistics(source) if options.restyles else (0, 0)
        resolved = resolve_options(options, config, backbone, *statistics)
        self.resolved, self.alignment = resolved, resolved.alignment

        if resolved.frozen:
            freeze_lowest_blocks(network.backbone, resolved.frozen)
        # Loading a model consumes random numbers, and whether one is loaded depends on the cache.
        with torch.random.fork_rng(devices=[]):
            clip = Clip(config.clip, config.clip_weights, task.hardware)
            styles = None
            if options.styles:
                styles = prepare_styles(source, config, options, clip, uses_classes=False)
            self.restyler = Restyler(source.image_size, task.hardware.dtype, options, resolved, styles)
            if resolved.head != "random" and not config.init_from:
                initialize_head(network, task, options, backbone, clip)
        self.teacher = TeacherFeatureCache(network, task) if resolved.anchor else None
        self.debiaser = HeadDebiaser(task, resolved) if resolved.doodles else None
        module, prefix = (network.backbone, "backbone") if resolved.head == "random" else (network, "")
        # Not a buffer, which would double the checkpoint: a resumed run computes the same initial state.
        state = get_trainable_state(module, prefix)
        self.initial_state = {name: tensor.to("cpu", copy=True) for name, tensor in state.items()}

    @classmethod
    def create(cls, network: Network, task: Task, options: PlusOptions) -> Method[PlusOptions]:
        return (CachedPromeaPlus if options.cached_views else cls)(network, task, options)

    @classmethod
    def check(cls, classes: Sequence[str], settings: TrainConfig, options: PlusOptions) -> None:
        if settings.prepared_styles:
            load_prepared_styles(settings.prepared_styles, classes, options)
        for name in ("anchor", "pull", "frozen"):
            value = getattr(options, name)
            message = f"{name}={value} requires pretrained weights, but weights='random': set {name}=0"
            require(not value or settings.weights != "random", message)
        require(
            settings.backbone != CUSTOM_BACKBONE_NAME or not options.frozen,
            f"frozen={options.frozen} requires a timm backbone: freeze a module with requires_grad_(False)",
        )

    @classmethod
    def get_revision(cls, backbone: BackboneProperties) -> int:
        """Runs with pretrained weights have come to be planned from their source."""
        return cls.revision + backbone.is_pretrained

    def get_resolved_options(self) -> dict[str, Any]:
        names = ("anchor", "pull", "doodles", "frozen", "head")
        return super().get_resolved_options() | {name: getattr(self.resolved, name) for name in names}

    def updates(self, phase: None) -> Sequence[Update]:
        return [Update(self.loss, max_gradient_norm=self.resolved.max_grad_norm)]

    def get_precompute_function(self, batch_size: int) -> Callable[[Tensor], dict[str, Tensor]] | None:
        if self.restyler.count_clean_rows(batch_size) == batch_size:
            return None
        return lambda pixels: {"restyled": self.restyler(pixels, self.network.encoding)}

    def recall(self, pixels: Tensor, indices: np.ndarray) -> dict[str, Tensor]:
        return {} if self.teacher is None else {"teacher": self.teacher.get_features(pixels, indices)}

    def loss(self, batch: Batch) -> Tensor:
        clean_count = self.restyler.count_clean_rows(len(batch))
        views = [self.inputs(batch.rows(0, clean_count))] if clean_count else []
        views += [batch.random["restyled"]] if clean_count < len(batch) else []
        inputs = torch.cat(views).contiguous(memory_format=torch.channels_last)
        # One pass, so that BatchNorm's statistics cover all view types together.
        features = self.network.extract_features(inputs)
        logits = self.network.compute_logits(features)
        with disable_autocast(logits):
            # Restyling can remove class evidence, so only the labels of restyled views are smoothed.
            hard_losses, smoothed_losses = (
                functional.cross_entropy(logits, batch.labels, reduction="none", label_smoothing=smoothing)
                for smoothing in (0.0, self.options.smoothing)
            )
            loss = torch.cat([hard_losses[:clean_count], smoothed_losses[clean_count:]]).mean()
            if self.teacher is not None and clean_count < len(batch):
                student, teacher = features[clean_count:], batch.random["teacher"][clean_count:]
                loss = loss + self.resolved.anchor * compute_distillation_loss(student, teacher)
            return loss

    @torch.no_grad()
    def predictor(self) -> tuple[Network, Aligner | None]:
        network, names = copy.deepcopy(self.network), self.restyler.style_names
        interpolate_weights(network, self.initial_state, self.resolved.pull)
        if self.debiaser is not None:
            self.debiaser.update_head(network)
        if not names:
            return network, None
        config = AlignerConfig(names, "image", PromeaOptions.mixing, PromeaOptions.mixing_temperature)
        return network, Aligner(config, self.restyler.amplitude(self.restyler.codes))
