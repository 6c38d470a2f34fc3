"""`Table` and `Record`, and the inference of which columns contain the path, label, domain and split.

- `path` may be called `file_path`, `image_path`, `img_path`, `file`, `file_name`, `image`, `img`,
  `image_name`, `img_name`, `fname`, `image_id` or `img_id`, or be the one column of image file names.
- `label` may be called `class`, `class_name`, `labels`, `category` or `choice`, or be one-hot columns.
- `split` may be called `subset` or `set`, be a Boolean `is_valid`, `is_train` or `is_test`, or be any column
  of split names.
- A CSV is UTF-8, delimited by commas, semicolons, tabs or bars. Title rows, empty rows, other columns and the
  order of rows have no effect.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from promea.config.settings import TableConfig
from promea.data.class_names import normalize_name
from promea.data.domain import SPLIT_NAMES
from promea.data.layouts.file_search import has_image_suffix
from promea.data.text_files import Row
from promea.errors import PromeaError, format_names

VALUE_SEPARATOR = "\x1f"

# The normalized column names for each field, in order of preference.
_COLUMN_NAMES = {
    "path": (
        *("path", "filepath", "imagepath", "imgpath", "file", "filename", "image", "img"),
        *("imagename", "imgname", "fname", "imageid", "imgid"),
    ),
    "label": ("label", "class", "classname", "labels", "category", "choice"),
    "domain": ("domain",),
    "split": ("split", "subset", "set"),
}
# The splits that false and true denote in each Boolean column.
_SPLIT_FLAGS = {
    **dict.fromkeys(["isvalid", "isval", "isvalidation"], ("train", "val")),
    **dict.fromkeys(["istrain", "istraining", "istrainingimage"], ("test", "train")),
    **dict.fromkeys(["istest", "istesting"], ("train", "test")),
}
_BOOLEAN_WORDS = {"false": False, "no": False, "true": True, "yes": True}
_SAMPLE_ROW_COUNT = 1000


class MissingColumnError(PromeaError):
    """The file is readable, but has no path column or no label column."""

    def __init__(self, message: str, has_path_column: bool = False) -> None:
        super().__init__(message)
        self.has_path_column = has_path_column


class Table(NamedTuple):
    """The cells of a CSV, JSON or Parquet file, as text."""

    path: Path
    header: list[str]
    rows: Iterable[Row]
    row_unit: str = "line"
    """The unit of the row numbers, for messages."""
    image_column: str | None = None
    """The column of embedded images. In `rows`, it contains the paths of the unpacked files."""


class Record(NamedTuple):
    path: str
    label: str
    domain: str | None
    """None if the table has no domain column."""
    split: str
    row_number: int
    has_surplus_cells: bool


def format_cell(value: object) -> str:
    """Return a JSON or Parquet value as text. Several values are joined by `VALUE_SEPARATOR`."""
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return VALUE_SEPARATOR.join(map(format_cell, value))
    return "" if value is None else str(value).strip()


def infer_columns(header: list[str]) -> dict[str, int]:
    """Return the column index of each field that has one of its `_COLUMN_NAMES` in `header`."""
    keys = [normalize_name(cell) for cell in header]
    matches = {field: [name for name in names if name in keys] for field, names in _COLUMN_NAMES.items()}
    return {field: keys.index(names[0]) for field, names in matches.items() if names}


def find_column(header: Sequence[str], name: str) -> int | None:
    if name in header:
        return header.index(name)
    keys, key = [normalize_name(cell) for cell in header], normalize_name(name)
    return keys.index(key) if key in keys else None


def resolve_columns(header: list[str], config: TableConfig) -> dict[str, int]:
    """Return the column index of each field that `config` or its name in `header` identifies."""
    names = {"path": config.path_column, "label": config.label_column}
    indices = {field: find_column(header, name) for field, name in names.items() if name is not None}
    remaining_header = ["" if index in indices.values() else cell for index, cell in enumerate(header)]
    columns = infer_columns(remaining_header) | indices
    return {field: index for field, index in columns.items() if index is not None}


def read_records(table: Table, config: TableConfig) -> Iterator[Record]:
    header, keys = table.header, [normalize_name(cell) for cell in table.header]
    # Concatenated files repeat the header.
    data_rows = (row for row in table.rows if row[1] != header)
    padded_rows = ((number, cells + [""] * (len(header) - len(cells))) for number, cells in data_rows)
    sample_rows = list(islice(padded_rows, _SAMPLE_ROW_COUNT))
    columns = resolve_columns(header, config)
    if table.image_column is not None:
        columns["path"] = header.index(table.image_column)
    if "path" not in columns and config.path_column is None:
        sample_columns = zip(*(cells[: len(header)] for _, cells in sample_rows), strict=True)
        counts = [sum(map(has_image_suffix, column)) for column in sample_columns]
        candidates = [index for index, count in enumerate(counts) if 2 * count > len(sample_rows)]
        # If the table has no header, the first row is mistaken for one, and a column name is a path.
        if len(candidates) == 1 and not has_image_suffix(header[candidates[0]]):
            columns["path"] = candidates[0]
    flag_index = next((index for index, key in enumerate(keys) if key in _SPLIT_FLAGS), None)
    flag_index = None if flag_index in columns.values() else flag_index
    used_indices = {*columns.values(), flag_index}
    unused_indices = [index for index, cell in enumerate(header) if cell and index not in used_indices]
    is_label_inferred = "label" not in columns and config.label_column is None
    one_hot_indices = _find_one_hot_columns(unused_indices, sample_rows) if is_label_inferred else []
    _require_columns(table, config, [*columns, "label"] if one_hot_indices else columns)

    rows = list(chain(sample_rows, padded_rows))
    if "split" not in columns and flag_index is None:
        for index in unused_indices:
            values = {normalize_name(cells[index]) for _, cells in rows} - {""}
            if values <= SPLIT_NAMES.keys() and len({SPLIT_NAMES[value] for value in values}) > 1:
                columns.setdefault("split", index)

    for number, cells in rows:
        if one_hot_indices:
            names = (header[index] for index in one_hot_indices if _parse_bool(cells[index]))
            label = VALUE_SEPARATOR.join(names)
        else:
            label = cells[columns["label"]]
        split = cells[columns["split"]] if "split" in columns else ""
        if flag_index is not None and "split" not in columns:
            flag = _parse_bool(cells[flag_index])
            split = cells[flag_index] if flag is None else _SPLIT_FLAGS[keys[flag_index]][flag]
        domain = cells[columns["domain"]] if "domain" in columns else None
        yield Record(cells[columns["path"]], label, domain, split, number, any(cells[len(header) :]))


def _parse_bool(cell: str) -> bool | None:
    try:
        return {0.0: False, 1.0: True}.get(float(cell.replace(",", ".")))
    except ValueError:
        return _BOOLEAN_WORDS.get(cell.lower())


def _find_one_hot_columns(indices: list[int], rows: list[Row]) -> list[int]:
    """Decide by the majority of `rows`. A row that is not one-hot is rejected later, with its line number."""
    values = {index: [_parse_bool(cells[index]) for _, cells in rows] for index in indices}
    booleans = {index: column for index, column in values.items() if 4 * column.count(None) <= len(rows)}
    one_hot_count = sum(row.count(True) == 1 for row in zip(*booleans.values(), strict=True))
    return list(booleans) if len(booleans) > 1 and 2 * one_hot_count > len(rows) else []


def _require_columns(table: Table, config: TableConfig, fields: Collection[str]) -> None:
    errors = [
        f"The column {name!r} of --{field}-column is missing."
        if name is not None
        else f"The {field} column is missing: select it with --{field}-column NAME, or name it one of "
        f"{format_names(_COLUMN_NAMES[field][:8])}."
        for field, name in (("path", config.path_column), ("label", config.label_column))
        if field not in fields
    ]
    if errors:
        names = [] if any(map(has_image_suffix, table.header)) else list(filter(None, table.header))
        contents = f"the columns {format_names(names, 40)}" if names else "no header that names the columns"
        raise MissingColumnError(" ".join([f"{table.path} has {contents}.", *errors]), "path" in fields)
