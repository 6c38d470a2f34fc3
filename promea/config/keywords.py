"""The keyword arguments of the API, for editors and type checkers. `settings` documents them."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypedDict

from promea.config.recipes import RecipeName

type Normalization = tuple[Sequence[float], Sequence[float]]
"""The mean and the standard deviation of red, green and blue in [0, 1]."""


class DeviceKeywords(TypedDict, total=False):
    device: str
    precision: Literal["auto", "bf16", "fp16", "fp32", "int16"]


class RuntimeKeywords(DeviceKeywords, total=False):
    compile: Literal["auto", "on", "off"]
    decoder: Literal["auto", "pillow", "dali"]
    memory_gb: float | None


class ClipKeywords(DeviceKeywords, total=False):
    source_word: str | None
    clip: str | Path
    clip_weights: str | Path
    image_size: int


class TableKeywords(TypedDict, total=False):
    path_column: str | None
    label_column: str | None
    image_root: str | Path | None


class EvaluateKeywords(TableKeywords, RuntimeKeywords, total=False):
    pass


class CalibrateKeywords(EvaluateKeywords, total=False):
    source: str | list[str] | tuple[str, ...] | None
    class_map: str | Path | None
    split_seed: int
    skip_bad_files: bool


class StyleKeywords(ClipKeywords, CalibrateKeywords, total=False):
    styles: list[str] | tuple[str, ...]
    language_model: str | Path
    options: Mapping[str, Any]


class TrainKeywords(StyleKeywords, total=False):
    method: str | Path
    recipe: RecipeName
    seed: int
    steps: int | None
    resize: Literal["auto", "stretch", "pad"]
    weights: str | Path
    init_from: str | Path | None
    batch_size: int | None
    learning_rate: float | None
    weight_decay: float | None
    optimizer: Literal["auto", "sgd", "adamw"]
    freeze: float | None
    head_init: Literal["auto", "random", "probe"]
    balanced: bool
    tensorboard: bool
    prepared_styles: str | Path | None
    augmentation: Mapping[str, Any]
