"""The training loop."""

import copy
import dataclasses
import math
import time
from collections.abc import Callable
from contextlib import ExitStack, closing

import msgspec
import numpy as np
import torch
from torch import Tensor

from promea.engine.batches import iterate_step_inputs
from promea.engine.checkpoint_selection import should_select
from promea.engine.checkpoints import CheckpointTimer, TrainState, create_checkpoint, restore_checkpoint
from promea.engine.run_directory import TENSORBOARD_DIRECTORY, RunDirectory
from promea.engine.signals import defer_signals
from promea.engine.tensorboard_logger import TensorBoardLogger
from promea.engine.train_step import TrainStep
from promea.engine.validation import copy_classifier, validate_method
from promea.errors import Interrupted, PromeaError
from promea.formats.run import ValidationRecord
from promea.models.classifier import Classifier, ModelConfig
from promea.runtime.allocator import retain_heap_memory
from promea.utils.progress import create_progress_bar, log

# Reading a loss synchronizes the host with a GPU.
STEPS_BETWEEN_LOSS_CHECKS = {"cpu": 1, "cuda": 100}

ValidationCallback = Callable[[int, int, Classifier], object]
"""Receives the number of steps and of views so far, and a copy of the model as it would be served."""


class Trainer:
    def __init__(
        self,
        train_step: TrainStep,
        model_config: ModelConfig,
        run_directory: RunDirectory,
        images_per_step: int,
    ) -> None:
        self.train_step = train_step
        self.distributed = train_step.distributed
        self.method = train_step.method
        self.task = self.method.task
        self.model_config = model_config
        self.run_directory = run_directory
        self.images_per_step = images_per_step
        self.validation_callback: ValidationCallback | None = None
        self.tensorboard: TensorBoardLogger | None = None
        self.state = TrainState()
        self.pending_losses: list[Tensor] = []
        self.training_image_count = len(self.task.source.split.train)
        self.epochs_per_validation = math.ceil(
            self.task.recipe.min_validation_steps * images_per_step / self.training_image_count
        )

    def train_model(self) -> Classifier:
        """Train to the last step, from the checkpoint if there is one, and return the selected model."""
        if not self.distributed.is_main_process:
            # All ranks were built from one seed, and would otherwise sample the same augmentation.
            entropy = np.random.SeedSequence([self.task.settings.seed, self.distributed.rank])
            torch.manual_seed(int(entropy.generate_state(1)[0]))
        self.state = state = restore_checkpoint(self.run_directory, self.train_step)
        with defer_signals() as signals, retain_heap_memory(), ExitStack() as stack:
            with self.distributed.propagate_errors():
                if self.task.settings.tensorboard and self.distributed.is_main_process:
                    logger = TensorBoardLogger(self.run_directory.path / TENSORBOARD_DIRECTORY, state.seconds)
                    self.tensorboard = stack.enter_context(closing(logger))
                    logger.log_metrics(state.validations)
            self._run_steps(signals)

        assert state.selected_index is not None, "the last validation is always a candidate"
        validations = [
            msgspec.structs.replace(validation, selected=index == state.selected_index)
            for index, validation in enumerate(state.validations)
        ]
        self.distributed.run_on_main_process(lambda: self.run_directory.write_metrics(validations))
        selected = validations[state.selected_index]
        log.info("Selected step %d: %.1f%% on source validation", selected.step, selected.validation_accuracy)
        self.method.load_state_dict(self.method.state_dict() | state.selected_weights)
        return copy_classifier(self.method, self.model_config)

    def _run_steps(self, signals: list[int]) -> None:
        state, steps = self.state, range(self.state.step, self.train_step.total_steps)
        distributed, device = self.distributed, self.task.hardware.device
        self.start_time = time.monotonic() - state.seconds
        timer = CheckpointTimer()
        with (
            closing(iterate_step_inputs(self.method, self.images_per_step, steps, distributed)) as batches,
            create_progress_bar("Training", steps.stop, "steps", steps.start) as bar,
        ):
            for step, inputs in zip(steps, batches, strict=True):
                epoch, next_epoch = self._get_epoch(step), self._get_epoch(step + 1)
                if step == 0 or epoch > self._get_epoch(step - 1):
                    self.method.before_epoch(epoch)
                    distributed.broadcast_state(self.train_step.get_state())
                self.pending_losses.append(self.train_step(step, *inputs))
                state.step = step + 1
                bar.update()
                if state.step % STEPS_BETWEEN_LOSS_CHECKS[device.type] == 0:
                    with distributed.propagate_errors():
                        self._read_losses()
                interval = self.epochs_per_validation
                if state.step == steps.stop or next_epoch // interval > epoch // interval:
                    bar.set_postfix_str(self._run_validation(), refresh=False)
                signal_number, is_due = distributed.all_reduce_max(
                    signals[0] if signals else 0, timer.is_due()
                )
                if signal_number or is_due:
                    with timer.measure_save():
                        self._save_checkpoint()
                if signal_number:
                    message = f"stopped after step {state.step} of {steps.stop}; the same command resumes"
                    raise Interrupted(message, signal_number)

    def _get_epoch(self, step: int) -> int:
        return step * self.images_per_step // self.training_image_count

    def _read_losses(self) -> None:
        losses = torch.stack(self.pending_losses).tolist() if self.pending_losses else []
        self.pending_losses.clear()
        for step, loss in enumerate(losses, self.state.step - len(losses) + 1):
            if not math.isfinite(loss):
                raise self._create_divergence_error(f"the loss became {loss} at step {step}")
        self.state.losses += losses

    def _check_finite(self) -> None:
        with self.distributed.propagate_errors():
            self._read_losses()
            tensors = self.train_step.get_method_state().values()
            if not torch.stack([tensor.isfinite().all() for tensor in tensors]).all():
                raise self._create_divergence_error(f"weights became non-finite at step {self.state.step}")

    def _create_divergence_error(self, cause: str) -> PromeaError:
        return PromeaError(
            f"{cause}. That step was not saved: any checkpoint in {str(self.run_directory.path)!r} precedes "
            f"it. Try a --learning-rate below {self.method.base_learning_rate}, with another --out."
        )

    def _run_validation(self) -> str:
        """Validate, update the selected weights and log. Return a summary for the progress bar."""
        self._check_finite()
        # Each rank has its own BatchNorm statistics, and all must score the same model.
        self.distributed.broadcast_state(self.train_step.get_method_state())
        state, total_steps = self.state, self.train_step.total_steps
        is_warmup = self.method.is_warming_up(state.step - 1, total_steps)
        model_config = (
            dataclasses.replace(self.model_config, alignment="off") if is_warmup else self.model_config
        )
        scores = validate_method(self.method, model_config, self.distributed)
        validation = ValidationRecord(
            epoch=round(state.step * self.images_per_step / self.training_image_count, 2),
            step=state.step,
            loss=float(np.mean(state.losses)),
            validation_accuracy=scores.accuracy,
            validation_class_mean=scores.class_mean,
            seconds=round(time.monotonic() - self.start_time, 1),
        )
        state.losses.clear()
        state.validations.append(validation)
        best = None if state.selected_index is None else state.validations[state.selected_index]
        if should_select(validation, best, self.task, total_steps, is_warmup):
            state.selected_index = len(state.validations) - 1
            state.selected_weights = copy.deepcopy(self.train_step.get_method_state())
        self.distributed.run_on_main_process(lambda: self._log_validation(model_config))
        return f"loss {validation.loss:.3f}, validation {scores.accuracy:.1f}%"

    def _log_validation(self, model_config: ModelConfig) -> None:
        self.run_directory.write_metrics(self.state.validations)
        if self.tensorboard:
            self.tensorboard.log_metrics(self.state.validations)
        if self.validation_callback:
            # The callback affects neither the run's RNG state nor its measured time.
            callback_start, step, device = time.monotonic(), self.state.step, self.task.hardware.device
            view_count = round(step * self.images_per_step * self.method.views_per_image())
            with torch.random.fork_rng([device] if device.type == "cuda" else []):
                self.validation_callback(step, view_count, copy_classifier(self.method, model_config))
            self.start_time += time.monotonic() - callback_start

    def _save_checkpoint(self) -> None:
        self._check_finite()
        self.state.seconds = time.monotonic() - self.start_time
        checkpoint = create_checkpoint(self.state, self.train_step)
        self.distributed.run_on_main_process(lambda: self.run_directory.save_checkpoint(checkpoint))
