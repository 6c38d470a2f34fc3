"""`Domain` and `Sample`, the labeled images that every layout produces, and the names of splits."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from promea.data.class_names import normalize_name
from promea.errors import PromeaError, format_names

SplitName = Literal["train", "val", "test"]

# The keys are normalized names. "full" and "all" denote the complete domain, not a split.
SPLIT_NAMES: dict[str, SplitName | None] = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "crossval", "dev"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
    **dict.fromkeys(["full", "all"], None),
}
# An image in several splits is assigned to the first of these, so training images never leak into a score.
SPLIT_PRECEDENCE: tuple[SplitName | None, ...] = ("train", "val", "test", None)


class Sample(NamedTuple):
    path: str
    label: str
    split: SplitName | None = None


@dataclass(frozen=True)
class Domain:
    name: str
    samples: Sequence[Sample] = field(repr=False)
    classes: list[str]
    split_list_paths: Sequence[str] = ()
    """The list files that define the splits."""
    warnings: Sequence[str] = ()
    """Messages for the user about excluded or suspicious files."""
    empty_split_paths: Sequence[str] = ()
    """Training and validation directories or lists that exist, but contain no image."""

    def get_class_indices(self, classes: Sequence[str]) -> np.ndarray:
        """Return the index in `classes` of each sample's class, matched by normalized name."""
        require_known_classes([self], classes)
        indices_by_key = {normalize_name(name): index for index, name in enumerate(classes)}
        indices = {name: indices_by_key[normalize_name(name)] for name in self.classes}
        return np.fromiter((indices[sample.label] for sample in self.samples), np.int64, len(self.samples))

    def find_unknown_classes(self, classes: Sequence[str]) -> list[str]:
        keys = set(map(normalize_name, classes))
        return [name for name in self.classes if normalize_name(name) not in keys]


def join_domain_names(names: Iterable[str]) -> str:
    """Return the name of a source that consists of these domains."""
    return "+".join(names)


def merge_classes(domains: Sequence[Domain], has_class_map: bool) -> list[str]:
    """Return the classes of all `domains`, in the order of the one that has the most."""
    largest = max(domains, key=lambda domain: len(domain.classes))
    classes = list(largest.classes)
    for domain in domains:
        unknown = domain.find_unknown_classes(classes)
        # Without a class map, these may be other names for the classes that the domain seems to lack.
        if unknown and not has_class_map:
            raise PromeaError(
                f"The sources have different classes: {domain.name!r} has {format_names(unknown)}, and "
                f"{largest.name!r} has {format_names(largest.find_unknown_classes(domain.classes))}. Map "
                f"synonyms with --class-map FILE, a CSV with lines such as '{unknown[0]},NAME'. With a class "
                "map, the remaining names are different classes."
            )
        classes += unknown
    return classes


def require_known_classes(domains: Iterable[Domain], classes: Sequence[str], hint: str = "") -> None:
    """Raise an error that lists, for every domain, its classes that are not in `classes`."""
    unknown = {domain.name: names for domain in domains if (names := domain.find_unknown_classes(classes))}
    if unknown:
        details = "\n".join(
            f"Domain {domain_name!r} has classes that the model lacks: {format_names(names)}."
            for domain_name, names in unknown.items()
        )
        raise PromeaError(
            f"{details} The model has {format_names(classes)}. Map synonyms with --class-map FILE, a CSV "
            f"with lines such as '{next(iter(unknown.values()))[0]},NAME'. {hint}".rstrip()
        )
