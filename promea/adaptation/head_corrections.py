"""Corrections of a linear head for a target domain. Each is a function of frozen features."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from promea.models.linear_heads import Head, fit_new_rows

NEIGHBOR_COUNT = 5
PROPAGATION_STEPS, PROPAGATION_WEIGHT = 8, 0.7
SELF_TRAINING_ROUNDS = 3
# Both are in units of one unlabeled image: the weight of a labeled image, and of a class's source images.
LABEL_WEIGHT, SOURCE_CLASS_WEIGHT = 5.0, 2.0
# Relative to the mean variance of the features.
LABEL_SHRINKAGE, SELF_TRAINING_SHRINKAGE = 100.0, 3.0
# The standard deviation of the logits from which pseudo-labels are taken.
LOGIT_STD = 4.0
MATCHING_STEPS = 30
MIN_FREQUENCY = 1e-4


class Labels(NamedTuple):
    rows: Tensor
    """Indices of the target's images."""
    classes: Tensor


@dataclass(frozen=True)
class AdaptationProblem:
    head: Head
    """The parent's, whose classes come first."""
    class_count: int
    source_features: Tensor
    source_labels: Tensor
    features: Tensor
    """(N, D), of the target's images."""

    @cached_property
    def source_means(self) -> Tensor:
        """(C, D). A class that the reference lacks gets zeros."""
        return _compute_means(self.source_features, self._encode(self.source_labels))

    @cached_property
    def neighbors(self) -> Tensor:
        """(N, K): the indices of each image's most similar images."""
        units = functional.normalize(self.features - self.features.mean(0), dim=1)
        count = min(NEIGHBOR_COUNT + 1, len(units))  # the first is the image itself
        return torch.cat([(chunk @ units.T).topk(count).indices[:, 1:] for chunk in units.split(1024)])

    def add_new_classes(self, labels: Labels) -> Head:
        """Return the parent's head, with a fitted row for each new class."""
        new_count = self.class_count - len(self.head.bias)
        if not new_count:
            return self.head
        head = Head(
            functional.pad(self.head.weight, (0, 0, 0, new_count)),
            functional.pad(self.head.bias, (0, new_count)),
        )
        # The source's images are also shifted, so that the target domain is not taken for the new class.
        shifted = self.source_features + self._estimate_shift(labels)
        features = torch.cat([self.source_features, shifted, self.features[labels.rows]])
        classes = torch.cat([self.source_labels, self.source_labels, labels.classes])
        return fit_new_rows(features, classes, head, torch.arange(self.class_count) >= len(self.head.bias))

    def fit_labels(self, labels: Labels) -> Head:
        """Average the shifted head and a discriminant of the labeled images. It assumes no frequencies."""
        shift, head = self._estimate_shift(labels), self.add_new_classes(labels)
        centered, targets = self.features - self.features.mean(0), self._encode(labels.classes)
        means = _compute_means(*self._append_source(self.features[labels.rows], targets, shift, weight=1.0))
        discriminant = _solve_discriminant(means, centered.T @ centered / len(centered), LABEL_SHRINKAGE)
        weight = self._standardize(head).weight + self._standardize(discriminant).weight
        # The offsets that come closest to equal logits at the midpoint of each pair of class means.
        midpoint_logits = ((weight * means).sum(1)[:, None] + weight @ means.T) / 2
        return Head(weight, (midpoint_logits.T - midpoint_logits).mean(1))

    def estimate_frequencies(self, head: Head) -> Tensor:
        """Return the mean of the probabilities that `head` gives the target's images."""
        return functional.linear(self.features, *self._standardize(head)).softmax(1).mean(0)

    def self_train(self, head: Head, labels: Labels, frequencies: Tensor) -> Head:
        """Refit `head` to its pseudo-labels, smoothed over neighbors and matched to `frequencies` (C,)."""
        frequencies = functional.normalize(frequencies.clamp(min=MIN_FREQUENCY), 1, 0)
        weights = torch.ones(len(self.features), 1).index_fill_(0, labels.rows, LABEL_WEIGHT)
        known = self._encode(labels.classes)
        source_frequencies = frequencies * self._encode(self.source_labels).amax(0)
        shift = self.features.mean(0) - source_frequencies @ self.source_means / source_frequencies.sum()
        for _ in range(SELF_TRAINING_ROUNDS):
            logits = functional.linear(self.features, *self._match_frequencies(head, frequencies))
            seeds = scores = weights * logits.softmax(1).index_put((labels.rows,), known)
            for _ in range(PROPAGATION_STEPS):
                scores = seeds.lerp(functional.embedding_bag(self.neighbors, scores), PROPAGATION_WEIGHT)
            logits = 2 * scores.clamp(min=1e-12).log()
            targets = (logits + _fit_offsets(logits, frequencies)).softmax(1).index_put((labels.rows,), known)
            features, targets = self._append_source(
                self.features, weights * targets, shift, SOURCE_CLASS_WEIGHT
            )
            means, center = _compute_means(features, targets), features.mean(0)
            x, m = features - center, means - center
            scatter = (x.T * targets.sum(1)) @ x - (m.T * targets.sum(0)) @ m
            head = _solve_discriminant(means, scatter / targets.sum(), SELF_TRAINING_SHRINKAGE)
        return self._match_frequencies(head, frequencies)

    def compute_logit_std(self, head: Head) -> Tensor:
        logits = (self.features - self.features.mean(0)) @ (head.weight - head.weight.mean(0)).T
        return logits.square().mean().sqrt().clamp(min=1e-6)

    def _standardize(self, head: Head) -> Head:
        return head.scale(LOGIT_STD / self.compute_logit_std(head))

    def _match_frequencies(self, head: Head, frequencies: Tensor) -> Head:
        weight = self._standardize(head).weight
        bias = -weight @ self.features.mean(0)
        return Head(weight, bias + _fit_offsets(functional.linear(self.features, weight, bias), frequencies))

    def _estimate_shift(self, labels: Labels) -> Tensor:
        """Return the mean offset (D,) of the labeled images from their classes' source means."""
        is_known = torch.isin(labels.classes, self.source_labels)
        residuals = self.features[labels.rows] - self.source_means[labels.classes]
        return residuals[is_known].sum(0) / is_known.sum().clamp(min=1)

    def _append_source(
        self, features: Tensor, targets: Tensor, shift: Tensor, weight: float
    ) -> tuple[Tensor, Tensor]:
        """Append the shifted source means, so that a class that is absent from the target keeps a row."""
        source_targets = weight * self._encode(self.source_labels).amax(0).diag()
        return torch.cat([features, self.source_means + shift]), torch.cat([targets, source_targets])

    def _encode(self, classes: Tensor) -> Tensor:
        return functional.one_hot(classes, self.class_count).float()


def _compute_means(features: Tensor, targets: Tensor) -> Tensor:
    return targets.T @ features / targets.sum(0).clamp(min=1e-12)[:, None]


def _solve_discriminant(means: Tensor, covariance: Tensor, shrinkage: float) -> Head:
    center, ridge = means.mean(0), shrinkage * covariance.diagonal().mean().clamp(min=1e-12)
    weight = torch.linalg.solve(covariance + ridge * torch.eye(len(covariance)), (means - center).T).T
    return Head(weight, -(weight * (means + center)).sum(1) / 2)


def _fit_offsets(logits: Tensor, frequencies: Tensor) -> Tensor:
    """Return the offsets (C,) that make the mean probabilities `frequencies`, by Sinkhorn's iteration."""
    offsets = torch.zeros_like(frequencies)
    for _ in range(MATCHING_STEPS):
        offsets += (frequencies / (logits + offsets).softmax(1).mean(0).clamp(min=1e-12)).log()
    return offsets
