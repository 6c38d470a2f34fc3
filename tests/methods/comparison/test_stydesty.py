import pytest
import torch
from torch.nn import functional

from promea.ops.augment import encode
from tests.methods.comparison import reference
from tests.methods.comparison.support import (
    assert_same_loss,
    create_method_and_batch,
    forward_from_stage_two,
    forward_to_stage_two,
)
from tests.support import get_first_batch

LOSS_WEIGHTS = {"map_alignment": 2, "likelihood": 3, "map_divergence": 4, "club": 0.5}


def test_outer_inner_and_generator_losses_match_reference(shapes):
    method, batch = create_method_and_batch(shapes, "stydesty", recipe="paper", options=LOSS_WEIGHTS)
    backbone, groups = method.network.backbone, method.groups()

    def compute_terms(random_kernels):
        maps = forward_to_stage_two(backbone, reference.generate_views(method, batch, random_kernels))
        noise = batch.random["embedding_noise"][0 if random_kernels else 1]
        mean, log_variance, samples = reference.compute_embedding(
            method, forward_from_stage_two(backbone, maps), noise
        )
        cross_entropy = functional.cross_entropy(method.network.head(samples), batch.labels.repeat(2))
        return cross_entropy, (maps[:12] - maps[12:]).square().mean(), mean, log_variance, samples

    cross_entropy, distance, mean, log_variance, samples = compute_terms(random_kernels=True)
    nll = ((mean - samples[12:]) ** 2 / log_variance.exp() - log_variance).mean()
    assert_same_loss(method.loss(batch), cross_entropy + 2 * distance + 3 * nll, groups["trunk"].parameters)
    assert_same_loss(
        method.compute_inner_loss(batch), compute_terms(random_kernels=True)[0], groups["network"].parameters
    )

    cross_entropy, distance, mean, log_variance, samples = compute_terms(random_kernels=False)
    club = reference.compute_club(mean, log_variance, samples[12:], batch.random["permutation"])
    expected = reference.compute_mmd(samples[:12], samples[12:]) + 0.5 * club - 4 * distance - cross_entropy
    assert_same_loss(method.compute_generator_loss(batch), expected, groups["generator"].parameters)


def test_paper_round_updates_trunk_and_generator_once_and_tail_ten_times(shapes):
    method, _ = create_method_and_batch(shapes, "stydesty", recipe="paper")
    updated_groups = [
        [update.groups for update in method.updates(method.phase(step, 22))] for step in range(22)
    ]
    assert updated_groups == 2 * [[("trunk",), ("generator",)], *10 * [[("network",)]]]
    method.stage = method.stage._replace(flop_fraction=0.5)
    assert method.views_per_image() == pytest.approx(2 * (5 / 6 + 2 / 3 + 10 * 2 / 3) / 11)


def test_norm_is_initialized_to_mean_source_style(shapes):
    method, _ = create_method_and_batch(shapes, "stydesty")
    backbone = method.network.backbone
    inputs = encode(get_first_batch(method, 32)[0], method.network.encoding)
    normalized = forward_to_stage_two(backbone, inputs)
    backbone.layer2 = backbone.layer2[0]
    unnormalized = forward_to_stage_two(backbone, inputs)
    torch.testing.assert_close(normalized.mean((2, 3)), unnormalized.mean((0, 2, 3)).expand(len(inputs), -1))
    assert normalized.std((2, 3)).mean().item() == pytest.approx(
        unnormalized.std((2, 3)).mean().item(), rel=0.1
    )
