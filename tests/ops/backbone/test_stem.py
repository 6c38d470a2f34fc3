"""The fused stem against timm's unfused layers."""

import copy

import pytest
import timm
import torch

from promea.ops.backbone.stem import fuse_resnet_stems


def make_inputs(batch_size, height, width):
    torch.manual_seed(0)
    resnet = timm.create_model("test_resnet", stem_width=16)
    resnet.bn1.weight.data.normal_(), resnet.bn1.bias.data.normal_()
    # The values of a plane are distinct and exact in bfloat16, because ties may be broken differently.
    ranks = torch.rand(batch_size, resnet.bn1.num_features, height * width).argsort()
    x = (ranks / 16 - 1).unflatten(2, (height, width)).bfloat16()
    return resnet, x, torch.randn(*x.shape[:2], (height + 1) // 2, (width + 1) // 2).bfloat16()


def run_stem(resnet, x, grad_y):
    """Return the output, its three gradients and BatchNorm's running statistics."""
    x, norm = x.clone().requires_grad_(), resnet.bn1
    y = resnet.maxpool(resnet.act1(norm(x)))
    grads = torch.autograd.grad(y, (x, norm.weight, norm.bias), grad_y.to(y.dtype))
    return y, *grads, norm.running_mean, norm.running_var, norm.num_batches_tracked


def run_fused_stem(resnet, x, grad_y):
    with fuse_resnet_stems(resnet, x.dtype):
        assert "forward" in vars(resnet.bn1)
        results = run_stem(resnet, x, grad_y)
    assert "forward" not in vars(resnet.bn1) | vars(resnet.maxpool)
    return results


@pytest.mark.parametrize("shape", [(3, 8, 12), (2, 2, 2), (1, 10, 4)], ids=str)
def test_batch_norm_max_pool_matches_float64(dtype, shape):
    resnet, x, grad_y = make_inputs(*shape)
    x = x.to(dtype)
    expected_results = run_stem(copy.deepcopy(resnet).double(), x.double(), grad_y)
    for actual, expected in zip(run_fused_stem(resnet, x, grad_y), expected_results, strict=True):
        assert (actual.double() - expected).norm() < 6e-3 * expected.double().norm()


@pytest.mark.parametrize("shape", [(2, 7, 6), (2, 6, 7), (1, 5, 5)], ids=str)
def test_odd_sizes_equal_the_unfused_bfloat16_layers(shape):
    """Odd sizes fall back to torch, which pools rounded values and so selects other pixels than float64."""
    resnet, x, grad_y = make_inputs(*shape)
    expected = run_stem(copy.deepcopy(resnet), x, grad_y)
    torch.testing.assert_close(run_fused_stem(resnet, x, grad_y), expected, rtol=0, atol=0)
