import pytest
import torch

from bench.operator_count import count_operators_per_step
from promea.engine.batches import iterate_step_inputs
from promea.runtime.distributed import SINGLE_PROCESS, DistributedContext
from tests.support import build_method

PLUS = {"method": "promea-plus", "precision": "fp32"}


@pytest.mark.parametrize("start", [3, 8, 18])
def test_inputs_do_not_depend_on_the_first_step(shapes, prepared_settings, any_device, start):
    method = build_method(shapes, prepared_settings | PLUS | {"device": any_device})
    # On a GPU, the fourth chunk is the first that is replayed.
    expected = list(iterate_step_inputs(method, 12, range(43), SINGLE_PROCESS))
    actual = list(iterate_step_inputs(method, 12, range(start, 43), SINGLE_PROCESS))
    assert len(expected) == 43
    torch.testing.assert_close(actual, expected[start:], atol=0, rtol=0)


def test_precomputing_leaves_the_random_state_and_differs_between_chunks_and_ranks(shapes, prepared_settings):
    method = build_method(shapes, prepared_settings | PLUS)
    method.get_precompute_function = lambda batch_size: lambda pixels: {"noise": torch.rand(len(pixels))}
    state = torch.get_rng_state()
    values = [
        inputs.precomputed["noise"].item()
        for rank in (0, 1)
        for inputs in iterate_step_inputs(method, 12, range(20), DistributedContext(rank, 2))
    ]
    assert len(set(values)) == 40
    assert torch.equal(torch.get_rng_state(), state)


def test_default_step_dispatches_at_most_three_times_the_operators_of_erm(shapes, prepared_settings):
    settings = prepared_settings | {"backbone": "resnet18.tv_in1k", "batch_size": 32, "precision": "fp32"}
    default, erm = (
        count_operators_per_step(build_method(shapes, settings | {"method": name}), range(8))
        for name in ("promea-plus", "erm")
    )
    assert erm < default <= 3 * erm
