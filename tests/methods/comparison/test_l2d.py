import pytest
import torch
from torch.nn import functional

from promea.methods.comparison.common.embedding_losses import compute_class_mmd
from tests.methods.comparison import reference
from tests.methods.comparison.support import assert_same_loss, create_method_and_batch


def test_network_loss_matches_reference(shapes):
    method, batch = create_method_and_batch(
        shapes, "l2d", recipe="paper", options={"contrast": 2, "likelihood": 3}
    )
    features = method.network.backbone(reference.generate_views(method, batch, random_kernels=True))
    mean, log_variance, samples = reference.compute_embedding(
        method, features, batch.random["embedding_noise"][0]
    )
    expected = functional.cross_entropy(method.network.head(samples), batch.labels.repeat(2))
    expected = expected + 2 * reference.compute_contrastive_loss(samples, batch.labels)
    expected = expected + 3 * ((mean - samples[12:]) ** 2 / log_variance.exp() + log_variance).mean()
    assert_same_loss(method.loss(batch), expected, method.groups()["network"].parameters)
    assert samples.shape[1] == 512 and method.views_per_image() == pytest.approx(10 / 3)


def test_generator_loss_matches_reference(shapes):
    method, batch = create_method_and_batch(shapes, "l2d")
    features = method.network.backbone(reference.generate_views(method, batch, random_kernels=False))
    mean, log_variance, samples = reference.compute_embedding(
        method, features, batch.random["embedding_noise"][1]
    )
    club = reference.compute_club(mean, log_variance, samples[12:], batch.random["permutation"])
    expected = reference.compute_class_mmd(samples, batch.labels) + 0.1 * club
    assert_same_loss(method.compute_generator_loss(batch), expected, list(method.generator.parameters()))
    torch.testing.assert_close(mean, features[:12])


def test_class_mmd_of_one_pair_and_of_equal_embeddings():
    # The bandwidth is the pair's squared distance, so the result does not depend on it.
    expected = 2 * (5 - torch.tensor([-4, -2, -1, -0.5, -0.25]).exp().sum())
    torch.testing.assert_close(compute_class_mmd(torch.tensor([[1.0], [4]]), torch.tensor([3])), expected)
    assert compute_class_mmd(torch.ones(6, 4), torch.tensor([0, 0, 1])) == 0
