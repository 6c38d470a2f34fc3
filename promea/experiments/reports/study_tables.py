"""The ablation tables of the predefined studies. Each appears when a comparison has the runs for it."""

import statistics
import typing
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from promea.config.settings import Alignment
from promea.experiments.reports import columns
from promea.experiments.reports.comparisons import Comparison
from promea.experiments.reports.document import Column, DotPlot, Section
from promea.experiments.reports.rows import Row, create_labels, group_rows, list_sources
from promea.experiments.reports.sample_statistics import SampleStatistics
from promea.experiments.reports.tables import GAIN_NOTE
from promea.experiments.sweeps import studies
from promea.experiments.sweeps.studies import BASELINE_METHOD, PLUS_METHOD, MethodVariant

COMMON_RUNS_NOTE = "Rows are cut down to the sources and seeds that all of them have."
SOURCE_NOTE = "Held-out is the accuracy on the sources' own held-out images."


def tabulate_loss_ablation(comparison: Comparison) -> Iterator[Section]:
    baseline_name = f"none ({comparison.format_name(BASELINE_METHOD)})"
    for label, rows in _group_study_rows(comparison, studies.LOSS_ABLATION):
        if not any(len(studies.LOSS_ABLATION[name].options) > 1 for name in rows):
            continue
        baseline = comparison.find_baseline(next(iter(rows.values())), BASELINE_METHOD)
        rows = restrict_to_common_runs(({baseline_name: baseline} if baseline else {}) | rows)
        gains = {name: row.compute_gain(rows.get(baseline_name)) for name, row in rows.items()}
        members, gain_title = list(rows.values()), f"Gain over {comparison.format_name(BASELINE_METHOD)}"
        table = [
            columns.create_text_column("Added terms", rows),
            columns.create_alignment_column(members),
            *columns.create_accuracy_columns(comparison, members, list_sources(members)),
            columns.create_gain_column(gain_title, gains.values()),
        ]
        figures = {"gain": DotPlot(f"{gain_title} (points)", [*gains.items()][1:])} if baseline else {}
        sentences = columns.format_alignments(comparison, members), columns.GAIN_CAPTION * bool(baseline)
        subject, title = f"Accuracy (%) of each loss term {label}".strip(), f"Loss ablation {label}".strip()
        caption = columns.format_caption(comparison, members, subject, *sentences)
        yield Section(title, title, table, caption, [COMMON_RUNS_NOTE, GAIN_NOTE], figures)


def tabulate_ingredients(comparison: Comparison) -> Iterator[Section]:
    method = comparison.format_name(PLUS_METHOD)
    for label, rows in _group_study_rows(comparison, studies.INGREDIENTS):
        if PLUS_METHOD not in rows or len(rows) == 1:
            continue
        if baseline := comparison.find_baseline(rows[PLUS_METHOD], BASELINE_METHOD):
            rows[BASELINE_METHOD] = baseline
        rows = restrict_to_common_runs({name: row.select_alignment("off") for name, row in rows.items()})
        gains = {comparison.format_name(name): x.compute_gain(rows[PLUS_METHOD]) for name, x in rows.items()}
        members, sources = list(rows.values()), list_sources(rows.values())
        table = [
            columns.create_text_column("Variant", gains),
            *columns.create_accuracy_columns(comparison, members, sources),
            columns.create_gain_column(f"Change from {method}", gains.values()),
            _create_held_out_column(members, sources),
        ]
        subject = f"Accuracy (%) of {method} without each ingredient {label}".strip()
        caption = columns.format_caption(comparison, members, subject, "Alignment is off.", SOURCE_NOTE)
        notes = [f"{COMMON_RUNS_NOTE} Alignment is off, since some have no styles.", SOURCE_NOTE]
        figures = {"change": DotPlot(f"Change from {method} (points)", [*gains.items()][1:])}
        title = f"Ingredients of {PLUS_METHOD} {label}".strip()
        yield Section(f"ingredients {label}".strip(), title, table, caption, notes, figures)


