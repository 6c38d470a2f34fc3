"""Means with their spread, and the t interval of a mean."""

import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass

CONFIDENCE_LEVEL = 0.95
MISSING_CELL = "-"


@dataclass(frozen=True)
class SampleStatistics:
    values: tuple[float, ...]

    @classmethod
    def from_values(cls, values: Iterable[float]) -> "SampleStatistics":
        return cls(tuple(values))

    @property
    def mean(self) -> float | None:
        return statistics.fmean(self.values) if self.values else None

    @property
    def std(self) -> float | None:
        """The sample standard deviation."""
        return statistics.stdev(self.values) if len(self.values) > 1 else None

    @property
    def confidence_interval(self) -> tuple[float, float] | None:
        if self.mean is None or self.std is None:
            return None
        from scipy.special import stdtrit

        count = len(self.values)
        reach = float(stdtrit(count - 1, (1 + CONFIDENCE_LEVEL) / 2)) * self.std / math.sqrt(count)
        return self.mean - reach, self.mean + reach

    def format_mean(self, form: str = ".1f") -> str:
        return MISSING_CELL if self.mean is None else format(self.mean, form)

    def format_with_std(self) -> str:
        return self.format_mean() + ("" if self.std is None else f" ± {self.std:.1f}")

    def format_with_interval(self) -> str:
        bounds = self.confidence_interval
        return self.format_mean("+z.1f") + (f" [{bounds[0]:+z.1f}, {bounds[1]:+z.1f}]" if bounds else "")
