"""Find the label tables under DATA, and decide whether they or the directories define the classes.

Without class directories, all tables of one format are read: Parquet, or else CSV, JSON Lines or JSON. Their
paths give the domains and splits (`photo/*.parquet`, `domain=photo/`, `photo.parquet`), and a domain with one
split counts as unsplit. Sample submissions and the output of `predict` are skipped. Class directories take
precedence over a table, unless its labels cut across them or a table option is given.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from promea.config.settings import DEFAULT_TABLE_CONFIG, TableConfig
from promea.data.class_names import normalize_name
from promea.data.layouts import naming_conventions
from promea.data.layouts.directory_layout import DirectoryLayout
from promea.data.layouts.directory_tree import DirectoryNode
from promea.data.layouts.table_layout import TableLayout
from promea.data.layouts.tables.columns import MissingColumnError, read_records
from promea.data.layouts.tables.readers import read_table
from promea.errors import PromeaError, format_names

# A download may contain the same table in several formats. The first format that has labels is read.
_FORMAT_SUFFIXES = ((".parquet",), (".csv", ".tsv"), (".jsonl",), (".json",))
TABLE_SUFFIXES = tuple(suffix for suffixes in _FORMAT_SUFFIXES for suffix in suffixes)
# More text files than this in one directory are annotations of individual images.
_MAX_TEXT_TABLES_PER_DIRECTORY = 32
_SHARD_DIRECTORY = re.compile(r"(part|shard|chunk|batch|images)[ _.-]?\d+$", re.IGNORECASE)


def read_single_table(path: Path, config: TableConfig) -> TableLayout:
    table = read_table(path, config)
    location = naming_conventions.TableLocation(naming_conventions.get_table_domain(path))
    label_table = table, list(read_records(table, config)), location
    return TableLayout([label_table], path.parent, config, alias=path.stem)


def find_table_layout(directories: DirectoryLayout, config: TableConfig) -> TableLayout | None:
    """Return the layout that the tables under DATA define, or None if its directories are the classes."""
    root, is_required = directories.root, config != DEFAULT_TABLE_CONFIG
    # Neither a single directory with an image for the README nor images_part_1 is a class.
    has_classes = any(len(parent.class_nodes) > 1 for parent in directories.class_parents)
    if has_classes and not is_required and not all(map(_SHARD_DIRECTORY.search, directories.labels)):
        return _find_overriding_tables(directories)
    try:
        layout = _read_tables(root, _FORMAT_SUFFIXES, config)
    except MissingColumnError as error:
        # A target may have a single class directory, and unrelated tables next to it.
        if directories.domain_names and not is_required and not error.has_path_column:
            return None
        raise
    if layout is None and is_required:
        raise PromeaError(f"--path-column, --label-column and --image-root require a table in {root.path}.")
    return layout


def _find_table_paths(root: DirectoryNode, suffixes: tuple[str, ...]) -> Iterator[Path]:
    for node in root.walk():
        names = [name for name in node.entries.other_files if name.lower().endswith(suffixes)]
        if len(names) <= _MAX_TEXT_TABLES_PER_DIRECTORY or ".parquet" in suffixes:
            # A competition's sample submission has the columns of a label table, but dummy labels.
            yield from (node.path / name for name in names if "submission" not in name.lower())


def _read_tables(
    root: DirectoryNode, formats: Sequence[tuple[str, ...]], config: TableConfig
) -> TableLayout | None:
    errors: dict[Path, MissingColumnError] = {}
    for suffixes in formats:
        tables, records = [], []
        for path in _find_table_paths(root, suffixes):
            try:
                table = read_table(path, config)
                if "confidence" not in table.header:  # the output of promea predict
                    records.append(list(read_records(table, config)))
                    tables.append(table)
            except MissingColumnError as error:
                errors[path] = error
        if tables:
            locations = naming_conventions.parse_table_locations([table.path for table in tables], root.path)
            label_tables = list(zip(tables, records, locations, strict=True))
            layout = TableLayout(label_tables, root.path, config, alias=root.name)
            if names := format_names(errors):
                layout.warnings.append(f"These tables lack a path or label column and are skipped: {names}.")
            return layout

    def get_priority(path: Path) -> tuple[bool, bool]:
        split_word, _ = naming_conventions.parse_split_name(str(path.relative_to(root.path)))
        return errors[path].has_path_column, split_word == "train"

    if errors:  # the columns of the training table are the most relevant
        raise errors[max(errors, key=get_priority)]
    return None


def _find_overriding_tables(directories: DirectoryLayout) -> TableLayout | None:
    """Return the table layout if the directories are only storage, so that each mixes several labels."""
    root, directory_names = directories.root, directories.labels
    try:
        layout = _read_tables(root, _FORMAT_SUFFIXES[1:3], DEFAULT_TABLE_CONFIG)
        label_sets = _group_labels(layout, directories) if layout else []
    except PromeaError:  # errors in an optional table are irrelevant
        return None
    label_count = len(set().union(*label_sets))
    # If the labels subdivide every directory, such as breeds in cat/ and dog/, the directories are classes.
    is_subdivision = len(label_sets) == len(directory_names) and sum(map(len, label_sets)) == label_count
    if layout and not is_subdivision and any(len(labels) > 1 for labels in label_sets):
        layout.warnings.append(
            f"The classes come from the tables in {root.path}, not from the directories "
            f"{format_names(sorted(directory_names), 5)}, which mix their labels."
        )
        return layout
    if label_count != len(label_sets):
        directories.table_warnings.append(
            f"The classes come from the directories, although a table in {root.path} has other labels. "
            "To use the table, pass it as DATA or select its column with --label-column."
        )
    return None


def _group_labels(layout: TableLayout, directories: DirectoryLayout) -> list[set[str]]:
    """Return the tables' labels in each class directory, or nothing if they include a directory name."""
    if not set(map(normalize_name, layout.labels)).isdisjoint(map(normalize_name, directories.labels)):
        return []
    class_nodes = directories.class_directories
    names = {str(node.path): class_node.name for class_node in class_nodes for node in class_node.walk()}
    labels_by_directory: dict[str, set[str]] = defaultdict(set)
    for domain in filter(None, (layout.read_domain(name, {}) for name in layout.domain_names)):
        for sample in domain.samples:
            if directory_name := names.get(sample.path.rpartition("/")[0]):
                labels_by_directory[directory_name].add(sample.label)
    return list(labels_by_directory.values())
