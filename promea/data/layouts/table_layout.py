"""The table layout: CSV, JSON or Parquet rows with a path, a label, and optionally a domain and a split.

- Labels are text, so `NA` and `007` stay as they are. A list of labels is rejected. A label such as `scab
  rust` beside `scab` and `rust` is a class of its own, with a warning.
- An invalid row is rejected by number. Test rows without a label, and rows without a domain, are excluded
  with a warning.
- If none of a domain's paths exists, its images are searched for in the subdirectories, with or without a
  suffix. Directories named after the row's domain, class or split win, and a tie is an error.
- `pets.csv` is the domain `pets`. A generic name, such as `metadata.csv`, `labels.csv` or `train.csv`, yields
  to the nearest directory that is not a split.
"""

# pathlib would raise for names that are too long, and dominate the run time.
# ruff: noqa: PTH100, PTH118

import os
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from promea.config.settings import TableConfig
from promea.data.class_names import (
    PLACEHOLDER_HINT,
    find_placeholder_labels,
    normalize_name,
    resolve_class_names,
)
from promea.data.domain import SPLIT_NAMES, SPLIT_PRECEDENCE, Domain, Sample, SplitName
from promea.data.layouts.naming_conventions import TableLocation, parse_split_name
from promea.data.layouts.tables.columns import VALUE_SEPARATOR, Record, Table
from promea.data.layouts.tables.image_index import ImageIndex
from promea.errors import PromeaError, format_names, require

type LabelTable = tuple[Table, list[Record], TableLocation]


class _Row(NamedTuple):
    record: Record
    table: Table
    split: SplitName | None

    def create_error(self, message: str) -> PromeaError:
        return PromeaError(f"{self.table.path}, {self.table.row_unit} {self.record.row_number}: {message}")