def tabulate_alignment(comparison: Comparison) -> Iterator[Section]:
    rows = [
        x for x in comparison.selected_rows if any(len(run.modes) > 1 for run in x.finished_runs.values())
    ]
    # A variant of a method is shown only if the method has no row with fewer changes.
    min_change_counts = {row.method: len(row.changes) for row in reversed(rows)}
    members, modes, gains, samples = [], [], [], []
    for row in (row for row in rows if len(row.changes) == min_change_counts[row.method]):
        runs = list(row.finished_runs.values())
        for mode in (mode for mode in typing.get_args(Alignment) if all(mode in run.modes for run in runs)):
            members.append(row.select_alignment(mode))
            modes.append(f"{mode} (default)" if mode == runs[0].default_mode else mode)
            gains.append(members[-1].compute_gain(row.select_alignment("off") if mode != "off" else None))
            samples += [(f"{comparison.format_label(row)}, {mode}", gains[-1])] if mode != "off" else []
    if members:
        sources = list_sources(members)
        table = [
            columns.create_text_column("Method", map(comparison.format_label, members)),
            columns.create_text_column("Alignment", modes),
            *columns.create_accuracy_columns(comparison, members, sources),
            columns.create_gain_column("Gain over off", gains),
            _create_held_out_column(members, sources),
        ]
        subject = "Accuracy (%) of the same models in each alignment mode"
        caption = columns.format_caption(comparison, members, subject, columns.GAIN_CAPTION, SOURCE_NOTE)
        figures = {"gain": DotPlot("Gain over alignment off (points)", samples)}
        notes = [f"The same models in each mode. {SOURCE_NOTE}"]
        yield Section("alignment", "Alignment", table, caption, notes, figures)


def _create_held_out_column(rows: Sequence[Row], sources: Sequence[str]) -> Column:
    cells = []
    for row in rows:
        runs = filter(None, (run.get_source_scores() for run in row.get_complete_runs(sources)))
        means = (statistics.fmean(scores.accuracy for scores in domains) for domains in runs)
        cells.append(SampleStatistics(means).format_mean())
    return Column("Held-out", cells)


def _group_study_rows(
    comparison: Comparison, variants: Mapping[str, MethodVariant]
) -> Iterator[tuple[str, dict[str, Row]]]:
    """Yield a label and the rows of `variants` by name, for each set of other settings and provenance."""
    option_names = {name for variant in variants.values() for name in variant.options}
    varied = [f"options.{name}" for name in option_names]

    def get_variant_name(row: Row) -> str | None:
        options = {name: value for name, value in row.options.items() if name in option_names}
        for name, variant in variants.items():
            has_styles = not variant.styles or list(variant.styles) == row.changes.get("styles")
            if (row.method, options) == (variant.method, variant.options) and has_styles:
                return name
        return None

    matches = [
        (row, name) for row in comparison.rows if (name := get_variant_name(row)) and row.finished_runs
    ]
    # A variant with its own style words is added to every group that differs from it only in those.
    restyled = [row for row, name in matches if variants[name].styles]
    others = [row for row, name in matches if not variants[name].styles]
    for label, group in group_and_label_rows(comparison, others, varied):
        group += [row for row in restyled if len(group_rows([*group, row], [*varied, "styles"])) == 1]
        by_name = {get_variant_name(row): row for row in reversed(group)}
        yield label, {name: by_name[name] for name in variants if name in by_name}


def group_and_label_rows(
    comparison: Comparison, rows: Sequence[Row], varied: Collection[str], with_method: bool = False
) -> Iterator[tuple[str, list[Row]]]:
    groups = group_rows(rows, varied)
    labels = create_labels([group[0] for group in groups], comparison.shared_changes, varied, with_method)
    return zip(labels, groups, strict=True)


def restrict_to_common_runs[K](rows: Mapping[K, Row]) -> dict[K, Row]:
    """Keep only the sources and seeds that all rows have finished, if there are any."""
    common = sorted(set.intersection(*(set(row.finished_runs) for row in rows.values())))
    return {
        name: replace(row, runs={key: row.runs[key] for key in common} or row.runs)
        for name, row in rows.items()
    }
