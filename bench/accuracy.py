"""Rewrite docs/reference/accuracy.md from the sweep results in bench/results."""

import re
import statistics
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from matplotlib.figure import Figure

from bench.report import rewrite_page, save_figure
from bench.results import RESULTS, ROOT
from promea import experiments
from promea.experiments.reports.comparisons import build_comparisons
from promea.experiments.reports.markdown import render_markdown
from promea.experiments.sweeps.results import RESULT_FILE, RunResult, read_results
from promea.experiments.sweeps.studies import BASELINE_METHOD, PLUS_METHOD, ZERO_SHOT_METHOD

PAGE = ROOT / "docs" / "reference" / "accuracy.md"
PLOT = PAGE.with_suffix(".svg")
METHODS = (BASELINE_METHOD, "promea", PLUS_METHOD, ZERO_SHOT_METHOD)
OMITTED_SECTIONS = ("variants", "domains", "classes", "pivot")
BACKBONES = {
    "resnet18.tv_in1k": "ResNet-18",
    "vit_base_patch32_clip_quickgelu_224.openai": "CLIP ViT-B/32",
    None: "CLIP ViT-B/32",
}


@dataclass(frozen=True, order=True)
class TrainingSummary:
    minutes: float
    method: str
    backbone: str
    length: str
    accuracy: float
    seed_count: int


def summarize_runs(results: Iterable[RunResult]) -> list[TrainingSummary]:
    """Summarize the methods with default options that have finished on every source, fastest first."""
    summaries, results = set(), sorted(results, key=lambda result: result.revision)
    # A method's line in the plot must not join runs of different revisions.
    # Revisions also depend on the backbone.
    keys = [(result.method, result.settings.get("backbone")) for result in results]
    revisions = {key: run.revision for key, run in zip(keys, results, strict=True) if run.error is None}
    latest_runs = [run for key, run in zip(keys, results, strict=True) if run.revision == revisions.get(key)]
    for comparison in build_comparisons(latest_runs):
        for row in comparison.rows:
            sources, representative = sorted(row.representative.fingerprints), row.representative
            if (
                row.method in METHODS
                and not row.options
                and (mean := row.average_over_sources(sources)).mean is not None
            ):
                backbone = representative.settings.get("backbone")
                summaries.add(
                    TrainingSummary(
                        statistics.median(map(_get_training_seconds, row.get_complete_runs(sources))) / 60,
                        row.method,
                        BACKBONES.get(backbone, str(backbone)),
                        f"{row.changes['steps']} steps" if "steps" in row.changes else representative.recipe,
                        mean.mean,
                        len(mean.values),
                    )
                )
    return sorted(summaries)


def _get_training_seconds(run: RunResult) -> float:
    """Return the lower of wall time, which includes other jobs, and CPU time, which includes setup."""
    if not run.training:
        return 0
    return min(run.training.seconds, run.training.cpu_seconds or run.training.seconds)


def format_table(summaries: Iterable[TrainingSummary]) -> str:
    lines = [
        "| Method | Backbone | Length | Minutes of one core | Accuracy | Seeds |",
        "|---|---|---|--:|--:|--:|",
    ]
    for summary in summaries:
        length, seeds = (summary.length, summary.seed_count) if summary.minutes else ("no training", "-")
        values = f"{summary.minutes:.1f} | {summary.accuracy:.1f} | {seeds}"
        lines.append(f"| {summary.method} | {summary.backbone} | {length} | {values} |")
    return "\n".join(lines)


def plot_accuracy(summaries: list[TrainingSummary], path: Path) -> None:
    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.subplots()
    for method, backbone in dict.fromkeys((summary.method, summary.backbone) for summary in summaries):
        series = [
            summary for summary in summaries if (summary.method, summary.backbone) == (method, backbone)
        ]
        if method == ZERO_SHOT_METHOD:
            axes.axhline(series[0].accuracy, color="0.4", linestyle=":", label="zero-shot CLIP, no training")
            continue
        points = [(summary.minutes, summary.accuracy) for summary in series]
        axes.plot(*zip(*points, strict=True), marker="o", label=f"{method}, {backbone}")
        for summary, point in zip(series, points, strict=True):
            axes.annotate(
                summary.length, point, (0, -12), textcoords="offset points", ha="center", fontsize=8
            )
    axes.set(
        xlabel="minutes of training on one core", ylabel="accuracy on unseen PACS domains (%)", xscale="log"
    )
    axes.margins(0.1)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_xticks([tick for tick in (0.5, 1, 2, 5, 10, 20) if tick < axes.get_xlim()[1]])
    axes.grid(color="0.92")
    figure.legend(loc="outside upper center", ncols=3, frameon=False, fontsize=8)
    save_figure(figure, path)


def render_report(directory: Path) -> str:
    """Return the main tables of `promea report`, one heading level lower."""
    chapters = [
        replace(
            chapter,
            title=f"{directory.name}: {chapter.title}",
            sections=[replace(x, figures={}) for x in chapter.sections if x.name not in OMITTED_SECTIONS],
        )
        for chapter in experiments.report(directory).chapters
    ]
    return re.sub("(?m)^#", "##", render_markdown(chapters))


def summarize_pacs() -> list[TrainingSummary]:
    runs = (run for directory in sorted(RESULTS.glob("pacs-*")) for run in read_results(directory).values())
    return summarize_runs(run for run in runs if not run.sources)


def render_page() -> str:
    directories = sorted({path.parent.parent for path in RESULTS.glob(f"*/*/{RESULT_FILE}")})
    figure = f"![Accuracy against training time]({PLOT.name})"
    blocks = ["## Accuracy and time on PACS", format_table(summarize_pacs()), figure]
    return "\n\n".join([*blocks, *map(render_report, directories)])


def main() -> None:
    plot_accuracy(summarize_pacs(), PLOT)
    rewrite_page(PAGE, render_page())


if __name__ == "__main__":
    main()
