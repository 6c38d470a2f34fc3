import math
from types import SimpleNamespace

import pytest
import torch

from promea.prompts import jacobian
from tests.support import TINY_SETTINGS, build_method


def test_jacobian_of_brightness_matches_its_coordinate_and_is_cached(shapes):
    task = build_method(shapes, TINY_SETTINGS | {"method": "erm", "precision": "fp32"}).task
    batch_sizes = []

    def embed_brightness(images):
        batch_sizes.append(len(images))
        return images.mean((1, 2, 3))[:, None]

    clip = SimpleNamespace(hardware=task.hardware, cache_key=["brightness"], embed_images=embed_brightness)
    actual = jacobian.estimate_jacobian(task.source, clip)[:, 0]
    assert actual.abs().argmax() == 10
    assert actual[10] == pytest.approx(0.3 * 0.85 / math.sqrt(3), rel=0.2)

    batch_sizes.clear()
    assert torch.equal(jacobian.estimate_jacobian(task.source, clip)[:, 0], actual)
    assert not batch_sizes
