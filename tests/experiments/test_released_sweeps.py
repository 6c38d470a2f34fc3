"""Results and sweeps of earlier releases are reported and resumed without retraining."""

import json
import shutil

import pytest

from promea import experiments
from promea.experiments.sweeps.results import read_result, read_results
from promea.methods.plus.options import PlusOptions
from tests.support import ROOT

RELEASE = ROOT / "tests" / "released" / "a8a36a0"
SETTINGS = {
    "sources": ["cartoon"],
    "backbone": "test_efficientnet",
    "weights": "random",
    "image_size": 32,
    "batch_size": 12,
    "steps": 30,
    "learning_rate": 0.02,
    "prepared_styles": RELEASE / "styles",
    "device": "cpu",
    "precision": "fp32",
}
PLUS_DEFAULTS = {f"options.{name}": value for name, value in vars(PlusOptions()).items()}


@pytest.fixture
def out(tmp_path):
    return shutil.copytree(RELEASE / "sweep", tmp_path / "sweep")


def is_subset(stored, loaded):
    """Compare JSON values, allowing `loaded` to have additional keys at any depth."""
    if isinstance(stored, dict):
        return all(key in loaded and is_subset(value, loaded[key]) for key, value in stored.items())
    return stored == loaded


@pytest.mark.parametrize(
    "sweep_directory",
    [RELEASE / "sweep", *sorted((ROOT / "bench" / "results").glob("*/"))],
    ids=lambda path: path.name,
)
def test_stored_results_load_completely(sweep_directory):
    results = experiments.report(sweep_directory).results
    assert len(results) == len(list(sweep_directory.glob("*/result.json"))) >= 3
    for directory, result in results.items():
        stored = json.loads((directory / "result.json").read_bytes())
        assert is_subset(stored | {"format": result.FORMAT}, result.to_dict())
        assert (result.precision is None) == (result.training is None)


def test_report_lists_finished_and_failed_runs():
    content = experiments.report(RELEASE / "sweep").to_dict()
    assert [(run["method"], run["excluded_duplicates"]) for run in content["runs"]] == [
        ("erm", None),
        ("promea-plus", None),
    ]
    assert content["runs"][1]["target_mean"] == 40.0
    assert [(run["method"], run["seed"]) for run in content["failed"]] == [("erm", 1)]


def test_finished_runs_are_rescored_without_training(out, launched_jobs, monkeypatch):
    stored = {path: result for path, result in read_results(out).items() if result.seed == 0}
    monkeypatch.delattr("promea.experiments.sweeps.execution.run_training")
    for _ in range(2):
        status = experiments.sweep(RELEASE / "shapes", out, methods=["erm", "promea-plus"], **SETTINGS)
        assert status.finished == list(stored) and len(launched_jobs) == 2
    for directory, expected in stored.items():
        actual = read_result(directory)
        new_options = {name: x for name, x in PLUS_DEFAULTS.items() if actual.method == "promea-plus"}
        assert is_subset(
            expected.settings | {"resize": "auto", "optimizer": "auto"} | new_options, actual.settings
        )
        assert actual.changes == expected.changes
        assert actual.training == expected.training and actual.count_excluded_duplicates() == 0
        assert actual.compute_target_mean("off") == expected.compute_target_mean("off")


@pytest.mark.parametrize("has_failed_result", [True, False])
def test_stopped_run_resumes_in_its_directory(out, launched_jobs, has_failed_result):
    (directory,) = out.glob("erm-cartoon-1-*")
    if not has_failed_result:  # as after Ctrl-C, so that only `run.json` identifies the run
        (directory / "result.json").unlink()

    def run_sweep(data=RELEASE / "shapes", **changes):
        return experiments.sweep(data, out, methods=["erm"], seeds=[1], **SETTINGS | changes)

    other_data = shutil.copytree(RELEASE / "shapes", out.parent / "other-data")
    (other_data / "cartoon" / "star" / "0.png").rename(other_data / "cartoon" / "tree" / "star.png")
    for changes in ({"precision": "bf16"}, {"learning_rate": 0.01}, {"data": other_data}):
        assert run_sweep(dry_run=True, **changes).pending != [directory]
    assert run_sweep().finished == [directory]
    assert "Resuming after step 23" in (directory / "log.txt").read_text()
