"""Run a calibrated model on a new domain's image files, keeping the features of a bounded sample."""

import os
from collections.abc import Iterable, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from promea.config.settings import RuntimeConfig
from promea.data.layouts.file_search import find_images
from promea.errors import PromeaError, format_names, format_unreadable_report, require
from promea.models.classifier import Classifier
from promea.models.reference import SourceReference
from promea.models.serialization import load_model
from promea.runtime.compilation import should_compile
from promea.runtime.device import create_device_context
from promea.serving.inference import Inference
from promea.utils.progress import create_progress_bar

MAX_SAMPLE_SIZE = 4000

type ImagePaths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


class TargetImages(NamedTuple):
    """The readable images. `features` has a row for each index in `sample`."""

    paths: list[str]
    labels: np.ndarray
    confidences: np.ndarray
    ood_scores: np.ndarray
    sample: np.ndarray
    features: Tensor
    errors: list[str]


class _TargetInference(Inference):
    def compute_outputs(self, pixels: Tensor) -> Tensor:
        probabilities, ood_scores, features = self.classifier.compute_outputs(pixels, self.alignment)
        assert ood_scores is not None
        confidences, labels = probabilities.max(1)
        return torch.column_stack([labels.float(), confidences, ood_scores, features])


def load_calibrated_model(run: Path, backbone: nn.Module | None) -> tuple[Classifier, SourceReference]:
    classifier = load_model(run, backbone)
    if classifier.reference is None:
        raise PromeaError(
            f"the model in {str(run)!r} predates calibration, so it has no record of its source. Run "
            "`promea calibrate RUN DATA --out NEW_RUN`, where DATA is what it was trained on, and use NEW_RUN"
        )
    return classifier, classifier.reference


def list_arguments(images: ImagePaths) -> list[str]:
    return [os.fspath(path) for path in ([images] if isinstance(images, str | os.PathLike) else images)]


def list_images(images: ImagePaths) -> list[str]:
    """Return the absolute path of each image, once. `images` has files, directories and glob patterns."""
    arguments = list_arguments(images)
    paths = list(dict.fromkeys(map(os.path.abspath, find_images(arguments))))
    require(bool(paths), f"there is no image in {format_names(arguments)}")
    return paths


def sample_indices(count: int) -> np.ndarray:
    return np.sort(np.random.default_rng(0).permutation(count)[:MAX_SAMPLE_SIZE])


def predict_images(
    classifier: Classifier, paths: Sequence[str], sample: np.ndarray, runtime: RuntimeConfig
) -> TargetImages:
    """Keep the features of the images with the sorted indices `sample`."""
    hardware = create_device_context(runtime)
    compiled = should_compile(runtime, hardware.device, len(paths) * classifier.config.image_size**2)
    inference = _TargetInference(classifier, hardware, compiled=compiled)
    scalars, features, offset = np.empty((len(paths), 3), np.float32), [], 0
    errors: dict[int, str] = {}
    is_readable, is_sampled = np.ones(len(paths), bool), np.isin(np.arange(len(paths)), sample)
    with (
        closing(inference.predict_files(paths, runtime.decoder, len(paths))) as results,
        create_progress_bar("Predicting", len(paths)) as bar,
    ):
        for batch, outputs in results:
            rows, span = outputs.cpu().numpy(), slice(offset, offset + len(outputs))
            errors |= {offset + index: message for index, message in batch.errors.items()}
            is_readable[span][list(batch.errors)] = False
            scalars[span] = rows[:, :3]
            features.append(rows[is_sampled[span] & is_readable[span], 3:])
            offset += len(rows)
            bar.update(len(rows))
    messages = list(errors.values())
    if not is_readable.any():
        raise PromeaError(f"No image is readable. {format_unreadable_report(messages)}")
    labels, confidences, ood_scores = scalars[is_readable].T
    return TargetImages(
        [path for index, path in enumerate(paths) if index not in errors],
        labels.astype(np.int64),
        confidences,
        ood_scores,
        np.flatnonzero(is_sampled[is_readable]),
        torch.from_numpy(np.concatenate(features)),
        messages,
    )
