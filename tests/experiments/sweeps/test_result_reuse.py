"""Which stored results and stopped runs a sweep may reuse."""

import json
import shutil
import signal

import msgspec
import pytest
import torch

from promea import PromeaError, experiments
from promea.engine.train_step import TrainStep
from promea.errors import Interrupted
from promea.experiments.sweeps import execution, precision
from promea.experiments.sweeps.results import read_result
from promea.methods.erm import Erm
from promea.runtime.device import DeviceContext
from tests.experiments.factories import write_result


@pytest.fixture
def settings(tiny_settings):
    return tiny_settings | {"methods": ["erm"], "precision": "fp32"}


def convert_to_format_1(directory):
    """Remove what format 1 lacks, and set every accuracy to 100%."""
    content = json.loads((directory / "result.json").read_bytes()) | {"format": 1}
    del content["revision"], content["precision"]
    for domains in content["modes"].values():
        for scores in domains.values():
            del scores["excluded_duplicates"]
            scores["accuracy"] = 100.0
    (directory / execution.CURVE_FILE).unlink(missing_ok=True)
    (directory / "result.json").write_text(json.dumps(content))
    return content


def test_result_is_reused_only_in_its_resolved_precision(
    shapes, settings, launched_jobs, tmp_path, monkeypatch
):
    (directory,) = experiments.sweep(shapes, tmp_path, **settings).finished
    assert read_result(directory).precision == "fp32"

    def plan_sweep(requested, resolved):
        monkeypatch.setattr(
            precision, "create_device_context", lambda _: DeviceContext(torch.device("cpu"), resolved)
        )
        return experiments.sweep(shapes, tmp_path, dry_run=True, **settings | {"precision": requested})

    assert plan_sweep("auto", torch.float32).finished == [directory]
    bf16, fp16 = plan_sweep("auto", torch.bfloat16).pending, plan_sweep("auto", torch.float16).pending
    assert len({directory, *bf16, *fp16}) == 3 and plan_sweep("bf16", torch.bfloat16).pending == bf16


def test_different_revision_is_retrained(shapes, settings, launched_jobs, tmp_path, monkeypatch):
    (old,) = experiments.sweep(shapes, tmp_path, **settings).finished
    convert_to_format_1(old)
    monkeypatch.setattr(Erm, "revision", 2)
    (new,) = experiments.sweep(shapes, tmp_path, **settings).finished
    assert (read_result(old).revision, read_result(new).revision) == (1, 2)
    assert "Training erm" in (new / "log.txt").read_text()


def test_format_1_result_is_rescored_from_its_model(shapes, settings, launched_jobs, tmp_path, monkeypatch):
    (directory,) = experiments.sweep(shapes, tmp_path, curves=True, **settings).finished
    expected, stored = read_result(directory), convert_to_format_1(directory)
    bf16_status = experiments.sweep(shapes, tmp_path, dry_run=True, **settings | {"precision": "bf16"})
    assert bf16_status.pending != [directory]

    monkeypatch.delattr(execution, "run_training")
    assert experiments.sweep(shapes, tmp_path, curves=True, **settings).finished == [directory]
    assert read_result(directory) == expected
    assert json.loads((directory / "result.superseded.json").read_bytes()) == stored


def test_duplicates_in_target_are_excluded_from_scores_and_curve(
    writable_shapes, settings, launched_jobs, tmp_path
):
    (clean,) = experiments.sweep(writable_shapes, tmp_path / "clean", curves=True, **settings).finished
    for image in (writable_shapes / "photo" / "star").iterdir():
        shutil.copy(image, writable_shapes / "sketch" / "star" / f"copy-{image.name}")
    (directory,) = experiments.sweep(writable_shapes, tmp_path / "out", curves=True, **settings).finished
    expected = msgspec.structs.replace(
        read_result(clean).get_target_scores()["sketch"], excluded_duplicates=6
    )
    assert read_result(directory).get_target_scores()["sketch"] == expected
    assert experiments.report(tmp_path / "out").to_dict()["summary"][0]["excluded_duplicates"] == 6

    convert_to_format_1(directory)
    experiments.sweep(writable_shapes, tmp_path / "out", **settings)
    assert read_result(directory).get_target_scores()["sketch"] == expected
    assert read_result(directory).target_curve is None


def test_format_1_result_without_model_is_retrained(shapes, settings, launched_jobs, tmp_path):
    (directory,) = experiments.sweep(shapes, tmp_path / "original", **settings).finished
    expected = read_result(directory).modes
    convert_to_format_1(directory)
    (copy := tmp_path / "out" / "copy").mkdir(parents=True)
    shutil.copy(directory / "result.json", copy)
    assert experiments.sweep(shapes, tmp_path / "out", **settings).finished == [copy]
    assert read_result(copy).modes == expected


def test_stopped_run_resumes_only_in_its_precision(shapes, settings, launched_jobs, tmp_path, monkeypatch):
    perform_step = TrainStep.__call__
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(
            TrainStep, "__call__", lambda *args: signal.raise_signal(signal.SIGTERM) or perform_step(*args)
        )
        experiments.sweep(shapes, tmp_path, **settings)
    (job,) = launched_jobs
    for changes in ({"precision": "bf16"}, {"target_images": 5}):
        assert experiments.sweep(shapes, tmp_path, dry_run=True, **settings | changes).pending != [
            job.directory
        ]
    assert experiments.sweep(shapes, tmp_path, **settings).finished == [job.directory]
    assert "Resuming after step 1" in (job.directory / "log.txt").read_text()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"seed": "0"}, "is corrupt: .*seed.*Move it away"),
        ({"unknown_key": 1}, "is corrupt: .*unknown_key"),
        ({"selected_mode": "off"}, "is corrupt: .*selected_mode"),
        ({"modes": {}}, "is corrupt: it lacks"),
        ({"source": "absent"}, "is corrupt: it lacks"),
        ({"format": 99}, "upgrade promea$"),
    ],
)
def test_invalid_result_file_is_rejected(tmp_path, changes, message):
    path = write_result(tmp_path, "erm", "art", 0, 40) / "result.json"
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))
    with pytest.raises(PromeaError, match=message):
        read_result(path.parent)
