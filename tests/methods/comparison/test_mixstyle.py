import pytest
import torch
from torch.nn import functional

from promea.methods.comparison.mixstyle import mix_styles
from tests.methods.comparison.support import assert_same_loss, create_method_and_batch


def mix_styles_reference(maps, permutation, weights):
    mean = maps.mean((2, 3), keepdim=True).detach()
    std = (maps.var((2, 3), keepdim=True) + 1e-6).sqrt().detach()
    weights = weights[:, None, None, None]
    mixed_std = weights * std + (1 - weights) * std[permutation]
    return (maps - mean) / std * mixed_std + weights * mean + (1 - weights) * mean[permutation]


def test_mix_styles_interpolates_mean_and_std():
    # Means 1 and 10; standard deviations 2 and 6.
    maps = torch.tensor([[-1.0, 1, 3], [16, 10, 4]]).view(2, 1, 1, 3)
    mixed = mix_styles(maps, torch.tensor([1, 0]), torch.tensor([0.75, 0.0]), torch.tensor(True))
    torch.testing.assert_close(mixed.flatten(), torch.tensor([0.25, 3.25, 6.25, 3, 1, -1]))


@pytest.mark.parametrize("apply_mask", [(True, True, True), (False, True, False), (False, False, False)])
def test_loss_and_gradient_match_resnet_with_inlined_mixstyle(shapes, apply_mask):
    method, batch = create_method_and_batch(shapes, "mixstyle")
    batch.random["apply_mask"] = torch.tensor(apply_mask)
    backbone = method.network.backbone
    maps = backbone.maxpool(backbone.act1(backbone.bn1(backbone.conv1(method.inputs(batch)))))
    for index, stage in enumerate([backbone.layer1, backbone.layer2, backbone.layer3]):
        maps = stage(maps)
        if apply_mask[index]:
            maps = mix_styles_reference(
                maps, batch.random["permutation"][index], batch.random["weights"][index]
            )
    expected = functional.cross_entropy(method.network.head(backbone.layer4(maps).mean((2, 3))), batch.labels)
    assert_same_loss(method.loss(batch), expected, [backbone.bn1.weight])


def test_random_parameters_follow_paper_distributions(shapes):
    method, _ = create_method_and_batch(shapes, "mixstyle")
    weights = method.draw(4000)["weights"]
    assert weights.mean() == pytest.approx(0.5, abs=0.02)
    assert weights.var() == pytest.approx(1 / (4 * 1.2), abs=0.005)  # Beta(a, a): 1 / (4 (2a + 1))
    masks = torch.stack([method.draw(2)["apply_mask"] for _ in range(500)])
    assert masks.float().mean() == pytest.approx(0.5, abs=0.05)
