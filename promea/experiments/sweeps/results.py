"""Read, write and compare run results. Imports no torch."""

import json
import statistics
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, Self

import msgspec

from promea.errors import PromeaError
from promea.formats.documents import read_document, write_document
from promea.formats.sweep import ResultRecord, ScoresRecord

RESULT_FILE = "result.json"
LOG_FILE = "log.txt"
# Only the submitting process creates it, so a worker that lacks it does not share the sweep's directory.
STATE_DIRECTORY = ".sweep"
PROMPT_SETTINGS = ("styles", "source_word", "clip", "clip_weights", "language_model", "prepared_styles")


class RunResult(ResultRecord, frozen=True):
    selected_mode: str | None = None
    """Set by `select_alignment`. It is not stored."""

    @property
    def fingerprints(self) -> dict[str, str]:
        return {name: domain.fingerprint for name, domain in self.data.domains.items()}

    @property
    def source_names(self) -> list[str]:
        return self.sources or [self.source]

    @property
    def target_names(self) -> list[str]:
        return [name for name in self.data.domains if name not in self.source_names]

    @property
    def mode(self) -> str:
        """The alignment mode whose scores are reported."""
        return self.selected_mode or self.default_mode

    @property
    def may_include_duplicates(self) -> bool:
        """Whether the target scores may count copies of training images."""
        return any(scores.excluded_duplicates is None for scores in self.modes.get(self.mode, {}).values())

    @property
    def provenance(self) -> dict[str, Any]:
        """What besides the settings must be equal to average two runs. A failed run omits unknown values."""
        values: dict[str, Any] = {"revision": self.revision}
        if self.error is None or self.precision is not None:
            values["precision"] = self.precision
        if self.error is None:
            values["duplicates"] = "included" if self.may_include_duplicates else "excluded"
        return values

    def has_same_provenance(self, other: Self, ignore: Collection[str] = ()) -> bool:
        values, other_values = self.provenance, other.provenance
        return all(other_values.get(key, values[key]) == values[key] for key in values if key not in ignore)

    def has_same_settings(self, other: Self, ignore: Collection[str] = ()) -> bool:
        """A setting that only one of the results has is ignored while it is at its default."""
        shared = (self.settings.keys() & other.settings.keys()).difference(ignore)
        changed = (self.changes.keys() | other.changes.keys()).difference(ignore)
        is_comparable = self.recipe == other.recipe and changed <= shared
        return is_comparable and all(self.settings[name] == other.settings[name] for name in shared)

    def has_same_training(self, other: Self) -> bool:
        """Whether `other` trains the same model. If `self.precision` is None, it matches any precision."""
        return (
            (self.method, self.source, self.seed) == (other.method, other.source, other.seed)
            and self.revision == other.revision
            and self.precision in (None, other.precision)
            and self.sources == other.sources
            and all(self.fingerprints[name] == other.fingerprints[name] for name in self.source_names)
            and self.has_same_settings(other)
        )

    def has_same_evaluation(self, other: Self) -> bool:
        return (self.fingerprints, self.target_images) == (other.fingerprints, other.target_images)

    def select_alignment(self, mode: str | None) -> Self:
        """Return a copy that reports `mode`, or its default mode if the model does not have `mode`."""
        return msgspec.structs.replace(self, selected_mode=mode if mode in self.modes else None)

    def count_excluded_duplicates(self) -> int | None:
        """Return the total over the target domains, or None if duplicates were not excluded."""
        total = sum(scores.excluded_duplicates or 0 for scores in self.get_target_scores().values())
        return None if self.may_include_duplicates else total

    def get_target_scores(self, mode: str | None = None) -> dict[str, ScoresRecord]:
        domains = self.modes[mode or self.mode]
        return {name: scores for name, scores in domains.items() if name not in self.source_names}

    def get_source_scores(self, mode: str | None = None) -> list[ScoresRecord]:
        return [scores for name, scores in self.modes[mode or self.mode].items() if name in self.source_names]

    def get_validation_accuracy(self) -> float | None:
        """Return the saved checkpoint's accuracy on the sources' validation split."""
        if not (training := self.training):
            return None
        return next(point.accuracy for point in training.validation if point.step == training.selected_step)

    def compute_target_mean(self, mode: str | None = None) -> float:
        return statistics.fmean(scores.accuracy for scores in self.get_target_scores(mode).values())

    def write_file(self, directory: Path) -> None:
        fields = {name: getattr(self, name) for name in ResultRecord.__struct_fields__}
        write_document(ResultRecord(**fields), directory / RESULT_FILE)


def read_result(directory: Path) -> RunResult | None:
    if not (path := directory / RESULT_FILE).exists():
        return None
    advice = "Move it away, and a sweep recreates it."
    try:
        result = RunResult(**msgspec.structs.asdict(read_document(ResultRecord, path)))
    except PromeaError as error:  # the error for a newer format has no cause, and has its own advice
        raise PromeaError(f"{error}. {advice}" if error.__cause__ else error) from error
    has_scores = result.mode in result.modes and result.get_target_scores()
    has_sources = result.data.domains.keys() >= {*result.source_names}
    if not has_sources or not (has_scores or result.error is not None):
        raise PromeaError(f"{str(path)!r} is corrupt: it lacks its source or its target scores. {advice}")
    return result


def read_results(sweep_directory: Path) -> dict[Path, RunResult]:
    """Return the result of each run directory, including failed runs."""
    directories = [path.parent for path in sorted(sweep_directory.glob(f"*/{RESULT_FILE}"))]
    return {directory: result for directory in directories if (result := read_result(directory))}


def format_changes(changes: Mapping[str, Any], prefix: str = "") -> str:
    """Return a text such as `image_size=64 alpha=0.1`, after `prefix` and a space."""
    pairs = (f"{name.removeprefix('options.')}={_format_value(value)}" for name, value in changes.items())
    return " ".join([prefix, *pairs]).strip()


def _format_value(value: Any) -> str:
    if isinstance(value, list):
        return ",".join(map(_format_value, value))
    if isinstance(value, float):
        return f"{value:.10g}"
    return value if isinstance(value, str) else json.dumps(value)