class TableLayout:
    """A row is validated only when its domain is read, so an error in one domain does not affect another."""

    ambiguous_directories: tuple[str, ...] = ()

    def __init__(self, tables: Sequence[LabelTable], root: Path, config: TableConfig, alias: str) -> None:
        """`root` contains the tables. `alias` also selects the domain, if there is only one."""
        self._root = root
        self._image_root = config.image_root and Path(os.path.abspath(config.image_root.expanduser()))
        if self._image_root and not self._image_root.is_dir():
            raise PromeaError(f"--image-root {str(self._image_root)!r} is not a directory.")
        self._rows: dict[str, list[_Row]] = defaultdict(list)
        self.warnings: list[str] = []
        name_counts: Counter[str] = Counter()
        for table, records, location in tables:
            for record in records:
                if domain := location.domain if record.domain is None else record.domain:
                    name_counts[domain] += 1
                    split = SPLIT_NAMES.get(normalize_name(record.split or location.split))
                    self._rows[normalize_name(domain)].append(_Row(record, table, split))
            if row_numbers := [record.row_number for record in records if record.domain == ""]:
                rows = f"{table.row_unit.title()}s {format_names(row_numbers, 5)}"
                self.warnings.append(f"{rows} of {table.path} have no domain and are skipped.")
        # The most frequent spelling becomes the domain name.
        names = sorted(sorted(name_counts), key=name_counts.__getitem__)
        self._domain_names_by_key = {normalize_name(name): name for name in names}
        self.domain_names = names = sorted(self._domain_names_by_key.values())
        has_domain_column = any(record.domain for _, records, _ in tables for record in records)
        self.aliases = {normalize_name(alias): names[0]} if len(names) == 1 and not has_domain_column else {}

    @property
    def labels(self) -> set[str]:
        return {row.record.label for rows in self._rows.values() for row in rows} - {""}

    def read_domain(self, name: str, class_map: Mapping[str, str]) -> Domain | None:
        if (key := normalize_name(name)) not in self._rows:
            return None
        name, all_rows, warnings = self._domain_names_by_key[key], self._rows[key], []
        # Competitions publish their test images without labels.
        rows = [row for row in all_rows if row.record.label or row.split != "test"]
        if unlabeled_count := len(all_rows) - len(rows):
            warnings.append(f"{unlabeled_count} test images of {name!r} have no label and are skipped.")
        for row in rows or all_rows:
            if message := _find_record_error(row.record):
                raise row.create_error(message)
        label_counts = Counter(row.record.label for row in rows)
        placeholders = find_placeholder_labels(label_counts, class_map)
        for label in sorted(placeholders):
            warnings.append(f"{label_counts[label]} images labeled {label!r} are skipped. {PLACEHOLDER_HINT}")
        rows = [row for row in rows if row.record.label not in placeholders]
        require(bool(rows), " ".join([f"Domain {name!r} has no labeled image.", *warnings]))
        # Hugging Face names the only split of an unsplit dataset "train".
        if len({row.split for row in rows}) == 1 and not any(row.record.split for row in rows):
            rows = [row._replace(split=None) for row in rows]

        groups = ((row.record.label for row in rows if row.split == split) for split in SPLIT_PRECEDENCE)
        class_names = resolve_class_names(name, groups, class_map)
        samples = self._create_samples(rows, name, class_names)
        if repeat_count := len(rows) - len(samples):
            paths = format_names(dict.fromkeys(row.table.path for row in rows), 3)
            warnings.append(f"{repeat_count} rows of {paths} repeat an image, which is used once.")
        classes = sorted(set(class_names.values()))
        if combined_labels := format_names(_find_combined_labels(classes), 5):
            warnings.append(
                f"The labels {combined_labels} are made of other labels. An image has one class, so each "
                "combination is a separate class; --class-map FILE can merge them."
            )
        return Domain(name, samples, classes, warnings=warnings)

    def _create_samples(self, rows: list[_Row], domain: str, class_names: Mapping[str, str]) -> list[Sample]:
        samples: dict[str, Sample] = {}
        for table, group in groupby(rows, lambda row: row.table):
            table_rows = []
            for row in group:
                path = posixpath.normpath(row.record.path.replace("\\", "/"))
                table_rows.append(row._replace(record=row.record._replace(path=path)))
            if table.image_column is None:  # so that the row order has no effect
                table_rows.sort(key=lambda row: row.record.path.split("/"))
            for row, path in zip(table_rows, self._resolve_paths(table, table_rows, domain), strict=True):
                sample = Sample(path, class_names[row.record.label], row.split)
                previous = samples.get(path, sample)
                if previous.label != sample.label:
                    labels = f"{previous.label!r} and {sample.label!r}"
                    raise row.create_error(f"{row.record.path} is labeled both {labels}; expected one class.")
                samples[path] = min(previous, sample, key=lambda sample: SPLIT_PRECEDENCE.index(sample.split))
        return list(samples.values())

    @cached_property
    def _image_index(self) -> ImageIndex:
        return ImageIndex(self._image_root or self._root)

    def _resolve_paths(self, table: Table, rows: list[_Row], domain: str) -> list[str]:
        """Search only if none of the paths exists, so that a missing file is never replaced by another."""
        base_directory = self._image_root or table.path.parent
        paths = [os.path.join(base_directory, row.record.path) for row in rows]
        if any(map(os.path.isfile, paths)):
            return paths

        hint = "Specify the image directory with --image-root DIR."
        table_split = SPLIT_NAMES.get(parse_split_name(table.path.stem)[0] or "")
        other_domains = self._domain_names_by_key.keys() - {normalize_name(domain)}
        has_match = False
        for index, row in enumerate(rows):
            path, split = row.record.path, table_split or row.split
            preferred_keys = {normalize_name(domain), normalize_name(row.record.label)}
            if candidates := self._image_index.find_candidates(path, split, preferred_keys, other_domains):
                if len(candidates) > 1:
                    raise row.create_error(f"{path} could be {format_names(candidates, 3)}. {hint}")
                paths[index], has_match = candidates[0], True
        if has_match:
            return paths
        # Paths may be relative to the parent of annotations/, or to the working directory of a script.
        for directory in () if self._image_root else (table.path.parent.parent, Path.cwd()):
            paths = [os.path.join(directory, row.record.path) for row in rows]
            if 2 * sum(map(os.path.isfile, paths)) > len(paths):
                return paths
        raise PromeaError(
            f"None of the {len(rows)} images that {table.path} lists for domain {domain!r} exists. Paths "
            f"such as {rows[0].record.path!r} are relative to {base_directory}, and no image under "
            f"{self._image_index.root} matches them. {hint}"
        )


def _find_record_error(record: Record) -> str | None:
    if "\n" in record.path + record.label + record.split:
        return "a cell spans several lines. Check for an unclosed quote."
    if record.has_surplus_cells:
        return "there are more cells than columns. Quote cells that contain the delimiter."
    if not record.path or not record.label:
        return f"the {'label' if record.path else 'path'} is empty. Fill it in or remove the row."
    if VALUE_SEPARATOR in record.label:
        return f"it has the labels {format_names(record.label.split(VALUE_SEPARATOR))}; expected one class."
    if record.split and normalize_name(record.split) not in SPLIT_NAMES:
        return f"the split {record.split!r} is not one of {format_names(SPLIT_PRECEDENCE[:3])}."
    return None


def _find_combined_labels(labels: Collection[str]) -> list[str]:
    """Return the labels, such as "scab rust", that combine several of the other labels."""
    keys = set(map(normalize_name, labels))

    def match_parts(label: str, separators: str) -> list[bool]:
        parts = {normalize_name(part.strip("[]'\" ")) for part in re.split(separators, label)} - {""}
        return [part in keys for part in parts] if len(parts) > 1 else [False]

    # A space also occurs inside one name, such as "hot dog", so there every part must be a label.
    return [name for name in labels if any(match_parts(name, "[,;|]")) or all(match_parts(name, "[ /+&]"))]
