"""Parquet tables. Embedded images are unpacked into the cache once.

They stay in `parquet/` there, which takes as much disk space again. Class names come from a Hugging Face
schema, and an image is bytes or a path.
"""

import hashlib
import json
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from promea.data.adapters.manifest_writer import get_name_by_index
from promea.data.layouts.naming_conventions import parse_partitions
from promea.data.layouts.tables.columns import Table, find_column, format_cell, infer_columns
from promea.data.text_files import Row
from promea.errors import PromeaError
from promea.utils.progress import create_progress_bar
from promea.utils.storage import get_cache_dir, write_json

# For each row: null if its image was unpacked, and otherwise the path in the row.
_STORED_PATHS_FILE_NAME = "paths.json"


def read_parquet(path: Path, path_column: str | None) -> Table:
    with _open_parquet(path) as file:
        schema = file.schema_arrow
    binary_columns = [field.name for field in schema if re.search("binary|bytes:", str(field.type))]
    if path_column is not None:
        index = find_column(binary_columns, path_column)
    else:
        index = infer_columns(binary_columns).get("path", 0 if len(binary_columns) == 1 else None)
    image_column = None if index is None else binary_columns[index]
    partitions = {name: value for name, value in parse_partitions(path).items() if name not in schema.names}
    rows = _read_parquet_rows(path, image_column, binary_columns, list(partitions.values()))
    return Table(path, [*schema.names, *partitions], rows, "row", image_column)


def _read_parquet_rows(
    path: Path, image_column: str | None, binary_columns: list[str], partition_values: list[str]
) -> Iterator[Row]:
    with _open_parquet(path) as file:
        schema = file.schema_arrow
        metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
        features, columns = metadata.get("info", {}).get("features", {}), []
        for field in schema:
            # Embeddings and boxes are large, and are never a label.
            is_array = field.type.num_fields and any(word in str(field.type) for word in ("float", "double"))
            if field.name == image_column:
                columns.append(_unpack_images(file, path, field.name))
            elif field.name in binary_columns or is_array:
                columns.append([""] * file.metadata.num_rows)
            else:
                values = file.read([field.name]).column(0).to_pylist()
                columns.append(list(map(format_cell, _decode_labels(values, [features.get(field.name)]))))
    for row_number, cells in enumerate(zip(*columns, strict=True), 1):
        yield row_number, [*cells, *partition_values]


def _decode_labels(value: Any, feature: Any) -> Any:
    """Replace class indices with the names in a Hugging Face feature. `[feature]` describes a list."""
    if isinstance(value, list):
        item_feature = feature.get("feature") if isinstance(feature, dict) else feature and feature[0]
        return [_decode_labels(item, item_feature) for item in value]
    names = isinstance(feature, dict) and feature.get("names")
    return get_name_by_index(names, value) if names else value


def _unpack_images(file: Any, path: Path, column: str) -> list[str]:
    """Return the path of each row's image."""
    try:
        stat_result = path.stat()
        key = repr((str(path), stat_result.st_size, stat_result.st_mtime_ns, column))
        directory = get_cache_dir("parquet") / hashlib.sha256(key.encode()).hexdigest()[:32]
        if not directory.exists():
            with tempfile.TemporaryDirectory(".partial", ".", directory.parent) as temporary_directory:
                staging_directory = Path(temporary_directory, "images")
                _write_images(file, column, staging_directory, f"Unpacking {path.name}")
                try:
                    staging_directory.rename(directory)
                except OSError:
                    if not directory.exists():  # otherwise a parallel run finished first
                        raise
        stored_paths = json.loads((directory / _STORED_PATHS_FILE_NAME).read_bytes())
    except OSError as error:
        raise PromeaError(f"Cannot unpack {path}: {error}. Set PROMEA_CACHE to move the cache.") from None
    return [path or f"{directory}/row-{index:09}" for index, path in enumerate(stored_paths)]


def _write_images(file: Any, column: str, directory: Path, description: str) -> None:
    directory.mkdir()
    stored_paths: list[str | None] = []
    with create_progress_bar(description, file.metadata.num_rows) as progress_bar:
        for batch in file.iter_batches(64, columns=[column]):
            for cell in batch.column(0).to_pylist():
                image = cell if isinstance(cell, dict) else {"bytes": cell}
                # Dataset.to_parquet stores only the path of an image that is a local file.
                stored_path = None if image.get("bytes") else image.get("path")
                if not stored_path:
                    (directory / f"row-{len(stored_paths):09}").write_bytes(image.get("bytes") or b"")
                stored_paths.append(stored_path)
            progress_bar.update(batch.num_rows)
    write_json(directory / _STORED_PATHS_FILE_NAME, stored_paths)


@contextmanager
def _open_parquet(path: Path) -> Iterator[Any]:
    try:
        import pyarrow.parquet
    except ImportError:
        raise PromeaError("Reading Parquet files requires pyarrow: pip install pyarrow.") from None
    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            yield file
    except (pyarrow.ArrowException, OSError) as error:
        raise PromeaError(f"Cannot read {path}: {error}") from None
