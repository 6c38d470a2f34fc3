import pytest
import safetensors.torch
import timm
import torch

import promea
from promea.errors import PromeaError
from promea.models import network as network_module
from promea.models.network import create_network
from tests.support import TINY_SETTINGS


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("vit_base_patch32_clip_224.openai", "vit_base_patch32_clip_quickgelu_224.openai"),
        ("vit_large_patch14_clip_336.openai", "vit_large_patch14_clip_quickgelu_336.openai"),
        ("vit_base_patch32_clip_224.laion2b", None),
        ("vit_base_patch32_clip_224.openai_ft_in1k", None),
    ],
)
def test_resolve_activation_selects_quick_gelu_only_for_weights_trained_with_it(name, expected):
    assert network_module.resolve_activation(name) == (expected or name)


def test_erm_saves_the_resolved_backbone_name(shapes, tmp_path, monkeypatch, request):
    network_module.create_meta_backbone.cache_clear()
    request.addfinalizer(network_module.create_meta_backbone.cache_clear)
    monkeypatch.setattr(network_module, "resolve_activation", lambda name: "test_byobnet")
    model = promea.train(shapes, tmp_path, **TINY_SETTINGS | {"method": "erm", "steps": 1})
    assert model.classifier.config.backbone == "test_byobnet"


def test_image_size_is_rounded_to_a_multiple_of_the_patch_size(shapes, tmp_path, caplog):
    settings = TINY_SETTINGS | {
        "method": "erm",
        "steps": 1,
        "backbone": "vit_tiny_patch16_224",
        "image_size": 40,
    }
    model = promea.train(shapes, tmp_path, **settings)
    assert model.classifier.config.image_size == 32
    assert "image_size=32 instead of 40" in caplog.text
    pixels = torch.zeros(2, 32, 32, 3, dtype=torch.uint8)
    pixels[1, -1, -1] = 255
    assert not torch.equal(*model(pixels))


def test_mismatched_weights_error_names_the_actual_and_expected_keys(tmp_path):
    weights = timm.create_model("test_vit").state_dict()
    torch.save({"teacher": {f"backbone.{key}": value for key, value in weights.items()}}, tmp_path / "w.pth")
    with pytest.raises(PromeaError, match=r"has the keys .?teacher.*expected .?cls_token"):
        create_network("test_vit", 2, 32, str(tmp_path / "w.pth"))


@pytest.mark.parametrize(("name", "mean", "std"), [("resnet18", 0.485, 0.229), ("test_vit", 0.5, 0.5)])
def test_create_network_loads_local_weights_and_uses_timm_normalization(tmp_path, name, mean, std):
    original = timm.create_model(name).eval()
    safetensors.torch.save_file(original.state_dict(), tmp_path / "weights.safetensors")
    size = original.pretrained_cfg["input_size"][-1]
    network = create_network(name, 3, size, str(tmp_path / "weights.safetensors")).eval()
    assert network.encoding[0].tolist() == pytest.approx([1 / std, 0, 0, -mean / std])
    images = torch.randn(1, 3, size, size)
    expected = original.forward_head(original.forward_features(images), pre_logits=True)
    torch.testing.assert_close(network.extract_features(images), expected)


def test_weights_of_another_backbone_are_rejected(tmp_path):
    safetensors.torch.save_file(timm.create_model("test_vit").state_dict(), tmp_path / "weights.safetensors")
    with pytest.raises(PromeaError, match=r"weights\.safetensors"):
        create_network("test_resnet", 3, 32, str(tmp_path / "weights.safetensors"))
