"""The files of a run directory: `run.json`, `metrics.jsonl` and `checkpoint.pt`."""

from typing import Any, Literal

import msgspec

from promea.formats.documents import Document, Schema
from promea.utils.storage import hash_json


class SettingsRecord(Schema, frozen=True):
    """Every setting that affects the model, with defaults filled in. Files are given by their hash."""

    source: str
    split_seed: int
    styles: tuple[str, ...]
    source_word: str | None
    clip: str
    clip_weights: str
    language_model: str
    method: str
    recipe: str
    seed: int
    steps: int | None
    image_size: int
    resize: Literal["auto", "stretch", "pad"]
    backbone: str
    weights: str
    batch_size: int
    learning_rate: float
    weight_decay: float
    balanced: bool
    prepared_styles: str | None
    options: dict[str, Any]
    augmentation: dict[str, float]
    optimizer: str = "auto"
    freeze: float | None = None
    head_init: str = "auto"
    init_from: str | None = None
    method_file: str | None = None
    """The hash of a custom method's source files."""
    module: str | None = None
    """The hash of a custom backbone."""


class DataRecord(Schema, frozen=True):
    fingerprint: str
    """Covers the source's images, labels and split."""
    training_images: int
    validation_images: int
    bit_depth: int


class RecipeRecord(Schema, frozen=True):
    """Its `backbone` and `image_size` are those that were built, which may differ from the settings'."""

    image_size: int
    backbone: str
    views: int
    epochs: int
    batch_size: int
    learning_rate: float
    weight_decay: float
    nesterov: bool
    schedule: Literal["one-cycle", "constant", "step"]
    warm_up: float
    select_after: float
    match_paper: bool = msgspec.field(name="literal")
    resize: Literal["stretch", "pad"]
    optimizer: Literal["sgd", "adamw"] = "sgd"
    freeze: float = 0.0
    head_init: Literal["random", "probe"] = "random"
    min_validation_steps: int = 20
    explicit_defaults: tuple[str, ...] = ()


class RunIdentity(Schema, frozen=True):
    """Everything that determines a trained model, apart from hardware and precision."""

    settings: SettingsRecord
    data: DataRecord
    recipe: RecipeRecord
    revision: int
    """`Method.get_revision`."""

    def compute_hash(self) -> str:
        """Return the hash that names the run."""
        fields = {name: getattr(self, name) for name in RunIdentity.__struct_fields__}
        return hash_json(msgspec.to_builtins(fields))[:16]


class PlanRecord(Schema, frozen=True):
    steps: int
    images_per_step: int
    views_per_image: float


class MachineRecord(Schema, frozen=True):
    hardware: str
    compiled: bool
    processes: int


class Overrides(Schema, frozen=True):
    """The result of `Method.plan_run`, which replaces defaults in `settings`, and its evidence."""

    recipe: dict[str, Any] = msgspec.field(default_factory=dict)
    augmentation: dict[str, float] = msgspec.field(default_factory=dict)
    options: dict[str, int | float] = msgspec.field(default_factory=dict)
    probe_accuracies: dict[str, float] = msgspec.field(default_factory=dict)
    """In percent, by transform."""
    backbone_accuracies: dict[str, dict[str, float]] = msgspec.field(default_factory=dict)
    """In percent, by candidate backbone and test."""
    notes: list[str] = msgspec.field(default_factory=list)
    """What was logged about these choices."""


class RunRecord(RunIdentity, Document, frozen=True):
    """`run.json`, written once when the run starts."""

    KIND = "run"
    FORMAT = 2

    id: str | None
    """`compute_hash()` before `overrides` changed `recipe`, or None for a run that started in format 1."""
    resolved_options: dict[str, Any]
    """`Method.get_resolved_options()`."""
    overrides: Overrides
    plan: PlanRecord
    machine: MachineRecord
    versions: dict[str, str]


class ValidationRecord(Schema, frozen=True, omit_defaults=True):
    """One line of `metrics.jsonl`, which has the format of `run.json`. Scores are percentages."""

    epoch: float
    step: int
    loss: float
    validation_accuracy: float
    validation_class_mean: float
    seconds: float
    selected: bool | None = None
    """None until the run has finished."""


class ProgressRecord(Schema, frozen=True):
    step: int
    seconds: float
    losses: list[float]
    """One for each step since the last validation."""
    epochs: list[ValidationRecord]
    selected: int | None
    """The index in `epochs` of the validation whose weights are in `selected_state`."""
    selected_state: dict[str, Any]


class RankRecord(Schema, frozen=True):
    tensors: dict[str, Any]
    """`method.<state_dict key>` and `momentum.<group>.<index>`. Ranks above 0 hold only those that differ."""
    random: dict[str, Any]
    """The generator state by device type."""


class Checkpoint(Document, frozen=True):
    """`checkpoint.pt`. Values of type `Any` in its sections are tensors."""

    KIND = "checkpoint"
    FORMAT = 2

    progress: ProgressRecord
    rank_states: list[RankRecord]
    grad_scaler: dict[str, float | int]
