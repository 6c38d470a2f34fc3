"""Run a sweep: plan its runs, launch the unfinished ones, and log their results."""

import importlib
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path

from promea.config.settings import RuntimeConfig, TrainConfig
from promea.experiments import launchers
from promea.experiments.sweeps.config import LaunchConfig, SweepConfig
from promea.experiments.sweeps.input_files import make_absolute
from promea.experiments.sweeps.jobs import Job, assign_directories
from promea.experiments.sweeps.planner import Planner
from promea.experiments.sweeps.precision import get_precision_path, resolve_precision
from promea.experiments.sweeps.results import RESULT_FILE, STATE_DIRECTORY, RunResult, read_result
from promea.experiments.sweeps.studies import STUDIES, MethodVariant
from promea.utils.progress import log

# The time that a network file system may take to show a result that another node wrote.
RESULT_TIMEOUT_SECONDS = 10.0


@dataclass
class SweepStatus:
    """The directories of the requested runs."""

    finished: list[Path] = field(default_factory=list)
    failed: dict[Path, str] = field(default_factory=dict)
    """The error message of each failed run."""
    pending: list[Path] = field(default_factory=list)
    """Runs that another process has locked, or that a dry run would launch."""


def run_sweep(
    data: Path,
    out: Path,
    config: SweepConfig,
    variants: Sequence[MethodVariant],
    launch: LaunchConfig,
    settings: TrainConfig,
    runtime: RuntimeConfig,
) -> SweepStatus:
    study, out = STUDIES[config.study], make_absolute(out)
    planner = Planner(make_absolute(data.expanduser()), config.target_images)
    runs = planner.plan_runs(variants, settings, config, config.seeds or study.seeds)
    precision_path = get_precision_path(out, launch, runtime)
    if (precision := resolve_precision(precision_path, launch, runtime)) is None:
        log.info("The first job resolves --precision auto; each job then skips a run that is finished in it")
    jobs = [Job(run, runtime, config.curves or study.curves, precision_path) for run in runs]
    status, pending = SweepStatus(), []
    for job in assign_directories(jobs, out, precision):
        if job.is_done(result := read_result(job.directory)):
            status.finished.append(job.directory)
            if result and not launch.dry_run:
                job.record_grid(result)
            continue
        pending.append(job)
        if result and result.may_include_duplicates:
            log.info("%s: its stored scores may include copies of training images, so it is rescored", job)
    log.info("Runs: %d finished, %d to do", len(status.finished), len(pending))

    if launch.dry_run:
        for job in pending:
            log.info("%s: %s", job.directory.name, job)
            status.pending.append(job.directory)
    elif pending:
        (out / STATE_DIRECTORY).mkdir(parents=True, exist_ok=True)
        for job in _launch_jobs(pending, launch, status, config.alignment):
            is_done = job.is_done(read_result(job.directory))  # the lock's holder may have finished it
            (status.finished if is_done else status.pending).append(job.directory)
        if status.pending:
            log.info("Another process is working on %d of the runs", len(status.pending))
    return status


def _launch_jobs(
    jobs: Sequence[Job], launch: LaunchConfig, status: SweepStatus, mode: str | None
) -> list[Job]:
    """Add each job to `status` when it ends, and return those that another process had locked."""
    launcher = importlib.import_module(f"{launchers.__name__}.{launchers.MODULES[launch.launcher]}")
    start_time, locked_jobs = time.monotonic(), []
    with closing(launcher.run_jobs(jobs, launch)) as job_results:
        for count, job_result in enumerate(job_results, 1):
            job = job_result.job
            if job_result.is_locked:
                locked_jobs.append(job)
                continue
            if job_result.error is None and (result := _wait_for_result(job)):
                status.finished.append(job.directory)
                result = result.select_alignment(mode)
                summary = f"{result.compute_target_mean():.1f}% with alignment {result.mode}"
                if duplicate_count := result.count_excluded_duplicates():
                    summary += f" (copies of training images excluded: {duplicate_count:,})"
            else:
                status.failed[job.directory] = job_result.error or job.unshared_directory_error
                summary = f"failed: {status.failed[job.directory]}"
            seconds_per_job = (time.monotonic() - start_time) / (count - len(locked_jobs))
            remaining = timedelta(seconds=round(seconds_per_job * (len(jobs) - count)))
            log.info(f"[{count}/{len(jobs)}, {remaining} left] {job}: {summary}")
    return locked_jobs


def _wait_for_result(job: Job) -> RunResult | None:
    """Return the result that a worker has written, or None if this process cannot see it."""
    deadline = time.monotonic() + RESULT_TIMEOUT_SECONDS
    directory, parent = job.directory, job.directory.parent
    while True:
        # Listing a directory refreshes an NFS client's cached entries.
        is_visible = directory in parent.iterdir() and directory / RESULT_FILE in directory.iterdir()
        if is_visible and job.is_done(result := read_result(directory)):
            return result
        if time.monotonic() >= deadline:
            return None
        time.sleep(0.5)
