"""One run in two processes on this machine's loopback interface."""

import json
import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import promea
from promea.config.settings import RuntimeConfig
from promea.engine.train_step import TrainStep
from promea.errors import Interrupted, PromeaError
from promea.methods.registry import METHODS
from promea.runtime.distributed import DistributedContext
from tests.engine.distributed_worker import SHARD_INVARIANT
from tests.support import ROOT, TINY_SETTINGS, read_weights, to_cli_arguments


def run_torchrun(*arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    command = [*launcher, "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", *map(str, arguments)]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, cwd=ROOT, env=environment, text=True, stderr=subprocess.PIPE) as process:
        try:
            stderr = process.communicate(timeout=900)[1]
        finally:
            process.terminate()  # the launcher then ends its processes
    assert process.returncode == 0, stderr
    return stderr


@pytest.fixture(scope="module")
def launch(shapes, clip_settings, tmp_path_factory):
    directory = tmp_path_factory.mktemp("distributed")
    promea.train(shapes, directory / "single process", **SHARD_INVARIANT)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Interrupted):
        run_step = TrainStep.__call__
        patch.setattr(
            TrainStep,
            "__call__",
            lambda *arguments: signal.raise_signal(signal.SIGTERM) or run_step(*arguments),
        )
        promea.train(shapes, directory / "from one process", **SHARD_INVARIANT)
    stderr = run_torchrun(
        "-m", "tests.engine.distributed_worker", shapes, directory, json.dumps(clip_settings), *METHODS
    )
    reports = [json.loads((directory / f"{rank}.json").read_text()) for rank in (0, 1)]
    return SimpleNamespace(directory=directory, stderr=stderr, reports=reports)


def assert_matches_single_process(run):
    actual, expected = (
        promea.load(path, device="cpu").state_dict() for path in (run, run.with_name("single process"))
    )
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)


def test_cli_trains_one_model_and_logs_once(shapes, tmp_path):
    stderr = run_torchrun(
        "-m",
        "promea",
        "train",
        shapes,
        "--out",
        tmp_path,
        *to_cli_arguments(TINY_SETTINGS | {"method": "erm"}),
    )
    assert stderr.count("Training erm") == stderr.count("The model is in") == 1
    assert json.loads((tmp_path / "run.json").read_text())["machine"]["processes"] == 2
    assert len(promea.load(tmp_path).classes) == 6


def test_unequal_shards_give_the_global_batch_gradient(launch):
    assert [report["shard invariant"]["steps"][0]["images"] for report in launch.reports] == [6, 7]
    assert_matches_single_process(launch.directory / "shard invariant")
    actual, expected = (
        json.loads((launch.directory / run / "metrics.jsonl").read_text())
        for run in ("shard invariant", "single process")
    )
    assert actual["loss"] == pytest.approx(expected["loss"], abs=1e-5)
    assert actual["validation_accuracy"] == expected["validation_accuracy"]


@pytest.mark.parametrize("method", METHODS)
def test_ranks_keep_equal_weights_and_resume_exactly(launch, method):
    for uninterrupted, stopped, resumed in (report[method] for report in launch.reports):
        assert (uninterrupted["end"], resumed["end"]) == ("finished", "finished")
        assert stopped["end"].startswith("stopped after step 3 of 5")
        assert stopped["steps"] + resumed["steps"] == uninterrupted["steps"]
    for first, second in zip(*(report[method][0]["steps"] for report in launch.reports), strict=True):
        assert first["weights"] == second["weights"]
        assert first["random"] != second["random"]
    assert read_weights(launch.directory / method / "stopped") == read_weights(
        launch.directory / method / "uninterrupted"
    )


def test_a_run_resumes_with_more_or_fewer_processes(launch, shapes, caplog):
    assert len(launch.reports[1]["from one process"]["steps"]) == 5
    assert_matches_single_process(launch.directory / "from one process")
    promea.train(shapes, launch.directory / "for one process", **SHARD_INVARIANT)
    assert "was 2 and is now 1" in caplog.text
    assert_matches_single_process(launch.directory / "for one process")


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("unknown source", "no domain 'moon'"),
        ("data missing in one", "in process 1: "),
        ("seeds differ", "seed: was 0, is now 1"),
        ("small batch", "raise --batch-size"),
        ("diverges in one", "nan at step 3"),
    ],
)
def test_error_propagates_to_every_rank(launch, case, message):
    first, second = (report[case]["end"] for report in launch.reports)
    assert first == second
    assert message in first
    assert not (launch.directory / "error" / "run.json").exists()


def test_error_is_printed_once(launch):
    assert [report["status"] for report in launch.reports] == [1, 1]
    assert launch.stderr.count("no domain 'sun'") == 1
    assert "Traceback" not in launch.stderr


@settings(derandomize=True, deadline=None)
@given(st.integers(0, 200), st.integers(1, 16))
def test_shards_partition_the_items_evenly(count, world_size):
    shards = [
        range(count)[DistributedContext(rank, world_size).get_shard(count)] for rank in range(world_size)
    ]
    assert [item for shard in shards for item in shard] == list(range(count))
    assert max(map(len, shards)) - min(map(len, shards)) <= 1


def test_each_local_rank_gets_its_own_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    context = DistributedContext(rank=5, world_size=8, local_rank=1, local_world_size=4)
    devices = [
        context.assign_local_device(RuntimeConfig(device=name)).device for name in ("auto", "cuda", "cpu")
    ]
    assert devices == ["cuda:1", "cuda:1", "cpu"]
    with pytest.raises(PromeaError, match="CUDA_VISIBLE_DEVICES"):
        context.assign_local_device(RuntimeConfig(device="cuda:0"))
