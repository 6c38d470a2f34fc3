import copy
import dataclasses
import pickle

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import promea
from promea.data.loading.image_decoding import load_resized_image
from promea.errors import PromeaError
from promea.serving import inference_cache
from promea.serving import model as model_module


@pytest.fixture
def model(tiny_run):
    return promea.load(tiny_run, precision="fp32", device="cpu")


@pytest.fixture(scope="module")
def paths(shapes):
    return sorted(shapes.glob("*/heart/[01].png"))


@pytest.fixture(scope="module")
def pixels(paths):
    return torch.from_numpy(np.stack([load_resized_image(path, 32) for path in paths]))


def confidences(predictions):
    return pytest.approx([each.confidence for each in predictions], abs=1e-4)


def test_top_k_gives_the_probabilities_in_order_and_a_prediction_still_unpacks(model, paths, pixels):
    found = model.predict([*paths, "missing.png"], top_k=100)
    for prediction, expected in zip(found[:-1], model(pixels).tolist(), strict=True):
        _, label, confidence, _ = prediction
        assert prediction.top[0] == (label, confidence)
        assert [each for _, each in prediction.top] == pytest.approx(sorted(expected)[::-1], abs=1e-4)
        assert dict(prediction.top) == pytest.approx(
            dict(zip(model.classes, expected, strict=True)), abs=1e-4
        )
    assert found[-1].top == ()
    assert pickle.loads(pickle.dumps(found[0])).top == found[0].top
    assert len(model.predict(paths[0], top_k=2)[0].top) == 2
    with pytest.raises(PromeaError, match="top_k"):
        model.predict(paths, top_k=0)


def test_batches_in_every_form_agree(model, paths, pixels):
    array, planes = pixels.numpy(), pixels.permute(0, 3, 1, 2).contiguous()
    backwards = array[..., ::-1].copy()[..., ::-1]
    backwards.flags.writeable = False
    forms = [pixels, planes, planes / 255, pixels / 255, array, backwards, array / 255, planes.numpy()]
    forms += [
        np.array(list(map(str, paths))),
        iter(paths),
        map(Image.open, paths),
        torch.utils.data.Subset(planes, range(8)),
    ]
    expected = confidences(model.predict(paths))
    for form in forms:
        assert [each.confidence for each in model.predict(form)] == expected
    assert [each.path for each in model.stream(str(paths[0]))] == [str(paths[0])]
    assert model.predict([]) == model.predict(pixels[:0]) == []


def test_what_is_no_image_is_refused_by_name(model, pixels):
    for wrong, named in (
        (None, "NoneType"),
        ({"image": pixels}, "dict"),
        ([1], "int"),
    ):
        with pytest.raises(TypeError, match=named):
            model.predict(wrong)
    for wrong, named in ((pixels.float(), "0 to 1"), (pixels.long(), "int64"), (pixels[None], "shape")):
        assert all(named in each.error for each in model.predict(wrong))


def test_images_from_a_generator_are_not_all_held(model, pixels, monkeypatch):
    monkeypatch.setattr(model_module, "MAX_READ_AHEAD_IMAGES", 3)
    made, when_asked = [], []
    monkeypatch.setattr(model_module, "should_compile", lambda *_: bool(when_asked.append(len(made))))
    assert len(model.predict(made.append(image) or image for image in pixels)) == len(pixels)
    assert when_asked == [3]


def step(model):
    model.train()(torch.randint(256, (4, 32, 32, 3), dtype=torch.uint8))[:, 0].sum().backward()
    torch.optim.SGD(model.eval().parameters(), lr=0.1, fused=True).step()


def largest(model):
    return max(model.parameters(), key=torch.numel)


LAST_WEIGHT = "classifier.network.backbone.layer4.0.downsample.1.weight"
CHANGES = {
    "a training step": step,
    "other weights": lambda model: model.load_state_dict({k: 0.9 * v for k, v in model.state_dict().items()}),
    "one bias through data": lambda model: model.classifier.network.head.bias.data[3].add_(2),
    "a large weight through data": lambda model: largest(model).data.mul_(-9),
    "one value of a large weight through data": lambda model: largest(model).data.view(-1)[5].add_(1e6),
    "one value through NumPy": lambda model: model.state_dict()[LAST_WEIGHT].numpy().put(5, 1e6),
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
def test_predict_follows_a_change_of_the_model(model, pixels, change):
    torch.manual_seed(0)
    before = confidences(model.predict(pixels, "gate"))
    CHANGES[change](model)
    expected = model(pixels, "gate").amax(1).tolist()
    assert expected != before
    assert expected == confidences(model.predict(pixels, "gate"))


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
def test_predict_follows_edits_through_a_view_obtained_in_any_way(model, pixels, get_bias):
    model.predict(pixels[0])
    bias = get_bias(model).detach().numpy()
    for index in (1, 2):
        bias[index] = 1e3 * index
        assert model.predict(pixels[0])[0].label == model.classes[index]


def test_weights_that_nobody_could_reach_are_not_compared(model, pixels, monkeypatch):
    monkeypatch.setattr(inference_cache, "_StateSnapshot", lambda _: pytest.fail("the weights were read"))
    assert model.eval().to("cpu").predict(pixels[0])[0].label in model.classes


@pytest.mark.parametrize("is_shared", [False, True])
def test_an_unchanged_model_is_prepared_once_a_mode(tiny_run, paths, pixels, monkeypatch, is_shared):
    built, build = [], inference_cache.Inference
    monkeypatch.setattr(inference_cache, "Inference", lambda *given: built.append(given[2]) or build(*given))
    with torch.inference_mode():
        model = promea.load(tiny_run, device="cpu")
    for images in (paths[0], paths, pixels):
        if is_shared:
            model.state_dict()
        for mode in ("off", "gate"):
            model.predict(images, mode)
    assert built == ["off", "gate"]


def test_a_used_model_can_be_copied_converted_and_moved(model, pixels, any_device):
    expected = [each.confidence for each in model.predict(pixels)]
    assert expected == confidences(copy.deepcopy(model).double().predict(pixels))
    found = model.to(any_device).predict(pixels)
    assert [each.confidence for each in found] == pytest.approx(expected, abs=1e-2)
    assert (model.hardware.device.type, model.cpu().hardware.device.type) == (any_device, "cpu")
