"""Reading a CSV, JSON, JSON Lines or Parquet file as a table."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from promea.config.settings import TableConfig
from promea.data.layouts.file_search import has_image_suffix
from promea.data.layouts.tables.columns import MissingColumnError, resolve_columns
from promea.data.layouts.tables.parquet import read_parquet
from promea.data.text_files import Table, format_cell, read_csv_rows, read_lines
from promea.errors import PromeaError


def read_table(path: Path, settings: TableConfig) -> Table:
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        return read_parquet(path, settings.path_column)
    return _read_json(path) if suffix in (".json", ".jsonl") else _read_csv(path, settings)


def _read_csv(path: Path, settings: TableConfig) -> Table:
    def has_several_cells(cells: list[str]) -> bool:
        return sum(map(bool, cells)) > 1

    # The header is the first row with both required headings or, failing that, with the most evidence.
    criteria: list[Callable[[list[str]], bool]] = [
        lambda cells: {"path", "label"} <= resolve_columns(cells, settings).keys(),
        lambda cells: (
            has_several_cells(cells)
            and bool(resolve_columns(cells, settings))
            and not any(map(has_image_suffix, cells))
        ),
        has_several_cells,
        any,
    ]
    for is_header in criteria:
        rows = read_csv_rows(path, is_header)
        if header := next(rows, (0, []))[1]:
            return Table(path, header, rows)
    return Table(path, [], [])


def _read_json(path: Path) -> Table:
    items: Any
    if path.suffix.lower() == ".jsonl":
        lines = enumerate(read_lines(path), 1)
        items = [_parse_json(line, f"{path}, line {number}") for number, line in lines if line.strip()]
    else:
        items = _parse_json("".join(read_lines(path)), str(path))
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise MissingColumnError(
            f'{path} is not a list of objects such as {{"path": "1.jpg", "label": "dog"}}.'
        )
    records = [_flatten_record(item) for item in items]
    header = list(dict.fromkeys(name for record in records for name in record))
    rows = ([format_cell(record.get(name)) for name in header] for record in records)
    return Table(path, header, enumerate(rows, 1), "record")


def _parse_json(text: str, location: str) -> Any:
    try:
        return json.loads(text, parse_float=str)
    except json.JSONDecodeError as error:
        raise PromeaError(f"{location} is not valid JSON: {error}.") from None


def _flatten_record(record: dict[str, Any]) -> dict[str, Any]:
    """A Label Studio task nests its image in `data` and its labels in `annotations`."""
    if not isinstance(record.get("data"), dict):
        return record
    choices: dict[str, dict[str, None]] = {}
    for annotation in record.get("annotations") or []:
        for result in annotation.get("result") or []:
            if result.get("type") == "choices" and not annotation.get("was_cancelled"):
                choices.setdefault(result["from_name"], {}).update(dict.fromkeys(result["value"]["choices"]))
    return record["data"] | {name: list(values) for name, values in choices.items()}
