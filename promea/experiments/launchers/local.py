"""Run jobs on this machine, in workers that stay alive so that torch is imported once for each."""

import dataclasses
import os
import signal
import subprocess
import sys
from collections import deque
from collections.abc import Generator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Pipe, wait

import torch

from promea.config.settings import RuntimeConfig
from promea.errors import require
from promea.experiments.sweeps.config import LaunchConfig
from promea.experiments.sweeps.jobs import Job, JobResult
from promea.runtime.memory import WORKING_MEMORY_BYTES, get_memory_limit
from promea.runtime.threads import count_usable_cpus
from promea.utils.progress import log


@dataclass(frozen=True)
class WorkerResources:
    """One worker's share of the machine."""

    environment: dict[str, str]
    runtime: RuntimeConfig


class Worker:
    def __init__(self, slot: WorkerResources) -> None:
        self.resources = slot
        self.connection, theirs = Pipe()
        with theirs:
            self.process = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-m",
                    "promea.experiments.launchers.local_worker",
                    str(theirs.fileno()),
                ],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                env=os.environ | slot.environment | {"PYTHONPATH": build_python_path()},
            )

    def submit_job(self, job: Job) -> None:
        self.job = job
        with suppress(ConnectionError):  # `outcome` finds that it died
            self.connection.send(dataclasses.replace(job, runtime=self.resources.runtime))

    def receive_result(self) -> JobResult:
        try:
            return self.connection.recv()
        except (EOFError, ConnectionError):
            status = self.process.wait()
        how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        hint = " If memory ran out, try fewer --workers." if status == -signal.SIGKILL else ""
        return JobResult.from_crash(self.job, f"its process died ({how}).{hint}")

    def close(self) -> None:
        assert self.process.stdin is not None
        self.process.stdin.close()
        self.connection.close()


def run_jobs(jobs: Sequence[Job], launch: LaunchConfig) -> Generator[tuple[Job, JobResult], None, None]:
    waiting, started = deque(jobs), []
    idle = allocate_resources(
        jobs[0].runtime, launch.workers, len(jobs), max(job.run.pixel_bytes for job in jobs)
    )
    log.info("%s on %s", "1 worker" if len(idle) == 1 else f"{len(idle)} workers", idle[0].runtime.device)
    busy: list[Worker] = []
    try:
        while waiting or busy:
            while idle and waiting:
                started.append(worker := Worker(idle.pop()))
                worker.submit_job(waiting.popleft())
                busy.append(worker)
            ready = wait([worker.connection for worker in busy])
            worker = next(worker for worker in busy if worker.connection in ready)
            job, outcome = worker.job, worker.receive_result()
            if waiting and not outcome.crashed:
                worker.submit_job(waiting.popleft())
            else:
                worker.close()
                worker.process.wait()
                busy.remove(worker)
                idle.append(worker.resources)
            yield job, outcome
    finally:
        for worker in started:
            worker.close()
        for worker in started:
            worker.process.wait()


def allocate_resources(
    runtime: RuntimeConfig, workers: int | None, jobs: int, pixel_bytes: int
) -> list[WorkerResources]:
    """By default a worker for each GPU, or else for each core that memory allows."""
    cards, cores = list_visible_gpus(runtime.device), count_usable_cpus()
    memory = runtime.memory_gb * 1e9 if runtime.memory_gb else get_memory_limit()
    fitting = max(1, int(memory // (WORKING_MEMORY_BYTES + pixel_bytes)))
    count = min(jobs, workers or len(cards) or min(cores, fitting))
    runtime = dataclasses.replace(runtime, device="cuda" if cards else "cpu")
    if count > 1:
        runtime = dataclasses.replace(runtime, memory_gb=memory / count / 1e9)
    threads = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(max(1, cores // count)))}
    return [
        WorkerResources(
            threads | ({"CUDA_VISIBLE_DEVICES": cards[at % len(cards)]} if cards else {}), runtime
        )
        for at in range(count)
    ]


def list_visible_gpus(device: str) -> list[str]:
    """The GPUs that `device` means, as CUDA_VISIBLE_DEVICES names them. None of them is initialised."""
    if device == "cpu":
        return []
    count, named = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    cards = [name.strip() for name in named.split(",")][:count] if named else list(map(str, range(count)))
    single = {f"cuda:{at}": [card] for at, card in enumerate(cards)}
    choices = {"auto": cards} | ({"cuda": cards} if cards else {}) | single
    require(device in choices, f"there is no device {device!r}; available: {', '.join(['cpu', *single])}")
    return choices[device]


def build_python_path() -> str:
    """A PYTHONPATH under which another process imports what this one does."""
    return os.pathsep.join(entry or os.curdir for entry in sys.path)
