"""Render a report as Markdown. Markup characters in names are escaped."""

import re
from collections.abc import Iterable, Sequence

from promea.experiments.reports.document import Chapter, escape_unprintable

# Markdown ignores an underscore inside a word, and a closing bracket unless a link could follow it.
_MARKDOWN_SPECIAL = re.compile(r"[\\`*<>|&$~#]|(?<![^\W_])_|_(?![^\W_])|\](?=[(\[:])|:(?=//)|(?<=www)\.|@")


def render_markdown(chapters: Sequence[Chapter]) -> str:
    blocks = []
    for chapter in chapters:
        blocks.append(f"# {escape_markdown(chapter.title)}")
        for section in chapter.sections:
            rule = "|".join("---" if i in section.text_columns else "--:" for i in range(len(section.header)))
            titles = [f"{x.group}: {x.title}" if x.group else x.title for x in section.columns]
            header, *rows = map(_render_markdown_row, (titles, *section.rows))
            blocks += [f"## {escape_markdown(section.title)}", "\n".join([header, f"|{rule}|", *rows])]
            blocks += map(escape_markdown, section.notes)
            blocks += [f"![Figure]({name}.svg)" for name, _ in chapter.iterate_figures(section)]
    return "\n\n".join(blocks) + "\n"


def escape_markdown(text: str) -> str:
    return _MARKDOWN_SPECIAL.sub(r"\\\g<0>", escape_unprintable(text))


def _render_markdown_row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(map(escape_markdown, cells))} |"
