import pytest
import torch
from torch.nn import functional

from promea.methods.plus.head_initialization import compute_initial_head, regress_imagenet_weights


@pytest.fixture
def clusters():
    """Features of four classes, each offset along a different axis."""
    torch.manual_seed(0)
    labels = torch.arange(400) % 4
    return 3 + torch.randn(400, 16) + 5 * torch.eye(4, 16)[labels], labels


def compute_recall(head, features, labels):
    is_correct = functional.linear(features, *head).argmax(1) == labels
    return torch.stack([is_correct[labels == label].float().mean() for label in range(4)])


def test_regression_predicts_the_weights_of_classes_outside_imagenet():
    torch.manual_seed(0)
    embeddings, projection = functional.normalize(torch.randn(1003, 24), dim=1), torch.randn(24, 16)
    expected = functional.normalize(embeddings[:3] @ projection, dim=1)
    text_weights = regress_imagenet_weights(embeddings[3:] @ projection, embeddings[3:], embeddings[:3])
    assert functional.cosine_similarity(text_weights, expected - expected.mean(0)).min() > 0.98


def test_separating_text_weights_are_unchanged(clusters):
    text_weights = torch.eye(4, 16) + 0.05 * torch.randn(4, 16)
    weight, bias = compute_initial_head(*clusters, text_weights)
    torch.testing.assert_close(weight, text_weights)
    assert not bias.any()


def test_non_separating_text_weights_are_replaced_by_class_means(clusters):
    mean_head = compute_initial_head(*clusters, None)
    assert compute_recall(mean_head, *clusters).min() > 0.95
    torch.testing.assert_close(compute_initial_head(*clusters, -torch.eye(4, 16)), mean_head)


def test_only_the_non_separating_text_weight_is_changed(clusters):
    text_weights = torch.eye(4, 16)
    text_weights[3] = torch.eye(16)[9] - 0.1 * text_weights[3]
    weight, _ = compute_initial_head(*clusters, text_weights)
    assert functional.cosine_similarity(weight[:3], text_weights[:3]).min() > 0.99
    assert weight[3, 3] > 0.1


def test_identical_features_give_a_finite_head():
    head = compute_initial_head(torch.ones(4, 8), torch.tensor([0, 0, 1, 1]), torch.eye(2, 8))
    assert all(tensor.isfinite().all() for tensor in head)
