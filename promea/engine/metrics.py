"""Accuracy in percent, overall and by class, and which classes are taken for which."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Scores:
    images: int
    accuracy: float
    class_mean: float
    """The mean of the classes' accuracies, which always giving the commonest answer does not flatter."""
    classes: dict[str, float]
    """Only the classes that have images."""


def compute_scores(labels: np.ndarray, predicted: np.ndarray, classes: Sequence[str]) -> Scores:
    counts = np.bincount(labels, minlength=len(classes))
    right = np.bincount(labels[labels == predicted], minlength=len(classes))
    by_class = {
        classes[index]: float(100 * right[index] / counts[index]) for index in np.flatnonzero(counts).tolist()
    }
    return Scores(
        len(labels), float(100 * right.sum() / len(labels)), float(np.mean([*by_class.values()])), by_class
    )


def compute_confusion(
    labels: np.ndarray, predicted: np.ndarray, classes: Sequence[str]
) -> dict[str, dict[str, int]]:
    """How often each true class got each answer. Without zeros, it has no more cells than images."""
    cells, counts = np.unique(labels.astype(np.int64) * len(classes) + predicted, return_counts=True)
    rows: dict[str, dict[str, int]] = {}
    for cell, count in zip(cells.tolist(), counts.tolist(), strict=True):
        true, answer = divmod(cell, len(classes))
        rows.setdefault(classes[true], {})[classes[answer]] = count
    return rows
