"""Replay a function of fixed-shape tensors from CUDA graphs.

A function returns a tensor or a dict of tensors. A generator function may also yield callbacks, such as
collectives: each runs eagerly, between the graph of the code before it and the graph of the code after it.
"""

import functools
import gc
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

Function = Callable[..., Any]
Callback = Callable[[], None]

# Compilation, cuDNN's search and the kernels' self-checks must all be over before capture.
WARM_UP_CALLS = 3


class GraphStream:
    """The warm-up and capture stream of one GPU. The allocator caches memory for each stream separately."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.stream = torch.cuda.Stream(device)
        self.lock = threading.RLock()
        self.released = torch.cuda.Event()

    @contextmanager
    def acquire(self) -> Iterator[None]:
        """Serialize the use of static buffers and graph pools, between host threads and between streams."""
        with self.lock, torch.cuda.device(self.device):
            self.released.wait()
            try:
                yield
            finally:
                self.released.record()


_get_graph_stream = functools.cache(GraphStream)
_creation_lock = threading.Lock()


class CudaRecorder:
    """Captures graphs that share one memory pool, which is safe because each result is copied out at once."""

    def __init__(self, device: torch.device) -> None:
        with _creation_lock:
            shared = _get_graph_stream(device)
        self.stream, self.acquire = shared.stream, shared.acquire
        self.pool = torch.cuda.graph_pool_handle()

    def warm_up(self, function: Callable[[], Any]) -> Any:
        current = torch.cuda.current_stream()
        self.stream.wait_stream(current)
        with torch.cuda.stream(self.stream):
            output = function()
        current.wait_stream(self.stream)
        return output

    def capture_graph(self, function: Callable[[], Any]) -> tuple[Callback, Any]:
        """Record `function` without running its kernels. Return the replay callback and the static output."""
        graph = torch.cuda.CUDAGraph()
        # Decoding threads keep using the device meanwhile, which the default mode would call an error.
        with torch.cuda.graph(graph, self.pool, self.stream, capture_error_mode="thread_local"):
            output = function()
        return graph.replay, output


class GraphedFunction:
    """Each call has the effect of exactly one call of `function`, and may come from any thread.

    The warm-up calls are real ones, so no weights, momentum or statistics need restoring after capture.
    `function` must not refer to the owner of this object: the cycle would keep the graphs' memory allocated.
    With `autotune`, cuDNN times its kernels during warm-up, which only many replays repay.
    """

    def __init__(self, function: Function, recorder: CudaRecorder, autotune: bool = True) -> None:
        self.function = function
        self.recorder = recorder
        self.autotune = autotune
        self.call_count = 0
        self.static_inputs: list[Tensor] = []
        self.static_output: Any = None
        self.segments: list[Callback] = []

    def __call__(self, *inputs: Tensor) -> Any:
        with self.recorder.acquire():
            if not self.static_inputs:
                # An inference tensor could not be written by a later call outside inference mode.
                with torch.inference_mode(False):
                    self.static_inputs = [torch.empty_like(tensor) for tensor in inputs]
            for static, tensor in zip(self.static_inputs, inputs, strict=True):
                static.copy_(tensor)
            self.call_count += 1
            if not self.segments:
                with _enable_cudnn_benchmark() if self.autotune else nullcontext():
                    if self.call_count <= WARM_UP_CALLS:
                        call = functools.partial(run_eagerly, self.function, *self.static_inputs)
                        return _clone_output(self.recorder.warm_up(call))
                    self._capture_segments()
            for segment in self.segments:
                segment()
            return _clone_output(self.static_output)

    def _capture_segments(self) -> None:
        generator, segments = _iterate_callbacks(self.function, *self.static_inputs), []
        with _disable_garbage_collection():
            while True:
                replay, (callback, output) = self.recorder.capture_graph(
                    lambda: _advance_generator(generator)
                )
                segments.append(replay)
                if callback is None:
                    break
                segments.append(callback)
        self.segments, self.static_output = segments, output


def run_eagerly(function: Function, *inputs: Tensor) -> Any:
    generator = _iterate_callbacks(function, *inputs)
    while True:
        callback, output = _advance_generator(generator)
        if callback is None:
            return output
        callback()


def create_graph_wrapper(device: torch.device) -> Callable[..., Function]:
    """Return a decorator whose functions replay from one pool of CUDA graphs, or run eagerly on a CPU."""
    if device.type != "cuda":
        return lambda function, autotune=True: functools.partial(run_eagerly, function)
    return functools.partial(GraphedFunction, recorder=CudaRecorder(device))


def _iterate_callbacks(function: Function, *inputs: Tensor) -> Generator[Callback, None, Any]:
    output = function(*inputs)
    return (yield from output) if isinstance(output, Generator) else output


def _advance_generator(generator: Generator[Callback, None, Any]) -> tuple[Callback | None, Any]:
    try:
        return next(generator), None
    except StopIteration as stop:
        return None, stop.value


def _clone_output(output: Tensor | dict[str, Tensor]) -> Tensor | dict[str, Tensor]:
    if isinstance(output, Tensor):
        return output.clone()
    return {name: tensor.clone() for name, tensor in output.items()}


@contextmanager
def _enable_cudnn_benchmark() -> Iterator[None]:
    was_enabled, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = was_enabled


@contextmanager
def _disable_garbage_collection() -> Iterator[None]:
    """Destroying an unreachable CUDA graph during a capture would invalidate that capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
