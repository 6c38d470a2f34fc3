"""Compare two result files. Exits with 1 if promea's time or memory has increased by more than the noise."""

import argparse
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from bench import results
from bench.results import Record


class Change(NamedTuple):
    label: str
    increase: float
    """0.2 is 20% more time or memory."""
    noise: float


def compute_changes(old: Record, new: Record, tolerance: float) -> Iterator[Change]:
    """Each time is divided by that of the fastest baseline in the same run, which cancels machine load."""
    for key in sorted(old.keys() & new.keys()):
        before, after = old[key]["seconds"], new[key]["seconds"]
        baselines = [name for name in before if name in after and not name.startswith(("promea", "limit"))]
        increase = after["promea"]["median"] / before["promea"]["median"]
        names = ["promea"]
        if baselines:
            names.append(min(baselines, key=lambda name: before[name]["median"]))
            increase /= after[names[1]]["median"] / before[names[1]]["median"]
        else:
            increase *= _get_work(old[key]) / _get_work(new[key])
        spread = sum(record[name]["spread"] ** 2 for record in (before, after) for name in names) ** 0.5
        yield Change(" against ".join([key, *names[1:]]), increase - 1, max(spread, tolerance))

        peaks = [record[key].get("notes", {}).get("peak_gb", {}).get("promea") for record in (old, new)]
        if all(peaks):
            yield Change(f"{key} peak memory", peaks[1] / peaks[0] - 1, 2 * tolerance)


def _get_work(entry: Record) -> float:
    return next(iter(entry["work"].values()), 1)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.compare", description=__doc__)
    parser.add_argument("old", type=Path)
    parser.add_argument("new", type=Path)
    parser.add_argument(
        "--tolerance", type=float, default=0.05, help="noise assumed where the spread is smaller"
    )
    options = parser.parse_args(arguments)
    files = results.read_results(options.old), results.read_results(options.new)
    if len(machines := {file["machine"]["name"] for file in files}) > 1:
        parser.error(f"the files are from different machines: {' and '.join(sorted(machines))}")
    old, new = (file.get("cases", {}) for file in files)
    changes = list(compute_changes(old, new, options.tolerance))
    if not changes:
        parser.error("the files have no case in common")

    for label, increase, noise in sorted(changes, key=lambda change: -change.increase):
        if abs(increase) > noise:
            print(f"{'WORSE ' if increase > 0 else 'better'} {increase:+6.0%} (noise {noise:.0%})  {label}")
    for key in sorted(old.keys() - new.keys()):
        print(f"not in {options.new.name}: {key}")
    regressions = sum(change.increase > change.noise for change in changes)
    print(f"{regressions} of {len(changes)} measurements are worse by more than their noise")
    return int(regressions > 0)


if __name__ == "__main__":
    sys.exit(main())
