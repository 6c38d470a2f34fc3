"""The studies that are drawn as curves: sensitivity to a setting, and stability during training."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace

from promea.experiments.reports import columns
from promea.experiments.reports.comparisons import Comparison
from promea.experiments.reports.document import Column, LinePlot, Section, Series
from promea.experiments.reports.rows import Row, list_sources
from promea.experiments.reports.sample_statistics import SampleStatistics
from promea.experiments.reports.study_tables import (
    COMMON_RUNS_NOTE,
    group_and_label_rows,
    restrict_to_common_runs,
)
from promea.experiments.sweeps.results import RunResult

MIN_SENSITIVITY_VALUES = 3
TARGET_AXIS_LABEL = "Target accuracy (%)"


def tabulate_sensitivity(comparison: Comparison) -> Iterator[Section]:
    rows, texts, figures = [], [], {}
    finished_rows = [row for row in comparison.trained_rows if row.finished_runs]
    for setting in dict.fromkeys(name for row in comparison.trained_rows for name in row.changes):
        name = setting.removeprefix("options.")
        candidates = [row for row in finished_rows if _get_number(row, setting) is not None]
        for label, group in group_and_label_rows(comparison, candidates, [setting], with_method=True):
            by_value = {_get_number(row, setting) or 0: row for row in reversed(group)}
            if len(by_value) < MIN_SENSITIVITY_VALUES:
                continue
            figures[f"{label} {name}"] = _plot_sensitivity(comparison, name, by_value)
            for value, row in restrict_to_common_runs(dict(sorted(by_value.items()))).items():
                rows.append(replace(row, label=label))
                texts.append((name, f"{value:.4g}" if setting in row.changes else f"{value:.4g} (default)"))
    if rows:
        method, alignment = columns.create_method_columns(comparison, rows)
        table = [replace(method, citations=()), alignment]
        table += map(columns.create_text_column, ["Setting", "Value"], zip(*texts, strict=True))
        table += columns.create_accuracy_columns(comparison, rows, list_sources(rows), is_ranked=False)
        alignments = columns.format_alignments(comparison, rows)
        caption = columns.format_caption(comparison, rows, "Accuracy (%) with one setting varied", alignments)
        notes = [
            f"{COMMON_RUNS_NOTE} These are target scores: a value that is chosen by them is an oracle's."
        ]
        # The terminal shows a grid by its source validation alone.
        is_grid = all(row.grid_axes for row in rows)
        yield Section("sensitivity", "Sensitivity", table, caption, notes, figures, files_only=is_grid)


def _plot_sensitivity(comparison: Comparison, name: str, by_value: dict[float, Row]) -> LinePlot:
    default_row = min(by_value.values(), key=lambda row: len(row.changes))
    baseline = comparison.find_baseline(default_row)
    rows, series = restrict_to_common_runs(dict(sorted(by_value.items()))), []
    for source in list_sources(rows.values()):
        samples = [row.average_over_sources([source]) for row in rows.values()]
        baseline_mean = baseline.average_over_sources([source]).mean if baseline else None
        series.append(
            Series(columns.format_fold_label(comparison, source), list(rows), samples, baseline_mean)
        )
    return LinePlot(name, TARGET_AXIS_LABEL, series, comparison.format_name(comparison.options.baseline))


def tabulate_stability(comparison: Comparison) -> Iterator[Section]:
    rows = [
        replace(row, runs={key: run for key, run in row.runs.items() if run.target_curve})
        for row in comparison.selected_rows
    ]
    entries, figures = [], {}
    for source in list_sources(rows):
        source_entries = [(row, source, runs) for row in rows if (runs := row.get_complete_runs([source]))]
        entries += source_entries
        unit = _choose_progress_unit([run for _, _, runs in source_entries for run in runs])
        for kind, y_label in (("target", TARGET_AXIS_LABEL), ("validation", "Source validation (%)")):
            series = [
                _aggregate_curves(comparison.format_label(row), runs, unit, kind == "target")
                for row, _, runs in source_entries
            ]
            figures[f"{comparison.fold_names[source]} {kind}"] = LinePlot(unit.capitalize(), y_label, series)
    if not entries:
        return
    curves = [run.target_curve for row in rows for run in row.runs.values() if run.target_curve]
    caption = (
        f"Target accuracy (%) during training, on at most {max(curve.images_a_domain for curve in curves)} "
        "images per domain. Swing is its standard deviation over the second half of the validations. The "
        "curves select nothing: Best is an oracle's score."
    )
    folds = (comparison.format_name(comparison.fold_names[source]) for _, source, _ in entries)
    cells = zip(*(_format_stability_cells(runs) for _, _, runs in entries), strict=True)
    table = [
        columns.create_text_column("Method", (comparison.format_label(row) for row, _, _ in entries)),
        columns.create_text_column("Alignment", (runs[0].default_mode for _, _, runs in entries)),
        columns.create_text_column(columns.get_fold_header(comparison), folds),
        *map(Column, ["Last", "Best", "Swing"], cells),
        Column("Seeds", [str(len(runs)) for _, _, runs in entries], in_paper=False),
    ]
    notes = [f"{caption} They exist only in each model's default alignment mode."]
    yield Section("stability", "Stability", table, caption, notes, figures)


def _format_stability_cells(runs: Sequence[RunResult]) -> list[str]:
    curves = [list(_get_curve(run, "views", is_target=True).values()) for run in runs]
    second_halves = [curve[len(curve) // 2 :] for curve in curves]
    stds = SampleStatistics(statistics.stdev(half) for half in second_halves if len(half) > 1)
    last, best = SampleStatistics(curve[-1] for curve in curves), SampleStatistics(map(max, curves))
    return [last.format_with_std(), best.format_with_std(), stds.format_mean()]


def _get_number(row: Row, name: str) -> float | None:
    """Return the setting's value if it is numeric. An option that is None takes the recipe's value."""
    settings = row.representative.settings
    if (value := settings.get(name)) is None and name in settings:
        value = settings.get(name.replace("options.", "recipe."))
    return value if type(value) in (int, float) else None


def _choose_progress_unit(runs: Sequence[RunResult]) -> str:
    """Return the unit in which the recipe gives every method the same training length."""
    if not all(run.settings.get("recipe.epochs") for run in runs):
        return "views"
    return "steps" if any(run.settings["steps"] for run in runs) else "epochs"


def _get_curve(run: RunResult, unit: str, is_target: bool) -> dict[float, float]:
    """Return the mean target accuracy or the source validation accuracy, by progress in `unit`."""
    assert run.training and run.target_curve
    points = [(point.step, point.views, point.accuracy) for point in run.training.validation]
    if is_target:
        curve = run.target_curve.points
        points = [(point.step, point.views, statistics.fmean(point.accuracy.values())) for point in curve]
    if unit == "epochs":
        return {run.settings["recipe.epochs"] * step / run.training.steps: y for step, _, y in points}
    return {step if unit == "steps" else views: y for step, views, y in points}


def _aggregate_curves(label: str, runs: Sequence[RunResult], unit: str, is_target: bool) -> Series:
    curves = [_get_curve(run, unit, is_target) for run in runs]
    xs = sorted({x for curve in curves for x in curve})
    return Series(label, xs, [SampleStatistics(curve[x] for curve in curves if x in curve) for x in xs])
