"""Feature-level and generator methods on small, odd-sized and blank inputs, and on other backbones."""

import numpy as np
import pytest
import torch

from promea.data.augmentation import Augmentation
from promea.engine.train_step import TrainStep
from promea.errors import PromeaError
from tests.methods.comparison.support import create_method_and_batch
from tests.support import precompute_one_step

FEATURE_LEVEL_METHODS = ["mixstyle", "padain", "sagnet", "stydesty", "unifreqsdg"]
ALWAYS_APPLY_OPTIONS = {"mixstyle": {"probability": 1}, "padain": {"probability": 1}}


@pytest.mark.parametrize("name", [*FEATURE_LEVEL_METHODS, "l2d", "cada"])
@pytest.mark.parametrize(
    "settings",
    [
        {"image_size": 16},
        {"image_size": 37, "backbone": "test_efficientnet", "precision": "bf16"},
        {"image_size": 32, "backbone": "test_convnext", "precision": "bf16", "recipe": "paper"},
    ],
    ids=["smallest", "odd", "convnext"],
)
def test_blank_batch_of_two_gives_finite_weights_and_leaves_no_hooks(shapes, name, settings):
    method, batch = create_method_and_batch(
        shapes, name, batch_size=2, options=ALWAYS_APPLY_OPTIONS.get(name, {}), **settings
    )
    train_step = TrainStep(method, Augmentation(), 20, compiled=False)
    for step, pixels in enumerate([torch.full_like(batch.pixels, 255), batch.pixels]):
        precomputed = precompute_one_step(method, pixels)
        assert train_step(step, pixels, batch.labels, batch.domains, np.arange(2), precomputed).isfinite()
    assert all(tensor.isfinite().all() for tensor in train_step.get_state().values())
    assert not any(layer._forward_hooks for layer in method.predictor()[0].modules())


@pytest.mark.parametrize("name", FEATURE_LEVEL_METHODS)
def test_backbone_without_stages_is_rejected(shapes, name):
    with pytest.raises(PromeaError, match="another --backbone"):
        create_method_and_batch(shapes, name, backbone="test_vit")
