"""Data-parallel training under `torchrun`. With a world size of 1, nothing is communicated.

Every rank must make the same calls in the same order. GPU tensors use NCCL. Everything else uses Gloo on the
host, so that control flow never waits for a GPU.

- `--batch-size` is the whole step's. Each rank needs a batch size of 4 and two images, and augments its shard
  with its own random numbers. BatchNorm's statistics and mixing between images stay within a shard.
- Gradients are averaged by shard size before clipping. Rank 0's buffers are broadcast at each epoch and
  validation, and only it writes files and logs.
- Every rank needs DATA and holds all decoded images. `--memory-gb` is per rank.
- A signal or an error in one rank stops all. A run resumes with another world size, but not bit for bit.
"""

import atexit
import functools
import io
import os
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, distributed

from promea.config.settings import RuntimeConfig
from promea.errors import Interrupted, PromeaError, get_first_line, require
from promea.utils.progress import log

# Other ranks wait while rank 0 decodes a whole dataset. A dead rank is detected immediately regardless.
COLLECTIVE_TIMEOUT = timedelta(days=1)


class SharedError(PromeaError):
    """Raised on all ranks, and therefore printed only by the main process."""


@dataclass(frozen=True)
class DistributedContext:
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_world_size: int = 1
    """The number of processes on this machine."""

    @property
    def is_main_process(self) -> bool:
        return self.rank == 0

    def assign_local_device(self, runtime: RuntimeConfig) -> RuntimeConfig:
        """Return `runtime` with the GPU of this local rank as its device."""
        if self.local_world_size == 1 or runtime.device == "cpu":
            return runtime
        require(
            runtime.device in ("auto", "cuda"),
            f"{self.local_world_size} processes cannot share the device {runtime.device!r}: "
            "omit --device, and select GPUs with CUDA_VISIBLE_DEVICES",
        )
        return replace(runtime, device=f"cuda:{self.local_rank}") if torch.cuda.is_available() else runtime

    def get_shard(self, count: int) -> slice:
        """Return this rank's slice of `count` items. Shard lengths differ by at most one."""
        return slice(count * self.rank // self.world_size, count * (self.rank + 1) // self.world_size)

    @contextmanager
    def propagate_errors(self) -> Iterator[None]:
        """Raise `SharedError` on all ranks if any rank raises `PromeaError` or `OSError`.

        The block must not call collectives.
        """
        if self.world_size == 1:
            yield
            return
        try:
            yield
        except (PromeaError, OSError) as error:
            self._sync_errors(str(error))
        else:
            self._sync_errors()

    @contextmanager
    def run_main_process_first(self) -> Iterator[None]:
        """Like `propagate_errors`, but the other ranks start after rank 0 has filled the caches."""
        if not self.is_main_process:
            self._sync_errors()
        with self.propagate_errors():
            yield
        if self.is_main_process:
            self._sync_errors()

    def run_on_main_process[T](self, function: Callable[[], T]) -> T:
        """Call `function` on rank 0 only, and return its result on all ranks."""
        with self.propagate_errors():
            result = function() if self.is_main_process else None
        return self._broadcast_value(result, 0)

    def all_gather_values[T](self, value: T) -> list[T]:
        """Return the `value` of every rank, in rank order."""
        return [self._broadcast_value(value, rank) for rank in range(self.world_size)]

    def all_reduce_max(self, *values: int) -> list[int]:
        """Return the elementwise maximum of `values` over all ranks."""
        if self.world_size == 1:
            return list(values)
        tensor = torch.tensor(values)
        _run_collective(distributed.all_reduce, tensor, op=distributed.ReduceOp.MAX)
        return tensor.tolist()

    def all_reduce_gradients(
        self, loss: Tensor, parameters: Sequence[Tensor], weight: float
    ) -> Generator[Callable[[], None], None, Tensor]:
        """Average the gradients in place, and return the mean loss. `weight` sums to 1 over the ranks.

        The caller runs the yielded all-reduce outside CUDA graphs, where a lost peer would go undetected.
        """
        if self.world_size == 1:
            return loss
        tensors = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters] + [loss.clone()]
        flat = torch.cat([tensor.reshape(-1) for tensor in tensors]).mul_(weight)
        yield functools.partial(_run_collective, distributed.all_reduce, flat)
        means = flat.split([tensor.numel() for tensor in tensors])
        torch._foreach_copy_(tensors, list(map(Tensor.view_as, means, tensors)))
        return tensors[-1]

    def broadcast_state(self, tensors: Mapping[str, Tensor]) -> None:
        for name, main_tensor in self._iterate_divergent_tensors(tensors):
            tensors[name].copy_(main_tensor)

    def find_divergent_tensors(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the local tensors that differ from those of rank 0."""
        return {name: tensors[name] for name, _ in self._iterate_divergent_tensors(tensors)}

    def _iterate_divergent_tensors(self, tensors: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        for name, local_tensor in tensors.items() if self.world_size > 1 else ():
            main_tensor = local_tensor.clone(memory_format=torch.contiguous_format)
            _run_collective(distributed.broadcast, main_tensor.view(-1).view(torch.uint8), src=0)
            if not self.is_main_process and not torch.equal(local_tensor, main_tensor):
                yield name, main_tensor

    def _sync_errors(self, local_message: str | None = None) -> None:
        if self.all_reduce_max(local_message is not None)[0]:
            for rank, message in enumerate(self.all_gather_values(local_message)):
                if message is not None:
                    raise SharedError(f"in process {rank}: {message}" if rank else message)

    def _broadcast_value(self, value: Any, source_rank: int) -> Any:
        """Unlike `broadcast_object_list`, this does not unpickle arbitrary objects."""
        if self.world_size == 1:
            return value
        stream = io.BytesIO()
        if self.rank == source_rank:
            torch.save(value, stream)
        content = bytearray(stream.getbuffer()).ljust(self.all_reduce_max(stream.tell())[0])
        _run_collective(distributed.broadcast, torch.frombuffer(content, dtype=torch.uint8), src=source_rank)
        if self.rank == source_rank:
            return value
        return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)


SINGLE_PROCESS = DistributedContext()


@contextmanager
def init_distributed() -> Iterator[DistributedContext]:
    """Yield this process's context. Ranks other than 0 print nothing, except for their unshared errors."""
    if not distributed.is_torchelastic_launched() or os.environ["WORLD_SIZE"] == "1":
        yield SINGLE_PROCESS
        return
    variables = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    context = DistributedContext(*(int(os.environ[name]) for name in variables))
    if context.is_main_process:
        yield context
        return
    log.disabled = True
    try:
        with Path(os.devnull).open("w") as devnull, redirect_stderr(devnull):
            yield context
    except BaseException as error:
        log.disabled = isinstance(error, SharedError | Interrupted)
        raise


def _run_collective(collective: Callable[..., object], tensor: Tensor, **arguments: Any) -> None:
    try:
        collective(tensor, group=_get_process_group("nccl" if tensor.is_cuda else "gloo"), **arguments)
    except RuntimeError as error:
        raise PromeaError(f"lost the connection to the other ranks: {get_first_line(error)}") from error


@functools.cache
def _get_process_group(backend: str) -> Any:
    """The group lives until exit, because the launcher's store does not support a second initialization."""
    if not distributed.is_initialized():
        distributed.init_process_group("gloo")
        atexit.register(distributed.destroy_process_group)
    return distributed.new_group(backend=backend, timeout=COLLECTIVE_TIMEOUT if backend == "gloo" else None)
