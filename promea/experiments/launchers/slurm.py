"""Run jobs through submitit: as a Slurm array, or on its local executor for a rehearsal."""

import signal
from collections.abc import Generator, Sequence
from contextlib import suppress
from pathlib import Path

import submitit
from submitit.core.utils import FailedJobError, UncompletedJobError

from promea.errors import Interrupted, PromeaError, require
from promea.experiments.launchers.slurm_resources import (
    build_local_parameters,
    build_slurm_parameters,
    normalize_names,
)
from promea.experiments.launchers.slurm_states import wait_for_jobs
from promea.experiments.sweeps.config import LaunchConfig
from promea.experiments.sweeps.jobs import Job, JobResult
from promea.runtime.threads import chunks
from promea.utils.progress import log

# Slurm refuses a larger array unless its administrators allow one.
MAX_ARRAY_SIZE = 1000
DEFAULT_MAX_NUM_TIMEOUT = 3


class RequeuedTask(submitit.helpers.Checkpointable):
    """A task that times out or is preempted is requeued, and training resumes from its checkpoint."""

    def __call__(self, job: Job) -> JobResult:
        from promea.experiments.sweeps.execution import execute_job

        while True:
            try:
                return execute_job(job)
            except Interrupted as interruption:
                # Preemption sends SIGTERM before the signal on which submitit requeues, so the process must
                # outlive it. Training has saved a checkpoint, and resumes until Slurm or submitit ends it.
                if interruption.signal_number != signal.SIGTERM:
                    raise


def run_jobs(jobs: Sequence[Job], launch: LaunchConfig) -> Generator[tuple[Job, JobResult], None, None]:
    on_slurm = launch.launcher == "slurm"
    executor = _create_executor(jobs[0].directory.parent / "submitit", launch, jobs[0].runtime.device)
    # The local executor starts everything that it is given at once.
    for wave in chunks(jobs, MAX_ARRAY_SIZE if on_slurm else launch.workers or 1):
        try:
            pending = dict(zip(executor.map_array(RequeuedTask(), wave), wave, strict=True))
        except FailedJobError as error:
            raise PromeaError(f"Slurm refused the jobs: {error}") from error
        log.info("Submitted %d from job %s on", len(wave), next(iter(pending)).job_id)
        try:
            tasks = list(pending)
            for task in (
                wait_for_jobs(tasks) if on_slurm else submitit.helpers.as_completed(tasks, poll_frequency=0.2)
            ):
                job = pending.pop(task)
                yield job, _get_job_result(task, job)
        finally:
            for task in pending:
                task.cancel(check=False)


def _create_executor(folder: Path, launch: LaunchConfig, device: str) -> submitit.Executor:
    executor: submitit.Executor
    resources = normalize_names(launch.resources)
    max_num_timeout = resources.pop("max_num_timeout", DEFAULT_MAX_NUM_TIMEOUT)
    require(
        type(max_num_timeout) is int and max_num_timeout >= 0,
        f"max_num_timeout must be an integer of 0 or more, not {max_num_timeout!r}",
    )
    try:
        if launch.launcher == "slurm":
            executor = submitit.SlurmExecutor(folder, max_num_timeout)
            parameters = {"array_parallelism": launch.workers or MAX_ARRAY_SIZE}
            executor.update_parameters(**parameters | build_slurm_parameters(resources, device))
        else:
            executor = submitit.LocalExecutor(folder, max_num_timeout)
            executor.update_parameters(**build_local_parameters(resources, device))
    except (RuntimeError, ValueError, TypeError, AttributeError) as error:
        raise PromeaError(f"submitit: {error}") from error
    return executor


def _get_job_result(task: "submitit.Job[JobResult]", job: Job) -> JobResult:
    if task.paths.result_pickle.exists():
        with suppress(UncompletedJobError):
            return task.result()
    logs = [path for path in (task.paths.stderr, task.paths.stdout) if path.exists()]
    advice = (
        f"; see submitit/{logs[0].name}"
        if logs
        else " without a log: it never started, or its node does not share --out"
    )
    return JobResult.from_crash(job, f"its job ended as {task.state}{advice}")
