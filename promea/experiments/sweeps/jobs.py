"""Jobs: planned runs with a directory, which may already contain a result or a checkpoint."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import filelock
import msgspec

from promea.config.settings import RuntimeConfig
from promea.data.source_domain import RecordedSource, find_source
from promea.engine.run_directory import RunDirectory
from promea.errors import PromeaError
from promea.experiments.sweeps.planner import PlannedRun
from promea.experiments.sweeps.precision import read_cluster_precision, read_training_precision
from promea.experiments.sweeps.results import RunResult, format_changes, read_result, read_results
from promea.formats.sweep import Precision
from promea.methods.registry import format_method_label

_ABSOLUTE_PATH = re.compile(r"(?<![\w./:])/(?:[^/\n'\"]*[^/\s'\"]/)+")


@dataclass(frozen=True)
class Job:
    run: PlannedRun
    runtime: RuntimeConfig
    curves: bool
    precision_path: Path
    """The file in which the first job on a cluster records the precision, if the run has none yet."""
    directory: Path = Path()
    """Set by `assign_directories`, like `equivalent_runs`."""
    equivalent_runs: tuple[Path, ...] = ()
    """The directories of runs that trained the same model, but scored it on other images."""

    def __str__(self) -> str:
        run = self.run.description
        label = format_changes(run.changes, format_method_label(run.method, run.recipe))
        return f"{label}, {run.source}, seed {run.seed}"

    @property
    def unshared_directory_error(self) -> str:
        return f"its node does not share {str(self.directory.parent)!r}: put --out on a shared file system"

    def has_valid_scores(self, result: RunResult) -> bool:
        expected = self.run.description
        return (
            result.error is None
            and result.precision is not None
            and result.precision == expected.precision
            and result.has_same_evaluation(expected)
            and not result.may_include_duplicates
        )

    def is_done(self, result: RunResult | None) -> bool:
        return bool(result and self.has_valid_scores(result) and (result.target_curve or not self.curves))

    def with_cluster_precision(self) -> "Job":
        """Return the job in the precision that the cluster has recorded, which may change its directory."""
        if self.run.description.precision or not (precision := read_cluster_precision(self.precision_path)):
            return self
        return next(assign_directories([self], self.directory.parent, precision))

    @contextmanager
    def try_lock(self) -> Iterator[bool]:
        """Yield whether this process acquired the directory's lock."""
        self.directory.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.directory / ".sweep.lock").acquire(blocking=False)
        except filelock.Timeout:
            yield False
            return
        with lock:
            yield True

    def record_grid(self, result: RunResult) -> None:
        """Mark a finished run as a point of this job's grid, if another sweep trained it."""
        if (grid := sorted({*result.grid, *self.run.description.grid})) != result.grid:
            with self.try_lock() as is_acquired:
                if is_acquired:
                    msgspec.structs.replace(result, grid=grid).write_file(self.directory)

    def record_failure(self, message: str) -> None:
        """Write a failed result, unless the directory has scores. The caller holds the lock."""
        if (stored := read_result(self.directory)) is None or stored.error is not None:
            message = _ABSOLUTE_PATH.sub("", message.replace(str(self.run.data), "DATA"))
            msgspec.structs.replace(self.run.description, error=message).write_file(self.directory)


@dataclass(frozen=True)
class JobResult:
    job: Job
    """The job as it was executed, with its precision resolved."""
    error: str | None = None
    is_locked: bool = False
    """Another process holds the run's lock."""
    crashed: bool = False
    """The failure may have left its process unusable, as an error in a CUDA kernel does."""

    @classmethod
    def from_crash(cls, job: Job, message: str) -> "JobResult":
        """Record the failure of a process that could not record it."""
        job = job.with_cluster_precision()
        with job.try_lock() as is_acquired:
            if is_acquired:
                job.record_failure(message)
        return cls(job, message, crashed=True)


def assign_directories(jobs: Sequence[Job], out: Path, precision: Precision | None) -> Iterator[Job]:
    """Set each job's precision and directory. A run with a result keeps its directory, under any name."""
    results, candidates = read_results(out), defaultdict(list)
    for path, result in results.items():
        candidates[result.source, result.seed].append(path)
    unscored = [path for path in sorted(out.glob("*/")) if path not in results]
    for job in jobs:
        expected = msgspec.structs.replace(job.run.description, precision=precision)
        run, paths = replace(job.run, description=expected), candidates[expected.source, expected.seed]
        paths = [path for path in paths if results[path].has_same_training(expected)]
        paths = [path for path in paths if read_training_precision(path) in (None, precision)]
        # Prefer a finished result to a failed one, and to one whose scores include duplicates.
        paths.sort(key=lambda path: (results[path].error is not None, results[path].may_include_duplicates))
        directory = next((path for path in paths if results[path].has_same_evaluation(expected)), None)
        directory = directory or _select_unscored_directory(run, out, unscored)
        runtime = replace(job.runtime, precision=precision or job.runtime.precision)
        other_paths = tuple(path for path in paths if path != directory)
        yield Job(run, runtime, job.curves and bool(run.identity), job.precision_path, directory, other_paths)


def _select_unscored_directory(run: PlannedRun, out: Path, unscored: Sequence[Path]) -> Path:
    """Return the directory that the run's hash names, unless the run has started under another name."""
    fields = run.description.method, run.description.source, str(run.description.seed)
    slugs = (re.sub(r"[^A-Za-z0-9_]+", "-", field)[:40].strip("-") for field in fields)
    prefix = "".join(f"{slug}-" for slug in slugs if slug)
    for path in unscored:
        if path.name.startswith(prefix) and _has_started_without_id(run, path):
            return path
    return out / (prefix + run.compute_hash()[:10])


def _has_started_without_id(run: PlannedRun, directory: Path) -> bool:
    """Whether `directory` holds this run, with a record that has no `id`, so that no hash can find it."""
    with suppress(OSError, PromeaError):
        record, identity = RunDirectory(directory).read_record(), run.identity
        if record and identity and record.id is None:
            source = RecordedSource.from_record(record)
            return (
                msgspec.structs.replace(identity, data=record.data).compute_hash() == record.compute_hash()
                and read_training_precision(directory) == run.description.precision
                # As in training, the record determines the split and the bit depth.
                and find_source(run.data, run.settings, source).fingerprint == source.fingerprint
            )
    return False
