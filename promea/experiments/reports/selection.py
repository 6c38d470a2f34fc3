"""Reduce each method's grid to one row, by selecting a grid point for each source and seed."""

from collections.abc import Sequence
from dataclasses import replace

from promea.experiments.reports.rows import Row, create_labels, group_rows
from promea.experiments.sweeps.results import RunResult

# It records which settings were given, so it differs between a grid's points.
DERIVED_SETTINGS = ("recipe.explicit_defaults",)


def select_grid_points(rows: Sequence[Row], shared: Sequence[str], is_oracle: bool) -> list[Row]:
    """Return `rows`, with one merged row in the place of each grid.

    No selection is shared between sources, because one run's source is another's target.
    """
    merged: dict[int, Row | None] = {}
    for method in dict.fromkeys(row.method for row in rows):
        points = [row for row in rows if row.method == method and row.grid_axes]
        axes = sorted({name for row in points for name in row.grid_axes})
        for group in (group for group in group_rows(points, [*axes, *DERIVED_SETTINGS]) if len(group) > 1):
            merged |= dict.fromkeys(map(id, group))
            merged[id(group[0])] = _merge_rows(group, axes, is_oracle)
    selected = [result for row in rows if (result := merged.get(id(row), row))]
    labels = create_labels(selected, shared)
    return [
        replace(row, label=f"{label} (oracle)" if is_oracle and row.candidates else label)
        for row, label in zip(selected, labels, strict=True)
    ]


def _merge_rows(candidates: Sequence[Row], axes: Sequence[str], is_oracle: bool) -> Row:
    def get_score(run: RunResult) -> float:
        if run.error is not None:
            return -1.0
        return run.compute_target_mean() if is_oracle else run.get_validation_accuracy() or 0.0

    # `max` keeps the first of equal scores, and rows are sorted by their number of changes.
    keys = dict.fromkeys(key for row in candidates for key in row.runs)
    runs = {key: max((row.runs[key] for row in candidates if key in row.runs), key=get_score) for key in keys}
    return Row(candidates[0].representative, runs, selected=(*axes, *DERIVED_SETTINGS), candidates=candidates)
