"""The main tables of a comparison: the accuracy of each method, and the selection of grid points."""

from collections.abc import Collection, Iterator, Sequence

from promea.experiments.reports import columns
from promea.experiments.reports.comparisons import Comparison
from promea.experiments.reports.document import Column, DotPlot, Section
from promea.experiments.reports.published_results import PUBLISHED_NOTE, get_published_results
from promea.experiments.reports.rows import Row, detect_collapse
from promea.experiments.reports.sample_statistics import CONFIDENCE_LEVEL, MISSING_CELL, SampleStatistics
from promea.experiments.sweeps.results import format_changes
from promea.experiments.sweeps.studies import STUDIES, ZERO_SHOT_METHOD

MIN_VARIANT_ROWS = 3
GAIN_NOTE = (
    "Gain: the mean difference between runs of the same source and seed, with a "
    f"{CONFIDENCE_LEVEL:.0%} t interval over those pairs. With unequal seeds it is not the difference of the "
    "means."
)


def format_title(comparison: Comparison) -> str:
    run = comparison.representative
    parts = [
        run.data.name,
        run.recipe and f"recipe {run.recipe}",
        comparison.protocol if comparison.protocol != "single-source" else "",
        format_changes(comparison.shared_changes),
        f"scored on at most {run.target_images:,} images a domain" if run.target_images else "",
        "oracle: grids are selected on the targets" if comparison.options.is_oracle else "",
    ]
    return ", ".join(filter(None, parts))


def format_duplicate_counts(counts: Collection[int | None]) -> str:
    """Format the range of `counts`. None stands for a run that did not exclude duplicates."""
    if not (known_counts := [count for count in counts if count is not None]):
        return "not excluded" if counts else MISSING_CELL
    return " to ".join(f"{count:,}" for count in sorted({min(known_counts), max(known_counts)}))


def summarize_cost(row: Row, field: str, sources: Sequence[str]) -> SampleStatistics:
    runs = row.get_complete_runs(sources) or row.finished_runs.values()
    return SampleStatistics(getattr(run.training, field) for run in runs if run.training)


def list_published_means(row: Row, sources: Sequence[str]) -> list[float]:
    """Published results have one source, and unchanged options."""
    run = row.representative
    results = () if row.options or run.sources else get_published_results(run.data)
    return [result.compute_mean(sources) for result in results if result.method == row.method]


def list_row_notes(row: Row, sources: Sequence[str]) -> list[str]:
    finished = [run for run in row.finished_runs.values() if run.source in sources]
    counts = {
        "failed": len(row.runs) - len(row.finished_runs),
        "collapsed": sum(detect_collapse(run) is not None for run in finished),
        "not in the mean": len(finished) - len(row.get_complete_runs(sources)),
        "missing from the grid": sum(len(row.runs) - len(point.finished_runs) for point in row.candidates),
    }
    notes = [f"{count} {status}" for status, count in counts.items() if count]
    return notes if row.is_trained else [*notes, "no training"]


def split_variants(comparison: Comparison) -> tuple[list[Row], list[Row]]:
    """Return the rows that compare the methods, and those of the studies' variants."""
    recipe, rows = comparison.representative.recipe, comparison.selected_rows
    study_variants = [
        (variant.method, {**variant.recipe_defaults.get(recipe, {}), **variant.options})
        for study in STUDIES.values()
        for variant in study.variants
        if variant.options
    ]
    methods = [row for row in rows if (row.method, row.options) not in study_variants]
    variants = [row for row in rows if (row.method, row.options) in study_variants]
    return (methods, variants) if methods and len(variants) >= MIN_VARIANT_ROWS else (rows, [])


def tabulate_accuracy(comparison: Comparison) -> Iterator[Section]:
    methods, variants = split_variants(comparison)
    notes = list(_list_accuracy_notes(comparison))
    yield _tabulate_rows("accuracy", "Accuracy on unseen domains", comparison, methods, notes)
    if variants:
        notes = ["The columns are those of the table above."]
        yield _tabulate_rows("variants", "Variants", comparison, variants, notes)


