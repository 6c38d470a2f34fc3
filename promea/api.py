"""The public functions that take datasets and run directories. Each imports its implementation lazily."""

import dataclasses
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from promea.config import keywords
from promea.config.recipes import AUTO_BACKBONE, CLIP_IMAGE_SIZE
from promea.config.settings import (
    Alignment,
    RuntimeConfig,
    SourceConfig,
    StyleConfig,
    TableConfig,
    TrainConfig,
    parse_config,
    parse_with_runtime,
)
from promea.errors import require

if TYPE_CHECKING:
    from torch import nn
    from torch.utils.data import Dataset

    from promea.adaptation.adapter import Adaptation
    from promea.adaptation.assessment import Assessment
    from promea.adaptation.label_files import ClassFrequencies
    from promea.adaptation.target_images import ImagePaths
    from promea.data.check import LabelIssue
    from promea.evaluation.results import Evaluation
    from promea.serving.model import Model

type Data = str | os.PathLike[str] | Dataset[Any] | Iterable[Any]
"""A path, a torch or Hugging Face dataset, or a dict of datasets by domain or by split."""


def train(
    data: Data,
    out: str | Path,
    *,
    backbone: "str | nn.Module | None" = None,
    normalisation: keywords.Normalization | None = None,
    classes: Sequence[str] | None = None,
    **settings: Unpack[keywords.TrainKeywords],
) -> "Model":
    """Train a classifier on the source domains of `data`, or resume the run in `out`.

    A finished run is loaded without further training. The caller's RNG state is preserved.

    Args:
        data: a directory of classes or of domains, a table of images, a torch or Hugging Face dataset of
            `(image, label)` items, or a dict of datasets by domain or by split.
        out: the run directory. It is created if it does not exist.
        backbone: a timm model name, or a module, a copy of which is trained under a new linear head.
            Default: "auto" for promea-plus under the recipes quick and standard, otherwise the recipe's.
        normalisation: `(mean, std)` of the module's RGB inputs, for values in [0, 1]. Valid only if
            `backbone` is a module. Default: a timm module's own values, or else ImageNet's.
        classes: the class names of a dataset's integer labels, in label order. Not valid with a path.
        **settings: the options of `promea train` with underscores, such as `source`, `method`, `recipe`
            and `device`. `options` is `--set`, as a dict. Without `method`, a new run trains
            "promea-plus" and a resumed run keeps its recorded method.

    Returns:
        The model of the checkpoint that validation on the source domain selected.

    Raises:
        PromeaError: if a setting is unknown or invalid, `data` cannot be read, `out` holds a run with
            other settings or data, or the loss stops being finite.
        KeyboardInterrupt: on SIGINT or SIGTERM during training, after a checkpoint is saved.

    Example:
        >>> model = promea.train("data", "runs/photo", source="photo", recipe="quick")
    """
    from promea.engine.resolved_config import resolve_default_backbone
    from promea.engine.run import run_training
    from promea.engine.run_directory import RunDirectory
    from promea.models.custom_backbone import CustomBackbone

    if backbone is None or isinstance(backbone, str):
        require(normalisation is None, f"normalisation= requires a module of your own, but got {backbone=}")
        name, module = backbone, None
    else:
        weights = settings.get("weights")
        require("weights" not in settings, f"{weights=} requires a timm name; a module has its own weights")
        name, module = None, CustomBackbone(backbone, normalisation)
    config, runtime = parse_with_runtime({**settings, "backbone": name}, TrainConfig)
    image_size, keep_method = config.resolve_recipe(image_count=1).image_size, "method" not in settings
    if module is None and not isinstance(data, str | os.PathLike) and config.image_size is None:
        # Images in memory are stored at this size, before "auto" has chosen the backbone.
        record = RunDirectory(Path(out)).read_record()
        if resolve_default_backbone(config, record).backbone == AUTO_BACKBONE:
            image_size = max(image_size, CLIP_IMAGE_SIZE)
    with _open_as_path(data, classes, image_size, config, config.resize != "stretch") as (path, config):
        run_training(
            path,
            Path(out),
            config,
            runtime,
            custom_backbone=module,
            keep_recorded_method=keep_method,
            selects_backbone=True,
        )
    return load(out, backbone=module, **dataclasses.asdict(runtime))


def load(
    run: str | Path, *, backbone: "nn.Module | None" = None, **runtime: Unpack[keywords.RuntimeKeywords]
) -> "Model":
    """Load the model of a finished run. This needs neither CLIP nor network access.

    Args:
        run: the run directory, or any directory with its `model.json` and `model.safetensors`.
        backbone: a module with the architecture that `train` was given; its weights are ignored. Required
            only if `train` warned that the architecture could not be saved.
        **runtime: `device`, `precision`, `compile`, `decoder` and `memory_gb`, as on the command line.

    Returns:
        The model, on `device`.

    Raises:
        PromeaError: if `run` holds no model, the model is corrupt or has a newer format, a required
            `backbone` is missing or does not match, or a keyword is unknown or invalid.

    Example:
        >>> promea.load("runs/photo", device="cpu").predict("cat.jpg")[0].label
    """
    from promea.serving.model import Model

    return Model.load(Path(run), parse_config(RuntimeConfig, runtime, "setting"), backbone)


