"""A row of a report: the runs of one method and one set of settings, which may be averaged."""

import statistics
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from promea.experiments.reports.sample_statistics import MISSING_CELL, SampleStatistics
from promea.experiments.sweeps.results import RunResult, format_changes
from promea.experiments.sweeps.studies import ZERO_SHOT_METHOD
from promea.methods.registry import format_method_label

# The same command resolves these differently for each source.
PER_SOURCE_SETTINGS = ("recipe.views", "prepared_styles")
# A model has collapsed if its balanced accuracy is below this fraction of the range from chance to 100%.
COLLAPSE_THRESHOLD = 0.1


@dataclass
class Row:
    """One method with one set of settings. `runs` has at most one result per source and seed."""

    representative: RunResult
    runs: dict[tuple[str, int], RunResult] = field(default_factory=dict)
    label: str = ""
    selected: Collection[str] = ()
    """The settings that were selected for each run, from the rows in `candidates`."""
    candidates: Sequence["Row"] = ()

    @property
    def method(self) -> str:
        return self.representative.method

    @property
    def changes(self) -> dict[str, Any]:
        return {name: x for name, x in self.representative.changes.items() if name not in self.selected}

    @property
    def grid_axes(self) -> set[str]:
        return {name for run in self.runs.values() for name in run.grid}

    @property
    def options(self) -> dict[str, Any]:
        """The entries of `changes` that are method options, without their prefix."""
        names = (name for name in self.changes if name.startswith("options."))
        return {name.removeprefix("options."): self.changes[name] for name in names}

    @property
    def is_trained(self) -> bool:
        return self.method != ZERO_SHOT_METHOD

    @property
    def finished_runs(self) -> dict[tuple[str, int], RunResult]:
        return {key: run for key, run in self.runs.items() if run.error is None}

    @property
    def alignment(self) -> str:
        """The modes of the row's scores. A method's default mode may depend on the source."""
        return ", ".join(sorted({run.mode for run in self.finished_runs.values()})) or MISSING_CELL

    def matches_result(self, result: RunResult, ignore: Collection[str] = ()) -> bool:
        """Whether `result` has this row's method, provenance and settings, other than those in `ignore`."""
        same_source = next((run for run in self.runs.values() if run.source == result.source), None)
        ignore = ignore if same_source else (*PER_SOURCE_SETTINGS, *ignore)
        return (
            result.method == self.method
            and result.changes.get("prepared_styles") == self.changes.get("prepared_styles")
            and result.has_same_settings(same_source or self.representative, ignore)
            and result.has_same_provenance(self.representative)
        )

    def select_alignment(self, mode: str) -> "Row":
        return replace(self, runs={key: run.select_alignment(mode) for key, run in self.runs.items()})

    def get_complete_seeds(self, sources: Sequence[str]) -> list[int]:
        """Return the seeds that have finished on all of `sources`."""
        finished = self.finished_runs
        seeds = sorted({seed for _, seed in finished})
        return [seed for seed in seeds if all((source, seed) in finished for source in sources)]

    def get_complete_runs(self, sources: Sequence[str]) -> list[RunResult]:
        return [self.runs[source, seed] for seed in self.get_complete_seeds(sources) for source in sources]

    def average_over_sources(self, sources: Sequence[str]) -> SampleStatistics:
        """Return one value per complete seed: its target accuracy, averaged over `sources`."""
        return SampleStatistics(
            statistics.fmean(self.runs[source, seed].compute_target_mean() for source in sources)
            for seed in self.get_complete_seeds(sources)
        )

    def compute_gain(self, baseline: "Row | None") -> SampleStatistics:
        """Return one value per source and seed that both rows have, or per run if one is untrained."""
        if baseline is None or baseline is self:
            return SampleStatistics()
        runs = self.finished_runs
        means: dict[tuple[str, int], float | None]
        if self.is_trained and baseline.is_trained:
            means = {key: run.compute_target_mean() for key, run in baseline.finished_runs.items()}
        else:
            means = {key: baseline.average_over_sources([run.source]).mean for key, run in runs.items()}
        pairs = ((run.compute_target_mean(), means.get(key)) for key, run in runs.items())
        return SampleStatistics(mean - other for mean, other in pairs if other is not None)


def group_rows(rows: Sequence[Row], varied: Collection[str]) -> list[list[Row]]:
    """Group the rows that differ only in the settings `varied`, and so not in their code or input files."""
    groups: list[list[Row]] = []
    for row in rows:
        for group in groups:
            if all(member.matches_result(run, varied) for member in group for run in row.runs.values()):
                group.append(row)
                break
        else:
            groups.append([row])
    return groups


def list_sources(rows: Iterable[Row]) -> list[str]:
    return sorted({source for row in rows for source, _ in row.runs})


def detect_collapse(result: RunResult) -> str | None:
    """Return the reason if a finished run has collapsed. Only its scores on the source are used."""
    scores = result.get_source_scores(result.default_mode)
    if not result.training or not scores:
        return None
    class_mean = statistics.fmean(domain.class_mean for domain in scores)
    chance = 100 / len(result.data.classes)
    if class_mean < chance + COLLAPSE_THRESHOLD * (100 - chance):
        return f"its class mean on the source is {class_mean:.1f}%, and chance is {chance:.1f}%"
    curve = {point.step: point.accuracy for point in result.training.validation}
    best, selected = max(curve.values()), curve[result.training.selected_step]
    return f"its source validation fell from {best:.1f}% to {selected:.1f}%" if selected < best / 2 else None


def create_labels(
    rows: Sequence[Row], shared: Collection[str], varied: Collection[str] = (), with_method: bool = True
) -> list[str]:
    """Label each row with its changes outside `shared` and `varied`, and with any other difference."""
    names = []
    for row in rows:
        omitted = {*shared, *varied} if row.is_trained else set()
        method = format_method_label(row.method, row.representative.recipe) if with_method else ""
        changes = {key: value for key, value in row.changes.items() if key not in omitted}
        names.append(format_changes(changes, method))
    has_mixed_precisions = len({row.representative.precision for row in rows if row.is_trained} - {None}) > 1
    labels = []
    for row, name in zip(rows, names, strict=True):
        same_name = [other for other, other_name in zip(rows, names, strict=True) if other_name == name]
        omitted = {*varied, *row.selected}
        differences = {key: value for key, value in _find_differences(row, same_name) if key not in omitted}
        versions = _find_differences(row, [other for other in rows if other.method == row.method])
        differences |= {key: value for key, value in versions if key in ("revision", "method_file")}
        if has_mixed_precisions and row.representative.precision:
            differences["precision"] = row.representative.precision
        labels.append(format_changes(differences, name))
    return labels


def _find_differences(row: Row, others: Sequence[Row]) -> Iterator[tuple[str, Any]]:
    """Yield the provenance, the file hashes and the defaults in which `row` differs from any of `others`."""
    other_values = [other.representative.settings | other.representative.provenance for other in others]
    for name, value in (row.representative.settings | row.representative.provenance).items():
        if any(values.get(name, value) != value for values in other_values):
            yield name, value[:15] if str(value).startswith("sha256:") else value
