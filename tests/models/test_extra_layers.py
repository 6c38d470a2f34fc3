"""Layers that a method adds to a network are saved, opened and served."""

import json

import numpy as np
import pytest
import torch
from torch.nn import functional

from promea.data.duplicates.signatures import ImageIdentities
from promea.errors import PromeaError
from promea.models import serialization
from promea.models.classifier import Classifier, ModelConfig
from promea.models.network import create_network
from promea.runtime.device import DeviceContext
from promea.serving.inference import Inference


def save(folder, added):
    torch.manual_seed(0)
    network = create_network("test_resnet", 2, 32, "random")
    if added:
        network.add_stage_norm(2)
        network.add_neck(20)
    for parameter in network.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    classifier = Classifier(ModelConfig(("a", "b"), "test_resnet", 32, "erm", "photo", "off"), network, None)
    images = ImageIdentities.from_digests(np.zeros(1, np.uint64))
    serialization.save_model(classifier.eval(), serialization.SourceImageIdentities(images, images), folder)
    return classifier, json.loads((folder / serialization.MANIFEST_FILE).read_text())


@pytest.mark.parametrize("added", [False, True])
def test_every_model_has_the_current_format(tmp_path, added):
    assert save(tmp_path, added)[1]["format"] == 4


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.03)])
def test_additions_are_saved_and_served(tmp_path, monkeypatch, dtype, tolerance):
    live, _ = save(tmp_path, added=True)
    pixels = torch.randint(0, 256, (3, 32, 32, 3), dtype=torch.uint8)
    served = Inference(serialization.load_model(tmp_path), DeviceContext(torch.device("cpu"), dtype))
    assert isinstance(served.classifier.network.backbone, torch.fx.GraphModule)
    torch.testing.assert_close(served(pixels), live(pixels), atol=tolerance, rtol=0)

    monkeypatch.setattr(serialization, "FORMAT", 1)
    with pytest.raises(PromeaError, match=r"format 4.*upgrade"):
        serialization.load_model(tmp_path)


def test_the_norm_is_an_instance_norm_after_the_second_stage():
    network, maps = create_network("test_resnet", 2, 32, "random"), torch.randn(2, 32, 8, 8)
    expected = functional.instance_norm(network.backbone.layer2(maps))
    network.add_stage_norm(2)
    torch.testing.assert_close(network.backbone.layer2(maps), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["test_resnet", "test_efficientnet", "test_convnext"])
def test_the_pooled_map_is_the_feature(name):
    network, inputs = create_network(name, 2, 64, "random").eval(), torch.randn(2, 3, 64, 64)
    assert network.extract_feature_map(inputs).shape[2:] == (2, 2)
    torch.testing.assert_close(
        network.pool_feature_map(network.extract_feature_map(inputs)), network.extract_features(inputs)
    )


def test_a_transformer_has_neither_map_nor_stages():
    network = create_network("test_vit", 2, 32, "random")
    with pytest.raises(PromeaError, match="another --backbone"):
        network.extract_feature_map(torch.zeros(1, 3, 32, 32))
    with pytest.raises(PromeaError, match="another --backbone"):
        network.add_stage_norm(2)
