"""Read the labels and the class frequencies that a user gives for a target domain."""

import difflib
import math
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import Literal

from promea.config.settings import DEFAULT_TABLE_CONFIG
from promea.data.class_names import is_placeholder_label, normalize_name
from promea.data.layouts.tables.columns import read_records
from promea.data.layouts.tables.readers import read_table
from promea.errors import PromeaError, format_names, require

MIN_MISSPELLING_SIMILARITY = 0.8

type ClassFrequencies = Literal["equal"] | Mapping[str, float]


def read_labels(path: Path, image_arguments: Sequence[str], classes: Sequence[str]) -> dict[str, str]:
    """Return each labeled image's class, by absolute path. A row with an empty label is skipped.

    A relative path may start from the working directory, the table's directory, or a directory of images.
    """
    table = read_table(path, DEFAULT_TABLE_CONFIG)
    directories = [Path(), path.parent, *filter(Path.is_dir, map(Path, image_arguments))]
    spellings = {normalize_name(name): name for name in classes}
    labels: dict[str, str] = {}
    for record in read_records(table, DEFAULT_TABLE_CONFIG):
        key, location = normalize_name(record.label), f"{path}, {table.row_unit} {record.row_number}"
        if not record.label or (key not in spellings and is_placeholder_label(record.label)):
            continue
        require(not record.has_surplus_cells, f"{location} has more cells than the header: quote its commas")
        image, label = (
            _resolve_path(record.path, directories, location),
            spellings.setdefault(key, record.label),
        )
        if labels.setdefault(image, label) != label:
            raise PromeaError(f"{location}: {record.path!r} is labeled both {labels[image]!r} and {label!r}")
    require(bool(labels), f"{path} has no label: fill in its column 'label', and save it")
    _check_new_classes(Counter(labels.values()), classes, path)
    return labels


def resolve_frequencies(frequencies: ClassFrequencies, classes: Sequence[str]) -> list[float]:
    """Return one fraction for each class. The given values may be fractions, percentages or counts."""
    if not isinstance(frequencies, Mapping):
        require(
            frequencies == "equal", f"class_frequencies={frequencies!r}; expected 'equal' or a value by class"
        )
        frequencies = dict.fromkeys(classes, 1.0)
    values = {normalize_name(str(name)): value for name, value in frequencies.items()}
    require(
        len(frequencies) == len(classes) and values.keys() == set(map(normalize_name, classes)),
        f"class_frequencies names {format_names(frequencies)}; expected each of {format_names(classes)}",
    )
    is_valid = all(isinstance(x, Real) and 0 <= float(x) < math.inf for x in values.values()) and any(
        values.values()
    )
    require(
        is_valid, f"class_frequencies must be numbers of 0 or more, not all 0, but got {dict(frequencies)}"
    )
    total = sum(values.values())
    return [float(values[normalize_name(name)] / total) for name in classes]


def _resolve_path(name: str, directories: Sequence[Path], location: str) -> str:
    candidates = (
        directory / spelling for directory in directories for spelling in (name, name.replace("\\", "/"))
    )
    files = {os.path.realpath(path): os.path.abspath(path) for path in candidates if os.path.isfile(path)}  # noqa: PTH100, PTH113
    require(bool(files), f"{location}: the image {name!r} does not exist")
    require(
        len(files) == 1, f"{location}: {name!r} may be {format_names(files.values())}. Use absolute paths"
    )
    return next(iter(files.values()))


def _check_new_classes(counts: Counter[str], classes: Sequence[str], path: Path) -> None:
    new_classes = [name for name in counts if name not in classes]
    require(
        len(new_classes) < max(2, len(counts)),
        f"{path} has the labels {format_names(counts)}; expected at least one of {format_names(classes)}",
    )
    for name in (name for name in new_classes if counts[name] == 1):
        others = [other for other in (*classes, *new_classes) if other != name]
        if matches := difflib.get_close_matches(name, others, 1, MIN_MISSPELLING_SIMILARITY):
            raise PromeaError(
                f"{path} has the label {name!r} once. Correct it if it means {matches[0]!r}, "
                "or label a second image if it is a new class"
            )
