"""The Winograd convolution against float64, with tolerances based on bfloat16's rounding error."""

from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from promea.ops.backbone import training_mode
from promea.ops.backbone.convolution import winograd_conv2d, winograd_conv2d_backward_weight
from promea.ops.backbone.training_mode import BackboneKernelMode


def make_operands(dtype, batch_size, in_channels, out_channels, height, width, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x, grad_y = (
        torch.randn(batch_size, channels, height, width, generator=generator)
        for channels in (in_channels, out_channels)
    )
    return (
        x.relu().to(dtype),
        torch.randn(out_channels, in_channels, 3, 3, generator=generator),
        grad_y.to(dtype),
    )


def compute_relative_error(actual, expected):
    return float((actual.double() - expected).norm() / expected.norm())


def compute_reference(x, weight, grad_y):
    x, weight = x.double().requires_grad_(), weight.double().requires_grad_()
    y = functional.conv2d(x, weight, padding=1)
    return y.detach(), *torch.autograd.grad(y, (x, weight), grad_y.double())


channel_counts, sizes = st.sampled_from([32, 64, 96]), st.integers(1, 19)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.integers(1, 5), channel_counts, channel_counts, sizes, sizes, st.integers(0, 99))
def test_output_and_gradients_match_float64(
    dtype, batch_size, in_channels, out_channels, height, width, seed
):
    x, weight, grad_y = make_operands(dtype, batch_size, in_channels, out_channels, height, width, seed)
    y, grad_x, grad_weight = compute_reference(x, weight, grad_y)
    # Rounding a result to bfloat16 alone gives a relative error of 0.0017.
    assert compute_relative_error(winograd_conv2d(x, weight), y) < 2.5e-3
    assert compute_relative_error(winograd_conv2d(grad_y, weight, transposed=True), grad_x) < 2.5e-3
    assert compute_relative_error(winograd_conv2d_backward_weight(x, grad_y), grad_weight) < 1e-3


def test_error_is_below_that_of_bfloat16_conv2d(dtype):
    x, weight, grad_y = make_operands(dtype, 2, 256, 64, 8, 8)
    y = compute_reference(x, weight, grad_y)[0]
    assert compute_relative_error(winograd_conv2d(x, weight), y) < compute_relative_error(
        functional.conv2d(x.bfloat16(), weight.bfloat16(), padding=1), y
    )


def test_bias_residual_and_relu_match_float64(dtype):
    x, weight, residual = make_operands(dtype, 2, 32, 64, 7, 9)
    bias = torch.linspace(-9, 9, 64)
    expected = (compute_reference(x, weight, residual)[0] + bias[:, None, None] + residual).relu()
    assert compute_relative_error(winograd_conv2d(x, weight, bias, residual, relu=True), expected) < 2.5e-3


@pytest.mark.parametrize("scale", [1e-12, 1, 1e12])
def test_parallel_operands_of_any_scale_do_not_overflow(dtype, scale):
    x, weight = torch.full((1, 512, 8, 8), scale).to(dtype), torch.ones(32, 512, 3, 3)
    y, _, grad_weight = compute_reference(x, weight, torch.ones(1, 32, 8, 8))
    assert compute_relative_error(winograd_conv2d(x, weight), y) < 5e-3
    assert (
        compute_relative_error(winograd_conv2d_backward_weight(x, torch.ones(1, 32, 8, 8)), grad_weight)
        < 2e-3
    )


def test_zero_input_gives_zero_and_nan_affects_only_its_image(dtype):
    x, weight, grad_y = make_operands(dtype, 3, 32, 32, 8, 8)
    x[0], x[1, 5, 2, 2] = 0, torch.nan
    y = winograd_conv2d(x, weight, relu=True)
    assert not y[0].any() and y[1, :, 2, 2].isnan().all()
    assert torch.equal(y[2:], winograd_conv2d(x[2:], weight, relu=True))
    assert winograd_conv2d_backward_weight(x, grad_y)[:, 5].isnan().all()


def test_results_are_bitwise_equal_across_thread_counts(dtype):
    x, weight, grad_y = make_operands(dtype, 6, 64, 96, 15, 15)
    original_thread_count, results = torch.get_num_threads(), []
    try:
        for thread_count in (1, 3):
            torch.set_num_threads(thread_count)
            results.append(
                [
                    winograd_conv2d(x, weight),
                    winograd_conv2d(x[:1], weight),
                    winograd_conv2d_backward_weight(x, grad_y),
                ]
            )
    finally:
        torch.set_num_threads(original_thread_count)
    assert all(map(torch.equal, *results))


def test_mode_replaces_only_supported_layers_and_skips_excluded_gradients(dtype, monkeypatch):
    torch.manual_seed(0)
    layers = nn.Sequential(
        nn.Conv2d(3, 32, 3, padding=1),
        nn.Conv2d(32, 32, 3, padding=1),
        nn.Conv2d(32, 32, 3, padding=1, bias=False),
        nn.Conv2d(32, 32, 3, padding=2, dilation=2),
        nn.Conv2d(32, 32, 3, padding=1, padding_mode="reflect"),
        nn.Conv2d(32, 32, 3, padding=1, groups=2),
        nn.Conv2d(32, 32, 3, stride=2, padding=1),
    )
    x = torch.randn(4, 3, 12, 12, requires_grad=True)
    differentiable_inputs = [x, *layers.parameters()]
    expected = torch.autograd.grad(layers(x).square().sum(), differentiable_inputs)

    backward_weight = mock.Mock(wraps=winograd_conv2d_backward_weight)
    monkeypatch.setattr(training_mode, "winograd_conv2d_backward_weight", backward_weight)
    with torch.autocast("cpu", torch.bfloat16, dtype == torch.bfloat16), BackboneKernelMode(dtype):
        loss = layers(x).float().square().sum()
    loss.backward(inputs=[x], retain_graph=True)
    backward_weight.assert_not_called()
    for actual, reference in zip(torch.autograd.grad(loss, differentiable_inputs), expected, strict=True):
        assert compute_relative_error(actual, reference.double()) < 2e-2
    assert backward_weight.call_count == 2


def test_strided_weight_gradient_of_1x1_input_matches_float64():
    for seed in range(8):
        x, weight, grad_y = make_operands(torch.bfloat16, 12, 64, 64, 1, 1, seed)
        weight = weight.contiguous(memory_format=torch.channels_last).requires_grad_()
        with torch.autocast("cpu", torch.bfloat16), BackboneKernelMode(None):
            y = functional.conv2d(x, weight, None, 2, 1, 1, 1)
        assert (
            compute_relative_error(
                torch.autograd.grad(y, weight, grad_y)[0], compute_reference(x, weight, grad_y)[2]
            )
            < 1e-2
        )
