"""Every setting of training and inference. torch is not imported, so `--help` and errors are fast."""

import dataclasses
import inspect
import math
import types
import typing
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from promea.config.recipes import AUTO_BACKBONE, RECIPE_OVERRIDES, RECIPES, Recipe, RecipeName
from promea.errors import PromeaError, format_names, require

BasicAlignment = Literal["off", "always", "gate", "blend"]
Alignment = Literal[BasicAlignment, "selective"]
IMAGE_SIZES = range(16, 2049)
MAX_SEED = 2**63 - 1
DEFAULT_METHOD = "promea-plus"


@dataclass(frozen=True, kw_only=True)
class RuntimeConfig:
    """How a job runs. These settings change its speed and rounding, not its meaning."""

    device: str = "auto"
    """cpu, cuda or cuda:N. By default the first visible GPU, or else the CPU."""
    precision: Literal["auto", "bf16", "fp16", "fp32", "int16"] = "auto"
    """By default bf16 where it is native, fp16 on a GPU that has only that, and int16 with AVX2 alone."""
    compile: Literal["auto", "on", "off"] = "auto"
    """Use torch.compile. By default only for long jobs on a GPU, since a CPU gains nothing."""
    decoder: Literal["auto", "pillow", "dali"] = "auto"
    """By default DALI where it is installed and the device is a GPU."""
    memory_gb: float | None = None
    """Keep the process under this much memory: images that would not fit are streamed from their files."""

    def __post_init__(self) -> None:
        _check_positive(self, "memory_gb")


@dataclass(frozen=True, kw_only=True)
class TableConfig:
    """How a table of images is read, where that cannot be inferred."""

    path_column: str | None = None
    """The table's column that holds each image or its path."""
    label_column: str | None = None
    """The table's column that holds each image's class."""
    image_root: Path | None = None
    """The directory that holds the table's images. By default they are searched for beside and below it."""

    def get_table_config(self) -> "TableConfig":
        """Return these three settings without those of a subclass."""
        return TableConfig(**{name: getattr(self, name) for name in TableConfig.__dataclass_fields__})


DEFAULT_TABLE_CONFIG = TableConfig()


@dataclass(frozen=True, kw_only=True)
class SourceConfig(TableConfig):
    """The training images, and how text describes them."""

    source: str | tuple[str, ...] | None = None
    """The domain to train on, or several. Required when DATA holds more than one."""
    class_map: Path | None = None
    """A CSV or JSON file that renames classes."""
    split_seed: int = 0
    """Seeds the 90/10 split of a dataset that defines no split."""
    skip_bad_files: bool = False
    """Report unreadable images and continue without them."""
    styles: tuple[str, ...] = ()
    """Style words for the prompts. By default a masked language model proposes them."""
    source_word: str | None = None
    """The source's style in words. By default its directory's name if that is a style, or else "photo"."""
    clip: str = "ViT-B-32-quickgelu"
    """An open_clip architecture, or a local open_clip model directory."""
    clip_weights: str = "openai"
    """An open_clip pretrained tag, or a local weights file."""
    language_model: str = "google-bert/bert-base-uncased"
    """The masked language model that proposes style words: a Hugging Face name or a local directory."""

    @property
    def source_names(self) -> tuple[str, ...]:
        return (self.source,) if isinstance(self.source, str) else self.source or ()

    def __post_init__(self) -> None:
        if len(names := self.source_names) < 2:  # a custom method reads a single source as a string
            object.__setattr__(self, "source", next(iter(names), None))
        _check_range(self, "split_seed", 0, MAX_SEED)
        require(
            all(map(str.strip, self.styles)) and len(set(self.styles)) == len(self.styles),
            f"styles must be distinct and not empty, but got {format_names(self.styles)}",
        )


