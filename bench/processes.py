"""Run a command in a new process, and measure its peak memory."""

import os
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

from bench.results import ROOT

# Linux counts the memory of a process's parent towards its peak, so a small process starts the command.
LAUNCHER = """
import os, sys
_, status, usage = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)
print("", usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024), file=sys.stderr)
sys.exit(os.waitstatus_to_exitcode(status))
"""
# torch sets these in this process, and they would override the cache directory of promea's commands.
INHERITED_CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")


class ProcessResult(NamedTuple):
    stdout: str
    stderr: str
    peak_gb: float
    """The resident memory of the largest process; a DataLoader's workers are not added to it."""


def run_python(*arguments: object, cache: Path | None = None) -> ProcessResult:
    environment = {name: value for name, value in os.environ.items() if name not in INHERITED_CACHES}
    environment |= {"PROMEA_CACHE": str(cache)} if cache else {}
    command = [sys.executable, "-I", "-S", "-c", LAUNCHER, sys.executable, *map(str, arguments)]
    process = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    if process.returncode:
        raise RuntimeError(f"python {' '.join(command[6:])} failed:\n{process.stderr[-3000:]}")
    stderr, _, peak_bytes = process.stderr.rpartition(" ")
    return ProcessResult(process.stdout, stderr, int(peak_bytes) / 1e9)


def format_flags(**settings: Any) -> list[object]:
    flags: list[object] = []
    for name, value in settings.items():
        flags += [f"--{name.replace('_', '-')}", *(value if isinstance(value, tuple) else [value])]
    return flags
