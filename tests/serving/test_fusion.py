"""Tracing a backbone and folding its BatchNorm layers."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from promea.serving import fusion
from promea.serving.fusion import fuse_conv_bn


class SharedConvolution(nn.Module):
    def __init__(self, callback=lambda: None):
        super().__init__()
        self.callback, self.convolution = callback, nn.Conv2d(3, 3, 1)
        self.norms = nn.ModuleList(nn.BatchNorm2d(3) for _ in range(2))
        self.scale = nn.Parameter(torch.rand(3, 1, 1))
        for norm in self.norms:
            norm.running_var.uniform_(2, 9)

    def forward(self, x):
        self.callback()
        for norm in self.norms:
            x = self.scale * norm(self.convolution(x))
        return x


def test_a_convolution_that_is_called_twice_is_folded_with_each_norm():
    torch.manual_seed(0)
    original, images = SharedConvolution().eval(), torch.randn(2, 3, 4, 4)
    folded = fuse_conv_bn(copy.deepcopy(original))
    assert not any(isinstance(module, nn.BatchNorm2d) for module in folded.modules())
    torch.testing.assert_close(folded(images), original(images))


def test_other_threads_can_call_modules_during_a_trace():
    outputs = []
    with ThreadPoolExecutor(1) as pool:
        fuse_conv_bn(
            SharedConvolution(lambda: outputs.append(pool.submit(nn.ReLU(), torch.tensor(-1.0)).result()))
        )
    assert outputs == [0]


def test_an_untraceable_backbone_is_returned_intact():
    backbone, images = SharedConvolution(lambda: len(None)).eval(), torch.randn(2, 3, 4, 4)
    assert fuse_conv_bn(backbone) is backbone
    backbone.callback = list
    assert backbone(images).shape == images.shape


def test_an_error_in_folding_itself_is_raised(monkeypatch):
    monkeypatch.setattr(fusion, "fuse_conv_bn_eval", None)
    with pytest.raises(TypeError):
        fuse_conv_bn(SharedConvolution())