@dataclass(frozen=True, kw_only=True)
class StyleConfig(SourceConfig):
    """What `promea styles` computes."""

    image_size: int = 224
    """The size at which styles are calibrated. They then serve for any size."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """Options of the prompts, such as style_count=12."""

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_range(self, "image_size", IMAGE_SIZES[0], IMAGE_SIZES[-1])


@dataclass(frozen=True, kw_only=True)
class TrainConfig(SourceConfig):
    """What a training run computes."""

    method: str = DEFAULT_METHOD
    """promea-plus, promea (the paper's method), erm, a comparison method such as mixstyle, or your .py file.
    If it is omitted, a resumed run keeps its method."""
    recipe: RecipeName = "standard"
    """Sets the defaults of the image size, length, backbone and optimizer."""
    seed: int = 0
    """Seeds the class head, the order of images and the augmentation."""
    steps: int | None = None
    """Train for this many steps."""
    image_size: int | None = None
    """Images are resized to a square of this many pixels per side."""
    resize: Literal["auto", "stretch", "pad"] = "auto"
    """stretch scales each axis to the square. pad keeps the aspect ratio and fills the remainder with gray.
    By default stretch, unless promea-plus finds that it erases the classes."""
    backbone: str | None = None
    """A timm model name, or auto, with which promea-plus chooses one from the source. `train` defaults to
    auto for promea-plus under quick and standard, and otherwise to the recipe's."""
    weights: str = "pretrained"
    """The backbone's starting weights: pretrained, random, or a local file."""
    init_from: Path | None = None
    """Continue from the model of this run, with its backbone and the head's rows of its classes."""
    batch_size: int | None = None
    """Views per step, or images per step under the paper recipes."""
    learning_rate: float | None = None
    """The peak learning rate."""
    weight_decay: float | None = None
    """Weight decay of the backbone and the class head."""
    optimizer: Literal["auto", "sgd", "adamw"] = "auto"
    """By default AdamW for a pretrained transformer, unless a learning rate is given, and otherwise SGD."""
    freeze: float | None = None
    """The fraction of the backbone's blocks, from the input, that do not learn. 1 trains only the head."""
    head_init: Literal["auto", "random", "probe"] = "auto"
    """probe fits the head to the pretrained features first. It is the default with AdamW or frozen blocks."""
    balanced: bool = False
    """Sample every class equally often."""
    prepared_styles: Path | None = None
    """A file from `promea styles`. The prompts stay fixed and CLIP is not needed."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """The method's own options, such as alpha=0.3."""
    augmentation: Mapping[str, Any] = field(default_factory=dict)
    """Changes to the base augmentation: min_area, jitter, hue, grey, flip."""
    tensorboard: bool = False
    """Also write the metrics for TensorBoard, in the run directory. It may change when a run resumes."""

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_range(self, "seed", 0, MAX_SEED)
        _check_range(self, "steps", 1)
        _check_range(self, "batch_size", 4)
        _check_positive(self, "learning_rate")
        _check_range(self, "weight_decay", 0)
        _check_range(self, "freeze", 0, 1)
        _check_range(self, "image_size", IMAGE_SIZES[0], IMAGE_SIZES[-1])
        require(
            not (self.styles and self.prepared_styles),
            "expected either styles or prepared_styles, but got both: a styles file has its own style words",
        )

    def resolve_recipe(self, image_count: int) -> Recipe:
        """Return the recipe for `image_count` training images, with the overrides of these settings."""
        changes = {name: getattr(self, name) for name in RECIPE_OVERRIDES if getattr(self, name) is not None}
        if self.backbone == AUTO_BACKBONE:
            del changes["backbone"]
        if self.resize != "auto":
            changes["resize"] = self.resize
        return dataclasses.replace(RECIPES[self.recipe](image_count), **changes)


def _check_range(config: object, name: str, minimum: float, maximum: float = math.inf) -> None:
    """Both bounds are inclusive, and None is accepted."""
    value = getattr(config, name)
    expected = f"{minimum} or more" if maximum == math.inf else f"from {minimum} to {maximum}"
    require(value is None or minimum <= value <= maximum, f"{name} must be {expected}, but got {value}")


def _check_positive(config: object, name: str) -> None:
    value = getattr(config, name)
    require(value is None or value > 0, f"{name} must be above 0, but got {value}")


def parse_config[T](config_type: type[T], values: Mapping[str, Any], description: str) -> T:
    """Build the dataclass `config_type`, checking names and types. Errors call an entry `description`."""
    hints = typing.get_type_hints(config_type)
    fields = {}
    for key, value in values.items():
        name = key.replace("-", "_")
        if name not in hints:
            raise PromeaError(f"unknown {description} {key!r}; expected: {format_names(hints, 40) or 'none'}")
        fields[name] = _convert_value(value, hints[name], f"the {description} {key!r}")
    return config_type(**fields)


def parse_with_runtime[T](values: Mapping[str, Any], config_type: type[T]) -> tuple[T, RuntimeConfig]:
    """Split one flat mapping into a `config_type` and a `RuntimeConfig`."""
    names = RuntimeConfig.__dataclass_fields__
    runtime = {key: values[key] for key in values if key.replace("-", "_") in names}
    others = {key: values[key] for key in values if key not in runtime}
    return parse_config(config_type, others, "setting"), parse_config(RuntimeConfig, runtime, "setting")


def _convert_value(value: Any, hint: Any, subject: str) -> Any:
    import msgspec  # not needed for `--help`

    plain_value = str(value) if isinstance(value, Path) else value
    # msgspec rejects some unions that a custom method's options may have, so each member is tried.
    is_union = typing.get_origin(hint) in (types.UnionType, typing.Union)
    if not isinstance(value, float) or math.isfinite(value):
        for member in typing.get_args(hint) if is_union else [hint]:
            with suppress(msgspec.ValidationError):
                return msgspec.convert(plain_value, member, dec_hook=_convert_path)
    raise PromeaError(f"{subject} must be {inspect.formatannotation(hint)}, but got {value!r}")


def _convert_path(hint: type, value: Any) -> Any:
    return Path(value) if hint is Path else value
