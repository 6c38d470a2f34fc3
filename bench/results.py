"""Result files: one for each processor or GPU, into which every run merges its cases."""

import fcntl
import json
import os
from pathlib import Path
from typing import Any

Record = dict[str, Any]

ROOT = Path(__file__).resolve().parents[1]
RESULTS = ROOT / "bench" / "results"


def format_case_key(case: str, parameters: Record) -> str:
    def format_value(value: object) -> str:
        return "x".join(map(str, value)) if isinstance(value, tuple | list) else str(value)

    return " ".join([case, *(f"{name}={format_value(value)}" for name, value in parameters.items())])


def create_case_entry(case: str, parameters: Record, work: Record, checked: bool, timings: Record) -> Record:
    seconds = {name: timing.summarize_samples() for name, timing in timings.items()}
    return {"case": case, "parameters": parameters, "work": work, "checked": checked, "seconds": seconds}


def read_results(path: Path) -> Record:
    return json.loads(path.read_bytes())


def merge_results(path: Path, machine: Record, run: Record, section: str, entries: dict[str, Record]) -> None:
    """Add `entries` to `section` of the file, replacing entries with the same keys.

    Each entry references its run, so a file with results of several runs still records the command,
    versions and thread count of every measurement.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    lock_descriptor = os.open(path.parent, os.O_RDONLY)
    try:
        fcntl.flock(lock_descriptor, fcntl.LOCK_EX)  # the stages of bench.gpu run concurrently
        _merge_entries(path, machine, run, section, entries)
    finally:
        os.close(lock_descriptor)


def _merge_entries(
    path: Path, machine: Record, run: Record, section: str, entries: dict[str, Record]
) -> None:
    content = read_results(path) if path.exists() else {"machine": machine, "runs": {}}
    if content["machine"]["name"] != machine["name"]:
        raise ValueError(f"{path} contains results of {content['machine']['name']}, not of {machine['name']}")
    content["machine"] = machine
    content["runs"][run["started"]] = run
    new_entries = {key: {**entry, "run": run["started"]} for key, entry in entries.items()}
    content[section] = dict(sorted({**content.get(section, {}), **new_entries}.items()))
    sections = content.keys() - {"machine", "runs"}
    referenced_runs = {entry["run"] for name in sections for entry in content[name].values()}
    content["runs"] = {
        started: record for started, record in content["runs"].items() if started in referenced_runs
    }
    _write_results(path, content)


def _write_results(path: Path, content: Record) -> None:
    """Write one entry per line, so that a new measurement makes a readable diff."""
    sections = []
    for name, entries in content.items():
        lines = (f"  {json.dumps(key)}: {json.dumps(_round_floats(entry))}" for key, entry in entries.items())
        sections.append(f' "{name}": {{\n' + ",\n".join(lines) + "\n }")
    # A run may be killed at any moment, and earlier results must survive it.
    partial_path = path.with_suffix(".partial")
    partial_path.write_text("{\n" + ",\n".join(sections) + "\n}\n", encoding="utf-8")
    partial_path.replace(path)


def _round_floats(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _round_floats(item) for key, item in value.items()}
    return float(f"{value:.4g}") if isinstance(value, float) else value
