"""Find, split and decode the source domains for training. No other domain is read."""

import hashlib
import json
from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from torch import Tensor

from promea.config.recipes import ResizeMode
from promea.config.settings import RuntimeConfig, SourceConfig
from promea.data.class_names import read_class_map
from promea.data.domain import Domain, join_domain_names, merge_classes
from promea.data.duplicates.identification import identify_images
from promea.data.duplicates.matching import compute_duplicate_mask, group_duplicates
from promea.data.duplicates.signatures import ImageIdentities
from promea.data.layouts.detection import read_data
from promea.data.loading.image_store import ImageStore, open_store
from promea.data.loading.pixel_formats import MAX_BIT_DEPTH, MIN_BIT_DEPTH
from promea.data.train_validation_split import (
    SplitIndices,
    check_class_count,
    describe_class_sizes,
    split_source,
    split_with_duplicates,
)
from promea.errors import PromeaError, format_names, format_unreadable_report, require
from promea.formats.run import RunRecord
from promea.runtime.device import DeviceContext
from promea.runtime.memory import compute_pixel_budget
from promea.utils.progress import log


@dataclass(frozen=True)
class SourceFiles:
    """The training files, followed by the validation files."""

    domain_names: tuple[str, ...]
    classes: list[str]
    paths: list[str]
    labels: np.ndarray
    domains: np.ndarray
    """Each file's index in `domain_names`."""
    identities: ImageIdentities
    training_count: int
    bit_depth: int

    @property
    def name(self) -> str:
        return join_domain_names(self.domain_names)

    @property
    def digests(self) -> np.ndarray:
        return self.identities.digests

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the images, labels and split. It does not depend on the file paths."""
        layout = json.dumps([self.classes, self.training_count]).encode()
        content = self.digests.astype("<u8").tobytes() + self.labels.astype("<i8").tobytes()
        if len(self.domain_names) > 1:
            content += self.domains.astype("<i8").tobytes()
        return hashlib.sha256(layout + content).hexdigest()


class RecordedSource(NamedTuple):
    """The source domain as an existing run recorded it."""

    name: str
    fingerprint: str
    bit_depth: int

    @classmethod
    def from_record(cls, record: RunRecord) -> "RecordedSource":
        return cls(record.settings.source, record.data.fingerprint, record.data.bit_depth)


def find_source(
    data: str | Path, settings: SourceConfig, recorded: RecordedSource | None = None
) -> SourceFiles:
    """If the images are those of `recorded`, keep its split, name and bit depth, so that the run resumes."""
    class_map = read_class_map(settings.class_map) if settings.class_map else None
    domains = read_data(data, class_map, settings).get_source_domains(settings.source_names)
    if len(domains) == 1:
        files = _split_domain(domains[0], domains[0].classes, settings, recorded)
    else:
        classes = merge_classes(domains, has_class_map=class_map is not None)
        files = _concatenate_domains([_split_domain(domain, classes, settings) for domain in domains])
    if MIN_BIT_DEPTH < files.bit_depth < MAX_BIT_DEPTH:
        log.info("The 16-bit images of %r are scaled by their %d-bit range", files.name, files.bit_depth)
    return files


def _split_domain(
    domain: Domain, classes: list[str], settings: SourceConfig, recorded: RecordedSource | None = None
) -> SourceFiles:
    check_class_count(domain)
    identities = identify_images([sample.path for sample in domain.samples])

    if recorded is not None:
        # The run may come from a version whose split grouped only byte-identical duplicates.
        with suppress(PromeaError):
            split = split_source(domain, identities.digests, settings.split_seed, warn=False)
            files = _select_files(domain, classes, identities, split)
            if files.fingerprint == recorded.fingerprint:
                return replace(files, domain_names=(recorded.name,), bit_depth=recorded.bit_depth)

    duplicate_groups = group_duplicates(identities)
    split = split_with_duplicates(domain, identities.digests, duplicate_groups, settings.split_seed)
    for warning in describe_class_sizes(domain, split, getattr(settings, "balanced", False)):
        log.warning(warning)
    files = _select_files(domain, classes, identities, split)
    if recorded is not None and files.fingerprint == recorded.fingerprint:
        return replace(files, domain_names=(recorded.name,))
    return files


def _select_files(
    domain: Domain, classes: list[str], identities: ImageIdentities, split: SplitIndices
) -> SourceFiles:
    indices = np.concatenate(split)
    paths = [domain.samples[index].path for index in indices]
    labels, selected = domain.get_class_indices(classes)[indices], identities.select(indices)
    return SourceFiles(
        (domain.name,),
        classes,
        paths,
        labels,
        np.zeros_like(labels),
        selected,
        len(split.train),
        selected.bit_depth,
    )


def _concatenate_domains(parts: Sequence[SourceFiles]) -> SourceFiles:
    """Each domain keeps its split, except for validation images that duplicate another's training images."""
    names, paths = tuple(part.name for part in parts), [path for part in parts for path in part.paths]
    identities = ImageIdentities.concatenate([part.identities for part in parts])
    domains = np.repeat(np.arange(len(parts)), [len(part.paths) for part in parts])
    is_training = np.concatenate([np.arange(len(part.paths)) < part.training_count for part in parts])
    train, validation = np.flatnonzero(is_training), np.flatnonzero(~is_training)
    validation = validation[~compute_duplicate_mask(identities.select(validation), identities.select(train))]
    message = f"Each validation image of {format_names(names)} is a duplicate of a training image."
    require(len(validation) > 0, message)
    indices = np.concatenate([train, validation])
    return SourceFiles(
        names,
        parts[0].classes,
        [paths[index] for index in indices],
        np.concatenate([part.labels for part in parts])[indices],
        domains[indices],
        identities.select(indices),
        len(train),
        identities.bit_depth,
    )