def evaluate(
    run: str | Path,
    data: Data,
    *,
    alignment: Alignment | None = None,
    class_map: str | Path | None = None,
    classes: Sequence[str] | None = None,
    shared_classes: bool = False,
    predictions: str | Path | None = None,
    errors: str | Path | None = None,
    backbone: "nn.Module | None" = None,
    **settings: Unpack[keywords.EvaluateKeywords],
) -> "Evaluation":
    """Score the model of a finished run on every domain of `data`.

    Classes match the model's by name. Training images and their duplicates are excluded from every score.
    An unreadable file raises nothing: it is excluded, and listed in `Evaluation.unreadable`.

    Args:
        run: the run directory.
        data: a path, a dataset or a dict of datasets, as for `train`.
        alignment: "off", "always", "gate", "blend" or "selective". Default: the model's saved mode.
        class_map: a CSV or JSON file that renames the classes of `data` to the model's.
        classes: the class names of a dataset's integer labels, in label order. Not valid with a path.
        shared_classes: exclude the images of classes that the model lacks, instead of raising.
        predictions: a CSV file to write, with each scored image's prediction.
        errors: an HTML file to write, with each domain's most confident errors.
        backbone: as for `load`.
        **settings: the runtime keywords of `load`, and `path_column`, `label_column` and `image_root`.

    Returns:
        The scores of each domain, in percent.

    Raises:
        PromeaError: if the model or `data` cannot be read, the model lacks the `alignment` mode or a class
            of `data`, no image remains to be scored, or a keyword is unknown or invalid.

    Example:
        >>> promea.evaluate("runs/photo", "data").target_mean
    """
    from promea.evaluation.evaluator import evaluate_modes
    from promea.models.serialization import load_model_config

    class_map = None if class_map is None else Path(class_map)
    table, runtime = parse_with_runtime(settings, TableConfig)
    config = load_model_config(Path(run))
    is_path = isinstance(data, str | os.PathLike)
    require(is_path or predictions is None, "predictions= lists file paths, so data must be a path")
    with _open_as_path(data, classes, config.image_size, table, config.resize == "pad") as (path, table):
        (evaluation,) = evaluate_modes(
            Path(run),
            path,
            [alignment],
            class_map,
            runtime,
            use_cache=False,  # a single evaluation does not amortize writing the decoded images
            backbone=backbone,
            table=table,
            shared_classes=shared_classes,
            predictions_path=None if predictions is None else Path(predictions),
            errors_path=None if errors is None else Path(errors),
        ).values()
    return evaluation


def assess(
    run: str | Path,
    images: "ImagePaths",
    out: str | Path | None = None,
    *,
    backbone: "nn.Module | None" = None,
    **runtime: Unpack[keywords.RuntimeKeywords],
) -> "Assessment":
    """Estimate how the model of a finished run does on unlabeled images.

    Args:
        run: the run directory.
        images: an image file, a directory to search or a glob pattern, or several of those.
        out: a directory for the page `assessment.html`, and for `labels.csv` with the images to label.
        backbone: as for `load`.
        **runtime: as for `load`.

    Returns:
        The estimate or why there is none, the predicted class frequencies, and the images to label.

    Raises:
        PromeaError: if the model cannot be read or predates calibration, no image is readable, or a file in
            `out` exists and is not an unedited output of this function.

    Example:
        >>> promea.assess("runs/photo", "new_camera").estimated_accuracy
    """
    from promea.adaptation.assessment import assess_model

    output_directory = None if out is None else Path(out)
    return assess_model(
        Path(run), images, output_directory, parse_config(RuntimeConfig, runtime, "setting"), backbone
    )


