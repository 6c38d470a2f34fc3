import copy

import numpy as np
import pytest
import torch
from scipy.special import softmax
from torch import nn

from promea.errors import PromeaError
from promea.methods.comparison.ada import Ada, AdaOptions
from tests.methods.comparison.support import normalize_rgb
from tests.support import TINY_SETTINGS, build_method, get_first_batch

SETTINGS = TINY_SETTINGS | {"method": "ada", "precision": "fp32"}


def test_ascent_follows_gradient_of_objective(shapes):
    method = build_method(shapes, SETTINGS | {"options": {"ascent_steps": 3, "step_size": 640, "gamma": 2}})
    head = method.network.head
    layer = nn.Linear(3 * 32 * 32, head.in_features, bias=False)
    method.network.backbone = nn.Sequential(nn.Flatten(), layer)
    pixels, labels = get_first_batch(method, 2)
    projection, weight, bias = (
        tensor.detach().double().numpy() for tensor in (layer.weight, head.weight, head.bias)
    )

    initial = x = normalize_rgb(method, pixels.permute(0, 3, 1, 2).numpy() / 255).flatten(1).double().numpy()
    for _ in range(3):
        error = softmax(x @ projection.T @ weight.T + bias, 1) - np.eye(6)[labels]
        x = x + 20 * (error @ weight - 2 * 2 * (x - initial) @ projection.T / len(projection)) @ projection
    change = (
        255
        * (x - initial).reshape(2, 3, 32, 32).transpose(0, 2, 3, 1)
        / method.network.encoding.diag().numpy()
    )
    assert np.abs(change).mean() > 3
    np.testing.assert_allclose(
        method.generate_adversarial_images(pixels, labels), (pixels.numpy() + change).clip(0, 255), atol=0.51
    )


def test_rounds_extend_training_set_without_changing_network(shapes):
    method = build_method(
        shapes, SETTINGS | {"steps": 100, "options": {"ascent_steps": 1, "step_size": 1e-9}}
    )
    source, initial_state = method.task.source, copy.deepcopy(method.network.state_dict())
    source_size, first_steps = len(source.split.train), {}
    for step in range(100):
        method.before_step(step, 100)
        first_steps.setdefault(int(method.stored), step)
    assert first_steps == {0: 0, source_size: 15, 2 * source_size: 30, 3 * source_size: 45}
    torch.testing.assert_close(method.network.state_dict(), initial_state, atol=0, rtol=0)
    assert method.network.training

    # At this step size no pixel changes, so each stored image is a training image with its label.
    training_images = next(source.iterate_batches(source.split.train, source_size))
    labels_by_image = {
        image.numpy().tobytes(): label
        for image, label in zip(training_images, source.labels[source.split.train], strict=True)
    }
    blank = torch.zeros(2000, 32, 32, 3, dtype=torch.uint8)
    pixels, labels = method.substitute_images(blank, torch.full((2000,), -1), method.draw(2000)["indices"])
    assert [labels_by_image.get(image.numpy().tobytes(), -1) for image in pixels] == labels.tolist()
    assert (labels >= 0).float().mean() == pytest.approx(3 / 4, abs=0.04)


@pytest.mark.parametrize("recipe", ["quick", "paper"])
def test_views_per_image_includes_ascent_passes(shapes, recipe):
    method = build_method(shapes, SETTINGS | {"steps": 40, "recipe": recipe, "options": {"store_mb": 0.04}})
    assert method.store.nbytes <= 40_000
    ascent_batch_sizes = []
    method.generate_adversarial_images = lambda pixels, labels: (
        ascent_batch_sizes.append(len(labels)) or pixels
    )
    for step in range(40):
        method.before_step(step, 40)
    views_per_image = method.views_per_image()
    trained_images = 40 * (12 if recipe == "paper" else 12 / views_per_image)
    assert trained_images * views_per_image == pytest.approx(
        trained_images + sum(ascent_batch_sizes) * method.ascent_steps * 2 / 3
    )


def test_store_too_small_for_one_round_is_rejected(shapes):
    method = build_method(shapes, SETTINGS)
    with pytest.raises(PromeaError, match="store_mb"):
        Ada(method.network, method.task, AdaOptions(store_mb=0.001))
