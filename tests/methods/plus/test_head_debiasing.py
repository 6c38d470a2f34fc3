import pytest
import torch

from promea.methods.plus.content_free_images import generate_content_free_images
from promea.methods.plus.head_debiasing import RIDGE_PENALTY, select_update_scale, solve_debiasing_update


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("num_features", [6, 300])
def test_update_minimizes_the_ridge_loss_at_any_feature_scale(seed, num_features):
    torch.manual_seed(seed)
    styles, source, logits = torch.rand(2, num_features), torch.rand(40, num_features), torch.randn(2, 5)
    update = solve_debiasing_update(logits, styles, source, 2.0).requires_grad_()
    residual = logits - logits.mean(1, keepdim=True) + styles @ update.T
    loss = 2 * residual.square().sum(1).mean() + (source @ update.T).square().sum(1).mean()
    (loss + RIDGE_PENALTY * source.square().mean() * update.square().sum()).backward()
    assert update.abs().max() > 1e-3 and update.grad.abs().max() < 1e-4
    scaled = solve_debiasing_update(logits, 100 * styles, 100 * source, 2.0)
    torch.testing.assert_close(100 * scaled, update, atol=1e-4, rtol=1e-3)


def test_zero_features_give_a_zero_update():
    assert not solve_debiasing_update(torch.eye(2, 3), torch.zeros(2, 4), torch.zeros(9, 4), 2.0).any()


@pytest.mark.parametrize(("logit_drop", "expected"), [(0.9, 1.0), (1.5, 0.5), (3.0, 0.25), (5.0, 0.0)])
def test_update_scale_limits_the_accuracy_drop_of_each_class(logit_drop, expected):
    labels = torch.arange(60) % 20
    logit_delta = torch.zeros(60, 20)
    logit_delta[:, 0] = -logit_drop
    assert select_update_scale(torch.eye(20)[labels], logit_delta, labels) == expected


def test_content_free_images_are_deterministic_and_distinct():
    first, second = (generate_content_free_images(["clip_art", "brushwork"], 20) for _ in range(2))
    for images, repeated in zip(first, second, strict=True):
        assert images.shape[1:] == (20, 20, 3) and torch.equal(images, repeated)
        assert len(images.flatten(1).unique(dim=0)) == len(images)
