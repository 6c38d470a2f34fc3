"""The hardware and run metadata of a result file. It contains no host name, user name or directory."""

import os
import platform
import re
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path

import torch

from bench.results import RESULTS, ROOT, Record

# `--isa avx2` sets these, which restrict promea, torch, oneDNN and MKL to the same instructions.
AVX2_ONLY = {
    "PROMEA_ISA": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}
RECORDED_VARIABLES = (*AVX2_ONLY, "PROMEA_BACKEND", "OMP_NUM_THREADS")
PACKAGES = (
    *("torch", "torchvision", "triton", "timm", "open_clip_torch", "pillow", "numpy", "scipy", "ducc0"),
    *("nvidia-dali-cuda120", "nvidia-dali-cuda130"),
)


def describe_machine(device: torch.device) -> Record:
    processor = _get_processor_name()
    machine = {
        "name": processor,
        "device": device.type,
        "processor": processor,
        "cores": len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count(),
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "system": f"{platform.system()} {platform.machine()}",
    }
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        return machine | {
            "name": gpu.name,
            "capability": f"{gpu.major}.{gpu.minor}",
            "memory_gb": gpu.total_memory / 1e9,
            "cuda": torch.version.cuda,
        }
    if isa := os.environ.get("PROMEA_ISA"):
        machine["name"] = f"{processor}, {isa.upper()} only"
    elif machine["instructions"] == "AVX2":  # one family number can cover processors with and without it
        machine["name"] = f"{processor} without AVX-512"
    return machine


def describe_run(program: str, arguments: Sequence[str]) -> Record:
    versions = {name: package.version for name in PACKAGES for package in metadata.distributions(name=name)}
    return {
        "started": datetime.now(UTC).isoformat(timespec="milliseconds"),
        "command": f"{program} {shlex.join(map(strip_directories, arguments))}".strip(),
        "environment": {name: os.environ[name] for name in RECORDED_VARIABLES if name in os.environ},
        "threads": torch.get_num_threads(),
        "commit": _get_commit(),
        "versions": {"python": platform.python_version(), **versions},
    }


def get_result_path(machine: Record, suffix: str = "") -> Path:
    return RESULTS / ("-".join(re.findall(r"[a-z0-9]+", f"{machine['name']} {suffix}".lower())) + ".json")


def strip_directories(text: str) -> str:
    """Replace each path outside the checkout by its last component."""
    external_directory = r"""(?<![\w./])(?:~|\.\.)?/(?:[^\s/'"]+/)+(?=[^\s/'"])"""
    return re.sub(external_directory, "", text.replace(f"{ROOT}/", ""))


def _get_processor_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    match = re.search(r"^model name\s*: (.+)$", cpuinfo.read_text(), re.M) if cpuinfo.exists() else None
    name = match[1] if match else platform.processor() or platform.machine()
    # A virtual machine may give one name to several generations.
    family = match and re.search(r"^cpu family\s*: (\d+)$", match.string, re.M)
    if family and not re.search(r"\d", name):
        name += f" family {family[1]}"
    return " ".join(re.sub(r"\((R|TM)\)", "", name).split())


def _get_commit() -> str | None:
    if not shutil.which("git"):
        return None
    command = ["git", "rev-parse", "--short", "HEAD"]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout.strip() or None
