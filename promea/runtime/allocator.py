"""Keep freed memory for the next step.

glibc returns every large block to the system, so each step would fault its activations in again.
"""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

# mallopt's parameter numbers, from malloc.h.
TRIM_THRESHOLD, MMAP_THRESHOLD, MMAP_MAX = -1, -3, -4
RETAINING_OPTIONS = {MMAP_MAX: 0, TRIM_THRESHOLD: 2**31 - 1}
# Where glibc's own adaptive thresholds settle in a program that frees large blocks.
DEFAULT_OPTIONS = {MMAP_MAX: 65536, MMAP_THRESHOLD: 32 << 20, TRIM_THRESHOLD: 64 << 20}


@contextmanager
def retain_heap_memory() -> Iterator[None]:
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    for parameter, value in RETAINING_OPTIONS.items():
        libc.mallopt(parameter, value)
    try:
        yield
    finally:
        for parameter, value in DEFAULT_OPTIONS.items():
            libc.mallopt(parameter, value)
        libc.malloc_trim(0)
