"""The format-independent content of a report. Every string is plain text, which each renderer escapes."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from promea.experiments.reports.sample_statistics import SampleStatistics
from promea.utils.storage import hash_json

MAX_SLUG_LENGTH = 60


@dataclass(frozen=True)
class DotPlot:
    """One row per label, with every value, the mean and its confidence interval."""

    x_label: str
    samples: Sequence[tuple[str, SampleStatistics]]


@dataclass(frozen=True)
class Series:
    label: str
    x: Sequence[float]
    y: Sequence[SampleStatistics]
    baseline: float | None = None


@dataclass(frozen=True)
class LinePlot:
    x_label: str
    y_label: str
    series: Sequence[Series]
    baseline_label: str = ""


@dataclass(frozen=True)
class Column:
    title: str
    cells: Sequence[str]
    is_text: bool = False
    """Text is left-aligned, and numbers are right-aligned."""
    group: str = ""
    """The header that spans adjacent columns of the same group."""
    scores: Sequence[float | None] = ()
    """The values by which the cells are ranked, if they are."""
    citations: Sequence[str | None] = ()
    """A key of `references.bib` for each cell."""
    in_paper: bool = True


@dataclass(frozen=True)
class Section:
    name: str
    """Names the section's files. It depends on no other section."""
    title: str
    columns: Sequence[Column]
    caption: str = ""
    """A section with a caption is also written as a table for a paper."""
    notes: Sequence[str] = ()
    figures: Mapping[str, DotPlot | LinePlot] = field(default_factory=dict)
    """By a suffix of the file name."""
    files_only: bool = False
    """Omit the section from the terminal output."""

    @property
    def header(self) -> list[str]:
        return [column.title for column in self.columns]

    @property
    def rows(self) -> list[tuple[str, ...]]:
        return list(zip(*(column.cells for column in self.columns), strict=True))

    @property
    def text_columns(self) -> list[int]:
        return [index for index, column in enumerate(self.columns) if column.is_text]

    @property
    def spans(self) -> list[tuple[str, int]]:
        """The title and column count of each spanning header, or nothing if no column has a group."""
        spans = [(title, len(list(run))) for title, run in groupby(column.group for column in self.columns)]
        return spans if any(title for title, _ in spans) else []


@dataclass(frozen=True)
class Chapter:
    name: str
    title: str
    sections: Sequence[Section]

    def get_table_name(self, section: Section) -> str:
        return f"{self.name}-{create_slug(section.name)}"

    def iterate_figures(self, section: Section) -> Iterator[tuple[str, DotPlot | LinePlot]]:
        """Yield each figure with its file name, without an extension."""
        for suffix, plot in section.figures.items():
            yield f"figure-{self.get_table_name(section)}-{create_slug(suffix)}", plot


def create_slug(text: str) -> str:
    """Return a name for files and LaTeX labels. A hash keeps texts distinct that lose characters."""
    slug = re.sub(r"[^a-z0-9]+", "-", text.lower()).strip("-")
    is_lossless = re.fullmatch(r"[A-Za-z0-9]+([ _=.-][A-Za-z0-9]+)*", text) and len(text) <= MAX_SLUG_LENGTH
    return slug if is_lossless else f"{slug[:MAX_SLUG_LENGTH]}-{hash_json(text)[:6]}".lstrip("-")


def escape_unprintable(text: str) -> str:
    """Replace line breaks, control characters and surrogates with their escape sequences."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
