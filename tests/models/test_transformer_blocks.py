import pytest
import timm
import torch

from promea.models.network import Network
from promea.models.transformer_blocks import run_blocks


@pytest.mark.parametrize(
    ("arguments", "reads_class_token"),
    [
        ({}, True),
        ({"qkv_bias": False, "pre_norm": True, "init_values": 0.5, "reg_tokens": 2}, True),
        ({"global_pool": "avg"}, False),
        ({"qk_norm": True}, False),
    ],
)
def test_shortcuts_give_the_features_and_gradients_of_the_whole_transformer(arguments, reads_class_token):
    torch.manual_seed(0)
    transformer = timm.create_model("test_vit", img_size=32, num_classes=0, **arguments)
    network, inputs = Network(transformer, 64, 2, torch.eye(3, 4)), torch.randn(3, 3, 32, 32)
    assert network.reads_class_token == reads_class_token
    actual, expected = network.extract_features(inputs), transformer(inputs)
    parameters, weights = list(transformer.parameters()), torch.randn_like(expected)
    gradients = [torch.autograd.grad(features, parameters, weights) for features in (actual, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)
    ((patches, prefix),) = transformer.forward_intermediates(
        inputs, [2], True, output_fmt="NLC", intermediates_only=True
    )
    from_cache = run_blocks(transformer, torch.cat([prefix, patches], 1), 3, reads_class_token)
    torch.testing.assert_close([actual, from_cache], [expected, expected])


def test_hook_on_the_last_block_fires_in_training():
    transformer, outputs = timm.create_model("test_vit", img_size=32, num_classes=0), []
    transformer.blocks[-1].register_forward_hook(lambda module, inputs, output: outputs.append(output.shape))
    Network(transformer, 64, 2, torch.eye(3, 4))(torch.randn(2, 3, 32, 32))
    assert outputs == [(2, 5, 64)]
