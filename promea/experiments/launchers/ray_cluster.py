"""Run jobs as tasks on a Ray cluster that is already up."""

import dataclasses
import os
from collections import deque
from collections.abc import Generator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import ray

from promea.errors import PromeaError, get_first_line
from promea.experiments.sweeps.config import LaunchConfig
from promea.experiments.sweeps.input_files import make_absolute
from promea.experiments.sweeps.jobs import Job, JobResult

FORWARDED_PREFIXES = ("PROMEA_", "HF_", "HUGGINGFACE_")
DIRECTORY_SUFFIXES = ("_CACHE", "_HOME")


def run_jobs(jobs: Sequence[Job], launch: LaunchConfig) -> Generator[tuple[Job, JobResult], None, None]:
    with ExitStack() as stack:
        if not ray.is_initialized():
            _connect_to_cluster()
            stack.callback(ray.shutdown)
        task = _create_remote_function(launch, jobs[0].runtime.device)
        waiting = deque(jobs)
        pending: dict[Any, Job] = {}
        try:
            while waiting or pending:
                while waiting and len(pending) < (launch.workers or len(jobs)):
                    job = waiting.popleft()
                    pending[task.remote(job, Path.cwd())] = job
                (done,), _ = ray.wait(list(pending))
                job = pending.pop(done)
                yield job, _get_job_result(done, job)
        finally:
            for reference in pending:
                ray.cancel(reference)


def _connect_to_cluster() -> None:
    try:
        ray.init(address=os.environ.get("RAY_ADDRESS", "auto"))
    except ConnectionError as error:
        raise PromeaError(
            "no Ray cluster answers. Start one with `ray start --head`, or name one in RAY_ADDRESS."
        ) from error


def _create_remote_function(launch: LaunchConfig, device: str) -> Any:
    on_gpu = device.startswith("cuda") or (device == "auto" and "GPU" in ray.cluster_resources())
    # A task whose node is lost resumes from its checkpoint.
    options: dict[str, Any] = {"num_cpus": 1, "num_gpus": int(on_gpu), "max_retries": 1, **launch.resources}
    try:
        runtime_env = options.get("runtime_env", {})
        variables = collect_environment() | runtime_env.get("env_vars", {})
        options["runtime_env"] = {**runtime_env, "env_vars": variables}
        return ray.remote(**options)(_execute_task)
    except (ValueError, TypeError, AttributeError, AssertionError) as error:
        raise PromeaError(f"Ray: {get_first_line(error)}") from error


def collect_environment() -> dict[str, str]:
    """Return the variables to forward: workers inherit those of `ray start`, not the driver's."""
    return {
        name: str(make_absolute(Path(value))) if _is_relative_directory(name, value) else value
        for name, value in os.environ.items()
        if name.startswith(FORWARDED_PREFIXES)
    }


def _is_relative_directory(name: str, value: str) -> bool:
    return name.endswith(DIRECTORY_SUFFIXES) and not value.startswith(("/", "~", "$")) and bool(value)


def _execute_task(job: Job, directory: Path) -> JobResult:
    from promea.experiments.sweeps.execution import execute_job

    try:
        os.chdir(directory)  # a method file may open relative paths
    except OSError:
        job = dataclasses.replace(job, run=job.run.with_absolute_paths())
    return execute_job(job)


def _get_job_result(reference: Any, job: Job) -> JobResult:
    try:
        return ray.get(reference)
    except ray.exceptions.RayError as error:
        cause = getattr(error, "cause", error)
        return JobResult.from_crash(
            job, f"its Ray task ended with {type(cause).__name__}: {get_first_line(cause)}"
        )
