"""promea report"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import tyro

from promea import experiments
from promea.cli.parsing import parse_command
from promea.cli.text_tables import format_table
from promea.config.settings import Alignment
from promea.errors import require
from promea.experiments.reports.document import Chapter, escape_unprintable
from promea.utils.progress import log


@dataclass(frozen=True)
class ReportCommand:
    directory: Annotated[Path, tyro.conf.Positional, tyro.conf.arg(metavar="DIR")]
    """A sweep's directory."""
    out: Annotated[Path | None, tyro.conf.arg(metavar="DIR")] = None
    """The directory for the Markdown, LaTeX, CSV and HTML files. By default `report` in the sweep's."""
    alignment: Alignment | None = None
    """Tabulate the stored scores of this mode, for models that have it. By default each model's default."""
    baseline: Annotated[str | None, tyro.conf.arg(metavar="METHOD")] = None
    """The method that gains are measured against. By default erm."""
    oracle: bool = False
    """Select grid points on the targets instead of on source validation. Tables then say so."""
    names: Annotated[tuple[str, ...], tyro.conf.arg(metavar="NAME=TEXT ...")] = ()
    """Display names in the LaTeX tables and the figures, such as mine.py=Ours art_painting=Art."""
    no_files: bool = False
    """Print the tables, and write no files."""
    json: bool = False
    """Print one JSON object with every run, instead of the tables."""


def main(arguments: Sequence[str]) -> int:
    command = parse_command(ReportCommand, "report", arguments)
    names = {name: text for name, _, text in (pair.rpartition("=") for pair in command.names)}
    require("" not in names, f"--names expects NAME=TEXT, but got {names.get('')!r}")
    report = experiments.report(
        command.directory,
        alignment=command.alignment,
        baseline=command.baseline,
        oracle=command.oracle,
        names=names,
    )
    if command.json:
        print(json.dumps(report.to_dict(), indent=2), flush=True)
    else:
        print("\n\n".join(_render_text_blocks(report.chapters)), flush=True)
    if not command.no_files:
        out = command.out or command.directory / "report"
        report.write_files(out)
        log.info("The figures are in %s, next to the Markdown, LaTeX and CSV files", out / "report.html")
    return 0


def _render_text_blocks(chapters: Sequence[Chapter]) -> Iterator[str]:
    for chapter in chapters:
        yield f"== {escape_unprintable(chapter.title)} =="
        for section in (section for section in chapter.sections if not section.files_only):
            spans = [
                cell
                for title, count in section.spans
                for cell in (title and f"{title}:", *[""] * (count - 1))
            ]
            lines = filter(None, (spans, section.header, *section.rows))
            header, *rows = (list(map(escape_unprintable, line)) for line in lines)
            yield escape_unprintable(section.title)
            yield "\n".join(format_table(header, rows, left_columns=section.text_columns))
            yield "\n".join(map(escape_unprintable, section.notes))
