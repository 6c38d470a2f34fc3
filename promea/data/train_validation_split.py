"""Which images of the source train the model and which validate it."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from promea.data.domain import Domain
from promea.errors import PromeaError, format_names
from promea.runtime.threads import map_in_threads
from promea.utils.progress import create_progress_bar, log

MAX_CLASSES = 25_000
VALIDATION_FRACTION = 0.1
_IMBALANCE_RATIO = 10
UNREADABLE_DIGEST = 0
"""The digest of a file that cannot be read. Such files are not twins of each other."""


class SplitIndices(NamedTuple):
    """Ascending positions in the domain's samples."""

    train: np.ndarray
    validation: np.ndarray


def compute_file_digests(paths: Sequence[str]) -> np.ndarray:
    """64 bits of the SHA-256 of each file, as uint64."""
    digests = np.empty(len(paths), np.uint64)
    with create_progress_bar("Reading files", len(paths)) as bar:
        for position, digest in enumerate(map_in_threads(_compute_file_digest, paths)):
            digests[position] = digest
            bar.update()
    return digests


def _compute_file_digest(path: str) -> int:
    digest = hashlib.sha256()
    try:
        if not Path(path).is_file():  # opening a pipe would hang
            return UNREADABLE_DIGEST
        with Path(path).open("rb", buffering=0) as file:
            while block := file.read(1 << 16):
                digest.update(block)
    except (OSError, ValueError):
        return UNREADABLE_DIGEST
    return int.from_bytes(digest.digest()[:8])


def match_digests(digests: np.ndarray, among: np.ndarray) -> np.ndarray:
    """Which of `digests` are of files with the same bytes as one of `among`."""
    return np.isin(digests, among) & (digests != UNREADABLE_DIGEST)


def check_class_count(domain: Domain) -> None:
    """Refuse a source with too few or too many classes. This reads no file."""
    if len(domain.classes) < 2:
        raise PromeaError(
            f"Domain {domain.name!r} has only the class {format_names(domain.classes)}. Training needs two."
        )
    if len(domain.classes) > MAX_CLASSES:
        raise PromeaError(
            f"Domain {domain.name!r} has {len(domain.classes):,} classes, and the limit is {MAX_CLASSES:,}. "
            "Does each image have a label of its own?"
        )


def split_source(domain: Domain, digests: np.ndarray, seed: int, warn: bool = True) -> SplitIndices:
    """The data's own split where it has one; otherwise a seeded tenth of each class validates."""
    check_class_count(domain)
    if len(digests) != len(domain.samples):
        raise ValueError(f"{len(digests)} digests for {len(domain.samples)} samples")
    if domain.empty_split_paths:
        raise PromeaError(
            f"Domain {domain.name!r} has an empty split: {format_names(domain.empty_split_paths)} gives no image. "
            "Fill it, or remove it to get a seeded split."
        )
    given = np.array([sample.split or "" for sample in domain.samples])
    train, validation, unassigned = (np.flatnonzero(given == split) for split in ("train", "val", ""))
    if not len(train):
        train = unassigned
    elif len(unassigned) and warn:
        log.warning(f"{len(unassigned)} images of {domain.name!r} are in no split and are not trained on.")
    if not len(train):
        raise PromeaError(f"The training split of domain {domain.name!r} is empty.")

    labels = domain.get_class_indices(domain.classes)
    if len(untrained := np.setdiff1d(labels, labels[train])):
        names = format_names(domain.classes[label] for label in untrained)
        raise PromeaError(f"The training split of domain {domain.name!r} has no image of {names}.")

    if len(validation):
        validation = validation[~match_digests(digests[validation], digests[train])]
        cause = "each of its images is a copy of a training image"
    else:
        held_out = _sample_validation_mask(labels[train], digests[train], seed)
        train, validation = train[~held_out], train[held_out]
        cause = "no class has two different images"
    if not len(validation):
        raise PromeaError(f"The validation split of domain {domain.name!r} is empty: {cause}.")
    return SplitIndices(train, validation)


def split_with_duplicates(
    domain: Domain, digests: np.ndarray, group_digests: np.ndarray, seed: int, warn: bool = True
) -> SplitIndices:
    """Like `split_source`, with the copies that `group_digests` marks kept on one side."""
    try:
        return split_source(domain, group_digests, seed, warn)
    except PromeaError:
        if any(sample.split == "val" for sample in domain.samples):
            raise
    # The frames of a fixed camera can all be near copies of each other, and are still worth training on.
    split = split_source(domain, digests, seed, warn=False)
    if warn:
        log.warning(
            f"Each class of {domain.name!r} holds only near copies of one image. Validation therefore "
            "repeats training images, and evaluate gives this domain no score."
        )
    return split


def describe_class_sizes(domain: Domain, split: SplitIndices, is_balanced: bool = False) -> list[str]:
    """Return warnings about classes that are rare in training or absent from validation."""
    labels, classes, warnings = domain.get_class_indices(domain.classes), domain.classes, []
    sizes = np.bincount(labels[split.train])
    if not is_balanced and sizes.max() >= _IMBALANCE_RATIO * sizes.min():
        warnings.append(
            f"The classes of {domain.name!r} are imbalanced: {classes[sizes.argmax()]!r} has {sizes.max():,} "
            f"training images and {classes[sizes.argmin()]!r} has {sizes.min():,}. --balanced samples every "
            "class equally often."
        )
    if len(absent := np.setdiff1d(labels, labels[split.validation])):
        is_given = any(sample.split == "val" for sample in domain.samples)
        reason = "are absent from the validation split" if is_given else "are too small to validate"
        warnings.append(
            f"The classes {format_names(classes[label] for label in absent)} of {domain.name!r} {reason}."
        )
    return warnings


def _sample_validation_mask(labels: np.ndarray, digests: np.ndarray, seed: int) -> np.ndarray:
    """Take groups of identical files in a seeded order, while their classes are short of their share."""
    groups = defaultdict(list)
    for position, digest in enumerate(digests.tolist()):
        groups[-1 - position if digest == UNREADABLE_DIGEST else digest].append(position)
    members = list(groups.values())
    sizes = np.bincount(labels).tolist()
    shares = [max(1, round(VALIDATION_FRACTION * size)) for size in sizes]
    taken = [0] * len(sizes)
    held_out = np.zeros(len(labels), bool)

    # RandomState's stream is frozen across NumPy versions, so a seed always means the same split.
    order = np.random.RandomState(seed % 2**32).permutation(len(members)).tolist()
    # The second round serves classes that have only groups larger than their share.
    for overshoot in (False, True):
        for group in (members[position] for position in order):
            first = labels[group[0]]
            if taken[first] >= (1 if overshoot else shares[first]):
                continue
            counts = Counter(labels[group].tolist())
            if all(
                taken[label] + count < sizes[label] and (overshoot or taken[label] + count <= shares[label])
                for label, count in counts.items()
            ):
                held_out[group] = True
                for label, count in counts.items():
                    taken[label] += count
    return held_out
