"""Assess a model on unlabeled images: its accuracy, its predicted classes, and which images to label."""

import csv
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from promea.adaptation.accuracy_estimate import estimate_accuracy
from promea.adaptation.target_images import (
    ImagePaths,
    TargetImages,
    list_images,
    load_calibrated_model,
    predict_images,
    sample_indices,
)
from promea.config.settings import RuntimeConfig
from promea.evaluation.gallery_page import Gallery, render_gallery_page
from promea.models.classifier import Classifier, ModelConfig
from promea.models.reference import MAX_OOD_SCORE, compute_review_mask
from promea.utils.outputs import check_output, write_output

PRODUCER = "promea assess"
PAGE_FILE, LABELS_FILE = "assessment.html", "labels.csv"
GALLERY_SIZE = 24
LABELS_PER_CLASS, MIN_LABELS, MAX_LABELS = 5, 20, 200
CLUSTERING_STEPS = 10
MAX_LISTED_CLASSES = 30
# A larger total variation distance between the predicted and the source's class frequencies is reported.
MAX_FREQUENCY_DISTANCE = 0.25


@dataclass(frozen=True)
class Assessment:
    """What can be said about a model on a set of images without labels. Accuracies are in percent.

    Attributes:
        images: the number of readable images.
        estimated_accuracy: the mean calibrated confidence, or None.
        interval: the lowest and the highest plausible accuracy, or None.
        reason: why there is no estimate, or None.
        source_accuracy: the accuracy on the labeled images that the model was calibrated on, if any.
        unfamiliar: the percentage of images whose `ood_score` is above 1.
        needs_review: the percentage of images that are unfamiliar or uncertain.
        class_frequencies: the percentage of images that is predicted as each class.
        source_class_frequencies: the percentage of the training images in each class.
        warnings: what the figures suggest checking.
        to_label: the paths of the images that are most worth labeling.
        adapted: whether the model has seen images of a target domain.
        unreadable: one error message for each image that cannot be read.
    """

    images: int
    estimated_accuracy: float | None
    interval: tuple[float, float] | None
    reason: str | None
    source_accuracy: float | None
    unfamiliar: float
    needs_review: float
    class_frequencies: dict[str, float]
    source_class_frequencies: dict[str, float]
    warnings: list[str]
    to_label: list[str]
    adapted: bool
    unreadable: list[str]

    def to_dict(self) -> dict[str, Any]:
        """Return the object that `promea assess --json` prints."""
        return asdict(self)

    def format_summary(self) -> Iterator[str]:
        """Yield one sentence for each finding."""
        subject = f"Estimated accuracy{' of the adapted model' * self.adapted} on {self.images:,} images"
        if self.interval is None:
            yield f"{subject}: unknown, because {self.reason}."
        else:
            low, high = self.interval
            yield f"{subject}: {self.estimated_accuracy}%, plausibly from {low}% to {high}%."
        yield f"{self.unfamiliar:.0f}% of them are unfamiliar, and {self.needs_review:.0f}% need review."
        yield from self.warnings

    def format_frequency_table(self) -> list[list[str]]:
        """Return a header and one row for each class, or for those that differ most from the source."""
        predicted, source = self.class_frequencies, self.source_class_frequencies
        listed = set(sorted(source, key=lambda x: -abs(predicted[x] - source[x]))[:MAX_LISTED_CLASSES])
        rows = [[name, f"{predicted[name]:.1f}", f"{source[name]:.1f}"] for name in source if name in listed]
        return [["class", "% predicted", "% expected" if self.adapted else "% of the source"], *rows]


def assess_model(
    run: Path,
    images: ImagePaths,
    output_directory: Path | None,
    runtime: RuntimeConfig,
    backbone: nn.Module | None,
) -> Assessment:
    for path in (output_directory / PAGE_FILE, output_directory / LABELS_FILE) if output_directory else ():
        check_output(path, PRODUCER)
    paths = list_images(images)
    classifier, _ = load_calibrated_model(run, backbone)
    target = predict_images(classifier, paths, sample_indices(len(paths)), runtime)
    assessment = summarize_predictions(target, classifier)
    if output_directory:
        _write_label_file(assessment.to_label, output_directory / LABELS_FILE)
        _write_page(assessment, target, classifier.config, output_directory / PAGE_FILE)
    return assessment


