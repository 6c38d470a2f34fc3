"""Tables that break a comparison down by run, domain or class, and the published results."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from promea.experiments.reports import columns
from promea.experiments.reports.comparisons import Comparison
from promea.experiments.reports.document import Column, Section
from promea.experiments.reports.published_results import PUBLISHED_NOTE, get_published_results
from promea.experiments.reports.rows import Row, detect_collapse
from promea.experiments.reports.sample_statistics import SampleStatistics
from promea.experiments.reports.tables import format_duplicate_counts, split_variants
from promea.experiments.sweeps.results import RunResult

MAX_CLASS_COLUMNS = 12
MAX_PIVOT_COLUMNS = 30


def tabulate_failures(comparison: Comparison) -> Iterator[Section]:
    lines = []
    for row in comparison.rows:
        for (source, seed), run in row.runs.items():
            if run.error is not None:
                lines.append([row.label, source, str(seed), f"failed: {' '.join(run.error.split())[:300]}"])
            elif reason := detect_collapse(run):
                lines.append([row.label, source, str(seed), f"collapsed: {reason}"])
    note = "Collapsed runs count in every mean. Failed runs have no score, and the next sweep retries them."
    if lines:
        header = ["Method", "Source", "Seed", "What happened"]
        table = list(map(columns.create_text_column, header, zip(*lines, strict=True)))
        yield Section("failures", "Failed and collapsed runs", table, notes=[note])


def tabulate_duplicates(comparison: Comparison) -> Iterator[Section]:
    counts = defaultdict(list)
    for run in (run for row in comparison.trained_rows for run in row.finished_runs.values()):
        for domain, scores in run.get_target_scores().items():
            if scores.excluded_duplicates is not None:
                counts[run.source, domain].append(scores.excluded_duplicates)
    if any(map(any, counts.values())):
        sources = sorted({source for source, _ in counts})
        table = [columns.create_text_column("Source", sources)]
        for name in comparison.representative.data.domains:
            table.append(
                Column(name, [format_duplicate_counts(counts[x, name]) for x in sources], group="Target")
            )
        note = "The images of each unseen domain that are in no score, as copies of the source's images."
        yield Section("copies", "Excluded copies of training images", table, notes=[note])


def _summarize_domain(row: Row, source: str, domain: str) -> SampleStatistics:
    runs = (run.modes[run.mode] for run in row.get_complete_runs([source]))
    return SampleStatistics(run[domain].accuracy for run in runs if domain in run)


def tabulate_pivot(comparison: Comparison) -> Iterator[Section]:
    """One column for each pair of a source and a target."""
    rows, sources = split_variants(comparison)[0], comparison.sources
    targets = {run.source: run.target_names for row in comparison.rows for run in row.runs.values()}
    pairs = [(source, target) for source in sources for target in targets[source]]
    if not len(sources) < len(pairs) <= MAX_PIVOT_COLUMNS:
        return
    names = {target: comparison.format_name(target) for _, target in pairs}
    initials = {target: name[:1] for target, name in names.items()}
    uses_initials = comparison.options.for_paper and len(set(initials.values())) == len(names)
    table = columns.create_method_columns(comparison, rows)
    for source, target in pairs:
        samples = [_summarize_domain(row, source, target) for row in rows]
        cells, scores = [sample.format_mean() for sample in samples], [sample.mean for sample in samples]
        title, group = (
            (initials if uses_initials else names)[target],
            f"From {comparison.format_name(source)}",
        )
        table.append(Column(title, cells, group=group, scores=scores))
    table.append(columns.create_score_column("Mean", [row.average_over_sources(sources) for row in rows]))
    legend = ", ".join(f"{initials[x]}: {names[x]}" for x in sorted(names)) + "." if uses_initials else ""
    sentences = "Each source spans its targets.", legend, columns.format_alignments(comparison, rows)
    caption = columns.format_caption(
        comparison, rows, "Accuracy (%) from each source to each target", *sentences
    )
    yield Section("pivot", "From source to target", table, caption, files_only=True)


def tabulate_domain_accuracy(comparison: Comparison) -> Iterator[Section]:
    pairs = [(row, source) for source in comparison.sources for row in comparison.selected_rows]
    table = columns.create_method_columns(comparison, [row for row, _ in pairs])
    table.append(columns.create_text_column("Source", (source for _, source in pairs)))
    for name in comparison.representative.data.domains:
        samples = [_summarize_domain(row, source, name) for row, source in pairs]
        table.append(columns.create_score_column(name, samples, "Scored on"))
    note = "A source's own column is for its images that training never saw."
    yield Section("domains", "Accuracy by domain", table, notes=[note], files_only=True)


def _collect_class_accuracies(runs: Sequence[RunResult]) -> dict[str, list[float]]:
    accuracies = defaultdict(list)
    for scores in (scores for run in runs for scores in run.get_target_scores().values()):
        for name, accuracy in scores.classes.items():
            accuracies[name].append(accuracy)
    return accuracies


def tabulate_class_accuracy(comparison: Comparison) -> Iterator[Section]:
    rows = [row for row in comparison.selected_rows if row.get_complete_runs(comparison.sources)]
    accuracies = [_collect_class_accuracies(row.get_complete_runs(comparison.sources)) for row in rows]
    if not (classes := sorted({name for by_class in accuracies for name in by_class})):
        return
    table = columns.create_method_columns(comparison, rows)
    for name in classes:
        samples = [SampleStatistics(by_class[name]) for by_class in accuracies]
        cells, scores = [sample.format_mean() for sample in samples], [sample.mean for sample in samples]
        table.append(Column(name, cells, group="Class", scores=scores))
    if is_transposed := len(classes) > MAX_CLASS_COLUMNS:
        labels, *lines = table
        table = [columns.create_text_column("Class", (line.title for line in lines))]
        table += [Column(label, [line.cells[i] for line in lines]) for i, label in enumerate(labels.cells)]
    alignments = columns.format_alignments(comparison, rows)
    caption = (
        "" if is_transposed else columns.format_caption(comparison, rows, "Accuracy (%) by class", alignments)
    )
    notes = ["On unseen domains, over the runs that are in each method's mean."]
    yield Section("classes", "Accuracy by class", table, caption, notes, files_only=is_transposed)


def tabulate_published_results(comparison: Comparison) -> Iterator[Section]:
    results, sources = get_published_results(comparison.representative.data), comparison.sources
    if results and comparison.protocol == "single-source":
        table = [
            columns.create_text_column("Method", (result.method for result in results)),
            *(
                Column(x, [f"{result.compute_mean([x]):.1f}" for result in results], group="Source")
                for x in sources
            ),
            Column("Mean", [f"{result.compute_mean(sources):.1f}" for result in results]),
            columns.create_text_column("Taken from", (result.citation for result in results)),
        ]
        yield Section("published", "Published figures", table, notes=[PUBLISHED_NOTE], files_only=True)
