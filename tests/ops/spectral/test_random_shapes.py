import pytest

from tests.ops.spectral.reference_check import BACKENDS, OPERATORS, check_operator, make_inputs

hypothesis = pytest.importorskip("hypothesis")
st = pytest.importorskip("hypothesis.strategies")


@pytest.mark.parametrize("device", BACKENDS, indirect=True)
@hypothesis.settings(
    max_examples=25, derandomize=True, deadline=None, suppress_health_check=list(hypothesis.HealthCheck)
)
@hypothesis.given(
    name=st.sampled_from(OPERATORS),
    leading_shape=st.lists(st.integers(1, 5), min_size=1, max_size=3),
    size=st.lists(st.integers(5, 70), min_size=1, max_size=2),
    style_count=st.integers(1, 19),
)
def test_random_shapes_match_reference(device, name, leading_shape, size, style_count):
    check_operator(
        name, make_inputs(name, (*leading_shape, *size), len(size), style_count), device, ndim=len(size)
    )
