"""Estimate a model's accuracy on unlabeled images, from its calibrated confidence."""

from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit

from promea.models.reference import MAX_OOD_SCORE

MIN_IMAGES = 20
STANDARD_ERRORS = 1.96
# The interval's half-width, in log odds, grows by this much per unit of the median `ood_score`.
WIDTH_PER_OOD_SCORE = 1.5
# From this median `ood_score`, a difference in the class frequencies may consist of errors alone.
FULL_SHIFT_SCORE = 0.25


class AccuracyEstimate(NamedTuple):
    """In percent. Either `reason` or the other two are None."""

    accuracy: float | None
    interval: tuple[float, float] | None
    reason: str | None = None


def estimate_accuracy(
    confidences: np.ndarray, ood_scores: np.ndarray, frequency_distance: float, calibration_count: int
) -> AccuracyEstimate:
    """`frequency_distance` is the total variation distance of the predicted frequencies from the source's.

    `calibration_count` is the number of labeled images that the confidence was calibrated on.
    """
    shift = max(0.0, float(np.median(ood_scores)))
    if shift > MAX_OOD_SCORE:
        fraction = (ood_scores > MAX_OOD_SCORE).mean()
        return AccuracyEstimate(
            None, None, f"{fraction:.0%} of the images are unlike those that the model was fitted on"
        )
    if not calibration_count:
        return AccuracyEstimate(
            None, None, "the model was adapted without labels, so its confidence is not calibrated"
        )
    if len(confidences) < MIN_IMAGES:
        return AccuracyEstimate(
            None, None, f"an estimate requires {MIN_IMAGES} images, but got {len(confidences)}"
        )
    count, accuracy = 1 / (1 / calibration_count + 1 / len(confidences)), float(confidences.mean())
    # With two more successes and failures, as by Agresti and Coull (1998), an estimate near 1 keeps a width.
    center = (count * accuracy + 2) / (count + 4)
    half_width = STANDARD_ERRORS / np.sqrt((count + 4) * center * (1 - center)) + WIDTH_PER_OOD_SCORE * shift
    low, high = (
        expit(logit(center) - half_width),
        max(accuracy, expit(logit(min(accuracy, 1 - 1e-6)) + half_width)),
    )
    # A shift can move whole classes across a boundary without lowering the confidence.
    low = min(low, accuracy * (1 - frequency_distance * min(1, shift / FULL_SHIFT_SCORE)))
    return AccuracyEstimate(
        round(100 * accuracy, 1), (round(100 * float(low), 1), round(100 * float(high), 1))
    )
