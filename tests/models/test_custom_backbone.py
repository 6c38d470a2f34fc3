import copy

import pytest
import timm
import torch
import torchvision
from torch import nn

import promea
from promea.cli import main
from promea.errors import PromeaError
from promea.models.custom_backbone import compute_backbone_fingerprint, create_custom_network
from tests.support import TINY_SETTINGS

OWN = {name: value for name, value in TINY_SETTINGS.items() if name not in ("backbone", "weights")} | {
    "method": "erm"
}
PIXELS = torch.randint(256, (3, 32, 32, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def plain(seed=0, width=8):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Conv2d(3, width, 3, 2), nn.BatchNorm2d(width), nn.ReLU())


class Unusual(nn.Module):
    """Tied and frozen weights, and a branch that cannot be traced."""

    def __init__(self, width=8):
        super().__init__()
        self.stem = plain(width=width)
        self.stem[0].requires_grad_(False)
        self.first, self.second, self.out = nn.Linear(width, 8), nn.Linear(width, 8), nn.Linear(8, 1000)
        self.second.weight = self.first.weight

    def forward(self, x):
        x = self.stem(x if x.shape[1] == 3 else x[:, :3]).amax((2, 3))
        return self.out(self.first(x) * self.second(x).cos())


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def test_plain_layers_train_on_a_copy_and_open_without_the_class(shapes, prepared_settings, tmp_path, capsys):
    module = plain().eval()
    before = copy.deepcopy(module.state_dict())
    settings = OWN | {"method": "promea", "prepared_styles": prepared_settings["prepared_styles"]}
    model = promea.train(shapes, tmp_path, backbone=module, normalisation=([0.5] * 3, [0.25] * 3), **settings)
    torch.testing.assert_close(module.state_dict(), before, atol=0, rtol=0)
    assert not module.training
    assert model.classifier.network.encoding[0].tolist() == [4, 0, 0, -2]
    for opened in (promea.load(tmp_path), promea.load(tmp_path, backbone=plain(seed=1))):
        torch.testing.assert_close(opened(PIXELS), model(PIXELS), atol=0, rtol=0)
    image = shapes / "sketch/star/0.png"
    assert main(["predict", str(tmp_path), str(image)]) == 0
    assert f"{image},{model.predict(image)[0].label}," in capsys.readouterr().out
    with pytest.raises(PromeaError, match="different run"):
        promea.train(shapes, tmp_path, backbone=module, **settings)


def test_promea_plus_takes_a_module(shapes, clip_settings, tmp_path):
    settings = OWN | {
        "method": "promea-plus",
        "clip": clip_settings["clip"],
        "styles": clip_settings["styles"],
    }
    model = promea.train(shapes, tmp_path, backbone=plain(), **settings)
    torch.testing.assert_close(promea.load(tmp_path)(PIXELS), model(PIXELS), atol=0, rtol=0)
    assert promea.Restyle(tmp_path).styles.words == clip_settings["styles"]


def test_any_other_module_opens_with_its_class(shapes, tmp_path, tiny_run):
    module = Unusual()
    model = promea.train(shapes, tmp_path, backbone=module, **OWN)
    trained = model.classifier.network.backbone
    assert torch.equal(trained.stem[0].weight, module.stem[0].weight)
    assert not torch.equal(trained.first.weight, module.first.weight)
    opened = promea.load(tmp_path, backbone=Unusual(), precision="fp32")
    confidences = [each.confidence for each in opened.predict(list(PIXELS.numpy()))]
    torch.testing.assert_close(torch.tensor(confidences), model(PIXELS).amax(1))
    assert promea.evaluate(tmp_path, shapes, backbone=module).domains["sketch"].images == 36
    assert promea.export_model(opened, tmp_path / "model.pt2").max_difference < 1e-4
    with pytest.raises(PromeaError, match=r"promea.load\(run, backbone=module\)"):
        promea.load(tmp_path)
    with pytest.raises(PromeaError, match=r"another architecture.*first\.weight"):
        promea.load(tmp_path, backbone=Unusual(width=4))
    with pytest.raises(PromeaError, match="give no backbone="):
        promea.load(tiny_run, backbone=module)


@pytest.mark.parametrize(
    ("make", "width"),
    [
        (torchvision.models.shufflenet_v2_x0_5, 1024),
        (lambda: timm.create_model("test_resnet"), 96),
        (plain, 8),
        (lambda: nn.Sequential(nn.Flatten(), nn.Linear(3 * 32 * 32, 16), nn.ReLU(inplace=True)), 16),
        (lambda: nn.Sequential(plain(), Calling(lambda x: x.flatten(2).mT)), 8),
    ],
)
def test_classifiers_maps_and_tokens_give_features(make, width):
    network = create_custom_network(make(), 5, 32)
    assert network.head.in_features == width and network(torch.randn(2, 3, 32, 32)).shape == (2, 5)


def test_normalisation_is_imagenets_unless_the_module_states_its_own():
    module = plain()
    assert create_custom_network(module, 2, 32).encoding[0, 0] == pytest.approx(1 / 0.229)
    module.pretrained_cfg = {"mean": (0.5,) * 3, "std": (0.5,) * 3}
    assert create_custom_network(module, 2, 32).encoding[0].tolist() == [2, 0, 0, -1]


def test_the_fingerprint_follows_weights_and_layers():
    changed = [
        plain(seed=1),
        plain().requires_grad_(False),
        plain()[:2].append(nn.GELU()),
        plain().bfloat16(),
    ]
    assert compute_backbone_fingerprint(plain()) == compute_backbone_fingerprint(
        plain().eval().to(memory_format=torch.channels_last)
    )
    assert len({compute_backbone_fingerprint(each) for each in [plain(), *changed]}) == 5


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"backbone": nn.Conv2d(1, 4, 3)}, "cannot take a batch of 32 px"),
        ({"backbone": Calling(lambda x: x.view(len(x), -1))}, "reshape.*channels-last"),
        ({"backbone": Calling(lambda x: {"features": x})}, "one tensor.*dict"),
        ({"backbone": Calling(lambda x: x.flatten(1).log_softmax(1))}, "softmax"),
        ({"backbone": nn.LazyConv2d(4, 3)}, "no values yet"),
        ({"backbone": nn.Conv2d}, "must be an nn.Module"),
        ({"backbone": plain(), "weights": "random"}, "its own weights"),
        ({"backbone": plain(), "normalisation": (0.5, 0.5)}, r"\(mean, std\)"),
        ({"normalisation": ([0.5] * 3,) * 2}, "module of your own"),
    ],
)
def test_a_mistake_is_named(settings, message, shapes, tmp_path):
    with pytest.raises(PromeaError, match=message):
        promea.train(shapes, tmp_path, **OWN | settings)


def test_a_method_that_needs_the_last_map_says_so():
    with pytest.raises(PromeaError, match="another --backbone"):
        create_custom_network(plain(), 2, 32).extract_feature_map(torch.zeros(1, 3, 32, 32))
