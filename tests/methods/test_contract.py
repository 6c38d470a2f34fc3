"""The contract of every method. `AdversarialMethod` exercises the hooks for several optimizers."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.nn import functional

import promea
from promea.data.augmentation import Augmentation
from promea.engine import checkpoints, trainer
from promea.engine.train_step import TrainStep
from promea.methods.base import Group, Method, Update
from promea.methods.registry import METHODS
from tests.support import build_method, create_step_inputs, read_weights


class AdversarialMethod(Method):
    def __init__(self, network, task, options):
        super().__init__(network, task, options)
        self.adversary = nn.Conv2d(3, 3, 1)
        self.average = nn.Buffer(torch.zeros_like(network.head.bias))
        self.strength = nn.Buffer(torch.zeros(()))

    def groups(self):
        return super().groups() | {"adversary": Group(list(self.adversary.parameters()), 0.005, momentum=0)}

    def updates(self, phase):
        return [Update(self.loss), Update(self.compute_adversary_loss, ("adversary",), max_gradient_norm=0.1)]

    def draw(self, images):
        return {"weight": torch.rand(images, 1, 1, 1, device=self.task.hardware.device)}

    def loss(self, batch):
        inputs = self.inputs(batch)
        perturbed = inputs + self.strength * batch.random["weight"] * self.adversary(inputs)
        return functional.cross_entropy(self.network(perturbed), batch.labels)

    def compute_adversary_loss(self, batch):
        return -0.1 * self.loss(batch)

    def after_step(self):
        self.average.lerp_(self.network.head.bias, 0.1)

    def before_epoch(self, epoch):
        self.strength.add_(0.01)


CASES = {name: {"method": name} for name in [*METHODS, "adversarial"]} | {
    # The tiny network's later feature maps are 2 x 2, and mixing their statistics removes most of the signal.
    "mixstyle": {"method": "mixstyle", "options": {"stages": 1}},
    "promea-feature": {"method": "promea", "options": {"reading": "feature"}},
    "promea-paper": {"method": "promea", "recipe": "paper"},
}


@pytest.fixture(params=CASES.values(), ids=CASES)
def settings(request, clip_settings, monkeypatch):
    monkeypatch.setitem(METHODS, "adversarial", f"{__name__}:AdversarialMethod")
    return clip_settings | request.param


def create_step_and_inputs(shapes, settings, total_steps, compiled=False):
    method = build_method(shapes, settings)
    method.before_epoch(0)
    return TrainStep(method, Augmentation(), total_steps, compiled), *create_step_inputs(method)


def test_loss_decreases(shapes, settings):
    train_step, *inputs = create_step_and_inputs(shapes, settings | {"learning_rate": 0.03}, 40)
    train_step.augmentation = Augmentation(min_area=1, jitter=0, hue=0, grey=0, flip=0)
    losses = torch.stack([train_step(step, *inputs) for step in range(40)])
    assert losses[-5:].mean() < 0.8 * losses[:5].mean()


def test_only_declared_groups_are_updated(shapes, settings):
    train_step, *inputs = create_step_and_inputs(shapes, settings | {"learning_rate": 0.1}, 6)
    method = train_step.method
    groups = method.groups()
    assert sorted(id(p) for group in groups.values() for p in group.parameters) == sorted(
        map(id, method.parameters())
    )
    get_updates = method.updates
    for step in range(6):
        for update in get_updates(method.phase(step, 6)):
            method.updates = lambda phase, update=update: [update]
            train_step.step_functions.clear()
            initial_parameters = copy.deepcopy({name: group.parameters for name, group in groups.items()})
            train_step(step, *inputs)
            updated_groups = {
                name
                for name in groups
                if not all(map(torch.equal, initial_parameters[name], groups[name].parameters))
            }
            assert updated_groups == set(update.groups)
            assert all(parameter.grad is None for parameter in method.parameters())


def test_compiled_step_has_no_graph_break_and_matches_eager(shapes, settings, monkeypatch):
    # aot_eager traces the full forward and backward graphs. The tests of the engine cover code generation.
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    results = []
    for compiled in (False, True):
        train_step, *inputs = create_step_and_inputs(shapes, settings | {"precision": "fp32"}, 10, compiled)
        results.append(([train_step(step, *inputs) for step in (1, 5)], train_step.get_state()))
        assert train_step.compiler.enabled == compiled
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-3)


def test_resumed_run_and_saved_model_match_uninterrupted_run(shapes, settings, tmp_path, monkeypatch):
    classifiers, train_model = [], trainer.Trainer.train_model
    monkeypatch.setattr(
        trainer.Trainer, "train_model", lambda self: classifiers.append(train_model(self)) or classifiers[-1]
    )
    saved_model = promea.train(shapes, tmp_path / "uninterrupted", **settings)
    pixels = torch.randint(0, 256, (4, 32, 32, 3), dtype=torch.uint8)
    for alignment in classifiers[0].alignment_modes:
        torch.testing.assert_close(
            saved_model(pixels, alignment), classifiers[0](pixels, alignment), atol=1e-5, rtol=1e-4
        )

    save_checkpoint = trainer.Trainer._save_checkpoint

    def save_and_exit(self):
        save_checkpoint(self)
        if self.state.step == 4:
            raise SystemExit

    monkeypatch.setattr(checkpoints, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(checkpoints, "MAX_SAVE_TIME_FRACTION", float("inf"))
    monkeypatch.setattr(trainer.Trainer, "_save_checkpoint", save_and_exit)
    with pytest.raises(SystemExit):
        promea.train(shapes, tmp_path / "stopped", **settings)
    promea.train(shapes, tmp_path / "stopped", **settings)
    assert read_weights(tmp_path / "stopped") == read_weights(tmp_path / "uninterrupted")
