"""`promea data check`: report a dataset's classes, splits, duplicates and unreadable files."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from promea.config.settings import DEFAULT_TABLE_CONFIG, TableConfig
from promea.data.class_names import normalize_name
from promea.data.domain import Domain
from promea.data.duplicates.digests import compute_file_digests, match_digests
from promea.data.duplicates.matching import group_duplicates
from promea.data.duplicates.signatures import ImageIdentities, compute_signatures
from promea.data.layouts.detection import read_data
from promea.data.layouts.directory_layout import DirectoryLayout
from promea.data.loading.pixel_formats import MAX_BIT_DEPTH, MIN_BIT_DEPTH
from promea.data.train_validation_split import describe_class_sizes, split_with_duplicates
from promea.errors import PromeaError


class DomainReport(msgspec.Struct):
    """The schema of one domain in `promea data check --json`. The field names are the public keys."""

    error: str | None = None
    """The reason why the domain cannot be read."""
    images: int = 0
    classes: dict[str, int] = {}
    missing_classes: list[str] = []
    """Classes that occur only in other domains."""
    splits: dict[str, int] = {}
    """Image counts before duplicates are dropped. Without a predefined validation split, it is seeded."""
    split_origin: str = ""
    lists: list[str] = []
    not_a_source: str | None = None
    """The error that training on this domain would raise."""
    duplicates: list[list[str]] = []
    """The groups of files that are identical, re-encoded or resized versions of one image."""
    conflicting_duplicates: list[list[str]] = []
    """The groups of duplicates that have more than one class."""
    validation_twins: list[str] = []
    """Validation images that duplicate a training image. Training drops them."""
    test_twins: list[str] = []
    shared_with_other_domains: int = 0
    bad_files: dict[str, str] = {}
    warnings: list[str] = []


class LabelIssue(msgspec.Struct, frozen=True):
    """An image whose label is probably wrong. The field names are the public keys."""

    path: str
    label: str
    suggested_label: str
    domain: str
    odds: float
    """The probability of `suggested_label` over that of `label`."""


class DataReport(msgspec.Struct):
    """The schema of `promea data check --json`. The field names are the public keys."""

    path: str
    domains: dict[str, DomainReport] = {}
    empty_folders: list[str] = []
    broken_links: list[str] = []
    """Broken symbolic links at the level of a class or domain directory."""
    ignored_files: list[str] = []
    warnings: list[str] = []
    label_issues: list[LabelIssue] | None = None
    """None without an audit."""

    @property
    def ok(self) -> bool:
        """Whether every domain and every image can be read."""
        return not (self.broken_links or any(item.error or item.bad_files for item in self.domains.values()))

    def to_dict(self) -> dict[str, Any]:
        return {"ok": self.ok, **msgspec.to_builtins(self)}


def check_data(
    path: str | Path,
    class_map: Mapping[str, str] | None = None,
    seed: int = 0,
    table: TableConfig = DEFAULT_TABLE_CONFIG,
) -> DataReport:
    """Decode every image. An error in one domain is reported, and the other domains are still checked."""
    dataset = read_data(path, class_map, table)
    report = DataReport(str(dataset.path), warnings=dataset.layout.warnings)
    identities = {}
    for name in dataset.domain_names:
        try:
            domain = dataset.get_domain(name, warn=False)
        except PromeaError as error:
            report.domains[name] = DomainReport(error=str(error))
        else:
            paths = [sample.path for sample in domain.samples]
            signatures, errors = compute_signatures(paths, f"Checking {name}")
            identities[name] = ImageIdentities(compute_file_digests(paths), signatures)
            report.domains[name] = _check_domain(domain, identities[name], seed)
            report.domains[name].bad_files = {paths[index]: error for index, error in errors.items()}
    if len(identities) > 1:
        _compare_domains(report, identities)
    if isinstance(dataset.layout, DirectoryLayout):
        _report_unused_paths(report, dataset.layout)
    return report


def _check_domain(domain: Domain, identities: ImageIdentities, seed: int) -> DomainReport:
    samples, group_digests = domain.samples, group_duplicates(identities)
    report = DomainReport(
        images=len(samples),
        classes=dict(sorted(Counter(sample.label for sample in samples).items())),
        lists=list(domain.split_list_paths),
        warnings=list(domain.warnings),
    )
    if MIN_BIT_DEPTH < (bit_depth := identities.bit_depth) < MAX_BIT_DEPTH:
        report.warnings.append(f"The 16-bit images use {bit_depth} bits, and are scaled by that range.")
    _check_splits(report, domain, identities.digests, group_digests, seed)

    unique_digests, counts = np.unique(group_digests, return_counts=True)
    duplicate_groups = defaultdict(list)
    for index in np.flatnonzero(match_digests(group_digests, unique_digests[counts > 1])).tolist():
        duplicate_groups[group_digests[index]].append(samples[index])
    for group in duplicate_groups.values():
        report.duplicates.append([sample.path for sample in group])
        if len({sample.label for sample in group}) > 1:
            report.conflicting_duplicates.append(report.duplicates[-1])
    return report


def _check_splits(
    report: DomainReport, domain: Domain, file_digests: np.ndarray, group_digests: np.ndarray, seed: int
) -> None:
    splits = np.array([sample.split or "unassigned" for sample in domain.samples], "U10")
    origin = "lists" if domain.split_list_paths else "given"
    if "val" not in splits:
        origin = f"{origin}, validation seeded" if set(splits) != {"unassigned"} else "seeded"
    try:
        indices = split_with_duplicates(domain, file_digests, group_digests, seed, warn=False)
    except PromeaError as error:
        report.not_a_source = str(error)
    else:
        splits[indices.train], splits[indices.validation] = "train", "val"
        report.warnings += describe_class_sizes(domain, indices)
    report.split_origin = origin
    report.splits = {name: int((splits == name).sum()) for name in ("train", "val", "test", "unassigned")}

    is_in_training = match_digests(group_digests, group_digests[splits == "train"])
    report.validation_twins, report.test_twins = (
        [domain.samples[index].path for index in np.flatnonzero(is_in_training & (splits == name)).tolist()]
        for name in ("val", "test")
    )


def _compare_domains(report: DataReport, identities: dict[str, ImageIdentities]) -> None:
    offsets = np.cumsum([len(images) for images in identities.values()])[:-1]
    group_digests = np.split(group_duplicates(ImageIdentities.concatenate([*identities.values()])), offsets)
    classes = {normalize_name(name): name for domain in report.domains.values() for name in domain.classes}
    unique_digests, counts = np.unique(np.concatenate([*map(np.unique, group_digests)]), return_counts=True)
    for name, digests in zip(identities, group_digests, strict=True):
        domain = report.domains[name]
        missing_keys = classes.keys() - map(normalize_name, domain.classes)
        domain.missing_classes = sorted(classes[key] for key in missing_keys)
        domain.shared_with_other_domains = int(match_digests(digests, unique_digests[counts > 1]).sum())


def _report_unused_paths(report: DataReport, layout: DirectoryLayout) -> None:
    report.broken_links = layout.broken_links
    reported_paths = set(report.broken_links).union(*(domain.lists for domain in report.domains.values()))
    for node in layout.root.walk():
        entries = node.entries
        unused_names = entries.other_files + entries.broken_links
        if not (entries.images or entries.directories or unused_names or entries.error):
            report.empty_folders.append(str(node.path))
        paths = (str(node.path / name) for name in entries.ignored + unused_names + node.companion_files)
        report.ignored_files += [path for path in paths if path not in reported_paths]
