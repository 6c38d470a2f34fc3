"""The performance targets, and the report rows that compare a result file's measurements with them."""

import statistics
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from bench.results import Record

OPERATORS = ("recombine", "mix_recombine", "align")
# Cases with one baseline each, which the report shows in one row.
SINGLE_BASELINE_CASES = ("convolution", "method step", "default step")
RUNTIME_CASES = ("loaded model", "predict command")


class Target(NamedTuple):
    cpu: float | None
    cuda: float | None


# The minimum speedup of promea over a baseline. The GPU targets are for an H100.
MIN_RATIOS = {
    ("paper step", "plain"): Target(4, 8),
    ("paper step", "tuned"): Target(1.5, 2),
    ("paper step", "limit"): Target(0.85, None),
    ("training from files", "stock ERM"): Target(2, None),
    ("training from files", "limit"): Target(0.9, None),
    ("training", "stock ERM"): Target(2, None),
    ("default step", "bare backbone"): Target(0.9, None),
    ("loaded model", "best runtime"): Target(1.5, None),
    ("prediction", "tuned"): Target(None, 2),
    ("aligned inference", "limit"): Target(0.9, None),
    ("promea predict", "stock fp32"): Target(3, None),
    ("promea evaluate", "stock fp32"): Target(3, None),
}
MIN_DALI_RATIO = 2
MIN_TRANSFORMER_TRAINING_RATIO = 1.5
MIN_GPU_IMAGES_PER_SECOND = 40_000
MAX_HELP_SECONDS = 0.3
MAX_FIRST_PREDICTION_SECONDS = 2
MAX_MEMORY_GB = 4
# The factor by which the run time may exceed linear growth in the image count.
LINEARITY_TOLERANCE = 1.25


@dataclass(frozen=True)
class Row:
    work: str
    baseline: str
    measured: str
    target: str = ""
    met: bool = True
    ratios: tuple[float, ...] = ()
    min_ratio: float | None = None
    """The target as a ratio, for the plot."""
    misses: tuple[str, ...] = ()
    """The cases of an aggregated row that miss the target."""


def build_rows(content: Record) -> list[Row]:
    device = content["machine"]["device"]
    cases = {
        key: entry
        for key, entry in content.get("cases", {}).items()
        if content["runs"][entry["run"]].get("scale") != "smoke"
    }
    operators = {key: entry for key, entry in cases.items() if entry["case"] in OPERATORS}
    single_baseline = {key: entry for key, entry in cases.items() if entry["case"] in SINGLE_BASELINE_CASES}
    aggregated = operators | single_baseline
    other_rows = (
        row for key in cases if key not in aggregated for row in _build_case_rows(key, cases[key], device)
    )
    scale = _build_scale_rows(content.get("scale", {}))
    return [
        *_build_operator_rows(operators, device),
        *_build_single_baseline_rows(single_baseline),
        *other_rows,
        *scale,
    ]


def get_operator_targets(entry: Record, device: str) -> list[tuple[str, str, float]]:
    """Return (shape class, baseline, minimum ratio) for each target that applies to the case `entry`."""
    if device == "cuda":
        return [("every shape", "best FFT", 2), ("every shape", "limit", 0.4)]
    shape, ndim = entry["parameters"]["shape"], entry["parameters"]["ndim"]
    targets = [("every shape", "torch.fft", 1.0)]
    if all(map(_has_small_factors, shape[-ndim:])):
        if shape[0] == 1:
            targets.append(("one image", "best FFT", 1.5))
        elif ndim == 2 and max(shape[-2:]) > 256:
            targets.append(("above 256 px", "best FFT", 2))
        else:
            targets.append(("small factors", "best FFT", 3))
    return targets


def _has_small_factors(length: int) -> bool:
    return pow(2 * 3 * 5 * 7, length.bit_length(), length) == 0


def _build_operator_rows(cases: dict[str, Record], device: str) -> Iterator[Row]:
    groups: dict[tuple[str, str, float], dict[str, float]] = defaultdict(dict)
    for key, entry in cases.items():
        medians = {name: timing["median"] for name, timing in entry["seconds"].items()}
        fft_names = [name for name in medians if not name.startswith(("promea", "limit"))]
        baselines = {
            "best FFT": fft_names,
            "torch.fft": [name for name in fft_names if "torch" in name],
            "limit": medians.keys() & {"limit"},
        }
        for group in get_operator_targets(entry, device):
            if names := baselines[group[1]]:
                groups[group][key] = min(medians[name] for name in names) / medians["promea"]
    for (name, baseline, min_ratio), ratios in sorted(groups.items(), key=lambda item: -item[0][2]):
        values = sorted(ratios.values())
        misses = tuple(f"{key} ({ratio:.2f}x)" for key, ratio in ratios.items() if ratio < min_ratio)
        measured = f"{values[0]:.2f}x to {values[-1]:.2f}x, median {statistics.median(values):.2f}x"
        work = f"operators, {name} ({len(values)} cases)"
        yield Row(work, baseline, measured, f"{min_ratio:g}x", not misses, tuple(values), min_ratio, misses)


def _build_single_baseline_rows(cases: dict[str, Record]) -> Iterator[Row]:
    for key, entry in cases.items():
        _, baseline_row = _build_case_rows(key, entry, "cpu")
        yield baseline_row