def _tabulate_rows(
    name: str, title: str, comparison: Comparison, rows: Sequence[Row], notes: list[str]
) -> Section:
    sources, gain_title = comparison.sources, columns.format_gain_title(comparison)
    gains = [row.compute_gain(comparison.find_baseline(row)) for row in rows]
    duplicate_counts = ([run.count_excluded_duplicates() for run in x.finished_runs.values()] for x in rows)
    details = {
        "Pairs": [str(len(gain.values) or MISSING_CELL) for gain in gains],
        "Copies": list(map(format_duplicate_counts, duplicate_counts)),
        "Views": [summarize_cost(row, "views", sources).format_mean(",.0f") for row in rows],
        "Seconds": [summarize_cost(row, "seconds", sources).format_mean(",.0f") for row in rows],
    }
    published = [" / ".join(f"{mean:.1f}" for mean in list_published_means(row, sources)) for row in rows]
    if any(published):
        details["Published"], notes = [text or MISSING_CELL for text in published], [*notes, PUBLISHED_NOTE]
    table = [
        *columns.create_method_columns(comparison, rows),
        *columns.create_accuracy_columns(comparison, rows, sources),
        columns.create_gain_column(gain_title, gains),
        *(Column(header, cells, in_paper=False) for header, cells in details.items()),
        columns.create_text_column("Notes", (", ".join(list_row_notes(x, sources)) for x in rows), False),
    ]
    samples = [(comparison.format_label(x), gain) for x, gain in zip(rows, gains, strict=True) if gain.values]
    sentences = columns.format_alignments(comparison, rows), columns.GAIN_CAPTION * bool(samples)
    caption = columns.format_caption(comparison, rows, "Accuracy (%)", *sentences)
    figures = {"gain": DotPlot(f"{gain_title} (points)", samples)} if samples else {}
    return Section(name, title, table, caption, notes, figures)


def _list_accuracy_notes(comparison: Comparison) -> Iterator[str]:
    content = "is a source, and holds the mean accuracy in percent on the other domains"
    if comparison.protocol == "leave-one-domain-out":
        content = "is a target, and holds its accuracy in percent after training on the other domains"
    yield (
        f"Each column {content}, ± the standard deviation over seeds. Mean counts only seeds that have "
        "finished in every column."
    )
    yield GAIN_NOTE
    yield (
        "Copies: the images of the unseen domains that are copies of the source's images, and so are in no "
        "score. It is a count for one run, or the range over the row's runs."
    )
    if any(row.representative.may_include_duplicates for row in comparison.rows):
        yield (
            'Rows marked "not excluded" were scored by an earlier version, which counted such copies, so '
            "their scores may be too high. Repeat the sweep to score them again."
        )
    machines = set()
    for run in (run for row in comparison.rows for run in row.finished_runs.values()):
        if training := run.training:
            cpu_name = training.processor if training.hardware.startswith("CPU") else None
            machines.add(" ".join(filter(None, [cpu_name, training.hardware])))
    if machines:
        names = "; ".join(sorted(machines))
        warning = " Times on different hardware do not compare." if len(machines) > 1 else ""
        yield f"Views and seconds are those of training one run, on: {names}.{warning}"
    if len(comparison.trained_rows) == len(comparison.rows):
        option = f"--methods {ZERO_SHOT_METHOD}"
        yield f"CLIP alone needs no training and may score higher: sweep {option} to add it."


def tabulate_selection(comparison: Comparison) -> Iterator[Section]:
    """List the grid points by their source validation. It has no target score."""
    pairs = [(row, point) for row in comparison.selected_rows for point in row.candidates]
    if not pairs:
        return
    rows, values, counts = [row for row, _ in pairs], [], []
    for row, point in pairs:
        settings = point.representative.settings
        values.append(
            format_changes({name: settings[name] for name in sorted(row.grid_axes) if name in settings})
        )
        counts.append(
            f"{sum(row.runs[key] is run for key, run in point.finished_runs.items())} of {len(row.runs)}"
        )
    table = [columns.create_method_columns(comparison, rows)[0], columns.create_text_column("Point", values)]
    for source in comparison.sources:
        samples = [
            SampleStatistics(run.get_validation_accuracy() or 0 for run in point.get_complete_runs([source]))
            for _, point in pairs
        ]
        title, group = (
            comparison.format_name(comparison.fold_names[source]),
            columns.get_fold_header(comparison),
        )
        table.append(columns.create_score_column(title, samples, group, is_ranked=False))
    note = "Accuracy (%) of each grid point on the validation split of its sources."
    note += " A point is selected for each source and seed, "
    note += "on the targets (oracle)." if comparison.options.is_oracle else "by this accuracy."
    yield Section("selection", "Grid selection", [*table, Column("Selected", counts)], note, [note])
