"""One image's prediction, and the conversion of a batch of probabilities to predictions."""

import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import repeat
from typing import NamedTuple

import numpy as np

from promea.models.reference import compute_review_mask


class _PredictionFields(NamedTuple):
    path: str | None
    label: str | None
    confidence: float | None
    error: str | None


class Prediction(_PredictionFields):
    """The result for one image. It unpacks as (path, label, confidence, error).

    Attributes:
        path: The image's file, or None for an in-memory image.
        label: The most probable class, or None if the image is unreadable.
        confidence: The probability of `label`, or None if the image is unreadable.
        error: The reason why the image is unreadable, or None.
        ood_score: Higher for a less familiar image. 0 is typical of the source, which rarely exceeds 1.
        needs_review: Whether `ood_score` is above 1 or `confidence` is below 0.8. Both are None after an
            error, and for a model that was never calibrated.
    """

    ood_score: float | None = None
    needs_review: bool | None = None

    @cached_property
    def top(self) -> tuple[tuple[str, float], ...]:
        """The `top_k` most probable labels, in order, each with its probability. Empty after an error."""
        return () if self.label is None or self.confidence is None else ((self.label, self.confidence),)


def build_predictions(
    sources: Sequence[object],
    outputs: np.ndarray,
    errors: Mapping[int, str],
    classes: np.ndarray,
    top_k: int,
) -> list[Prediction]:
    """`outputs` is from `classify_images`, `classes` an object array, and `errors` has a message by row."""
    probabilities = outputs[:, : len(classes)]
    # In NumPy, because torch would wake its threads, which then spin on the cores that the workers need.
    if top_k == 1:
        class_indices = probabilities.argmax(1)[:, None]
    else:
        class_indices = (-probabilities).argsort(1, kind="stable")[:, :top_k]
    labels, confidences = classes[class_indices], np.take_along_axis(probabilities, class_indices, 1)
    paths = [source if source is None or type(source) is str else _get_path(source) for source in sources]
    rows = zip(paths, labels[:, 0].tolist(), confidences[:, 0].tolist(), repeat(None))
    # `tuple.__new__` skips the Python-level constructor of a named tuple.
    predictions: list[Prediction] = list(map(tuple.__new__, repeat(Prediction), rows))
    if top_k > 1:
        for prediction, top in zip(predictions, map(zip, labels.tolist(), confidences.tolist()), strict=True):
            prediction.top = tuple(top)
    if outputs.shape[1] > len(classes):
        scores = outputs[:, -1]
        flags = compute_review_mask(confidences[:, 0], scores)
        for prediction, score, flag in zip(predictions, scores.tolist(), flags.tolist(), strict=True):
            prediction.ood_score, prediction.needs_review = score, flag
    for row, error in errors.items():
        predictions[row] = Prediction(paths[row], None, None, error)
    return predictions


def _get_path(source: object) -> str | None:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else None
