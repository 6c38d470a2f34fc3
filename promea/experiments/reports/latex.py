"""Render a report's tables for a paper. Markup characters in names are escaped."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import batched

from promea.experiments.reports.document import Chapter, Column, Section, escape_unprintable
from promea.experiments.reports.method_names import APPROXIMATION_MARK
from promea.experiments.reports.sample_statistics import MISSING_CELL

BIBLIOGRAPHY_FILE = "references.bib"
ROWS_PER_PAGE = 45
# A table with more characters per row spans both columns of a two-column page.
MAX_COLUMN_CHARACTERS = 62
RANK_COMMANDS = (r"\textbf", r"\underline")
_LATEX_ESCAPES = {
    **{character: "\\" + character for character in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    '"': r"\texttt{\char34}",
    APPROXIMATION_MARK: r"\textsuperscript{\dag}",
    "±": r"$\pm$",
    # After the `\\` that ends a row, these would be parsed as its arguments.
    "[": "{[}",
    "*": "{*}",
}
# These are local to the float, and let it compile in a document that loads neither booktabs nor graphicx.
_FALLBACKS = (
    r"\ifdefined\toprule\else\let\toprule\hline\let\midrule\hline\let\bottomrule\hline"
    r"\def\cmidrule(#1){\cline}\fi\providecommand{\resizebox}[3]{#3}"
)


def render_latex_files(chapters: Sequence[Chapter]) -> dict[str, str]:
    """Return one file per table, and `report.tex`, a document with every table and figure."""
    files, lines = {}, []
    for chapter in chapters:
        for section in chapter.sections:
            if section.caption:
                name = chapter.get_table_name(section)
                files[f"table-{name}.tex"] = "\n".join([*_render_floats(section, name), ""])
                lines.append(rf"\input{{table-{name}}}")
            for name, _ in chapter.iterate_figures(section):
                lines.append(rf"\noindent\includegraphics{{{name}.pdf}}")
            lines += [r"\clearpage"] * bool(section.caption or section.figures)
    document = [
        r"\documentclass{article}",
        r"\usepackage[margin=2cm]{geometry}",
        r"\usepackage{booktabs,graphicx}",
        r"\begin{document}\raggedright",
        *lines,
        rf"\bibliographystyle{{plain}}\bibliography{{{BIBLIOGRAPHY_FILE.removesuffix('.bib')}}}",
        r"\end{document}",
    ]
    return files | {"report.tex": "\n".join([*document, ""])}


def escape_latex(text: str) -> str:
    return re.sub(r"-(?=-)", "-{}", escape_unprintable(text).translate(str.maketrans(_LATEX_ESCAPES)))


def _render_floats(section: Section, name: str) -> Iterator[str]:
    section = replace(section, columns=[column for column in section.columns if column.in_paper])
    width = sum(2 + max(map(len, [column.title, *column.cells])) for column in section.columns)
    environment = "table*" if width > MAX_COLUMN_CHARACTERS else "table"
    alignments = "".join("l" if column.is_text else "r" for column in section.columns)
    rows = [" & ".join(cells) + r" \\" for cells in zip(*map(_render_cells, section.columns), strict=True)]
    caption = rf"\caption{{{escape_latex(section.caption)}}}\label{{tab:{name}}}"
    for page, page_rows in enumerate(batched(rows, ROWS_PER_PAGE)):
        yield from [r"\clearpage"] * bool(page)
        yield from (rf"\begin{{{environment}}}[tp]", _FALLBACKS, r"\centering\small")
        yield rf"\caption{{Table~\ref{{tab:{name}}}, continued.}}" if page else caption
        yield r"\smallskip\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"
        yield from (rf"\begin{{tabular}}{{{alignments}}}", r"\toprule", *_render_header(section), r"\midrule")
        yield from (*page_rows, r"\bottomrule", r"\end{tabular}}", rf"\end{{{environment}}}")


def _render_header(section: Section) -> Iterator[str]:
    cells, rules, stop = [], [], 0
    for title, count in section.spans:
        cells.append(rf"\multicolumn{{{count}}}{{c}}{{{escape_latex(title)}}}")
        rules += [rf"\cmidrule(lr){{{stop + 1}-{stop + count}}}"] * bool(title)
        stop += count
    if cells:
        yield from (" & ".join(cells) + r" \\", "".join(rules))
    yield " & ".join(map(escape_latex, section.header)) + r" \\"


def _render_cells(column: Column) -> Iterator[str]:
    """Scores that print alike share a rank. The second is marked only if it is not the last."""
    scores = [None if score is None else float(f"{score:.1f}") for score in column.scores]
    known = [score for score in scores if score is not None]
    commands = dict(zip(sorted(set(known), reverse=True), RANK_COMMANDS[: len(known) - 1], strict=False))
    has_std = not column.is_text and any("±" in cell for cell in column.cells)
    for index, cell in enumerate(column.cells):
        text = escape_latex(cell)
        if not column.is_text:
            text = "--" if cell == MISSING_CELL else re.sub(r"[-+](?=\d)", r"$\g<0>$", text)
        if scores and (score := scores[index]) in commands:
            mean, space, std = text.partition(" ")
            text = f"{commands[score]}{{{mean}}}{space}{std}"
        if has_std and "±" not in cell:  # aligns the means
            text += r"\phantom{ $\pm$ 0.0}"
        if column.citations and (key := column.citations[index]):
            text += rf"~\cite{{{key}}}"
        yield text
