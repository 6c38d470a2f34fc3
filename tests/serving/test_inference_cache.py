"""`predict` reflects every change to the model, and rebuilds its optimized copy only then."""

import copy
import dataclasses

import pytest
import torch
from torch import nn

import promea
from promea.serving import inference_cache


def approximate_confidences(predictions):
    return pytest.approx([prediction.confidence for prediction in predictions], abs=1e-4)


def run_training_step(model):
    model.train()(torch.randint(256, (4, 32, 32, 3), dtype=torch.uint8))[:, 0].sum().backward()
    torch.optim.SGD(model.eval().parameters(), lr=0.1, fused=True).step()


def get_largest_parameter(model):
    return max(model.parameters(), key=torch.numel)


LAST_WEIGHT_KEY = "classifier.network.backbone.layer4.0.downsample.1.weight"
CHANGES = {
    "a training step": run_training_step,
    "other weights": lambda model: model.load_state_dict({k: 0.9 * v for k, v in model.state_dict().items()}),
    "one bias through data": lambda model: model.classifier.network.head.bias.data[3].add_(2),
    "a large weight through data": lambda model: get_largest_parameter(model).data.mul_(-9),
    "one value of a large weight through data": lambda model: (
        get_largest_parameter(model).data.view(-1)[5].add_(1e6)
    ),
    "one value through NumPy": lambda model: model.state_dict()[LAST_WEIGHT_KEY].numpy().put(5, 1e6),
    "an attribute of a layer": lambda model: setattr(model.classifier.network.backbone.bn1, "eps", 1.0),
    "a hook": lambda model: model.classifier.network.backbone.layer2.register_forward_hook(
        lambda *x: 3 * x[2]
    ),
    "a new head": lambda model: setattr(model.classifier.network.head, "bias", nn.Parameter(torch.rand(6))),
    "a layer without weights": lambda model: setattr(model.classifier.network, "neck", nn.Tanh()),
    "the gate": lambda model: setattr(
        model.classifier.aligner,
        "config",
        dataclasses.replace(model.classifier.aligner.config, threshold=1),
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_predict_reflects_a_change_to_the_model(model, pixels, change):
    torch.manual_seed(0)
    initial_confidences = approximate_confidences(model.predict(pixels, "gate"))
    CHANGES[change](model)
    expected = model(pixels, "gate").amax(1).tolist()
    assert expected != initial_confidences
    assert expected == approximate_confidences(model.predict(pixels, "gate"))


@pytest.mark.parametrize(
    "get_bias",
    [
        lambda model: model.classifier.network.head.bias,
        lambda model: model.get_parameter("classifier.network.head.bias"),
        lambda model: dict(model.named_parameters())["classifier.network.head.bias"],
        lambda model: nn.Sequential(model).state_dict()["0.classifier.network.head.bias"],
        lambda model: next(copy.copy(model).children()).network.head.bias,
    ],
)
def test_predict_reflects_edits_through_any_view_of_a_parameter(model, pixels, get_bias):
    model.predict(pixels[0])
    bias = get_bias(model).detach().numpy()
    for index in (1, 2):
        bias[index] = 1e3 * index
        assert model.predict(pixels[0])[0].label == model.classes[index]


def test_unshared_weights_are_not_snapshotted(model, pixels, monkeypatch):
    monkeypatch.setattr(inference_cache, "_StateSnapshot", lambda _: pytest.fail("the weights were read"))
    assert model.eval().to("cpu").predict(pixels[0])[0].label in model.classes


@pytest.mark.parametrize("is_shared", [False, True])
def test_unchanged_model_is_optimized_once_per_mode(tiny_run, paths, pixels, monkeypatch, is_shared):
    built_modes, create_inference = [], inference_cache.ScoringInference
    monkeypatch.setattr(
        inference_cache,
        "ScoringInference",
        lambda *arguments: built_modes.append(arguments[2]) or create_inference(*arguments),
    )
    with torch.inference_mode():
        model = promea.load(tiny_run, device="cpu")
    for images in (paths[0], paths, pixels):
        if is_shared:
            model.state_dict()
        for mode in ("off", "gate"):
            model.predict(images, mode)
    assert built_modes == ["off", "gate"]


def test_model_can_be_copied_cast_and_moved_after_predict(model, pixels, any_device):
    expected = [prediction.confidence for prediction in model.predict(pixels)]
    assert expected == approximate_confidences(copy.deepcopy(model).double().predict(pixels))
    predictions = model.to(any_device).predict(pixels)
    assert [prediction.confidence for prediction in predictions] == pytest.approx(expected, abs=1e-2)
    assert (model.hardware.device.type, model.cpu().hardware.device.type) == (any_device, "cpu")
