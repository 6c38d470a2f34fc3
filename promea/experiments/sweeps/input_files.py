"""The files that a sweep depends on, known by their content."""

import hashlib
import json
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from promea.config.settings import TableConfig
from promea.data.class_names import read_class_map
from promea.data.duplicates.identification import identify_images
from promea.data.duplicates.matching import group_duplicates
from promea.data.layouts.detection import Domain, MultiDomainDataset, read_data
from promea.data.train_validation_split import compute_file_digests, split_with_duplicates
from promea.errors import format_names, require
from promea.experiments.sweeps.results import hash_json
from promea.methods.registry import hash_method_sources


class SweepDataset:
    """A data set under one class map and one set of table settings."""

    def __init__(self, path: Path, class_map: Path | None, table: TableConfig) -> None:
        self.dataset: MultiDomainDataset = read_data(
            path, read_class_map(class_map) if class_map else None, table
        )
        names = self.dataset.domain_names
        require(
            len(names) > 1,
            f"a sweep scores on domains that it did not train on, and {path} has only {format_names(names)}. "
            "Give a folder of domains, or use `promea train`.",
        )
        self.domains = [self.dataset.get_domain(name) for name in names]
        self._training_counts: dict[tuple[str, int], int] = {}

    @cached_property
    def digests(self) -> dict[str, Any]:
        return {d.name: compute_file_digests([sample.path for sample in d.samples]) for d in self.domains}

    @cached_property
    def description(self) -> dict[str, Any]:
        domains = {
            d.name: {"images": len(d.samples), "fingerprint": self._hash_domain(d)} for d in self.domains
        }
        classes = sorted({name for domain in self.domains for name in domain.classes})
        return {"name": self.dataset.path.name, "classes": classes, "domains": domains}

    @cached_property
    def stat_fingerprint(self) -> str:
        return hash_file_stats(sample.path for domain in self.domains for sample in domain.samples)

    def count_training_images(self, source: Domain, split_seed: int) -> int:
        """This also refuses a source that cannot be trained on, or that lacks a class of a target."""
        if (source.name, split_seed) not in self._training_counts:
            for target in self.domains:
                target.get_class_indices(source.classes)
            images = identify_images([sample.path for sample in source.samples])
            split = split_with_duplicates(
                source, images.digests, group_duplicates(images), split_seed, warn=False
            )
            self._training_counts[source.name, split_seed] = len(split.train)
        return self._training_counts[source.name, split_seed]

    def _hash_domain(self, domain: Domain) -> str:
        labels = json.dumps([(sample.label, sample.split) for sample in domain.samples]).encode()
        return hashlib.sha256(labels + self.digests[domain.name].astype("<u8").tobytes()).hexdigest()[:32]


def make_absolute(path: Path) -> Path:
    """Return a path that is valid without the working directory. Links are resolved only to remove ".."."""
    return path.resolve() if ".." in path.parts else path.absolute()


def hash_content(path: Path) -> str:
    """Of a file, or of all the files in a folder."""
    if path.is_dir():
        visible = sorted(child for child in path.iterdir() if not child.name.startswith("."))
        return "sha256:" + hash_json([(child.name, hash_content(child)) for child in visible])[:32]
    with path.open("rb") as file:
        return "sha256:" + hashlib.file_digest(file, "sha256").hexdigest()[:32]


def hash_method(path: str) -> str:
    """Hash a method file and its local imports, in the length of `content_digest`."""
    return hash_method_sources(path)[: len("sha256:") + 32]


def hash_file_stats(paths: Iterable[str | Path]) -> str:
    """Changes when one of the files is written, and is much quicker than reading them."""
    states = []
    for path in paths:
        with suppress(OSError, ValueError):
            status = Path(path).stat()
            states.append((str(path), status.st_size, int(status.st_mtime)))
    return hash_json(states)
