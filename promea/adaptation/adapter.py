"""Write a new model whose head is adapted to a target domain. The backbone stays as it is."""

import os
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from promea.adaptation.correction_selection import MIN_IMAGES_PER_CLASS, Selection, select_corrections
from promea.adaptation.head_corrections import AdaptationProblem, Labels
from promea.adaptation.label_files import ClassFrequencies, read_labels, resolve_frequencies
from promea.adaptation.target_images import (
    ImagePaths,
    list_arguments,
    list_images,
    load_calibrated_model,
    predict_images,
    sample_indices,
)
from promea.config.settings import RuntimeConfig
from promea.data.duplicates.identification import identify_images
from promea.data.duplicates.signatures import ImageIdentities
from promea.data.source_domain import check_unreadable_images, sample_balanced_rows
from promea.engine.calibration import count_reference_images, fit_score_range
from promea.engine.run_directory import RunDirectory
from promea.errors import require
from promea.formats.model import AdaptationRecord, ReferenceRecord
from promea.models.linear_heads import Head
from promea.models.reference import SourceReference
from promea.models.serialization import load_source_identities, read_weights_checksum, save_model

MAX_LABELS, MAX_CLASSES = 10_000, 2000


@dataclass(frozen=True)
class Adaptation:
    """What `promea.adapt` did. Accuracies are balanced, in percent, and None without labels.

    Attributes:
        images: the number of images that were used, with and without labels.
        labels: the number of labeled images.
        new_classes: the classes that only the labels name.
        corrections: what was changed. If it is empty, the new model predicts as its parent does.
        reason: why nothing was changed, or None.
        accuracy_before: the parent's accuracy on the labeled images.
        accuracy: the new model's, by cross-validation on them.
    """

    images: int
    labels: int
    new_classes: list[str]
    corrections: list[str]
    reason: str | None
    accuracy_before: float | None
    accuracy: float | None

    def to_dict(self) -> dict[str, Any]:
        """Return the object that `promea adapt --json` prints."""
        return asdict(self)


@torch.no_grad()
def adapt_model(
    run: Path,
    images: ImagePaths,
    output_directory: Path,
    runtime: RuntimeConfig,
    *,
    labels_path: Path | None,
    class_frequencies: ClassFrequencies | None,
    skip_bad_files: bool,
    backbone: nn.Module | None,
) -> Adaptation:
    arguments = list_arguments(images)
    paths = list_images(arguments)
    classifier, reference = load_calibrated_model(run, backbone)
    config, network = classifier.config, classifier.network
    names = read_labels(labels_path, arguments, config.classes) if labels_path else {}
    require(
        len(names) <= MAX_LABELS,
        f"adapt takes {MAX_LABELS:,} labels, not {len(names):,}: use train --init-from",
    )
    new_classes = sorted(set(names.values()) - set(config.classes))
    classes = (*config.classes, *new_classes)
    require(len(classes) <= MAX_CLASSES, f"adapt supports {MAX_CLASSES:,} classes, not {len(classes):,}")
    frequencies = (
        None if class_frequencies is None else torch.tensor(resolve_frequencies(class_frequencies, classes))
    )
    labeled_files = set(map(os.path.realpath, names))
    sample = (paths[index] for index in sample_indices(len(paths)))
    paths = [*sorted(names), *(path for path in sample if os.path.realpath(path) not in labeled_files)]

    with RunDirectory(output_directory).acquire_for_new_model():
        target = predict_images(classifier, paths, np.arange(len(paths)), runtime)
        check_unreadable_images(target.errors, skip_bad_files)
        labeled_paths = [path for path in target.paths if path in names]
        indices = {name: index for index, name in enumerate(classes)}
        label_classes = torch.tensor([indices[names[path]] for path in labeled_paths], dtype=torch.int64)
        for name in new_classes:
            require(indices[name] in label_classes, f"the new class {name!r} has no readable image")
        labels = Labels(torch.arange(len(labeled_paths)), label_classes)
        head = Head(network.head.weight.data, network.head.bias.data)
        problem = AdaptationProblem(head, len(classes), reference.features, reference.labels, target.features)
        selection = select_corrections(problem, labels, frequencies)

        if selection.corrections:
            network.head = nn.utils.skip_init(nn.Linear, network.head.in_features, len(classes))
            network.head.load_state_dict(selection.head._asdict())
            classifier.reference = _create_reference(problem, labels, selection, reference.config)
        counts = len(target.paths), len(labeled_paths)
        accuracies = selection.accuracy_before, selection.accuracy
        record = AdaptationRecord(
            run.resolve().name, read_weights_checksum(run), *counts, selection.corrections, *accuracies
        )
        classifier.config = replace(config, classes=classes, adaptation=record)
        # `evaluate` excludes validation images from every target's scores.
        seen = load_source_identities(run)
        validation = ImageIdentities.concatenate([seen.validation, identify_images(labeled_paths)])
        save_model(classifier, seen._replace(validation=validation), output_directory)
    reason = None if selection.corrections else _explain_no_change(len(labeled_paths), frequencies)
    return Adaptation(*counts, new_classes, list(selection.corrections), reason, *accuracies)


def _explain_no_change(label_count: int, frequencies: Tensor | None) -> str:
    if label_count:
        return "the labels do not show that any correction helps"
    if frequencies is not None:
        return f"class frequencies require at least {MIN_IMAGES_PER_CLASS} images per class"
    return (
        "without labels or class frequencies, a bias of the model cannot be told from a change in the classes"
    )


def _create_reference(
    problem: AdaptationProblem, labels: Labels, selection: Selection, parent: ReferenceRecord
) -> SourceReference:
    """Prefer the target's images, under their labels or predictions, and fill up with the source's."""
    predictions = (
        functional.linear(problem.features, *selection.head)
        .argmax(1)
        .index_put((labels.rows,), labels.classes)
    )
    order = torch.randperm(len(predictions), generator=torch.Generator().manual_seed(0))
    order = torch.cat([labels.rows, order[order >= len(labels.rows)]])
    features = torch.cat([problem.features[order], problem.source_features])
    classes = torch.cat([predictions[order], problem.source_labels])
    rows = sample_balanced_rows(
        classes.numpy(), count_reference_images(problem.class_count), problem.class_count, fill=True
    )
    # Without labels, the logits keep the spread that the parent's have.
    spread_ratio = problem.compute_logit_std(selection.head) / problem.compute_logit_std(problem.head)
    config = ReferenceRecord(
        class_frequencies=tuple(
            (predictions.bincount(minlength=problem.class_count) / len(predictions)).tolist()
        ),
        held_out_images=len(labels.rows),
        held_out_accuracy=selection.accuracy,
        restyled_accuracy=None,
        temperature=selection.temperature or parent.temperature * spread_ratio.item(),
        temperature_exponent=parent.temperature_exponent,
    )
    reference = SourceReference(config, features[rows], classes[rows])
    # Each kept image's distance to the nearest other one stands in for that of a held-out image.
    distances = 1 - (reference.unit_features @ reference.unit_features.T).fill_diagonal_(-1).amax(1)
    reference.config = fit_score_range(config, distances)
    return reference
