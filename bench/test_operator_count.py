"""Operators that one step dispatches under the default recipe. The image size does not matter."""

import pytest

from bench.operator_count import count_operators_per_step


@pytest.mark.parametrize("name", ["erm", "promea", "promea-plus"])
def test_operator_count(workload, record_results, name):
    # In bf16 a CPU bypasses the dispatcher. 40 steps contain only complete chunks and prompt intervals.
    method, _ = workload.create_method(method=name, device="cpu", precision="fp32", image_size=32)
    count = count_operators_per_step(method, range(40))
    record_results("operators_per_step", {name: {"count": count}})
    print(f"{name}: {count:.0f} operators per step")
