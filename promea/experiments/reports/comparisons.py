"""Group results into comparisons, whose rows may be compared."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from promea.experiments.reports.method_names import APPROXIMATION_MARK, PUBLISHED_NAMES
from promea.experiments.reports.rows import PER_SOURCE_SETTINGS, Row, create_labels
from promea.experiments.reports.selection import select_grid_points
from promea.experiments.sweeps.results import PROMPT_SETTINGS, RunResult
from promea.experiments.sweeps.studies import BASELINE_METHOD, ZERO_SHOT_METHOD
from promea.methods.registry import METHODS, format_method_label, is_approximation
from promea.utils.storage import hash_json

METHOD_ORDER = [*METHODS, "", ZERO_SHOT_METHOD]
"""Custom methods sort at the index of the empty string."""

Protocol = Literal["single-source", "leave-one-domain-out", "multi-source"]


@dataclass(frozen=True)
class ReportOptions:
    baseline: str = BASELINE_METHOD
    is_oracle: bool = False
    """Select grid points on the targets."""
    names: Mapping[str, str] = field(default_factory=dict)
    """Display names for a paper, by the name of a row, method, domain or dataset."""
    for_paper: bool = False


@dataclass
class Comparison:
    """Rows of one recipe and protocol that were scored on the same images."""

    rows: list[Row]
    options: ReportOptions = field(default_factory=ReportOptions)

    @cached_property
    def selected_rows(self) -> list[Row]:
        """`rows`, with one row for each grid."""
        return select_grid_points(self.rows, list(self.shared_changes), self.options.is_oracle)

    @property
    def protocol(self) -> Protocol:
        return get_protocol(self.representative)

    @cached_property
    def fold_names(self) -> dict[str, str]:
        """By source, the domain that names its column: the source, or the domain that it leaves out."""
        runs = [run for row in self.trained_rows or self.rows for run in row.runs.values()]
        if self.protocol == "leave-one-domain-out":
            return {run.source: run.target_names[0] for run in runs}
        return {run.source: run.source for run in runs}

    @property
    def sources(self) -> list[str]:
        return sorted(self.fold_names, key=self.fold_names.__getitem__)

    @property
    def representative(self) -> RunResult:
        return self.rows[0].representative

    @property
    def trained_rows(self) -> list[Row]:
        return [row for row in self.rows if row.is_trained]

    @property
    def shared_changes(self) -> dict[str, Any]:
        first, *others = [row.changes for row in self.trained_rows] or [{}]
        return {key: first[key] for key in first if all(other.get(key) == first[key] for other in others)}

    def find_baseline(self, row: Row, method: str | None = None) -> Row | None:
        """Return the row of `method` with the settings of `row`, apart from those that only one reads.

        `method` defaults to the report's baseline. A selected row is compared with a selected row.
        """
        run, method = row.representative, method or self.options.baseline
        is_selected = any(row is other for other in self.selected_rows)
        ignored_provenance = () if row.method == method else ["revision"]  # it is counted per method
        for candidate in self.selected_rows if is_selected else [*self.rows, *self.selected_rows]:
            if candidate.method != method:
                continue
            other = candidate.representative
            options = [name for name in run.settings | other.settings if name.startswith("options.")]
            ignored = (*PER_SOURCE_SETTINGS, *PROMPT_SETTINGS, *options, *row.selected, *candidate.selected)
            is_match = other.has_same_settings(run, ignored) and other.has_same_provenance(
                run, ignored_provenance
            )
            if is_match or not (row.is_trained and candidate.is_trained):
                return candidate
        return None

    def format_name(self, name: str) -> str:
        """Return the display name of a method, domain or dataset."""
        if not self.options.for_paper:
            return name
        is_domain = name in self.representative.data.domains and name.islower()
        default = name.replace("_", " ").capitalize() if is_domain else PUBLISHED_NAMES.get(name, name)
        return self.options.names.get(name, default)

    def format_label(self, row: Row) -> str:
        """Return the display name of `row`."""
        label, recipe = row.label, row.representative.recipe
        if not self.options.for_paper:
            return label
        mark = APPROXIMATION_MARK * is_approximation(row.method, recipe)
        settings, oracle, _ = label.removeprefix(format_method_label(row.method, recipe)).partition(
            " (oracle)"
        )
        if settings and (name := self.options.names.get(row.method + settings)):
            return name + mark + oracle
        return self.format_name(row.method) + mark + (settings and f" ({settings.strip()})") + oracle


def get_protocol(result: RunResult) -> Protocol:
    if not result.sources:
        return "single-source"
    return "leave-one-domain-out" if len(result.target_names) == 1 else "multi-source"


def build_comparisons(results: Iterable[RunResult], options: ReportOptions | None = None) -> list[Comparison]:
    groups: dict[tuple[str, str], list[RunResult]] = defaultdict(list)
    for result in sorted(results, key=_get_sort_key):
        images_hash = hash_json([result.fingerprints, result.target_images, get_protocol(result)])
        groups[images_hash, result.recipe].append(result)
    # Zero-shot CLIP has no recipe, and is added to every comparison on its images.
    hashes_with_recipe = {images_hash for images_hash, recipe in groups if recipe}
    comparisons = [
        Comparison(
            _build_rows(members + (groups.get((images_hash, ""), []) if recipe else [])),
            options or ReportOptions(),
        )
        for (images_hash, recipe), members in groups.items()
        if recipe or images_hash not in hashes_with_recipe
    ]
    return sorted(comparisons, key=lambda x: (x.representative.target_images is not None, -len(x.rows)))


def _build_rows(results: Iterable[RunResult]) -> list[Row]:
    rows: list[Row] = []
    # Finished runs come first: their provenance is complete, and they take precedence over a failed copy.
    for result in sorted(results, key=lambda result: result.error is not None):
        # The results are sorted, so the last row is the most likely match.
        row = next((row for row in reversed(rows) if row.matches_result(result)), None)
        if row is None:
            rows.append(row := Row(result))
        row.runs.setdefault((result.source, result.seed), result)
    rows.sort(key=lambda row: _get_sort_key(row.representative))
    for row, label in zip(rows, create_labels(rows, Comparison(rows).shared_changes), strict=True):
        row.label = label
    return rows


def _get_sort_key(result: RunResult) -> tuple[Any, ...]:
    index = METHOD_ORDER.index(result.method if result.method in METHOD_ORDER else "")
    # Numbers sort by value, and other types by their text.
    changes = [
        (key, (value, "") if isinstance(value, int | float) else (0, str(value)))
        for key, value in result.changes.items()
    ]
    newest_first = result.may_include_duplicates, -result.revision
    return index, result.method, len(changes), changes, newest_first, result.source, result.seed
