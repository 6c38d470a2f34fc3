"""Read a sweep's directory into a report, and write the report's files."""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from promea.errors import format_names, require
from promea.experiments.reports import curve_tables, detail_tables, json_csv, study_tables, tables
from promea.experiments.reports.comparisons import Comparison, ReportOptions, build_comparisons
from promea.experiments.reports.document import Chapter, create_slug
from promea.experiments.reports.latex import BIBLIOGRAPHY_FILE, render_latex_files
from promea.experiments.reports.markdown import render_markdown
from promea.experiments.sweeps.results import LOG_FILE, RESULT_FILE, RunResult, read_result, read_results
from promea.experiments.sweeps.studies import BASELINE_METHOD
from promea.methods.registry import get_method_name
from promea.utils.outputs import check_output, is_unmodified_output, write_output
from promea.utils.progress import log
from promea.utils.storage import hash_json

PRODUCER = "promea report"
# `report.tex` names the tables and figures of a report, which the next one may lack.
FILE_REFERENCE_PATTERN = re.compile(r"\{((?:table|figure)-[a-z0-9-]+)")
OPTIONAL_FILES = ("summary.csv", "selected.csv", "runs.csv", "classes.csv")
SECTION_BUILDERS = (
    tables.tabulate_accuracy,
    tables.tabulate_selection,
    detail_tables.tabulate_failures,
    detail_tables.tabulate_duplicates,
    detail_tables.tabulate_pivot,
    study_tables.tabulate_loss_ablation,
    study_tables.tabulate_ingredients,
    study_tables.tabulate_alignment,
    curve_tables.tabulate_sensitivity,
    curve_tables.tabulate_stability,
    detail_tables.tabulate_class_accuracy,
    detail_tables.tabulate_domain_accuracy,
    detail_tables.tabulate_published_results,
)


@dataclass(frozen=True)
class Report:
    results: dict[Path, RunResult]
    """By run directory, including failed runs."""
    options: ReportOptions

    @cached_property
    def comparisons(self) -> list[Comparison]:
        return build_comparisons(self.results.values(), self.options)

    @cached_property
    def chapters(self) -> list[Chapter]:
        return _build_chapters(self.comparisons)

    def to_dict(self) -> dict[str, Any]:
        """Return `runs`, `failed`, `summary` and `selected`, as `promea report --json` prints them."""
        return json_csv.build_json_report(self.results, self.comparisons)

    def write_files(self, out: Path) -> None:
        """Write the report in every format into `out`. Only the unmodified files of a report are replaced."""
        require(out.is_dir() or not out.exists(), f"--out must be a directory, but {str(out)!r} is a file")
        files = {out / name: content for name, content in self._render_files().items()}
        conflicts = [
            path.name for path in files if path.exists() and not is_unmodified_output(path, PRODUCER)
        ]
        require(
            not conflicts,
            f"{str(out)!r} has {format_names(conflicts)}, which no report wrote in this form. Nothing was "
            "written: move or delete these files, or give another directory with --out.",
        )
        for path in files:
            check_output(path, PRODUCER)
        previous_files = _list_previous_files(out)
        for path, content in files.items():
            with write_output(path, PRODUCER) as temporary:
                temporary.write_bytes(content)
        for path in previous_files - files.keys():
            if is_unmodified_output(path, PRODUCER):
                path.unlink()

    def _render_files(self) -> dict[str, bytes]:
        from promea.experiments.reports.figures import render_figure
        from promea.experiments.reports.html_page import render_html

        options = replace(self.options, for_paper=True)
        paper_chapters = _build_chapters([Comparison(x.rows, options) for x in self.comparisons])
        figure_files: dict[str, bytes] = {}
        for chapter in paper_chapters:
            for section in chapter.sections:
                for name, plot in chapter.iterate_figures(section):
                    figure_files |= render_figure(plot, name)
        texts = json_csv.render_csv_files(self.results, self.comparisons) | render_latex_files(paper_chapters)
        texts |= {
            "report.md": render_markdown(self.chapters),
            "report.html": render_html(self.chapters, figure_files),
            BIBLIOGRAPHY_FILE: Path(__file__).with_name(BIBLIOGRAPHY_FILE).read_text(encoding="utf-8"),
        }
        return {name: text.encode(errors="backslashreplace") for name, text in texts.items()} | figure_files


