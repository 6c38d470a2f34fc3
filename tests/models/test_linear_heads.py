import torch
from torch.nn import functional

from promea.models.linear_heads import Head, fit_discriminant_head, fit_regularized_head


def test_discriminant_head_ignores_the_direction_that_views_move_along():
    torch.manual_seed(0)
    labels = torch.arange(400) % 2
    # Both features separate the classes equally well, but views move the second.
    features = (2.0 * labels[:, None, None] + torch.randn(400, 1, 2)).repeat(1, 3, 1)
    features[:, 1:, 1] += torch.randn(400, 2)
    weight, bias = fit_discriminant_head(features, labels, 2)
    stable, moved = weight[1] - weight[0]
    assert stable > 1.5 * moved > 0
    assert ((features[:, 0] @ weight.T + bias).argmax(1) == labels).float().mean() > 0.88


def test_discriminant_head_has_equal_priors_and_takes_one_image_per_class():
    labels = torch.tensor([0] * 99 + [1])
    weight, bias = fit_discriminant_head(labels.float().view(-1, 1, 1), labels, 2)
    assert (torch.tensor([[0.45], [0.55]]) @ weight.T + bias).argmax(1).tolist() == [0, 1]


def test_regularized_head_leaves_a_wrong_prior_only_under_a_weak_penalty():
    torch.manual_seed(0)
    labels = torch.arange(90) % 3
    features, prior = (
        functional.one_hot(labels) + 0.1 * torch.randn(90, 3),
        Head(torch.eye(3).roll(1, 0), torch.zeros(3)),
    )
    torch.testing.assert_close(
        fit_regularized_head(features, labels, prior, 1e3).weight, prior.weight, atol=1e-3, rtol=0
    )
    weight, bias = fit_regularized_head(features, labels, prior, 1e-3)
    assert torch.equal((features @ weight.T + bias).argmax(1), labels)
