"""A backbone saved as a list of layers."""

import copy
import json
import pickle

import pytest
import timm
import torch
import torchvision
from torch import nn

from promea.errors import PromeaError
from promea.models import graph_serialization


def make_resnet():
    return timm.create_model("test_resnet", num_classes=0)


@pytest.mark.parametrize("make", [make_resnet, torchvision.models.mobilenet_v3_small])
def test_a_described_backbone_is_the_same_function_with_the_same_state(make):
    torch.manual_seed(0)
    original, images = make().eval(), torch.randn(3, 3, 48, 48)
    built = graph_serialization.deserialize_graph(graph_serialization.serialize_graph(original, 32)).eval()
    built.load_state_dict(original.state_dict())
    for each in (built, copy.deepcopy(built), pickle.loads(pickle.dumps(built))):
        assert torch.equal(each(images), original(images))


def test_what_a_description_would_miss_is_not_described():
    hooked = nn.Sequential(nn.Conv2d(3, 4, 1))
    assert graph_serialization.serialize_graph(hooked, 16)
    hooked[0].register_forward_hook(lambda _, __, output: 2 * output)
    for backbone in (hooked, nn.Sequential(nn.PReLU()), timm.create_model("test_vit", img_size=16)):
        assert graph_serialization.serialize_graph(backbone, 16) is None


@pytest.mark.parametrize(
    ("own_layers", "call"),
    [
        ({}, ["call_function", "builtins.print", [], {}]),
        ({}, ["call_method", "__class__", [{"result": 0}], {}]),
        ({}, ["get_attr", "forward", [], {}]),
        ({}, ["call_module", "forward", [], {}]),
        ({}, ["call_method", "mean", [{"result": 0}], {"dim=print(), keepdim": 1}]),
        ({}, ["call_method", "mean", ["'); print('"], {}]),
        ({'a"), print("': ["ReLU", {}]}, ["call_module", 'a"), print("', [], {}]),
        ({"forward.a": ["ReLU", {}]}, ["call_module", "forward.a", [], {}]),
        ({"a": ["DataParallel", {}]}, ["call_module", "a", [], {}]),
    ],
)
def test_a_description_can_name_only_listed_things(own_layers, call):
    with pytest.raises((ValueError, KeyError)):
        graph_serialization.deserialize_graph(
            json.dumps({"layers": own_layers, "calls": [call], "output": {"result": 1}})
        )


def record_outputs(backbone, paths, images):
    outputs = {}
    for path in paths:
        backbone.get_submodule(path).register_forward_hook(
            lambda _, __, output, path=path: outputs.update({path: output.clone()})
        )
    backbone(images)
    return outputs


@pytest.mark.parametrize(
    ("make", "paths", "has_block_records"),
    [
        (make_resnet, ["layer4", "layer3.0", "layer2.0.downsample", "global_pool"], True),
        (make_resnet, ["layer4", "layer3.0", "global_pool"], False),
        # The third block ends in a sum, after its last layer.
        (torchvision.models.mobilenet_v3_small, ["features", "features.3", "features.3.block"], True),
    ],
)
def test_hooks_on_blocks_see_what_they_see_in_the_original(make, paths, has_block_records):
    torch.manual_seed(0)
    original, images = make().eval(), torch.randn(2, 3, 32, 32)
    description = json.loads(graph_serialization.serialize_graph(original, 32))
    if not has_block_records:
        del description["blocks"]
    built = graph_serialization.deserialize_graph(json.dumps(description)).eval()
    built.load_state_dict(original.state_dict())
    expected, actual = (record_outputs(each, paths, images) for each in (original, copy.deepcopy(built)))
    assert set(actual) == set(paths)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    parent = built.get_submodule(paths[0])
    assert parent[-1] is parent[len(original.get_submodule(paths[0])) - 1]


def test_a_hook_that_cannot_fire_is_rejected():
    description = json.loads(graph_serialization.serialize_graph(make_resnet(), 32))
    del description["blocks"]  # the sum after `downsample` might then be its own
    with pytest.raises(PromeaError, match="never fire"):
        graph_serialization.deserialize_graph(json.dumps(description)).layer2[
            0
        ].downsample.register_forward_hook(print)
