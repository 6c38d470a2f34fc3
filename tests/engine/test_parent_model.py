"""`train --init-from`."""

import shutil

import pytest
import torch

import promea
from promea.errors import PromeaError
from promea.models.linear_heads import Head, fit_new_rows

# At this learning rate, the result shows the initial weights.
SETTINGS = {"source": "cartoon", "steps": 1, "batch_size": 12, "learning_rate": 1e-12, "device": "cpu"}
PLUS_OPTIONS = {"styles": 0, "doodles": 0, "use_clip": False, "check_augmentation": False}


@pytest.mark.parametrize(
    "settings", [{"method": "erm"}, {"method": "erm", "freeze": 1}, {"options": PLUS_OPTIONS}]
)
def test_known_rows_and_backbone_are_inherited(tiny_run, writable_shapes, tmp_path, settings, caplog):
    parent = promea.load(tiny_run)
    domain = writable_shapes / "cartoon"
    (domain / parent.classes[-1]).rename(domain / "a new class")
    shutil.rmtree(domain / parent.classes[1])
    model = promea.train(writable_shapes, tmp_path / "run", init_from=tiny_run, **SETTINGS | settings)
    assert model.classes == ("a new class", parent.classes[0], *parent.classes[2:-1])
    assert f"{parent.classes[1]!r}, {parent.classes[-1]!r}" in caplog.text
    actual, expected = model.classifier.state_dict(), parent.classifier.state_dict()
    for key in ("network.head.weight", "network.head.bias"):
        torch.testing.assert_close(actual[key][1:], expected[key][[0, 2, 3, 4]])
    key = "network.backbone.conv1.0.weight"
    torch.testing.assert_close(actual[key], expected[key])


def test_parent_source_is_not_an_unseen_domain(tiny_run, shapes, tmp_path):
    promea.train(shapes, tmp_path / "run", init_from=tiny_run, method="erm", **SETTINGS)
    assert promea.evaluate(tmp_path / "run", shapes).sources == ["cartoon", "photo"]
    with pytest.raises(PromeaError, match="init_from: was 'sha256:"):
        promea.train(shapes, tmp_path / "run", method="erm", **SETTINGS)


@pytest.mark.parametrize("conflict", [{"image_size": 64}, {"backbone": "resnet18"}, {"weights": "random"}])
def test_conflicting_setting_raises(tiny_run, shapes, tmp_path, conflict):
    with pytest.raises(PromeaError, match="init_from"):
        promea.train(shapes, tmp_path / "run", init_from=tiny_run, **SETTINGS | conflict)


def test_sweep_rejects_init_from(tiny_run, shapes, tmp_path):
    with pytest.raises(PromeaError, match="does not support init_from"):
        promea.sweep(shapes, tmp_path / "sweep", methods=["erm"], init_from=tiny_run)


def test_new_rows_are_fitted_beside_fixed_ones():
    torch.manual_seed(0)
    means, labels = 6 * torch.eye(3, 8), torch.arange(3).repeat(30)
    features, head = means[labels] + torch.randn(90, 8), Head(means[[0, 1, 1]] / 3, torch.zeros(3))
    weight, bias = fit_new_rows(features, labels, head, torch.tensor([False, False, True]))
    assert torch.equal(weight[:2], head.weight[:2])
    assert ((features @ weight.T + bias).argmax(1) == labels).float().mean() > 0.95
