"""What a model keeps of its source domain, to calibrate its probabilities and to score unfamiliar images."""

from typing import NamedTuple

import numpy as np
from torch import Tensor, nn
from torch.nn import functional

from promea.formats.model import ReferenceRecord

# A prediction needs review if its confidence is below the first or its `ood_score` is above the second.
MIN_CONFIDENCE, MAX_OOD_SCORE = 0.8, 1.0


class NameWeights(NamedTuple):
    """Zero-shot class weights in the space of the features. Both are empty unless the backbone is CLIP's."""

    known: Tensor
    """(C, D), of the class names."""
    unknown: Tensor
    """(M, D), of names that describe none of the classes."""


class SourceReference(nn.Module):
    """Holds the features (K, D) and labels (K,) of a bounded, class-balanced sample of training images."""

    def __init__(
        self, config: ReferenceRecord, features: Tensor, labels: Tensor, names: NameWeights | None = None
    ) -> None:
        super().__init__()
        self.config = config
        self.features, self.labels = nn.Buffer(features), nn.Buffer(labels)
        self.known_weights, self.unknown_weights = map(nn.Buffer, names or (features[:0], features[:0]))
        self.unit_features = nn.Buffer(functional.normalize(features, dim=1), persistent=False)

    def compute_distances(self, features: Tensor) -> Tensor:
        """Return each image's cosine distance to its nearest training image (Sun et al. 2022)."""
        norms = features.square().sum(1).sqrt().clamp(min=1e-12)
        return 1 - (features @ self.unit_features.T).amax(1) / norms

    def compute_ood_scores(self, features: Tensor, head: nn.Module) -> Tensor:
        """Return scores (N,) that are 0 for a typical held-out source image, and above 1 for few of them.

        Distances grow with any change of style. Names do not, so they are preferred (Jiang et al. 2024).
        """
        if len(self.unknown_weights):
            lead = (features @ self.unknown_weights.T).amax(1) - (features @ self.known_weights.T).amax(1)
            logits = head(features)
            scores = lead - logits.amax(1) + logits.mean(1)
        else:
            scores = self.compute_distances(features)
        return (scores - self.config.ood_offset) / self.config.ood_scale


def scale_probabilities(
    probabilities: Tensor, ood_scores: Tensor, temperature: float, exponent: float
) -> Tensor:
    """Apply a temperature that grows with the scores above 1. The order of the classes does not change."""
    temperatures = temperature * ood_scores.detach().clamp(min=MAX_OOD_SCORE)[:, None] ** exponent
    return (probabilities.clamp(min=1e-30).log() / temperatures).softmax(1)


def compute_review_mask[T: (Tensor, np.ndarray)](confidences: T, ood_scores: T) -> T:
    return (confidences < MIN_CONFIDENCE) | (ood_scores > MAX_OOD_SCORE)
