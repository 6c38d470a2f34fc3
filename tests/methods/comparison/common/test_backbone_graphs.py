import pytest
import timm
import torch
from torch import nn

from promea.errors import PromeaError
from promea.methods.comparison.common.backbone_graphs import HookedNetwork, split_backbone
from promea.models.network import create_network


class ProbeBackbone(nn.Module):
    """Records `nn.Module.__call__` while it is traced."""

    def __init__(self, has_skip_connection=False):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 3, 1), nn.Conv2d(3, 3, 1)
        self.has_skip_connection, self.call_methods = has_skip_connection, []

    def forward(self, x):
        self.call_methods.append(nn.Module.__call__)
        output = self.second(self.first(x))
        return output + x if self.has_skip_connection else output


def test_tracing_does_not_patch_nn_module():
    backbone = ProbeBackbone()
    split_backbone(backbone, "first")
    assert backbone.call_methods == [nn.Module.__call__]


def test_skip_connection_across_split_is_rejected():
    with pytest.raises(PromeaError, match="skip connection bypasses first"):
        split_backbone(ProbeBackbone(has_skip_connection=True), "first")


def test_untraceable_backbone_is_rejected():
    class BranchingBackbone(ProbeBackbone):
        def forward(self, x):
            return self.first(x) if x.sum() > 0 else x

    with pytest.raises(PromeaError, match=r"BranchingBackbone.*another --backbone"):
        split_backbone(BranchingBackbone(), "first")


def test_split_shares_parameters_and_keeps_checkpoint_keys():
    backbone = timm.create_model("test_resnet", num_classes=0).eval()
    trunk, tail = split_backbone(backbone, "layer2")
    inputs = torch.randn(2, 3, 32, 32)
    assert torch.equal(tail(trunk(inputs)), backbone(inputs))
    assert tail.get_parameter("0.layer3.0.conv1.weight") is backbone.layer3[0].conv1.weight


def test_parameters_of_traced_blocks_get_gradients():
    """A ConvNeXt block reshapes its layer scale in `forward`, which must not become a constant."""
    network = create_network("test_convnext", 6, 32, "random")
    paths = [path for path, layer in network.backbone.named_modules() if isinstance(layer, nn.Conv2d)]
    inputs, hook_indices = torch.randn(2, 3, 32, 32), []
    actual = HookedNetwork(network, paths).compute_logits(inputs, lambda i, x: hook_indices.append(i) or x)
    assert sorted(hook_indices) == list(range(len(paths)))
    assert any(name.endswith("gamma") for name, _ in network.named_parameters())
    parameters = list(network.parameters())
    torch.testing.assert_close(
        torch.autograd.grad(actual.square().sum(), parameters),
        torch.autograd.grad(network(inputs).square().sum(), parameters),
    )
