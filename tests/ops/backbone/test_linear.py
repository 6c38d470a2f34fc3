"""The int16 linear layers, convolutions and attention against float64."""

import pytest
import timm
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from promea.ops.backbone.linear import PackedConvolution, PackedLinear, compute_attention
from promea.ops.backbone.training_mode import BackboneKernelMode
from promea.runtime.device import DeviceContext
from promea.serving.inference import optimize_for_inference
from promea.serving.int16_layers import FusedBlock

ACTIVATIONS = {
    None: lambda x: x,
    "ReLU": torch.relu,
    "GELU": functional.gelu,
    "QuickGELU": lambda x: x * (1.702 * x).sigmoid(),
}
float32_only = pytest.mark.parametrize("dtype", [torch.float32], indirect=True, ids=str)
seeded = settings(max_examples=40, deadline=None, derandomize=True)


def assert_near(actual, expected, tolerance=1e-3):
    assert actual.shape == expected.shape
    assert (actual.double() - expected).norm() <= tolerance * (expected.norm() + 1)


@seeded
@given(
    st.integers(0, 300),
    st.integers(2, 900),
    st.integers(1, 70),
    st.sampled_from([*ACTIVATIONS]),
    st.booleans(),
    st.booleans(),
)
def test_linear_matches_float64(
    dtype, row_count, in_features, out_features, activation, has_norm, by_columns
):
    torch.manual_seed(0)
    x, weight = (
        torch.randn(row_count, in_features) + 1,
        torch.randn(out_features, in_features) / in_features**0.5,
    )
    bias, residual = torch.randn(out_features), torch.randn(row_count, out_features)
    inputs = functional.layer_norm(x.double(), [in_features], eps=0.1) if has_norm else x.double()
    expected = ACTIVATIONS[activation](inputs @ weight.double().T + bias + residual)
    if by_columns:
        x, weight = x.T.contiguous().T, weight.T.contiguous().T
    assert_near(PackedLinear(weight, bias, dtype, 0.1 * has_norm, activation)(x, residual), expected)


@pytest.mark.parametrize("activation", ["GELU", "QuickGELU"])
def test_activations_are_accurate_on_the_whole_axis(dtype, activation):
    values = torch.cat([torch.linspace(-12, 12, 2401), torch.tensor([-1e20, -300, 300, 1e20])])
    actual = PackedLinear(torch.zeros(len(values), 1), values, dtype, activation=activation)(torch.zeros(1))
    torch.testing.assert_close(actual, ACTIVATIONS[activation](values), rtol=1e-5, atol=4e-5)


@pytest.mark.parametrize("scale", [1e-12, 1, 1e12])
def test_parallel_and_one_hot_vectors_do_not_overflow(dtype, scale):
    vectors = torch.cat([torch.ones(1, 4096), torch.eye(2, 4096)])
    assert_near(PackedLinear(vectors, None, dtype)(scale * vectors) / scale, vectors @ vectors.T, 3e-3)


def test_rows_depend_on_neither_other_rows_nor_the_thread_count(dtype):
    torch.manual_seed(0)
    x, layer = torch.randn(500, 70), PackedLinear(torch.randn(90, 70), None, dtype)
    x[7, 3], x[8] = torch.nan, 0
    y, thread_count = layer(x), torch.get_num_threads()
    assert y[7].isnan().all() and not y[8].any()
    try:
        torch.set_num_threads(3)
        assert torch.equal(layer(x[9:]), y[9:]) and torch.equal(layer(x[9:11]), y[9:11])
    finally:
        torch.set_num_threads(thread_count)


def test_mismatched_shapes_raise(dtype):
    layer = PackedLinear(torch.ones(4, 6), None, dtype)
    with pytest.raises(ValueError, match="6 features"):
        layer(torch.ones(2, 3))
    with pytest.raises(ValueError, match="residual"):
        layer(torch.ones(2, 6), torch.ones(1, 4))
    with pytest.raises(ValueError, match="head_count=2"):
        compute_attention(torch.ones(1, 3, 8), torch.ones(1, 3, 8), 2, dtype)


@float32_only
@seeded
@given(
    st.integers(1, 40),
    st.integers(1, 7),
    st.integers(1, 4),
    st.integers(0, 4),
    st.integers(7, 20),
    st.integers(7, 20),
)
def test_convolution_matches_float64(dtype, channels, size, stride, padding, height, width):
    torch.manual_seed(0)
    layer, x = nn.Conv2d(channels, 21, size, stride, padding), torch.randn(2, channels, height, width)
    packed, output = PackedConvolution(layer, "ReLU"), layer.double()(x.double()).detach()
    residual = torch.randn(output.shape)
    assert_near(packed(x, residual), (output + residual).relu())


@seeded
@given(
    st.integers(1, 270),
    st.integers(1, 40),
    st.integers(1, 3),
    st.integers(1, 80),
    st.sampled_from([0.1, 1, 4]),
)
def test_attention_matches_float64(dtype, token_count, query_count, head_count, head_size, scale):
    torch.manual_seed(0)
    width = head_count * head_size
    queries, keys_values = scale * torch.randn(2, query_count, width), torch.randn(2, token_count, 2 * width)
    heads = (
        x.double().unflatten(2, (head_count, -1)).transpose(1, 2) for x in (queries, *keys_values.chunk(2, 2))
    )
    expected = functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
    assert_near(compute_attention(queries, keys_values, head_count, dtype), expected)


@float32_only
def test_training_mode_gives_the_gradients_of_linear_layers(dtype):
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Linear(70, 90), nn.GELU(), nn.Linear(90, 64, bias=False), nn.Linear(64, 3))
    x = torch.randn(3, 31, 70, requires_grad=True)
    inputs = [x, *layers.parameters()]
    expected = torch.autograd.grad(layers(x).square().sum(), inputs)
    with BackboneKernelMode(dtype):
        assert "Int16" in layers[0](x).grad_fn.name()
        loss = layers(x).square().sum()
    for actual, reference in zip(torch.autograd.grad(loss, inputs), expected, strict=True):
        assert_near(actual, reference)


@pytest.mark.parametrize(
    ("name", "arguments", "is_fused"),
    [
        ("test_vit", {}, True),
        ("test_vit", {"act_layer": "quick_gelu", "pre_norm": True, "qkv_bias": False}, True),
        ("test_vit", {"global_pool": "avg", "init_values": 0.5, "reg_tokens": 2}, True),
        ("test_vit", {"qk_norm": True}, False),
        ("test_vit", {"act_layer": "gelu_tanh"}, False),
        ("test_convnext", {}, False),
        ("test_resnet", {}, False),
        ("test_nfnet", {}, False),
    ],
)
@torch.no_grad()
def test_optimized_backbone_gives_the_same_features(dtype, name, arguments, is_fused):
    torch.manual_seed(0)
    backbone, x = timm.create_model(name, num_classes=0, **arguments).eval(), torch.randn(3, 3, 160, 160)
    for parameter in backbone.parameters():
        parameter += 0.05 * torch.randn_like(parameter)
    expected, hardware = backbone(x), DeviceContext(torch.device("cpu"), dtype, dtype == torch.float32)
    optimized = optimize_for_inference(backbone, hardware, 160)
    assert any(isinstance(module, FusedBlock) for module in optimized.modules()) == is_fused
    with hardware.autocast():
        assert_near(optimized(x), expected, 2e-3 if dtype == torch.float32 else 5e-2)
