import math

import numpy as np
import pytest
import torch
from scipy.special import log_softmax

from promea.methods.comparison.fact import mix_amplitudes
from tests.methods.comparison.support import create_method_and_batch, normalize_rgb, render_rgb
from tests.support import TINY_SETTINGS, build_method

SETTINGS = TINY_SETTINGS | {"method": "fact", "precision": "fp32", "steps": 100}


def mix_amplitudes_with_numpy(images, weights):
    spectra, weights = np.fft.fft2(images), weights[:, None, None, None]
    amplitudes = (1 - weights) * np.abs(spectra) + weights * np.abs(np.roll(spectra, 1, 0))
    return np.fft.ifft2(amplitudes * np.exp(1j * np.angle(spectra))).real


@pytest.mark.parametrize("image_size", [16, 21])
def test_mix_amplitudes_matches_numpy(image_size):
    images = torch.rand(3, 3, image_size, image_size, generator=torch.Generator().manual_seed(0))
    weights = torch.tensor([0, 0.3, 1])
    expected = mix_amplitudes_with_numpy(images.numpy(), weights.numpy())
    np.testing.assert_allclose(mix_amplitudes(images, weights, torch.zeros(len(images))), expected, atol=1e-3)


def test_loss_distills_teacher_prediction_of_other_view(shapes):
    method, batch = create_method_and_batch(shapes, "fact", 4, options={"temperature": 2})
    method.steps_done.fill_(50)
    method.teacher.head.weight.normal_()
    clean = render_rgb(batch)
    views = np.concatenate(
        [clean, mix_amplitudes_with_numpy(clean, batch.random["weights"].numpy()).clip(0, 1)]
    )
    with torch.no_grad():
        student, teacher = (
            network(normalize_rgb(method, views)).numpy() for network in (method.network, method.teacher)
        )

    expected = 0
    for student_rows, teacher_rows in [(slice(4), slice(4, 8)), (slice(4, 8), slice(4))]:
        expected -= 0.5 * log_softmax(student[student_rows], 1)[range(4), batch.labels].mean()
        log_targets, log_predictions = (
            log_softmax(teacher[teacher_rows] / 2, 1),
            log_softmax(student[student_rows] / 2, 1),
        )
        expected += 2 * (np.exp(log_targets) * (log_targets - log_predictions)).sum(1).mean()
    assert method.loss(batch).item() == pytest.approx(expected, rel=1e-3)


def test_teacher_is_cumulative_mean_then_ema(shapes):
    method = build_method(shapes, SETTINGS | {"steps": 30})
    teacher_biases = []
    with torch.no_grad():
        method.teacher.head.bias.zero_()
        for value in (6, 9, 2, 12):
            method.network.head.bias.fill_(value)
            method.after_step()
            teacher_biases.append(method.teacher.head.bias[0].item())
    assert teacher_biases == pytest.approx([3, 5, 4, 20 / 3])


def test_ramp_lasts_tenth_of_training_or_five_epochs_in_paper_recipe(shapes):
    quick, paper = (build_method(shapes, SETTINGS | {"recipe": recipe}) for recipe in ("quick", "paper"))
    steps_per_epoch = len(paper.task.source.split.train) / 12
    for method, step, progress in [
        (quick, 0, 0),
        (quick, 4, 0.4),
        (quick, 99, 1),
        (paper, 2.9 * steps_per_epoch, 0.4),
    ]:
        method.steps_done.fill_(int(step))
        assert method.compute_consistency_weight().item() == pytest.approx(
            2 * math.exp(-5 * (1 - progress) ** 2)
        )
    assert paper.ema_window_steps == pytest.approx(1 / (1 - 0.9995))
