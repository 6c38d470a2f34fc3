"""The result of `promea.evaluate`, and its JSON form."""

from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from promea.config.settings import Alignment
from promea.engine.metrics import Scores


@dataclass(frozen=True)
class DomainScores(Scores):
    """The scores of one domain. Accuracies are in percent.

    Attributes:
        images: the number of scored images.
        accuracy: the accuracy over those images.
        class_mean: the balanced accuracy, which is the mean of `classes`.
        classes: the accuracy of each class that has a scored image.
        confusion: `confusion[true_class][predicted_class]` is an image count. Zeros are omitted.
        gate_aligned: the percentage of images that the gate aligns, or would align in the mode "gate".
            None in the mode "off".
        majority_baseline: the accuracy of always predicting the most frequent class of these images.
        excluded_duplicates: the number of images excluded as duplicates of source images. A source's own
            training images are not counted.
        excluded_unknown_classes: the number of images excluded by `shared_classes=True`.
    """

    confusion: dict[str, dict[str, int]]
    gate_aligned: float | None
    majority_baseline: float = 0.0
    excluded_duplicates: int = 0
    excluded_unknown_classes: int = 0

    def to_dict(self) -> dict[str, Any]:
        """Return this domain's object in the output of `promea evaluate --json`."""
        return {
            "images": self.images,
            "accuracy": self.accuracy,
            "class_mean": self.class_mean,
            "classes": dict(self.classes),
            "confusion": deepcopy(self.confusion),
            "gate_aligned": self.gate_aligned,
            "majority_baseline": self.majority_baseline,
            "excluded_duplicates": self.excluded_duplicates,
            "excluded_unknown_classes": self.excluded_unknown_classes,
        }


@dataclass
class Evaluation:
    """The scores of one model, in one alignment mode, on every domain of a dataset.

    Attributes:
        source: the domain that the model was trained on. Only its held-out images are scored.
        method: the training method.
        alignment: the alignment mode of the predictions.
        domains: the `DomainScores` of each domain that has a scored image, sources included.
        unreadable: one error message for each image that was excluded because it cannot be read.
        other_sources: further domains that hold training images, because the training data merged them
            with `source`.
        unscored_classes: for each domain, those of its classes that have no scored image.
        adapted: whether the model has seen images of a target domain, so that its scores are not results of
            domain generalization.
    """

    source: str
    method: str
    alignment: Alignment
    domains: dict[str, DomainScores] = field(default_factory=dict)
    unreadable: list[str] = field(default_factory=list)
    other_sources: list[str] = field(default_factory=list)
    unscored_classes: dict[str, list[str]] = field(default_factory=dict)
    adapted: bool = False

    @property
    def sources(self) -> list[str]:
        """`source`, followed by `other_sources`."""
        return [self.source, *self.other_sources]

    @property
    def targets(self) -> list[str]:
        """The scored domains that are not sources."""
        return [name for name in self.domains if name not in self.sources]

    @property
    def target_mean(self) -> float | None:
        """The unweighted mean of the targets' accuracies in percent, or None if there is no target."""
        accuracies = [self.domains[name].accuracy for name in self.targets]
        return float(np.mean(accuracies)) if accuracies else None

    def to_dict(self) -> dict[str, Any]:
        """Return the object that `promea evaluate --json` prints. It shares no state with `self`."""
        return {
            "source": self.source,
            "method": self.method,
            "alignment": self.alignment,
            "domains": {name: scores.to_dict() for name, scores in self.domains.items()},
            "unreadable": list(self.unreadable),
            "other_sources": list(self.other_sources),
            "unscored_classes": deepcopy(self.unscored_classes),
            "target_mean": self.target_mean,
            "adapted": self.adapted,
        }
