"""Run torch on several threads at once, each kept to one core, and keep its threads usable across a fork."""

import ctypes
import os
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch

from promea.runtime.threads import prefetch_results

_OMP_PAUSE_SOFT = 1

# A child inherits GNU OpenMP's record of its thread pool but not the threads, and would wait forever.
# Once the pool is released, the parent and the child each start a new one when they need it.
if _pause_openmp := getattr(ctypes.CDLL(torch._C.__file__), "omp_pause_resource_all", None):
    os.register_at_fork(before=partial(_pause_openmp, _OMP_PAUSE_SOFT))


def map_on_single_cores[T, R](
    function: Callable[[T], R], items: Iterable[T], workers: int
) -> Generator[R, None, None]:
    """`map` in order and in bounded memory."""
    threads = torch.get_num_threads()
    pool = ThreadPoolExecutor(workers, "promea-infer", initializer=_limit_to_one_thread)
    try:
        yield from prefetch_results((pool.submit(function, item) for item in items), 2 * workers)
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)  # the workers also changed the default for new threads


def _limit_to_one_thread() -> None:
    torch.get_num_threads()  # a thread takes the default at its first call, which must come before its own
    torch.set_num_threads(1)
