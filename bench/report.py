"""Summarize result files as a Markdown table of ratios against the targets, and as a plot."""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from bench import results
from bench.results import RESULTS, ROOT, Record
from bench.targets import build_rows

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PAGE = ROOT / "docs" / "reference" / "speed.md"
PLOT = PAGE.with_suffix(".svg")
START, END = "<!-- results:start -->", "<!-- results:end -->"


def summarize_results(content: Record) -> str:
    machine, table, previous_work = content["machine"], build_rows(content), None
    lines = [f"### {machine['name']}", "", "| Work | Against | Measured | Target |", "|---|---|---|---|"]
    for row in table:
        status = row.target and f"{row.target}: {'met' if row.met else '**missed**'}"
        work = row.work if row.work != previous_work else ""
        lines.append(f"| {work} | {row.baseline} | {row.measured} | {status} |")
        previous_work = row.work
    for row in table:
        if row.misses:
            lines += ["", f"Below {row.target} {row.baseline}: {'; '.join(row.misses)}."]
    for name, stage in content.get("stages", {}).items():
        if stage["status"] != "passed":
            lines += ["", f"Stage `{name}` of `bench.gpu`: {stage['status']}."]

    lines += [
        "",
        f"Measured on {machine['cores']} cores of {machine['processor']} ({machine['instructions']}) by:",
        "",
    ]
    commands = (
        f"- `{run['command']}`: {run['threads']} threads, torch {run['versions']['torch']}, {started[:10]}"
        for started, run in content["runs"].items()
    )
    return "\n".join([*lines, *dict.fromkeys(commands)])


def rewrite_page(page: Path, text: str) -> None:
    marked_section = re.compile(f"{START}.*{END}", re.DOTALL)
    content, match_count = marked_section.subn(
        lambda _: f"{START}\n{text}\n{END}", page.read_text(encoding="utf-8")
    )
    if not match_count:
        raise SystemExit(f"{page} lacks the lines {START} and {END}")
    page.write_text(content, encoding="utf-8")


def plot_ratios(contents: Sequence[Record], path: Path) -> None:
    from matplotlib.figure import Figure

    tables = [[row for row in build_rows(content) if row.ratios] for content in contents]
    heights = [len(table) + 4 for table in tables]
    figure = Figure(figsize=(11, 0.24 * sum(heights)), layout="constrained")
    panels = figure.subplots(len(tables), squeeze=False, sharex=True, height_ratios=heights)[:, 0]
    for axes, content, table in zip(panels, contents, tables, strict=True):
        for index, row in enumerate(table):
            colors = ["tab:red" if ratio < (row.min_ratio or 0) else "tab:blue" for ratio in row.ratios]
            axes.scatter(row.ratios, [index] * len(colors), c=colors, s=18, zorder=3)
            if row.min_ratio:
                axes.vlines(row.min_ratio, index - 0.4, index + 0.4, color="black")
        axes.set_yticks(range(len(table)), [f"{row.work}: {row.baseline}" for row in table], fontsize=8)
        axes.set(title=content["machine"]["name"], xscale="log", ylim=(len(table), -1))
        axes.xaxis.set_major_formatter("{x:g}x")
        axes.axvline(1, color="gray", linewidth=0.8)
        axes.grid(axis="y", color="0.92")
    panels[-1].set_xlabel("promea's speed over the baseline's (bars: targets; red: misses)")
    save_figure(figure, path)


def save_figure(figure: "Figure", path: Path) -> None:
    """Save without a date, random IDs or embedded fonts, so that the file is small and reproducible."""
    import matplotlib

    with matplotlib.rc_context({"svg.hashsalt": "promea", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.report", description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="default: all of bench/results")
    parser.add_argument("--plot", type=Path, help="draw the ratios in this .svg or .png file")
    parser.add_argument(
        "--docs", action="store_true", help="rewrite the table and plot of docs/reference/speed.md"
    )
    options = parser.parse_args(arguments)
    contents = [results.read_results(path) for path in options.files or sorted(RESULTS.glob("*.json"))]
    contents = [content for content in contents if "machine" in content and build_rows(content)]
    if not contents:
        parser.error("the files contain no results except smoke runs: run `pytest bench` first")
    text = "\n\n".join(map(summarize_results, contents))
    print(text)
    if options.plot:
        plot_ratios(contents, options.plot)
    if options.docs:
        plot_ratios(contents, PLOT)
        rewrite_page(PAGE, f"{text}\n\n![Ratios against their targets]({PLOT.name})")


if __name__ == "__main__":
    main()
