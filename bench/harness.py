"""Time several implementations in interleaved rounds, so that machine noise affects them equally.

Each is first called cold, and the results are checked against each other. A short call is repeated for 10 ms.
Time is wall time from an idle device to an idle device.
"""

import math
import statistics
import time
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch

from bench import timing_lock

Implementations = Mapping[str, Callable[[], Any]]
Check = Callable[[dict[str, Any]], None]

SCALES = ("smoke", "default", "full")
# A sample repeats a short call for this long, which amortizes the timer and the synchronization.
SAMPLE_SECONDS = 0.01
MAX_ROUNDS = 200


@dataclass(frozen=True)
class Scale:
    name: str

    def select_value[T](self, smoke: T, default: T, full: T) -> T:
        return (smoke, default, full)[SCALES.index(self.name)]


def get_round_options(image_count: int, rounds: int) -> dict[str, Any]:
    """Return options of `run_benchmark`. Over many images warm-up is negligible, so one call is timed."""
    return {"rounds": 0, "seconds": 0, "processes": True} if image_count > 100 else {"rounds": rounds}


@dataclass
class Timing:
    cold: float | None
    """Seconds of the first call. None if other benchmark processes were running."""
    samples: list[float] = field(default_factory=list)
    """Seconds per call, one value per round."""

    def summarize_samples(self) -> dict[str, float | None]:
        """`spread` is the interquartile range over the median; below four rounds, the full range."""
        median, low, high = statistics.median(self.samples), min(self.samples), max(self.samples)
        if len(self.samples) >= 4:
            low, _, high = statistics.quantiles(self.samples, method="inclusive")
        return {
            "median": median,
            "spread": (high - low) / median,
            "cold": self.cold,
            "rounds": len(self.samples),
        }


def time_interleaved(
    implementations: Implementations,
    device: torch.device,
    *,
    seconds: float,
    rounds: int,
    warmup: int = 1,
    check: Check | None = None,
    processes: bool = False,
) -> dict[str, Timing]:
    """Time at least `rounds` rounds, and more until `seconds` have elapsed.

    Each implementation is first called once, cold, and `check` receives those outputs by name. Then each is
    called `warmup` times. With `processes`, each call starts a process and needs no warm-up, so the first
    call is also the first round.
    """
    cold_seconds, outputs = {}, {}
    with timing_lock.acquire_machine() if processes else nullcontext():
        for name, call in implementations.items():
            cold_seconds[name], outputs[name] = _time_call(call, device)
    if check:
        check(outputs)
    del outputs
    was_idle = processes or not timing_lock.is_concurrent()
    timings = {
        name: Timing(cold if was_idle else None, [cold] if processes else [])
        for name, cold in cold_seconds.items()
    }

    with timing_lock.acquire_machine():
        repeats = dict.fromkeys(implementations, 1)
        for name, call in {} if processes else implementations.items():
            fastest = min([cold_seconds[name], *(_time_call(call, device)[0] for _ in range(warmup))])
            repeats[name] = math.ceil(SAMPLE_SECONDS / fastest)

        names, deadline = list(implementations), time.perf_counter() + seconds
        for round_index in range(int(processes), max(rounds, MAX_ROUNDS)):
            if round_index >= rounds and time.perf_counter() > deadline:
                break
            for name in reversed(names) if round_index % 2 else names:
                if repeats[name] > 1:
                    implementations[name]()  # restores the caches and thread pools for this implementation
                timings[name].samples.append(_time_call(implementations[name], device, repeats[name])[0])
    return timings


def create_agreement_check(tolerance: float, *, ignore: tuple[str, ...] = ("limit",)) -> Check:
    """Return a check that the relative L2 distance of each output from promea's is within `tolerance`."""

    def check_agreement(outputs: dict[str, Any]) -> None:
        for name in outputs.keys() - {"promea", *ignore}:
            pairs = zip(_to_tensors(outputs["promea"]), _to_tensors(outputs[name]), strict=True)
            for actual, expected in pairs:
                assert actual.shape == expected.shape, f"{name}: {expected.shape}, promea: {actual.shape}"
                distance = float((actual - expected).norm() / expected.norm().clamp_min(1e-30))
                assert distance <= tolerance, f"distance from {name} is {distance:.1e}, above {tolerance}"

    return check_agreement


def check_finite_losses(losses: dict[str, Any]) -> None:
    """The upper bound, "limit", returns no loss."""
    assert all(loss.isfinite() for name, loss in losses.items() if name != "limit"), losses


def _to_tensors(output: Any) -> list[torch.Tensor]:
    values = output if isinstance(output, tuple | list) else [output]
    return [torch.as_tensor(value).detach().float().cpu() for value in values]


def _time_call(call: Callable[[], Any], device: torch.device, repeats: int = 1) -> tuple[float, Any]:
    """Return the wall time per call between two synchronizations, with launch overhead, and the output."""
    _synchronize_device(device)
    start = time.perf_counter()
    for _ in range(repeats - 1):
        call()
    output = call()
    _synchronize_device(device)
    return (time.perf_counter() - start) / repeats, output


def _synchronize_device(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
