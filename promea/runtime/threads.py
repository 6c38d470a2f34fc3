"""How many threads this process may keep busy, and an ordered map over them."""

import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from pathlib import Path

from promea.runtime.cgroups import CGROUP_MEMBERSHIP, CGROUP_MOUNT, list_cgroups


def count_usable_cpus() -> int:
    """The CPUs that both the affinity mask and the container's quota allow."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([allowed, *read_cgroup_quotas(CGROUP_MOUNT, CGROUP_MEMBERSHIP)])


def read_cgroup_quotas(mount: Path, membership: Path) -> Iterator[int]:
    """The quota, in whole CPUs, of each control group (version 1 or 2) that holds this process."""
    for version, directory in list_cgroups("cpu", mount, membership):
        files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if version == 1 else ["cpu.max"]
        # A group without a quota has no such file, or says "max" or -1.
        with suppress(OSError, ValueError):
            quota, period = (int(word) for name in files for word in (directory / name).read_text().split())
            if quota > 0:
                yield math.ceil(quota / period)


def chunks[T](items: Iterable[T], size: int) -> Iterator[list[T]]:
    remaining = iter(items)
    while chunk := list(islice(remaining, size)):
        yield chunk


def prefetch_results[R](futures: Iterable[Future[R]], depth: int) -> Iterator[R]:
    """The results in order, with `depth` further futures started before each is waited for."""
    started: deque[Future[R]] = deque()
    for future in futures:
        started.append(future)
        if len(started) > depth:
            yield started.popleft().result()
    while started:
        yield started.popleft().result()


def map_in_threads[T, R](function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """`map` on every usable CPU, in order and in bounded memory."""
    threads = count_usable_cpus()
    pool = ThreadPoolExecutor(threads, "promea")
    try:
        futures = (pool.submit(lambda part: list(map(function, part)), chunk) for chunk in chunks(items, 16))
        for results in prefetch_results(futures, 2 * threads):
            yield from results
    finally:
        pool.shutdown(cancel_futures=True)
