"""Text files and CSVs as people and spreadsheets save them."""

import csv
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from promea.errors import PromeaError

# Names hold commas more often than tabs or semicolons, so those are tried first.
DELIMITERS = "\t;,|"
# How far down a header may be, below titles and comments.
MAX_HEADER_LINES = 20
VALUE_SEPARATOR = "\x1f"

Row = tuple[int, list[str]]


class Table(NamedTuple):
    """The cells of a CSV, JSON or Parquet file, as text."""

    path: Path
    header: list[str]
    rows: Iterable[Row]
    row_unit: str = "line"
    """What the numbers in `rows` count, for messages."""
    image_column: str | None = None
    """The column that held the images themselves, and now holds the paths of their unpacked files."""


def format_cell(value: object) -> str:
    """Return a JSON or Parquet value as text. Several values are joined by `VALUE_SEPARATOR`."""
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return VALUE_SEPARATOR.join(map(format_cell, value))
    return "" if value is None else str(value).strip()


def read_lines(path: Path) -> Iterator[str]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield from file
    except UnicodeDecodeError:
        raise PromeaError(f"{path} is not UTF-8 text. Save it as UTF-8 (in Excel: 'CSV UTF-8').") from None
    except OSError as error:
        raise PromeaError(f"Cannot read {path}: {error.strerror}.") from None


def read_csv_rows(path: Path, is_first: Callable[[list[str]], bool]) -> Iterator[Row]:
    """Line number and cells of each row that is not empty, from the first one that `is_first` accepts.

    That row also settles the delimiter. Without one there are no rows.
    """
    for number, line in enumerate(islice(read_lines(path), MAX_HEADER_LINES)):
        for delimiter in DELIMITERS:
            cells = next(csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter), [])
            if is_first([cell.strip() for cell in cells]):
                return _parse_csv_rows(path, number, delimiter)
    return iter(())


def _parse_csv_rows(path: Path, skipped: int, delimiter: str) -> Iterator[Row]:
    # The added blank line comes out as an empty row, unless an open quote has swallowed the rest of the file.
    lines = chain(islice(read_lines(path), skipped, None), ["\n"])
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    start = following = skipped + 1
    row: list[str] = []
    try:
        for row in reader:
            start, following = following, skipped + reader.line_num + 1
            cells = [cell.strip() for cell in row]
            if any(cells):
                yield start, cells
    except csv.Error as error:
        raise PromeaError(f"{path}, line {following}: {error}. Is a quote left open?") from None
    if row:
        raise PromeaError(f"{path}, line {start}: a quote is left open.")
