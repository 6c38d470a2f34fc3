import os
import sys
import time
from pathlib import Path

import pytest
import torch

from promea import PromeaError, experiments
from promea.config.settings import RuntimeConfig
from promea.experiments import runner
from promea.experiments.launchers import local
from promea.experiments.sweeps.execution import execute_job
from promea.experiments.sweeps.jobs import JobResult
from promea.experiments.sweeps.results import read_results
from tests.experiments.factories import write_method_file
from tests.support import ROOT, start_python, to_cli_arguments


def wait_for(condition):
    deadline = time.monotonic() + 600
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_a_killed_sweep_leaves_no_worker_and_repeats_no_run(shapes, tiny, launched, tmp_path):
    out, stalled = tmp_path / "out", tmp_path / "stalled"
    stall = f"p = pathlib.Path({str(stalled)!r}); p.exists() or (p.touch(), time.sleep(900))"
    methods = ("erm", write_method_file(tmp_path / "stall.py", stall))
    arguments = ["sweep", shapes, "--out", out, *to_cli_arguments(tiny | {"methods": methods, "workers": 1})]
    with start_python("import sys; from promea.cli import main; main(sys.argv[1:])", *arguments) as process:
        try:
            wait_for(lambda: stalled.exists() or process.poll() is not None)
        finally:
            process.kill()
        # The worker has the same pipes, so they end only when it does.
        _, errors = process.communicate(timeout=300)
    assert stalled.exists(), errors
    before = read_results(out)
    assert [result.method for result in before.values()] == ["erm"]

    assert len(experiments.sweep(shapes, out, methods=methods, **tiny).finished) == 2
    assert [job.run.identity.method for job in launched] == ["stall.py"]
    assert before.items() <= read_results(out).items()


def test_crashed_worker_fails_only_its_run_and_leaks_no_semaphore(shapes, tiny, tmp_path, capfd):
    crash = write_method_file(tmp_path / "crash.py", "os.kill(os.getpid(), signal.SIGKILL)")
    status = experiments.sweep(shapes, tmp_path / "out", methods=[crash, "erm"], workers=1, **tiny)
    errors = {result.method: result.error for result in read_results(tmp_path / "out").values()}
    assert errors["erm"] is None and "died (Killed)" in errors["crash.py"]
    assert len(status.finished) == len(status.failed) == 1
    assert "leaked semaphore" not in capfd.readouterr().err


def test_workers_share_cores_memory_and_cards(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(local, "count_usable_cpus", lambda: 8)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3, GPU-ab")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)

    def shares(variable, workers=None, jobs=99, **runtime):
        found = local.allocate_resources(
            RuntimeConfig(**{"memory_gb": 100} | runtime), workers, jobs, pixel_bytes=10**9
        )
        return [slot.environment[variable] for slot in found]

    assert shares("OMP_NUM_THREADS", device="cpu") == ["1"] * 8
    assert shares("OMP_NUM_THREADS", device="cpu", memory_gb=9) == ["4"] * 2
    assert shares("OMP_NUM_THREADS", device="cpu", jobs=1) == ["8"]
    assert shares("CUDA_VISIBLE_DEVICES") == ["3", "GPU-ab"]
    assert shares("CUDA_VISIBLE_DEVICES", workers=4) == ["3", "GPU-ab"] * 2
    assert shares("CUDA_VISIBLE_DEVICES", device="cuda:1") == ["GPU-ab"]


def test_node_without_sweep_directory_trains_nothing(shapes, tiny, tmp_path, monkeypatch):
    def run_jobs(jobs, launch):
        (tmp_path / "out").rename(tmp_path / "hidden")
        yield jobs[0], execute_job(jobs[0])

    monkeypatch.setattr(local, "run_jobs", run_jobs)
    status = experiments.sweep(shapes, tmp_path / "out", methods=["erm"], **tiny)
    (message,) = status.failed.values()
    assert "does not share" in message and not status.finished and not (tmp_path / "out").exists()


def test_run_without_visible_result_is_not_finished(shapes, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(local, "run_jobs", lambda jobs, launch: ((job, JobResult()) for job in jobs))
    monkeypatch.setattr(runner, "RESULT_TIMEOUT_SECONDS", 0)
    status = experiments.sweep(shapes, tmp_path, methods=["erm"], **tiny)
    (message,) = status.failed.values()
    assert "does not share" in message and not status.finished


def test_submitit_on_its_local_executor(shapes, tiny, tmp_path, monkeypatch):
    pytest.importorskip("submitit")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    status = experiments.sweep(shapes, tmp_path, methods=["erm"], launcher="submitit-local", **tiny)
    assert not status.failed and list(read_results(tmp_path)) == status.finished != []


@pytest.fixture
def local_ray(tmp_path, monkeypatch):
    """A Ray instance that talks to nothing but the loopback address."""
    assert "ray" not in sys.modules, "Ray reads these variables when it is imported"
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    # Without a cluster file in the home folder, Ray asks cloud metadata addresses where it is running,
    # even with its dashboard and its usage statistics off.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    monkeypatch.setenv("PYTHONUSERBASE", os.environ.get("PYTHONUSERBASE", str(Path.home() / ".local")))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    ray = pytest.importorskip("ray")
    options = {"num_cpus": 1, "num_gpus": 0, "resources": {"TPU": 0}, "object_store_memory": 80 << 20}
    ray.init(address="local", include_dashboard=False, log_to_driver=False, **options)
    yield
    ray.shutdown()


def test_ray_on_a_local_instance(shapes, tiny, tmp_path, local_ray, monkeypatch):
    from promea.experiments.launchers import ray_cluster

    # These are set after Ray has started, so its workers do not inherit them.
    monkeypatch.setenv("PROMEA_CACHE", "cache")
    monkeypatch.setenv("HF_HUB_OFFLINE", "yes")
    statement = "print('environment', *map(os.environ.get, ['PROMEA_CACHE', 'HF_HUB_OFFLINE', 'CUSTOM']))"
    write_method_file(tmp_path / "mine.py", statement)
    monkeypatch.chdir(tmp_path)
    # As on a node that lacks the driver's working directory.
    monkeypatch.setattr(
        ray_cluster, "Path", type("DriverPath", (Path,), {"cwd": lambda: tmp_path / "absent"})
    )

    settings = tiny | {"methods": ["mine.py"], "seeds": [0, 1], "launcher": "ray"}
    with pytest.raises(PromeaError, match="num_gups"):
        experiments.sweep(shapes, "out", resources={"num_gups": 1}, **settings)
    resources = {"runtime_env": {"env_vars": {"CUSTOM": "kept"}}}
    status = experiments.sweep(shapes, "out", resources=resources, **settings)
    assert not status.failed and sorted(status.finished) == list(read_results(tmp_path / "out"))
    assert len(status.finished) == 2
    assert f"environment {tmp_path / 'cache'} yes kept" in (status.finished[0] / "log.txt").read_text()
