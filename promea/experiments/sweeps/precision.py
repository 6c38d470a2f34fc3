"""Resolve a sweep's precision, which is part of each run directory's name.

On a cluster, "auto" depends on hardware that the submitting process cannot see. The first job to start
resolves it and records it in the sweep's directory, and every job of the same request then uses that value.
"""

from contextlib import suppress
from pathlib import Path

import filelock
import msgspec

from promea.config.settings import RuntimeConfig
from promea.engine.run_directory import RunDirectory
from promea.errors import PromeaError
from promea.experiments.sweeps.config import LaunchConfig
from promea.experiments.sweeps.results import STATE_DIRECTORY
from promea.formats.sweep import Precision
from promea.runtime.device import create_device_context
from promea.utils.storage import hash_json, write_json

PRECISIONS: dict[str, Precision] = {
    "bfloat16": "bf16",
    "float16": "fp16",
    "float32": "fp32",
    "int16": "int16",
}


def get_precision_path(out: Path, launch: LaunchConfig, runtime: RuntimeConfig) -> Path:
    """The path depends on `launch.resources`, because another partition may have other hardware."""
    resources = {name: str(value) for name, value in launch.resources.items()}
    request_hash = hash_json([launch.launcher, runtime.device, resources])
    return out / STATE_DIRECTORY / f"precision-{request_hash[:10]}.json"


def resolve_precision(path: Path, launch: LaunchConfig, runtime: RuntimeConfig) -> Precision | None:
    """Return None if no job of this request has started on the cluster yet."""
    if launch.launcher not in ("slurm", "ray"):
        return _select_local_precision(runtime)
    return read_cluster_precision(path) if runtime.precision == "auto" else runtime.precision


def read_cluster_precision(path: Path) -> Precision | None:
    return msgspec.json.decode(path.read_bytes(), type=Precision) if path.exists() else None


def record_cluster_precision(path: Path, runtime: RuntimeConfig) -> None:
    """Record this node's precision, unless another job has recorded one."""
    with filelock.FileLock(path.with_suffix(".lock")):
        if not path.exists():
            write_json(path, _select_local_precision(runtime))


def read_training_precision(directory: Path) -> Precision | None:
    """Return the precision in which training began in `directory`, or None if it has not begun."""
    with suppress(OSError, PromeaError):  # training reports a corrupt record
        if record := RunDirectory(directory).read_record():
            return PRECISIONS.get(record.machine.hardware.rpartition(", ")[2])  # "CPU (1 threads), bfloat16"
    return None


def _select_local_precision(runtime: RuntimeConfig) -> Precision:
    return PRECISIONS[create_device_context(runtime).arithmetic]
