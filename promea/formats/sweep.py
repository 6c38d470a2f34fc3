"""The files that a sweep stores: `result.json`, `target_curve.json` and `.sweep/precision-*.json`.

The last two hold a bare JSON value, which has the format of `result.json`. Scores are percentages.
"""

from typing import Any, Literal

import msgspec

from promea.formats.documents import Document, Schema

Precision = Literal["bf16", "fp16", "fp32", "int16"]
"""Also the content of `.sweep/precision-*.json`."""


class DomainRecord(Schema, frozen=True):
    images: int
    fingerprint: str
    """Covers the domain's images, labels and split."""


class DatasetRecord(Schema, frozen=True):
    name: str
    classes: list[str]
    domains: dict[str, DomainRecord]


class ValidationPoint(Schema, frozen=True):
    step: int
    views: int
    loss: float
    accuracy: float


class TrainingRecord(Schema, frozen=True):
    views: int
    steps: int
    seconds: float
    cpu_seconds: float | None
    """Includes the setup. None if the run was resumed, or its model was copied."""
    hardware: str
    processor: str | None
    threads: int
    compiled: bool
    styles: list[str]
    selected_step: int
    validation: list[ValidationPoint]


class ScoresRecord(Schema, frozen=True):
    images: int
    excluded_duplicates: int | None
    """None if copies of the training images were not excluded from the scores."""
    accuracy: float
    class_mean: float
    classes: dict[str, float]
    gate_aligned: float | None


class CurvePoint(Schema, frozen=True):
    """`target_curve.json` is a list of these."""

    step: int
    views: int
    accuracy: dict[str, float]
    """By target domain."""


class TargetCurve(Schema, frozen=True):
    images_a_domain: int
    points: list[CurvePoint]


class ResultRecord(Document, frozen=True):
    """`result.json`: everything that a report needs. It contains no absolute path."""

    KIND = "result"
    FORMAT = 2

    method: str
    source: str
    seed: int
    recipe: str
    """Empty for zero-shot CLIP."""
    changes: dict[str, Any]
    """The entries of `settings` that differ from their defaults. Files are given by name."""
    settings: dict[str, Any]
    """The flattened `RunIdentity`: `image_size`, `recipe.views`, `augmentation.flip`, `options.alpha`.
    Files are given by the first 32 digits of their hash."""
    data: DatasetRecord
    target_images: int | None
    """The maximum number of scored images per domain."""
    revision: int
    precision: Precision | None = None
    """None if unknown, as it is until the first job on a cluster has started."""
    error: str | None = None
    """A failed run has this message and no scores."""
    training: TrainingRecord | None = None
    default_mode: str = "off"
    modes: dict[str, dict[str, ScoresRecord]] = msgspec.field(default_factory=dict)
    """By alignment mode, then by domain."""
    target_curve: TargetCurve | None = None
    versions: dict[str, str] = msgspec.field(default_factory=dict)
    sources: list[str] = msgspec.field(default_factory=list)
    """The domains of `source`, if it has several."""
    grid: list[str] = msgspec.field(default_factory=list)
    """The keys of `settings` that were varied by the grids which contain this run."""
