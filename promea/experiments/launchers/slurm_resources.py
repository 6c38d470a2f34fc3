"""Convert `--resources` to parameters of submitit's executors.

`--resources` takes the parameters of submitit's `SlurmExecutor`.

- `time` is 240 minutes by default, and takes any of sbatch's formats.
- `max_num_timeout`, by default 3, is how often a timed-out job is requeued before its run fails.
- `mem=16GB`, `cpus_per_task=4` and `gpus_per_node=1` are omitted beside `mem_per_cpu` or `mem_per_gpu`,
  `cpus_per_gpu`, and `gpus_per_task` or a GPU `gres`, respectively.
"""

import math
import re
from collections.abc import Mapping
from typing import Any

from promea.errors import PromeaError

DEFAULT_MINUTES = 240
# Each default, and the parameters that sbatch rejects together with it.
DEFAULT_RESOURCES: dict[str, tuple[Any, set[str]]] = {
    "cpus_per_task": (4, {"cpus_per_gpu"}),
    "mem": ("16GB", {"mem_per_cpu", "mem_per_gpu"}),
    "gpus_per_node": (1, {"gpus", "gpus_per_task", "gpus_per_socket", "num_gpus"}),
}


def build_slurm_parameters(resources: Mapping[str, Any], device: str) -> dict[str, Any]:
    """Add to `resources` each default that none of them replaces."""
    minutes = parse_minutes(resources.get("time", DEFAULT_MINUTES))
    parameters = {"job_name": "promea", **resources, "time": minutes}
    requested = {**resources, **normalize_names(resources.get("additional_parameters", {}))}
    for name, (value, alternatives) in DEFAULT_RESOURCES.items():
        if not requested.keys() & {name, *alternatives}:
            parameters[name] = value
    generic_resources = (entry.removeprefix("gres/") for entry in str(requested.get("gres", "")).split(","))
    has_gpu_gres = any(entry.partition(":")[0] == "gpu" for entry in generic_resources)
    if "gpus_per_node" not in resources and (device == "cpu" or has_gpu_gres):
        parameters.pop("gpus_per_node", None)
    if "gpus_per_task" in requested and "ntasks" not in requested:
        parameters.setdefault("ntasks_per_node", 1)  # sbatch requires a task count with it
    return parameters


def build_local_parameters(resources: Mapping[str, Any], device: str) -> dict[str, Any]:
    """The local executor ignores Slurm's other parameters."""
    minutes = parse_minutes(resources.get("time", DEFAULT_MINUTES)) or DEFAULT_MINUTES
    return {"timeout_min": minutes, "gpus_per_node": int(device != "cpu"), **resources}


def normalize_names(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Accept sbatch's spelling, such as `mem-per-cpu`."""
    return {name.replace("-", "_"): value for name, value in parameters.items()}


def parse_minutes(time_limit: object) -> int:
    """Convert any of sbatch's time formats to whole minutes, which submitit's requeue handler requires.

    As in sbatch, seconds are rounded up, and 0 means no limit.
    """
    text = str(time_limit)
    if text.upper() in ("UNLIMITED", "INFINITE"):
        return 0
    if match := re.fullmatch(r"(\d+)-(\d+)(?::(\d+)(?::(\d+))?)?", text):
        days, hours, minutes, seconds = map(int, match.groups("0"))
    elif match := re.fullmatch(r"(?:(\d+):(?=\d+:))?(\d+)(?::(\d+))?", text):
        days, hours, minutes, seconds = 0, *map(int, match.groups("0"))
    else:
        raise PromeaError(
            f"time={text} is not a Slurm time limit; use MINUTES, MINUTES:SECONDS, HOURS:MINUTES:SECONDS "
            "or DAYS-HOURS[:MINUTES[:SECONDS]]"
        )
    return (24 * days + hours) * 60 + minutes + math.ceil(seconds / 60)
