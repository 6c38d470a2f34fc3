"""Fit a trained classifier's `SourceReference`, on held-out source images, plain and restyled."""

from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from msgspec import structs
from torch import Tensor
from torch.nn import functional

from promea.config.settings import TrainConfig
from promea.data.source_domain import SourceImages
from promea.formats.model import ReferenceRecord
from promea.methods.plus.options import PlusOptions
from promea.methods.plus.restyler import VIEW_TYPES, render_views
from promea.models.classifier import Classifier
from promea.models.reference import NameWeights, SourceReference, scale_probabilities
from promea.runtime.device import DeviceContext
from promea.serving.inference import FeatureInference
from promea.utils.progress import create_progress_bar, log

# The reference has this many training images per class, within the two limits.
REFERENCE_IMAGES_PER_CLASS, MIN_REFERENCE_IMAGES, MAX_REFERENCE_IMAGES = 8, 256, 2048
MAX_HELD_OUT_IMAGES, MAX_IMAGES_PER_VIEW_TYPE = 256, 48
# A smaller scale would magnify the rounding errors of the features.
MIN_OOD_SCALE = 0.005
TEMPERATURES = np.geomspace(0.25, 16, 49).tolist()
# The least is above 0, so that an image that is unlike any view still loses confidence.
EXPONENTS = np.linspace(0.25, 1.5, 11).tolist()


class LabeledOutputs(NamedTuple):
    probabilities: Tensor
    """(N, C), uncalibrated."""
    features: Tensor
    labels: Tensor

    def compute_accuracy(self) -> float:
        return round(100 * (self.probabilities.argmax(1) == self.labels).double().mean().item(), 2)


def count_reference_images(class_count: int) -> int:
    return min(max(REFERENCE_IMAGES_PER_CLASS * class_count, MIN_REFERENCE_IMAGES), MAX_REFERENCE_IMAGES)


@torch.no_grad()
def calibrate_classifier(
    classifier: Classifier, source: SourceImages, hardware: DeviceContext, names: NameWeights | None = None
) -> None:
    """Set `classifier.reference`, and move `classifier` to the CPU. The result depends on no seed."""
    classifier.reference = None
    inference, class_count = FeatureInference(classifier, hardware), len(source.classes)
    training = source.sample_balanced_indices(count_reference_images(class_count), fill=True)
    held_out = source.split.validation
    held_out = held_out[np.argsort(source.digests[held_out], kind="stable")[:MAX_HELD_OUT_IMAGES]]
    restyled = [
        np.roll(held_out, -index * MAX_IMAGES_PER_VIEW_TYPE)[:MAX_IMAGES_PER_VIEW_TYPE]
        for index in range(len(VIEW_TYPES))
    ]

    def iterate_restyled_batches() -> Iterator[Tensor]:
        for view_type, indices in zip(VIEW_TYPES, restyled, strict=True):
            for pixels in source.iterate_batches(indices, 2 * inference.batch_size):
                images = render_views(pixels, view_type, PlusOptions(), TrainConfig())
                views = (255 * images).round().clamp(0, 255).to(torch.uint8).permute(0, 2, 3, 1)
                yield from views.contiguous().split(inference.batch_size)

    plain = np.concatenate([training, held_out])
    labels, rows = torch.from_numpy(source.labels[np.concatenate([plain, *restyled])]), []
    with (
        create_progress_bar("Calibrating", len(labels)) as bar,
        torch.random.fork_rng([hardware.device] if hardware.device.type == "cuda" else []),
    ):
        torch.manual_seed(0)
        batches = chain(source.iterate_batches(plain, inference.batch_size), iterate_restyled_batches())
        for batch in inference.map_batches(batches, len(labels)):
            rows.append(batch.cpu())
            bar.update(len(batch))
    outputs, bounds = torch.cat(rows), [len(training), len(plain)]
    columns = outputs[:, :class_count], outputs[:, class_count:], labels
    parts = map(LabeledOutputs, *(column.tensor_split(bounds) for column in columns))
    counts = np.bincount(source.labels[source.split.train], minlength=class_count)
    classifier.reference = fit_reference(
        classifier.cpu(), *parts, frequencies=counts / counts.sum(), names=names
    )
    config = classifier.reference.config
    log.info(
        f"Accuracy on {config.held_out_images:,} held-out source images: {config.held_out_accuracy:.1f}%, "
        f"and {config.restyled_accuracy:.1f}% restyled. That predicts the accuracy on more images like the "
        "source's. It does not for another camera, site or style: run `promea assess RUN IMAGES` on those"
    )


@torch.no_grad()
def fit_reference(
    classifier: Classifier,
    training: LabeledOutputs,
    held_out: LabeledOutputs,
    restyled: LabeledOutputs,
    *,
    frequencies: np.ndarray,
    names: NameWeights | None,
) -> SourceReference:
    """The plain images set the temperature, so that views which erase the classes cannot distort it."""
    config = ReferenceRecord(
        class_frequencies=tuple(frequencies.tolist()),
        held_out_images=len(held_out.labels),
        held_out_accuracy=held_out.compute_accuracy(),
        restyled_accuracy=restyled.compute_accuracy(),
    )
    reference, head = (
        SourceReference(config, training.features.clone(), training.labels.clone(), names),
        classifier.network.head,
    )
    reference.config = config = fit_score_range(config, reference.compute_ood_scores(held_out.features, head))
    temperature = fit_temperature(held_out.probabilities, held_out.labels)
    scores = reference.compute_ood_scores(restyled.features, head)
    exponent = min(
        EXPONENTS,
        key=lambda x: _compute_loss(
            scale_probabilities(restyled.probabilities, scores, temperature, x), restyled.labels
        ),
    )
    reference.config = structs.replace(config, temperature=temperature, temperature_exponent=exponent)
    return reference


def fit_score_range(config: ReferenceRecord, scores: Tensor) -> ReferenceRecord:
    """Map the median of familiar images' raw `scores` to 0, and their 95th percentile to 0.5."""
    median, high = scores.nan_to_num().quantile(torch.tensor([0.5, 0.95])).tolist()
    # One or two images have next to no spread.
    scale = max(2 * (high - median), abs(median) / len(scores) ** 0.5, MIN_OOD_SCALE)
    return structs.replace(config, ood_offset=median, ood_scale=scale)


def fit_temperature(probabilities: Tensor, labels: Tensor) -> float:
    scores = torch.zeros(len(labels))
    return min(
        TEMPERATURES, key=lambda x: _compute_loss(scale_probabilities(probabilities, scores, x, 0), labels)
    )


def _compute_loss(probabilities: Tensor, labels: Tensor) -> float:
    """The labels are smoothed as by Platt (1999), so that N correct images do not imply certainty."""
    logits = probabilities.clamp(min=1e-30).log()
    return functional.cross_entropy(logits, labels, label_smoothing=1 / (len(labels) + 2)).item()