def summarize_predictions(target: TargetImages, classifier: Classifier) -> Assessment:
    assert classifier.reference is not None
    classes, config = classifier.config.classes, classifier.reference.config
    frequencies = np.bincount(target.labels, minlength=len(classes)) / len(target.labels)
    expected = np.array(config.class_frequencies)
    distance, warnings = float(np.abs(frequencies - expected).sum() / 2), []
    # The second term bounds the distance that sampling alone is expected to cause.
    if distance > max(MAX_FREQUENCY_DISTANCE, np.sqrt(expected / len(target.labels)).sum() / 2):
        index = (frequencies - expected).argmax()
        warnings.append(
            f"{frequencies[index]:.0%} of the images are predicted as {classes[index]!r}, against "
            f"{expected[index]:.0%} in training. Unless that is their true frequency, the model is biased."
        )
    accuracy, interval, reason = estimate_accuracy(
        target.confidences, target.ood_scores, distance, config.held_out_images
    )
    return Assessment(
        images=len(target.paths),
        estimated_accuracy=accuracy,
        interval=interval,
        reason=reason,
        source_accuracy=config.held_out_accuracy,
        unfamiliar=round(100 * float((target.ood_scores > MAX_OOD_SCORE).mean()), 2),
        needs_review=round(100 * float(compute_review_mask(target.confidences, target.ood_scores).mean()), 2),
        class_frequencies=dict(zip(classes, (100 * frequencies).round(2).tolist(), strict=True)),
        source_class_frequencies=dict(zip(classes, (100 * expected).round(2).tolist(), strict=True)),
        warnings=warnings,
        to_label=[target.paths[index] for index in select_images_to_label(target, len(classes))],
        adapted=classifier.config.adaptation is not None,
        unreadable=target.errors,
    )


def select_images_to_label(target: TargetImages, class_count: int) -> list[int]:
    """Return the most typical image of each cluster, with more clusters among the uncertain images.

    The least confident images alone would be outliers and near copies of each other (Prabhu et al. 2021).
    """
    count = min(max(LABELS_PER_CLASS * class_count, MIN_LABELS), MAX_LABELS, len(target.sample))
    units = functional.normalize(target.features - target.features.mean(0), dim=1)
    weights = torch.from_numpy(1.1 - target.confidences[target.sample])
    centers = units[torch.multinomial(weights, count, generator=torch.Generator().manual_seed(0))]
    # Importing scikit-learn's k-means would take longer than predicting a hundred images.
    for _ in range(CLUSTERING_STEPS):
        assignment = (units @ centers.T).argmax(1)
        centers = functional.normalize(
            (1e-3 * centers).index_add_(0, assignment, weights[:, None] * units), dim=1
        )
    return target.sample[(centers @ units.T).argmax(1).unique().numpy()].tolist()


def _write_label_file(paths: list[str], output_path: Path) -> None:
    """It shows no prediction, which would bias the labels. The paths are absolute, so none is a formula."""
    with (
        write_output(output_path, PRODUCER) as temporary_path,
        temporary_path.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file,
    ):
        csv.writer(file, lineterminator="\n").writerows([("path", "label"), *((path, "") for path in paths)])


def _write_page(assessment: Assessment, target: TargetImages, config: ModelConfig, output_path: Path) -> None:
    def format_caption(index: int) -> str:
        label, confidence = config.classes[target.labels[index]], target.confidences[index]
        return f"{label} ({confidence:.0%}), ood_score {target.ood_scores[index]:.2f}"

    def create_gallery(title: str, note: str, keys: np.ndarray) -> Gallery:
        items = [
            (
                target.paths[i],
                format_caption(i),
            )
            for i in keys.argsort(kind="stable")[:GALLERY_SIZE]
        ]
        return Gallery(title, note, items, config.bit_depth)

    galleries = [
        create_gallery("The least familiar images", "Few source images score above 1.", -target.ood_scores),
        create_gallery(
            "The most uncertain images", "Each has its predicted class and confidence.", target.confidences
        ),
    ]
    title = f"A model trained on {config.source}, on new images"
    page = render_gallery_page(
        title, galleries, list(assessment.format_summary()), assessment.format_frequency_table()
    )
    with write_output(output_path, PRODUCER) as temporary_path:
        temporary_path.write_text(page, encoding="utf-8")
