"""The Slurm launcher against mock commands. Jobs execute in the test's process."""

import os
import signal
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import torch

from promea import PromeaError, experiments
from promea.engine.train_step import TrainStep
from promea.experiments.launchers.slurm_resources import parse_minutes
from promea.experiments.sweeps import precision
from promea.experiments.sweeps.results import read_result, read_results
from promea.runtime.device import DeviceContext

submitit = pytest.importorskip("submitit")

COMMANDS = {
    "sbatch": 'test -e failure && cat failure >&2 && exit 1; cp "$1" script; echo Submitted batch job 7',
    "sacct": "cat accounting",
    "squeue": "cat queue",
    "scontrol": 'echo "$@" >> scontrol.log',
    "scancel": 'echo "$@" >> scancel.log',
    "srun": "",
}


class MockSlurm:
    def __init__(self, directory, data, settings, monkeypatch):
        self.directory, self.data, self.settings, self.monkeypatch = directory, data, settings, monkeypatch
        self.out = directory / "out"
        for name, script in COMMANDS.items():
            (directory / name).write_text(f'#!/bin/sh\ncd "{directory}"\n{script}\n')
            (directory / name).chmod(0o755)
        monkeypatch.setenv("PATH", f"{directory}{os.pathsep}{os.environ['PATH']}")
        self.set_state("PENDING", is_queued=True)

    def set_state(self, state, is_queued):
        """A `state` of None is that of a cluster without accounting."""
        (self.directory / "accounting").write_text(f"JobID|State|NodeList\n7|{state}|node\n" if state else "")
        (self.directory / "queue").write_text("7\n" if is_queued else "")

    def run_sweep(self, scenario, **settings):
        """Advance the generator `scenario` once between polls. The sweep must end before it does."""
        from promea.experiments.launchers import slurm_states

        self.monkeypatch.setattr(slurm_states, "time", SimpleNamespace(sleep=lambda _: next(scenario)))
        self.monkeypatch.setattr(
            slurm_states.StateWatcher, "update_if_long_enough", lambda self, _: self.update()
        )
        return experiments.sweep(self.data, self.out, **self.settings | settings)

    def run_job(self, array_index=None):
        """Run submitit's entry point, with its signal handlers."""
        from submitit.core.submission import process_job

        variables = {"SUBMITIT_EXECUTOR": "slurm", "SUBMITIT_FOLDER": "", "SLURM_JOB_ID": "7"}
        if array_index is not None:
            variables |= {"SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": str(array_index)}
        with ExitStack() as stack:
            patch = stack.enter_context(pytest.MonkeyPatch.context())
            for name, value in variables.items():
                patch.setenv(name, value)
            for number in (signal.SIGTERM, signal.SIGCONT, signal.SIGUSR2):
                stack.callback(signal.signal, number, signal.getsignal(number))
            process_job(self.out / "submitit")

    def send_signals(self, *signals_by_step):
        """Raise each list of signals before one of the next training steps."""
        remaining, perform_step = list(signals_by_step), TrainStep.__call__

        def signal_and_step(*arguments):
            for number in remaining.pop(0) if remaining else []:
                signal.raise_signal(number)
            return perform_step(*arguments)

        self.monkeypatch.setattr(TrainStep, "__call__", signal_and_step)

    def read_flags(self):
        lines = (self.directory / "script").read_text().splitlines()
        return {line.removeprefix("#SBATCH --") for line in lines if line.startswith("#SBATCH")}


@pytest.fixture
def slurm(shapes, tiny_settings, tmp_path, monkeypatch):
    return MockSlurm(tmp_path, shapes, tiny_settings | {"methods": ["erm"], "launcher": "slurm"}, monkeypatch)


def interrupt_sweep():
    raise KeyboardInterrupt
    yield


@pytest.mark.parametrize(
    ("resources", "expected", "absent"),
    [
        ({"partition": "big"}, {"partition=big", "gpus-per-node=1", "mem=16GB", "time=240"}, set()),
        ({"mem_per_cpu": "4G"}, {"mem-per-cpu=4G", "cpus-per-task=4"}, {"mem"}),
        ({"mem-per-gpu": "8G"}, {"mem-per-gpu=8G", "gpus-per-node=1"}, {"mem"}),
        ({"gres": "tmp:5G,gpu:a100:1"}, {"gres=tmp:5G,gpu:a100:1"}, {"gpus-per-node"}),
        ({"gres": "tmp:5G"}, {"gres=tmp:5G", "gpus-per-node=1"}, set()),
        ({"gpus_per_task": 1, "cpus_per_gpu": 2}, {"ntasks-per-node=1"}, {"gpus-per-node", "cpus-per-task"}),
        ({"additional_parameters": {"gpus": 1, "mem-per-cpu": 9}}, {"gpus=1"}, {"gpus-per-node", "mem"}),
    ],
)
def test_array_has_no_conflicting_flags(slurm, resources, expected, absent):
    with pytest.raises(KeyboardInterrupt):
        slurm.run_sweep(interrupt_sweep(), seeds=[0, 1, 2], workers=2, device="auto", resources=resources)
    flags = slurm.read_flags()
    assert expected | {"array=0-2%2"} <= flags and not absent & {flag.partition("=")[0] for flag in flags}
    assert (slurm.directory / "scancel.log").read_text().split() == ["7_0", "7_1", "7_2"]