@dataclass(frozen=True)
class SourceImages:
    """`split` indexes the arrays and the store, and excludes unreadable images."""

    domain_names: tuple[str, ...]
    classes: list[str]
    labels: np.ndarray
    domains: np.ndarray
    digests: np.ndarray
    split: SplitIndices
    store: ImageStore

    @property
    def name(self) -> str:
        return join_domain_names(self.domain_names)

    @property
    def largest_domain_name(self) -> str:
        return self.domain_names[np.bincount(self.domains[self.split.train], minlength=1).argmax()]

    @property
    def image_size(self) -> int:
        return self.store.image_size

    def sample_indices(self, count: int) -> np.ndarray:
        """Return `count` training indices ordered by digest, a pseudorandom order that no seed affects."""
        return self.split.train[np.argsort(self.digests[self.split.train], kind="stable")[:count]]

    def sample_balanced_indices(self, count: int, fill: bool = False) -> np.ndarray:
        """Like `sample_indices`, with the same limit of at least two images for each class.

        With `fill`, the larger classes supply what the smaller ones lack.
        """
        shuffled = self.sample_indices(len(self.split.train))
        return shuffled[sample_balanced_rows(self.labels[shuffled], count, len(self.classes), fill)]

    def iterate_batches(self, indices: np.ndarray, batch_size: int) -> Generator[Tensor]:
        starts = range(0, len(indices), batch_size)
        return self.store.iterate_batches(indices[start : start + batch_size] for start in starts)

    def iterate_training_indices(
        self, seed: int, batch_size: int, steps: range, balanced: bool
    ) -> Iterator[np.ndarray]:
        """Yield full batches from consecutive shuffled epochs. A batch depends only on its step index."""
        train = self.split.train
        weights = 1 / np.bincount(self.labels[train])[self.labels[train]]
        weights /= weights.sum()
        epoch, offset = divmod(steps.start * batch_size, len(train))
        pending = train[:0]
        for _ in steps:
            while len(pending) < batch_size:
                rng = np.random.default_rng([seed, epoch])
                order = rng.choice(train, len(train), p=weights) if balanced else rng.permutation(train)
                pending, offset, epoch = np.concatenate([pending, order[offset:]]), 0, epoch + 1
            yield pending[:batch_size]
            pending = pending[batch_size:]


def sample_balanced_rows(labels: np.ndarray, count: int, class_count: int, fill: bool) -> np.ndarray:
    """Return the first rows of each class, sorted by class. See `SourceImages.sample_balanced_indices`."""
    rows = np.argsort(labels, kind="stable")
    rank_in_class = np.arange(len(rows)) - np.searchsorted(labels[rows], labels[rows])
    limit = max(2, count // class_count)
    if fill:
        limit = max(limit, np.sort(rank_in_class)[min(count, len(rows)) - 1] + 1)
    return rows[rank_in_class < limit]


def check_unreadable_images(errors: list[str], skip_bad_files: bool) -> None:
    """Raise `PromeaError` for any error, or with `skip_bad_files` log them."""
    if errors:
        report = format_unreadable_report(errors)
        require(skip_bad_files, f"{report}\nRepair or remove them, or exclude them with --skip-bad-files.")
        log.warning(report)


def open_source(
    files: SourceFiles,
    image_size: int,
    skip_bad_files: bool,
    runtime: RuntimeConfig,
    device_context: DeviceContext,
    local_world_size: int = 1,
    resize: ResizeMode = "stretch",
) -> SourceImages:
    """Decode every file, so that all unreadable ones are reported before the first step.

    On a CPU, the `local_world_size` processes of this machine share the default memory budget.
    """
    device, decoder = device_context.device, runtime.decoder
    budget = compute_pixel_budget(runtime, device)
    if device.type == "cpu" and runtime.memory_gb is None:
        budget //= local_world_size
    store = open_store(
        files.paths, files.digests, image_size, device, budget, decoder, files.bit_depth, resize
    )
    if store.pixels is None:
        log.info("The images do not fit in memory, so they are streamed from their files")
    check_unreadable_images(list(store.decode_errors.values()), skip_bad_files)

    readable = np.setdiff1d(np.arange(len(files.paths)), list(store.decode_errors))
    is_training = readable < files.training_count
    split = SplitIndices(readable[is_training], readable[~is_training])
    for label in np.setdiff1d(files.labels, files.labels[split.train]):
        raise PromeaError(f"The class {files.classes[label]!r} has no readable training image.")
    require(len(split.validation) > 0, f"The validation split of {files.name!r} has no readable image.")
    return SourceImages(
        files.domain_names, files.classes, files.labels, files.domains, files.digests, split, store
    )
