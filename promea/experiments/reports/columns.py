"""The columns and caption sentences that several tables share."""

from collections.abc import Iterable, Sequence

from promea.experiments.reports.comparisons import Comparison
from promea.experiments.reports.document import Column
from promea.experiments.reports.method_names import APPROXIMATION_MARK, get_citation_key
from promea.experiments.reports.published_results import get_published_results
from promea.experiments.reports.rows import Row
from promea.experiments.reports.sample_statistics import CONFIDENCE_LEVEL, MISSING_CELL, SampleStatistics
from promea.experiments.sweeps.results import format_changes
from promea.methods.registry import is_approximation

GAIN_CAPTION = f"Gains are mean paired differences, with a {CONFIDENCE_LEVEL:.0%} t interval."
PROTOCOL_CAPTIONS = {
    "single-source": "with one source domain and the others as targets",
    "leave-one-domain-out": "leaving one domain out as the target",
    "multi-source": "with several source domains and the others as targets",
}


def create_text_column(title: str, cells: Iterable[str], in_paper: bool = True) -> Column:
    return Column(title, list(cells), is_text=True, in_paper=in_paper)


def create_method_columns(comparison: Comparison, rows: Sequence[Row]) -> list[Column]:
    labels = [comparison.format_label(row) for row in rows]
    citations = [get_citation_key(row.method) for row in rows]
    return [Column("Method", labels, is_text=True, citations=citations), create_alignment_column(rows)]


def create_alignment_column(rows: Sequence[Row]) -> Column:
    """A paper names the modes in the caption."""
    return create_text_column("Alignment", (row.alignment for row in rows), in_paper=False)


def create_score_column(
    title: str, samples: Sequence[SampleStatistics], group: str = "", is_ranked: bool = True
) -> Column:
    scores = [sample.mean for sample in samples] if is_ranked else []
    return Column(title, [sample.format_with_std() for sample in samples], group=group, scores=scores)


def create_accuracy_columns(
    comparison: Comparison, rows: Sequence[Row], sources: Sequence[str], is_ranked: bool = True
) -> list[Column]:
    """Return one column for each of `sources`, then their mean and its number of seeds."""
    sources = [source for source in comparison.sources if source in sources]
    columns = [
        create_score_column(
            comparison.format_name(comparison.fold_names[source]),
            [row.average_over_sources([source]) for row in rows],
            get_fold_header(comparison),
            is_ranked,
        )
        for source in sources
    ]
    means = [row.average_over_sources(sources) for row in rows]
    seeds = [str(len(row.get_complete_seeds(sources))) if row.is_trained else MISSING_CELL for row in rows]
    mean_column = create_score_column("Mean", means, is_ranked=is_ranked)
    return [*columns, mean_column, Column("Seeds", seeds, in_paper=False)]


def create_gain_column(title: str, gains: Iterable[SampleStatistics]) -> Column:
    samples = list(gains)
    return Column(title, [x.format_with_interval() for x in samples], in_paper=any(x.values for x in samples))


def get_fold_header(comparison: Comparison) -> str:
    return "Target" if comparison.protocol == "leave-one-domain-out" else "Source"


def format_gain_title(comparison: Comparison) -> str:
    return f"Gain over {comparison.format_name(comparison.options.baseline)}"


def format_fold_label(comparison: Comparison, source: str) -> str:
    return f"{get_fold_header(comparison)}: {comparison.format_name(comparison.fold_names[source])}"


def format_caption(comparison: Comparison, rows: Sequence[Row], subject: str, *sentences: str) -> str:
    """Return `subject`, then everything that a reader needs in order to reproduce the scores of `rows`."""
    run, trained = comparison.representative, [row for row in rows if row.is_trained]
    data = run.data.name.upper() if get_published_results(run.data) else run.data.name
    data = comparison.options.names.get(run.data.name, data)
    backbones = {row.representative.settings.get("backbone") for row in trained}
    setup = [f"recipe {run.recipe}"] * bool(run.recipe) + [
        str(x) for x in backbones if x and len(backbones) == 1
    ]
    setup += filter(None, [format_changes(comparison.shared_changes)])
    parts = [f"{subject} on {data}, {PROTOCOL_CAPTIONS[comparison.protocol]}"]
    parts[0] += f" ({', '.join(setup)})." if setup else "."
    if run.target_images:
        parts.append(f"At most {run.target_images:,} images per domain are scored.")
    seed_counts = {len(row.get_complete_seeds([x])) for row in trained for x in comparison.sources} - {0}
    if seed_counts:
        count = " to ".join(map(str, sorted({min(seed_counts), max(seed_counts)})))
        parts.append("One seed." if count == "1" else f"Means and standard deviations over {count} seeds.")
    if any(row.candidates for row in rows):
        selected_on = "the target domains (oracle)" if comparison.options.is_oracle else "source validation"
        parts.append(f"Hyperparameters are selected for each run on {selected_on}.")
    if any(row.representative.may_include_duplicates for row in rows):
        parts.append("Copies of training images are not excluded from the targets.")
    parts += sentences
    if any(is_approximation(row.method, run.recipe) for row in rows):
        parts.append(f"{APPROXIMATION_MARK}An approximation of the published method.")
    return " ".join(filter(None, parts))


def format_alignments(comparison: Comparison, rows: Sequence[Row]) -> str:
    aligned = [row for row in rows if any(len(run.modes) > 1 for run in row.finished_runs.values())]
    modes = dict.fromkeys(f"{row.alignment} for {comparison.format_name(row.method)}" for row in aligned)
    return f"Test-time alignment: {'; '.join(modes)}." if modes else ""