def _list_previous_files(out: Path) -> set[Path]:
    document = path.read_text(encoding="utf-8") if (path := out / "report.tex").exists() else ""
    names = [
        stem + suffix
        for stem in FILE_REFERENCE_PATTERN.findall(document)
        for suffix in (".tex", ".svg", ".pdf")
    ]
    return {out / name for name in (*names, *OPTIONAL_FILES)}


def _build_chapters(comparisons: Sequence[Comparison]) -> list[Chapter]:
    names, chapters = list(map(_create_chapter_name, comparisons)), []
    for name, comparison in zip(names, comparisons, strict=True):
        title = tables.format_title(comparison)
        if names.count(name) > 1:  # comparisons with the same name differ only in their data
            version = hash_json(
                [comparison.representative.fingerprints, comparison.representative.data.name]
            )[:6]
            name, title = f"{name}-{version}", f"{title}, data version {version}"
        sections = [section for build in SECTION_BUILDERS for section in build(comparison)]
        chapters.append(Chapter(name, title, sections))
    return chapters


def _create_chapter_name(comparison: Comparison) -> str:
    run = comparison.representative
    protocol = comparison.protocol != "single-source" and comparison.protocol
    parts = run.data.name, run.recipe, protocol, run.target_images, comparison.options.is_oracle and "oracle"
    return "-".join(create_slug(str(part)) for part in parts if part)


def read_report(
    directory: Path, alignment: str | None, baseline: str | None, is_oracle: bool, names: Mapping[str, str]
) -> Report:
    require(directory.is_dir(), f"{str(directory)!r} is not a directory; expected the --out of a sweep")
    single_result = read_result(directory)
    results = {directory.absolute(): single_result} if single_result else _read_sweep_results(directory)
    modes = sorted({mode for result in results.values() for mode in result.modes})
    message = f"no run in {str(directory)!r} has alignment {alignment!r}; available: "
    require(alignment is None or alignment in modes, message + (format_names(modes) or "none"))
    methods = sorted({result.method for result in results.values()})
    baseline = baseline and get_method_name(baseline)
    require(baseline in (None, *methods), f"{baseline=} has no run; the methods are {format_names(methods)}")
    results = {path: result.select_alignment(alignment) for path, result in results.items()}
    report = Report(results, ReportOptions(baseline or BASELINE_METHOD, is_oracle, names))
    known = {name for x in results.values() for name in (x.method, x.data.name, x.source, *x.data.domains)}
    rows = [row for x in report.comparisons for row in (*x.rows, *x.selected_rows)]
    known |= {row.label.replace(" (approximation)", "").removesuffix(" (oracle)") for row in rows}
    for name in names:
        require(name in known, f"names has {name!r}; expected one of {format_names(sorted(known), 40)}")
    return report


def _read_sweep_results(directory: Path) -> dict[Path, RunResult]:
    """Also log the runs that have no result: unfinished ones, and those of `promea train`."""
    results, advice = read_results(directory), "`promea sweep DATA --out DIR` writes them."
    unfinished = {path.parent for path in directory.glob(f"*/{LOG_FILE}")} - results.keys()
    standalone = sorted({path.parent for path in directory.glob("*/run.json")} - unfinished - results.keys())
    if standalone := standalone or [path.parent for path in directory.glob("run.json")]:
        quoted_path = shlex.quote(str(standalone[0]))
        advice = (
            f"Runs of `promea train` hold no target scores: `promea evaluate {quoted_path} DATA` scores one, "
            "and `promea sweep` trains and scores runs for a report."
        )
    message = f"{str(directory)!r} has no run with a {RESULT_FILE}{' yet' if unfinished else ''}. {advice}"
    require(bool(results), message)
    if unfinished:
        log.info("Not in the report: %d started, but not finished", len(unfinished))
    if standalone:
        log.warning("Not in the report: %s. %s", format_names(path.name for path in standalone), advice)
    return results
