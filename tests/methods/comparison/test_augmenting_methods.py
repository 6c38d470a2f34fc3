"""The methods that augment pixels: the views that the network receives, and degenerate batches."""

import copy
import dataclasses
import math

import numpy as np
import pytest
import torch

from promea.data.augmentation import Augmentation
from promea.engine.train_step import TrainStep
from tests.methods.comparison.support import create_method_and_batch
from tests.support import TINY_SETTINGS, build_method

IMAGE_SIZE = 37
OPTIONS = {"ada": {"ascent_steps": 2}, "augmix": {"width": 1}}
LOG_NUM_CLASSES = math.log(6)
# ACVC's weight, times three negative classes, times the negative log of a uniform 2 x 2 activation map.
ATTENTION_LOSS = 0.06 * 3 * math.log(4)
# The paper recipe's loss for uniform predictions, and the divisor of that loss in the other recipes.
UNIFORM_LOSSES = {
    "ada": (LOG_NUM_CLASSES, 1),
    "augmix": (LOG_NUM_CLASSES, 3),
    "fact": (LOG_NUM_CLASSES, 1),
    "acvc": (2 * LOG_NUM_CLASSES + ATTENTION_LOSS, 2),
    "mad": (2 * (2 * LOG_NUM_CLASSES + ATTENTION_LOSS), 4),
    "pro-randconv": (LOG_NUM_CLASSES, 1),
}


@pytest.fixture(params=UNIFORM_LOSSES)
def name(request):
    return request.param


@pytest.fixture(params=[("quick", "bf16", 1), ("paper", "fp32", 3)], ids=["quick", "paper"])
def blank_step(request, shapes, name):
    """A train step, and a function that runs it on a batch of constant images of an odd size."""
    recipe, precision, batch_size = request.param
    settings = {"method": name, "recipe": recipe, "precision": precision, "image_size": IMAGE_SIZE}
    method = build_method(shapes, TINY_SETTINGS | settings | {"steps": 2, "options": OPTIONS.get(name, {})})
    train_step = TrainStep(method, Augmentation(), 2, False)

    def run_step(step, intensity):
        pixels = torch.full((batch_size, IMAGE_SIZE, IMAGE_SIZE, 3), intensity, dtype=torch.uint8)
        return train_step(
            step, pixels, torch.arange(batch_size), torch.arange(batch_size) % 2, np.arange(batch_size), {}
        )

    return train_step, run_step


def record_network_inputs(method, batch):
    inputs = []
    with method.network.backbone.conv1.register_forward_pre_hook(lambda _, args: inputs.append(args[0])):
        method.loss(batch)
    return torch.cat(inputs).unflatten(0, (-1, len(batch)))


def test_blank_batches_update_every_group_and_keep_state_finite(blank_step):
    train_step, run_step = blank_step
    groups = {name: group.parameters for name, group in train_step.method.groups().items()}
    initial_groups = copy.deepcopy(groups)
    for step, intensity in enumerate([0, 255]):
        assert 0 < run_step(step, intensity) < math.inf
    assert all(tensor.isfinite().all() for tensor in train_step.get_state().values())
    for name, parameters in groups.items():
        assert not all(map(torch.equal, parameters, initial_groups[name])), name


@pytest.mark.parametrize("intensity", [0, 255])
def test_loss_of_blank_batch_with_zero_heads_equals_closed_form(blank_step, name, intensity):
    train_step, run_step = blank_step
    method = train_step.method
    for path, tensor in method.state_dict().items():
        if path.startswith(("network.head.", "teacher.head.", "biased.")):
            tensor.zero_()
    paper_loss, divisor = UNIFORM_LOSSES[name]
    expected = paper_loss if method.task.recipe.match_paper else paper_loss / divisor
    assert run_step(0, intensity).item() == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("recipe", ["quick", "paper"])
@pytest.mark.parametrize(
    ("name", "view_count"), [("augmix", 3), ("fact", 2), ("acvc", 2), ("mad", 2), ("pro-randconv", 2)]
)
def test_network_receives_clean_view_then_views_determined_by_draw(shapes, name, view_count, recipe):
    method, batch = create_method_and_batch(shapes, name, recipe=recipe, image_size=IMAGE_SIZE)
    views = record_network_inputs(method, batch)
    assert views.shape == (view_count, len(batch), 3, IMAGE_SIZE, IMAGE_SIZE)
    # AugMix rounds the clean view to uint8.
    torch.testing.assert_close(views[0], method.inputs(batch), atol=0.01, rtol=0)
    assert (views[1:] - views[0]).abs().mean((2, 3, 4)).median() > 0.02
    assert torch.equal(record_network_inputs(method, batch), views)

    resampled = record_network_inputs(method, dataclasses.replace(batch, random=method.draw(len(batch))))
    assert torch.equal(resampled[0], views[0])
    assert (resampled[1:] - views[1:]).abs().mean((2, 3, 4)).median() > 0.02
