import copy
import math

import pytest
import torch
from torch.nn import functional

from promea.methods.comparison.sagnet import randomize_content, randomize_style
from tests.methods.comparison.support import (
    assert_same_loss,
    create_method_and_batch,
    forward_from_stage_two,
    forward_to_stage_two,
)

# Means 1 and 10; variances 4 and 36.
MAPS = torch.tensor([[-1.0, 1, 3], [16, 10, 4]]).view(2, 1, 1, 3)
PERMUTATION = torch.tensor([1, 0])


def test_randomize_style_interpolates_variance_not_std():
    styled = randomize_style(MAPS, PERMUTATION, torch.tensor([27 / 32, 1]))  # variance 9, mean 77 / 32
    torch.testing.assert_close(styled.flatten(), torch.tensor([-19 / 32, 77 / 32, 173 / 32, 16, 10, 4]))


def test_randomize_content_keeps_style_and_permutes_content():
    torch.testing.assert_close(
        randomize_content(MAPS, PERMUTATION).flatten(), torch.tensor([3.0, 1, -1, 4, 10, 16])
    )


def test_losses_match_reference_and_adversary_updates_only_norms(shapes):
    method, batch = create_method_and_batch(shapes, "sagnet", recipe="paper")
    backbone, random, labels = method.network.backbone, batch.random, batch.labels
    style_branch = copy.deepcopy(backbone)

    def compute_reference_losses():
        maps = forward_to_stage_two(backbone, method.inputs(batch))
        mean, variance = maps.mean((2, 3), keepdim=True), maps.var((2, 3), keepdim=True) + 1e-5
        content = (maps - mean) / variance.sqrt()
        (style_permutation, content_permutation), weights = (
            random["permutation"],
            random["weights"][:, None, None, None],
        )
        styled = content * (weights * variance + (1 - weights) * variance[style_permutation]).sqrt()
        styled = styled + weights * mean + (1 - weights) * mean[style_permutation]
        logits = method.network.head(forward_from_stage_two(backbone, styled) * random["dropout"][0])
        swapped = content[content_permutation].detach() * variance.sqrt() + mean
        style_logits = method.style_head(forward_from_stage_two(style_branch, swapped) * random["dropout"][1])
        divergence = functional.cross_entropy(style_logits, torch.full_like(style_logits, 1 / 6)) - math.log(
            6
        )
        return (
            functional.cross_entropy(logits, labels),
            functional.cross_entropy(style_logits, labels),
            divergence,
        )

    main_update, adversary_update = method.updates(method.phase(1, 10))
    content_loss, style_loss, _ = compute_reference_losses()
    assert_same_loss(main_update.loss(batch), content_loss + style_loss.detach(), [backbone.bn1.weight])
    content_loss, style_loss, _ = compute_reference_losses()
    assert_same_loss(main_update.loss(batch), content_loss + style_loss, [method.style_head.weight])
    assert_same_loss(adversary_update.loss(batch), 0.1 * compute_reference_losses()[2], [backbone.bn1.weight])

    assert (adversary_update.groups, adversary_update.max_gradient_norm) == (("norms",), 0.1)
    trunk_modules = [
        *backbone.conv1.modules(),
        backbone.bn1,
        *backbone.layer1.modules(),
        *backbone.layer2.modules(),
    ]
    norms = {
        p for module in trunk_modules if isinstance(module, torch.nn.BatchNorm2d) for p in module.parameters()
    }
    assert set(method.groups()["norms"].parameters) == norms


def test_views_per_image_includes_style_branch_and_adversary(shapes):
    method, _ = create_method_and_batch(shapes, "sagnet", backbone="resnet18")
    # ResNet-18's multiplications at 224 px, in millions: 118, then 462, 411, 411 and 411 per stage.
    assert method.views_per_image() == pytest.approx(1 + (822 / 1813 + 2 / 3) / 5, abs=1e-3)