def adapt(
    run: str | Path,
    images: "ImagePaths",
    out: str | Path,
    *,
    labels: str | Path | None = None,
    class_frequencies: "ClassFrequencies | None" = None,
    skip_bad_files: bool = False,
    backbone: "nn.Module | None" = None,
    **runtime: Unpack[keywords.RuntimeKeywords],
) -> "Adaptation":
    """Write a new model whose head is corrected for the domain of `images`. `run` is not modified.

    Args:
        run: the run directory. Its training data is not needed.
        images: as for `assess`.
        out: the directory of the new model, which must hold no run or model.
        labels: a table with the columns `path` and `label`. A label may be empty, or name a new class.
        class_frequencies: "equal", or the true frequency of each class among `images`, in any unit.
        skip_bad_files: exclude unreadable images, instead of raising.
        backbone: as for `load`.
        **runtime: as for `load`.

    Returns:
        The corrections that were kept, and with labels the accuracy before and after.

    Raises:
        PromeaError: if the model, an image or `labels` cannot be read, or an argument is invalid.

    Example:
        >>> promea.adapt("runs/photo", "new_camera", "runs/new_camera", labels="labels.csv").accuracy
    """
    from promea.adaptation.adapter import adapt_model

    return adapt_model(
        Path(run),
        images,
        Path(out),
        parse_config(RuntimeConfig, runtime, "setting"),
        labels_path=None if labels is None else Path(labels),
        class_frequencies=class_frequencies,
        skip_bad_files=skip_bad_files,
        backbone=backbone,
    )


def calibrate(
    run: str | Path,
    data: Data,
    out: str | Path,
    *,
    classes: Sequence[str] | None = None,
    backbone: "nn.Module | None" = None,
    **settings: Unpack[keywords.CalibrateKeywords],
) -> None:
    """Write a calibrated copy of a model that an earlier release trained. Its labels do not change.

    Args:
        run: the run directory, which is not modified.
        data: what the model was trained on, as for `train`.
        out: the directory of the new model, which must hold no run or model.
        classes: the class names of a dataset's integer labels, in label order. Not valid with a path.
        backbone: as for `load`.
        **settings: `source`, `class_map` and `skip_bad_files` as for `train`, and those of `evaluate`.

    Raises:
        PromeaError: if the model or `data` cannot be read, or `data` is not the model's source.
    """
    from promea.adaptation.recalibration import calibrate_model
    from promea.models.serialization import load_model_config

    config, runtime = parse_with_runtime(settings, SourceConfig)
    model = load_model_config(Path(run))
    with _open_as_path(data, classes, model.image_size, config, model.resize == "pad") as (path, config):
        calibrate_model(Path(run), path, Path(out), config, runtime, backbone)


def audit_labels(
    data: str | Path, *, class_map: str | Path | None = None, **settings: Unpack[keywords.EvaluateKeywords]
) -> "list[LabelIssue]":
    """Find the images of `data` whose label is probably wrong. It needs no trained model.

    Args:
        data: a directory of classes or of domains, or a table of images. Each domain is audited on its own.
        class_map: a CSV or JSON file that renames classes.
        **settings: as for `evaluate`.

    Returns:
        The issues, the most certain first, each with `path`, `label`, `suggested_label`, `domain` and `odds`.

    Raises:
        PromeaError: if `data` or the pretrained weights cannot be read, or a keyword is unknown or invalid.
    """
    from promea.evaluation.label_audit import audit_dataset

    table, runtime = parse_with_runtime(settings, TableConfig)
    return audit_dataset(data, None if class_map is None else Path(class_map), table, runtime)


def prepare_styles(
    data: Data,
    out: str | Path,
    *,
    classes: Sequence[str] | None = None,
    **settings: Unpack[keywords.StyleKeywords],
) -> None:
    """Compute the styles of a source domain with CLIP, for `train(..., prepared_styles=out)` without CLIP.

    Args:
        data: a path, a dataset or a dict of datasets, as for `train`.
        out: the safetensors file to write.
        classes: the class names of a dataset's integer labels, in label order. Not valid with a path.
        **settings: the options of `promea styles` with underscores, such as `source`, `styles`, `clip` and
            `device`. `options` is `--set`, as a dict.

    Raises:
        PromeaError: if a setting is unknown or invalid, `data` or a pretrained model cannot be read, or
            `out` exists and is not an unedited output of this function or of `promea styles`.
    """
    from promea.prompts.style_export import export_styles

    config, runtime = parse_with_runtime(settings, StyleConfig)
    with _open_as_path(data, classes, config.image_size, config) as (path, config):
        export_styles(path, Path(out), config, runtime)


@contextmanager
def _open_as_path[C: TableConfig](
    data: Data, classes: Sequence[str] | None, image_size: int, config: C, supports_pad: bool = False
) -> Iterator[tuple[Path, C]]:
    """Yield a path for `data`, and the config to read it with. A dataset is written to a temporary CSV."""
    if isinstance(data, str | os.PathLike):
        require(classes is None, f"classes= requires a dataset, but got the path {data!r}; use class_map=")
        yield Path(data), config
        return
    from promea.data.adapters.datasets import materialize_dataset

    sources, default_domain = (
        (config.source_names, "source") if isinstance(config, SourceConfig) else ((), "data")
    )
    with materialize_dataset(
        data, classes, image_size, sources, default_domain, config, supports_pad
    ) as path:
        # The table settings have been applied, and the CSV has the standard columns.
        yield path, dataclasses.replace(config, **vars(TableConfig()))
