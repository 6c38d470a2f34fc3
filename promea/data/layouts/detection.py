"""`read_data`: detect the layout of DATA, and read its domains. New layouts are added in `_detect_layout`."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from promea.config.settings import DEFAULT_TABLE_CONFIG, TableConfig
from promea.data.class_names import check_class_map, normalize_name
from promea.data.domain import Domain
from promea.data.layouts.directory_layout import DirectoryLayout
from promea.data.layouts.directory_tree import DirectoryNode, scan_directory_tree
from promea.data.layouts.table_layout import TableLayout
from promea.data.layouts.tables.columns import MissingColumnError
from promea.data.layouts.tables.discovery import TABLE_SUFFIXES, find_table_layout, read_single_table
from promea.errors import PromeaError, format_names, require
from promea.utils.progress import log

type Layout = DirectoryLayout | TableLayout

_LAYOUT_HINT = "DATA is a directory of classes (CLASS/IMAGE) or of domains (DOMAIN/CLASS/IMAGE), or a table."
_ARCHIVE_SUFFIXES = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz", ".7z", ".rar")


@dataclass(eq=False)
class MultiDomainDataset:
    """Reads each domain lazily, and independently of the other domains."""

    path: Path
    layout: Layout
    class_map: Mapping[str, str]
    _domains: dict[str, Domain] = field(default_factory=dict, init=False)

    @property
    def domain_names(self) -> list[str]:
        return self.layout.domain_names

    def get_domain(self, name: str, warn: bool = True) -> Domain:
        key, layout = normalize_name(name), self.layout
        if key not in self._domains:
            domain = layout.read_domain(name, self.class_map)
            if domain is None and key in layout.aliases:
                domain = layout.read_domain(layout.aliases[key], self.class_map)
            if domain is None:
                names = format_names(self.domain_names)
                raise PromeaError(f"{self.path} has no domain {name!r}. It has {names}.")
            if warn:
                for warning in [*([] if self._domains else layout.warnings), *domain.warnings]:
                    log.warning(warning)
            self._domains[key] = domain
        return self._domains[key]

    def get_source_domains(self, names: Sequence[str]) -> list[Domain]:
        """Return the distinct training domains, sorted by name."""
        if not names:
            return [self.get_source_domain(None)]
        domains = {domain.name: domain for domain in map(self.get_domain, names)}
        return [domains[name] for name in sorted(domains)]

    def get_source_domain(self, name: str | None) -> Domain:
        """Return the training domain. `name` may be None if the dataset has only one domain."""
        if name is not None:
            return self.get_domain(name)
        names = format_names(self.domain_names)
        if ambiguous_names := format_names(self.layout.ambiguous_directories):
            raise PromeaError(
                f"In {self.path}, {names} look like domains but {ambiguous_names} like classes. Choose a "
                "domain with --source NAME, or put each class's images directly in its directory."
            )
        if len(self.domain_names) > 1:
            raise PromeaError(f"{self.path} has the domains {names}. Choose one with --source NAME.")
        return self.get_domain(self.domain_names[0])


def read_data(
    path: str | Path, class_map: Mapping[str, str] | None = None, table: TableConfig = DEFAULT_TABLE_CONFIG
) -> MultiDomainDataset:
    """Find the domains of a directory or table without decoding any image."""
    # Not resolved, because the name of a symbolic link is the domain name.
    path = Path(os.path.abspath(Path(path).expanduser()))  # noqa: PTH100
    layout = _detect_layout(path, table.get_table_config())
    if not layout.domain_names:
        raise PromeaError(" ".join([f"{path} lists no images.", *layout.warnings]))
    if class_map:
        check_class_map(class_map, layout.labels, layout.domain_names, path)
    return MultiDomainDataset(path, layout, dict(class_map or {}))


def _detect_layout(path: Path, config: TableConfig) -> Layout:
    # Path.exists raises if the user has no permission for a parent directory.
    require(os.path.exists(path), f"{path} does not exist. {_LAYOUT_HINT}")  # noqa: PTH110
    if not path.is_dir():
        if path.suffix.lower() in (*TABLE_SUFFIXES, ".txt"):
            return read_single_table(path, config)
        raise PromeaError(
            f"{path} is not a directory or a CSV, JSON or Parquet table. Unpack an archive, or save a "
            "spreadsheet as CSV."
        )

    root = scan_directory_tree(path)
    layout = DirectoryLayout(root)
    contents = f"{root.image_count} images, but no class directories" if root.image_count else "no images"
    details = [*([] if root.image_count else layout.warnings), _describe_archives(root) or _LAYOUT_HINT]
    try:
        if table_layout := find_table_layout(layout, config):
            return table_layout
    except MissingColumnError as error:
        if error.has_path_column or layout.domain_names:
            raise
        details.append(str(error))
    if layout.domain_names:
        return layout
    root.check_readable()
    raise PromeaError(" ".join([f"{path} has {contents}.", *details]))


def _describe_archives(root: DirectoryNode) -> str | None:
    paths = (node.path / name for node in root.walk() for name in node.entries.other_files)
    if not (archives := [path for path in paths if path.name.lower().endswith(_ARCHIVE_SUFFIXES)]):
        return None
    names = format_names((path.relative_to(root.path) for path in archives), 5)
    return (
        f"It has the archives {names}. Archives and WebDataset shards are not read: "
        "unpack them into CLASS/IMAGE, or list the unpacked images and their labels in a CSV."
    )
