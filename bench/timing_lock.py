"""Lets benchmark processes set up and compile concurrently, while each is timed on an otherwise idle machine.

Every process inherits a descriptor with a shared `flock`. Timing needs the exclusive lock, which the kernel
grants only when all other processes have exited or are waiting for it too.
"""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

DESCRIPTOR_VARIABLE = "PROMEA_BENCH_LOCK_FD"


def open_shared_lock(path: Path) -> int:
    descriptor = os.open(path, os.O_CREAT | os.O_RDONLY)
    fcntl.flock(descriptor, fcntl.LOCK_SH)
    return descriptor


def is_concurrent() -> bool:
    return DESCRIPTOR_VARIABLE in os.environ


@contextmanager
def acquire_machine() -> Iterator[None]:
    if not is_concurrent():
        yield
        return
    descriptor = int(os.environ[DESCRIPTOR_VARIABLE])
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    try:
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_SH)
