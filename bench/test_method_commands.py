"""`train`, `evaluate` and `predict` for every method, at the benchmark's image size. Nothing is timed."""

import csv
import json

import pytest

from bench.processes import format_flags
from promea.cli import main
from promea.cli.doctor import describe_environment
from promea.methods.registry import METHODS


def test_kernels_pass_their_self_tests(device, record_results):
    states = {
        name: state
        for name, state in describe_environment(str(device))
        if state.startswith(("in use", "not used"))
    }
    record_results("backends", {name: {"state": state} for name, state in states.items()})
    assert not [state for state in states.values() if "failed" in state]


@pytest.mark.parametrize("method", METHODS)
def test_commands(workload, method, device, scale, tmp_path, capsys):
    def run_command(*arguments):
        assert main([str(argument) for argument in arguments]) == 0
        return capsys.readouterr().out

    # On a GPU, enough steps to capture and replay the graph of every phase.
    settings = workload.create_settings(
        method=method, steps=scale.select_value(2, 75, 75), out=tmp_path / "run"
    )
    run_command("train", workload.data, *format_flags(**settings))
    run = tmp_path / "run"
    target = next(path for path in workload.domain_directories if path.name != workload.source)
    scores = json.loads(run_command("evaluate", run, target, "--json", "--device", device))["domains"]
    rows = list(csv.DictReader(run_command("predict", run, target, "--device", device).splitlines()))
    correct_count = sum(row["path"].split("/")[-2] == row["label"] for row in rows)
    assert len(rows) == scores[target.name]["images"]
    assert 100 * correct_count / len(rows) == pytest.approx(scores[target.name]["accuracy"], abs=1)
