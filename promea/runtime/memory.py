"""Memory limits of the host and the device."""

import os
from contextlib import suppress

import torch

from promea.config.settings import RuntimeConfig
from promea.runtime.cgroups import CGROUP_MEMBERSHIP, CGROUP_MOUNT, list_cgroups

# What training needs beside the images: libraries, CLIP, and a ResNet-18's activations.
WORKING_MEMORY_BYTES = 3_000_000_000
# By cgroup version. Above memory.high, the kernel throttles the process instead of killing it.
MEMORY_LIMIT_FILES = {1: ("memory.limit_in_bytes",), 2: ("memory.max", "memory.high")}


def get_memory_limit() -> int:
    """Return the bytes that the machine and every enclosing cgroup, such as a Slurm job's, allow."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for version, directory in list_cgroups("memory", CGROUP_MOUNT, CGROUP_MEMBERSHIP):
        for name in MEMORY_LIMIT_FILES[version]:
            with suppress(OSError, ValueError):  # without a limit, the file is missing or says "max"
                limits.append(int((directory / name).read_text()))
    return min(limits)


def compute_pixel_budget(runtime: RuntimeConfig, device: torch.device) -> int:
    """Bytes that decoded images may take on the device."""
    if runtime.memory_gb is not None:
        allowed = max(0, int(runtime.memory_gb * 1e9) - WORKING_MEMORY_BYTES)
    else:
        allowed = max(0, get_memory_limit() - WORKING_MEMORY_BYTES) // 3
    if device.type == "cuda":
        spare = torch.cuda.mem_get_info(device)[0] // 3
        return spare if runtime.memory_gb is None else min(spare, allowed)
    return allowed
