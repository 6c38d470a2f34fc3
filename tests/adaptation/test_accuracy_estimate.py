import numpy as np
import pytest

from promea.adaptation.accuracy_estimate import estimate_accuracy


def estimate(confidence=0.9, ood_score=0.0, distance=0.0, calibration_count=100, image_count=500):
    confidences, scores = np.full(image_count, confidence), np.full(image_count, ood_score)
    return estimate_accuracy(confidences, scores, distance, calibration_count)


@pytest.mark.parametrize("changes", [{"ood_score": 0.5}, {"calibration_count": 10}, {"image_count": 20}])
def test_interval_widens_with_the_shift_and_with_fewer_images(changes):
    (low, high), (wider_low, wider_high) = estimate().interval, estimate(**changes).interval
    assert wider_low < low < estimate().accuracy == 90 < high < wider_high


def test_other_class_frequencies_lower_the_interval_only_under_a_shift():
    assert estimate(distance=0.45).interval == estimate().interval
    assert estimate(distance=0.45, ood_score=0.3).interval[0] == pytest.approx(90 * 0.55)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"ood_score": 1.2}, "100% of the images"),
        ({"image_count": 5}, "got 5"),
        ({"calibration_count": 0}, "labels"),
    ],
)
def test_estimate_is_declined_with_a_reason(changes, reason):
    result = estimate(**changes)
    assert result[:2] == (None, None)
    assert reason in result.reason


@pytest.mark.parametrize("seed", range(20))
def test_interval_contains_the_estimate(seed):
    rng = np.random.default_rng(seed)
    confidence = [0.001, 1.0, rng.random()][seed % 3]
    result = estimate(
        confidence, rng.uniform(-1, 1), rng.random(), rng.integers(1, 300), rng.integers(20, 999)
    )
    assert 0 <= result.interval[0] <= result.accuracy <= result.interval[1] <= 100