@pytest.mark.parametrize(
    ("resources", "message"),
    [
        ({}, r"(?s)Slurm rejected.*no such queue"),
        ({"partitoin": "big"}, "partitoin"),
        ({"time": "4h"}, "time=4h is not a Slurm time limit"),
        ({"max_num_timeout": -1}, "max_num_timeout must be"),
    ],
)
def test_invalid_resources_are_rejected(slurm, resources, message):
    (slurm.directory / "failure").write_text("no such queue")
    with pytest.raises(PromeaError, match=message):
        slurm.run_sweep(iter([]), resources=resources)


def test_parse_minutes_accepts_sbatch_formats():
    expected = {
        90: 90,
        "90:01": 91,
        "04:00:00": 240,
        "2-1": 2940,
        "0-1:30": 90,
        "1-0:0:30": 1441,
        "UNLIMITED": 0,
    }
    assert {time_limit: parse_minutes(time_limit) for time_limit in expected} == expected


@pytest.mark.parametrize(
    "state", ["SUSPENDED", "CONFIGURING", "REQUEUE_HOLD", "PREEMPTED", "NODE_FAIL", None]
)
def test_queued_job_is_awaited(slurm, state):
    def scenario():
        yield from range(4)
        slurm.run_job()
        yield

    slurm.set_state(state, is_queued=True)
    status = slurm.run_sweep(scenario())
    assert len(status.finished) == 1 and not status.failed


@pytest.mark.parametrize("state", ["PREEMPTED", "CANCELLED by 1000", "OUT_OF_MEMORY", None])
def test_job_that_leaves_queue_fails(slurm, state):
    def scenario():
        slurm.set_state(state, is_queued=False)
        yield from range(2)

    slurm.set_state(state, is_queued=True)
    ((directory, message),) = slurm.run_sweep(scenario()).failed.items()
    assert f"ended as {state or 'UNKNOWN'}" in message and read_result(directory).error == message


@pytest.mark.parametrize(
    "signals_by_step", [[[signal.SIGTERM, signal.SIGUSR2]], [[signal.SIGTERM], [signal.SIGUSR2]]]
)
def test_preempted_job_saves_checkpoint_and_requeues(slurm, signals_by_step):
    def scenario():
        slurm.send_signals(*signals_by_step)
        with pytest.raises(SystemExit):
            slurm.run_job()
        assert (slurm.directory / "scontrol.log").read_text() == "requeue 7\n"
        assert list(slurm.out.glob("*/checkpoint.pt"))
        slurm.run_job()
        yield

    (directory,) = slurm.run_sweep(scenario(), resources={"time": "04:00:00"}).finished
    assert "Resuming after step 1 of 2" in (directory / "log.txt").read_text()
    assert "time=240" in slurm.read_flags()


@pytest.mark.parametrize("max_num_timeout", [0, 4])
def test_max_num_timeout_limits_requeues(slurm, max_num_timeout):
    def scenario():
        # submitit treats the signal as a timeout when the time limit is this short.
        slurm.send_signals(*[[signal.SIGUSR2]] * (max_num_timeout + 1))
        for _ in range(max_num_timeout):
            with pytest.raises(SystemExit):
                slurm.run_job()
        slurm.run_job()
        yield

    status = slurm.run_sweep(scenario(), resources={"time": 5, "max_num_timeout": max_num_timeout})
    (message,) = status.failed.values()
    assert "timed-out too many times" in message


def test_first_job_records_automatic_precision(slurm, monkeypatch):
    def run_on_nodes(*dtypes):
        for index, dtype in enumerate(dtypes):
            monkeypatch.setattr(
                precision,
                "create_device_context",
                lambda _, dtype=dtype: DeviceContext(torch.device("cpu"), dtype),
            )
            slurm.run_job(index)
        yield

    status = slurm.run_sweep(run_on_nodes(torch.float32, torch.bfloat16), seeds=[0, 1])
    results = read_results(slurm.out)
    assert sorted(status.finished) == list(results)
    assert [result.training.hardware.split()[-1] for result in results.values()] == ["float32"] * 2

    def count_finished(**settings):
        return len(slurm.run_sweep(iter([]), seeds=[0, 1], dry_run=True, **settings).finished)

    assert count_finished() == count_finished(precision="fp32") == 2
    assert count_finished(precision="bf16") == count_finished(resources={"partition": "other"}) == 0
