"""What a checkpoint holds, when one is due, and how a run resumes from it."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import msgspec
import torch
from torch import Tensor

from promea.engine.run_directory import RunDirectory
from promea.engine.train_step import TrainStep
from promea.formats.run import Checkpoint, ProgressRecord, RankRecord, ValidationRecord
from promea.utils.progress import log

CHECKPOINT_SECONDS = 15.0
# A large model on a slow disk is saved less often, to keep saving below this fraction of the time.
MAX_SAVE_TIME_FRACTION = 0.02


@dataclass
class TrainState:
    """The trainer's position. See `ProgressRecord` for the fields."""

    step: int = 0
    seconds: float = 0.0
    losses: list[float] = field(default_factory=list)
    validations: list[ValidationRecord] = field(default_factory=list)
    selected_index: int | None = None
    selected_weights: dict[str, Tensor] = field(default_factory=dict)


class CheckpointTimer:
    def __init__(self) -> None:
        self.due_time = time.monotonic() + CHECKPOINT_SECONDS

    def is_due(self) -> bool:
        return time.monotonic() >= self.due_time

    @contextmanager
    def measure_save(self) -> Iterator[None]:
        start_time = time.monotonic()
        yield
        end_time = time.monotonic()
        self.due_time = end_time + max(CHECKPOINT_SECONDS, (end_time - start_time) / MAX_SAVE_TIME_FRACTION)


def create_checkpoint(state: TrainState, train_step: TrainStep) -> Checkpoint:
    """Every rank must call this. Only the result of rank 0 is complete."""
    distributed, device, tensors = (
        train_step.distributed,
        train_step.method.task.hardware.device,
        train_step.get_state(),
    )
    rng_states = {"cpu": torch.get_rng_state()}
    if device.type == "cuda":
        rng_states["cuda"] = torch.cuda.get_rng_state(device)
    _, *other_ranks = distributed.all_gather_values((distributed.find_divergent_tensors(tensors), rng_states))
    progress = ProgressRecord(
        step=state.step,
        seconds=state.seconds,
        losses=state.losses,
        epochs=state.validations,
        selected=state.selected_index,
        selected_state=state.selected_weights,
    )
    rank_states = [RankRecord(*rank_state) for rank_state in ((tensors, rng_states), *other_ranks)]
    return Checkpoint(progress, rank_states, train_step.grad_scaler.state_dict())


def restore_checkpoint(run_directory: RunDirectory, train_step: TrainStep) -> TrainState:
    """Load the checkpoint into `train_step` and the default generators. Return its state, or a new one."""
    distributed, device = train_step.distributed, train_step.method.task.hardware.device
    content = distributed.run_on_main_process(
        lambda: msgspec.to_builtins(run_directory.load_checkpoint(), builtin_types=[Tensor])
    )
    if content is None:
        return TrainState()
    checkpoint = msgspec.convert(content, Checkpoint)
    progress, rank_states = checkpoint.progress, checkpoint.rank_states
    log.info("Resuming after step %d of %d", progress.step, train_step.total_steps)
    if len(rank_states) != distributed.world_size:
        log.warning(
            f"The number of processes was {len(rank_states)} and is now {distributed.world_size}. The "
            "images and schedule stay the same, but the weights will differ from an uninterrupted run's."
        )
    if checkpoint.grad_scaler:
        train_step.grad_scaler.load_state_dict(checkpoint.grad_scaler)
    tensors = rank_states[0].tensors
    # An additional rank starts from the tensors of rank 0, and keeps its own seed.
    if distributed.rank < len(rank_states):
        local_state = rank_states[distributed.rank]
        tensors = tensors | local_state.tensors
        torch.set_rng_state(local_state.random["cpu"])
        if device.type == "cuda" and "cuda" in local_state.random:
            torch.cuda.set_rng_state(local_state.random["cuda"], device)
    for name, tensor in train_step.get_state().items():
        tensor.copy_(tensors[name])
    return TrainState(
        step=progress.step,
        seconds=progress.seconds,
        losses=progress.losses,
        validations=progress.epochs,
        selected_index=progress.selected,
        selected_weights=progress.selected_state,
    )