def _build_case_rows(key: str, entry: Record, device: str) -> Iterator[Row]:
    case, timings, notes = entry["case"], entry["seconds"], entry.get("notes", {})
    promea_timing, runtime_names = timings["promea"], {}
    if case in RUNTIME_CASES:
        runtime_names = _select_best_runtimes(timings)
        timings = {title: timings[name] for title, name in runtime_names.items()}
    seconds = promea_timing["median"]
    speed = [f"{count / seconds:,.0f} {unit}/s" for unit, count in entry["work"].items() if count >= seconds]
    first_call = [f"first call {promea_timing['cold']:.3g} s"] if promea_timing["cold"] else []
    absolute_timing = ", ".join([*speed, f"{seconds:.3g} s a call", *first_call])
    if case == "promea --help":
        yield Row(key, "", absolute_timing, f"{MAX_HELP_SECONDS} s", seconds <= MAX_HELP_SECONDS)
        return
    if case == "first prediction":
        extra_seconds = seconds - timings["import torch"]["median"]
        max_seconds = MAX_FIRST_PREDICTION_SECONDS
        yield Row(
            key,
            "import torch",
            f"{extra_seconds:+.2f} s ({seconds:.2f} s in all)",
            f"+{max_seconds} s",
            extra_seconds <= max_seconds,
        )
        return
    if case == "aligned inference" and device == "cuda":
        is_met = entry["work"]["images"] / seconds >= MIN_GPU_IMAGES_PER_SECOND
        yield Row(key, "", absolute_timing, f"{MIN_GPU_IMAGES_PER_SECOND:,} images/s", is_met)
    else:
        yield Row(key, "", absolute_timing)

    for name, baseline_timing in timings.items():
        if name != "promea":
            ratio, min_ratio = baseline_timing["median"] / seconds, _get_min_ratio(entry, name, device)
            # `spread` is a full width, so the error is half of it.
            spread = (promea_timing["spread"] ** 2 + baseline_timing["spread"] ** 2) ** 0.5 / 2
            measured = f"{ratio:.2f}x " + (
                f"± {spread:.0%}" if promea_timing["rounds"] > 1 else "(one round)"
            )
            if runtime_name := runtime_names.get(name):
                measured += f" ({runtime_name})"
            yield Row(
                key,
                name,
                measured,
                f"{min_ratio:g}x" if min_ratio else "",
                ratio >= (min_ratio or 0),
                (ratio,),
                min_ratio,
            )
    if "best int8" in runtime_names:
        names = "promea", runtime_names["best int8"]
        yield Row(key, "float32's labels", "; ".join(f"{x} {notes['agreement'][x]:.0%}" for x in names))
    if peaks := notes.get("peak_gb"):
        measured = "; ".join(f"{name} {peak:.2f} GB" for name, peak in peaks.items())
        has_limit = case == "promea train" and device == "cpu"
        yield Row(
            key,
            "peak memory",
            measured,
            f"{MAX_MEMORY_GB} GB" * has_limit,
            not has_limit or peaks["promea"] <= MAX_MEMORY_GB,
        )
    if rebuilt := notes.get("remade"):
        measured = "; ".join(
            f"{rebuilt_count} of {total} {file_type}" for file_type, (rebuilt_count, total) in rebuilt.items()
        )
        # A run that compiled nothing does not demonstrate reuse.
        reused = rebuilt["compiled files"][1] > 0 and not any(
            rebuilt_count for rebuilt_count, _ in rebuilt.values()
        )
        yield Row(key, "made again", measured, "none", reused)


def _select_best_runtimes(timings: Record) -> dict[str, str]:
    """Return the name of the fastest baseline at its default precision, and of the fastest in int8."""
    best_names: dict[str, str] = {}
    for name in sorted(timings.keys() - {"promea"}, key=lambda name: timings[name]["median"]):
        best_names.setdefault("best int8" if "int8" in name else "best runtime", name)
    return dict(sorted(best_names.items(), reverse=True))


def _get_min_ratio(entry: Record, baseline: str, device: str) -> float | None:
    parameters = entry["parameters"]
    if parameters.get("compile") == "off":  # The targets are for the default settings.
        return None
    if (parameters.get("decoder"), parameters.get("format"), baseline) == ("dali", "JPEG", "DataLoader"):
        return MIN_DALI_RATIO
    if (entry["case"], baseline, parameters.get("images")) == ("loaded model", "best runtime", 1):
        return 1
    if (entry["case"], baseline, device) == ("training", "stock ERM", "cpu") and "resnet" not in parameters[
        "backbone"
    ]:
        return MIN_TRANSFORMER_TRAINING_RATIO
    return getattr(MIN_RATIOS.get((entry["case"], baseline), Target(None, None)), device)


def _build_scale_rows(entries: dict[str, Record]) -> Iterator[Row]:
    for key, entry in entries.items():
        images, seconds, peaks = entry["images"], entry["seconds"], entry["peak_gb"]
        measured = "; ".join(
            f"{count:,} images: {time:.3g} s, {peak:.2f} GB"
            for count, time, peak in zip(images, seconds, peaks, strict=True)
        )
        is_linear = seconds[-1] / seconds[0] <= LINEARITY_TOLERANCE * images[-1] / images[0]
        met = is_linear and max(peaks) <= entry["memory_gb"]
        yield Row(key, "", measured, f"time in proportion; {entry['memory_gb']:g} GB", met)
