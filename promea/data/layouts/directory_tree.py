"""The tree of folders under DATA, and what each folder is: a class, a holder of classes, or above those."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from pathlib import Path

from tqdm import tqdm

from promea.data.class_names import normalize_name
from promea.data.domain import SPLIT_NAMES
from promea.data.layouts.file_search import DirectoryEntries, has_raw_suffix, list_directory
from promea.data.layouts.naming_conventions import IMAGE_DIRECTORY_NAMES, parse_split_name, tokenize_name
from promea.utils.progress import create_progress_bar

_ANNOTATION_WORD = re.compile(r"masks?|labels?|annotations?|segmentations?|gt|groundtruth|truth|trimaps?")
_MASK_STEM = re.compile(r"(.+)[ _.-](mask|seg|segmentation|gt)([ _-]?\d+)?", re.IGNORECASE)


class DirectoryType(Enum):
    EMPTY = auto()
    CLASS = auto()
    CLASS_PARENT = auto()
    ANCESTOR = auto()


@dataclass(eq=False)
class DirectoryNode:
    path: Path
    entries: DirectoryEntries
    children: list["DirectoryNode"]
    split_word: str | None = None
    """The key in `SPLIT_NAMES` that the name is or contains."""
    split_affix: str = ""
    """The domain in a name such as photo_train, if it has other domains beside it."""
    annotation_directories: list[Path] = field(default_factory=list)
    """Subdirectories of masks beside one of images. They are not among `children`."""
    companion_files: list[str] = field(default_factory=list)
    """The masks and camera raw versions of images in this directory. They are not in `files`."""

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def domain_name(self) -> str:
        return self.split_affix or self.name

    @property
    def is_split(self) -> bool:
        return self.split_word is not None

    @property
    def is_affixed_split(self) -> bool:
        return self.is_split and normalize_name(self.name) not in SPLIT_NAMES

    @property
    def is_image_directory(self) -> bool:
        return normalize_name(self.name) in IMAGE_DIRECTORY_NAMES

    @property
    def has_split_children(self) -> bool:
        """Whether its subfolders are splits. A lone "train", or one beside "car", is the vehicle."""
        used = [child for child in self.children if child.image_count]
        return len(used) > 1 and all(child.is_split for child in used)

    @property
    def can_name_domain(self) -> bool:
        return bool(self.split_affix) or not (self.is_split or self.is_image_directory)

    @cached_property
    def image_count(self) -> int:
        return len(self.entries.images) + sum(child.image_count for child in self.children)

    @cached_property
    def directory_type(self) -> DirectoryType:
        """Settled by what most of the folder looks like, so that a stray file or folder changes nothing."""
        if not self.image_count:
            return DirectoryType.EMPTY
        flat = [child for child in self.children if child.directory_type is DirectoryType.CLASS]
        deep = [
            child
            for child in self.children
            if child.directory_type in (DirectoryType.CLASS_PARENT, DirectoryType.ANCESTOR)
        ]
        if 2 * len(self.entries.images) >= self.image_count and len(flat) + len(deep) < 2:
            return DirectoryType.CLASS
        # dog/images/, dog/dog/ and dog/{train,test}/ are one class each.
        if not deep and (
            self.has_split_children or all(c.is_image_directory or c.name == self.name for c in flat)
        ):
            return DirectoryType.CLASS
        if any(child.is_split for child in deep):
            flat = [child for child in flat if not child.is_split]  # an unlabelled test/ is not a class
        return DirectoryType.CLASS_PARENT if len(flat) > len(deep) else DirectoryType.ANCESTOR

    def walk(self) -> Iterator["DirectoryNode"]:
        yield self
        for child in self.children:
            yield from child.walk()


def scan_directory_tree(root: Path) -> DirectoryNode:
    with create_progress_bar("Finding images", None) as bar:
        return _scan_directory(root, (), bar)


def _scan_directory(path: Path, above: tuple[str, ...], bar: tqdm) -> DirectoryNode:
    above = (*above, os.path.realpath(path))
    files = list_directory(str(path), above)
    bar.update(len(files.images))
    folder = DirectoryNode(
        path, files, [_scan_directory(path / name, above, bar) for name in files.directories]
    )
    if normalize_name(folder.name) in SPLIT_NAMES:
        folder.split_word = normalize_name(folder.name)
    _exclude_companion_files(folder)
    _exclude_annotation_directories(folder)
    _mark_affixed_splits(folder)
    return folder


def _exclude_companion_files(folder: DirectoryNode) -> None:
    stems = {name: name.rpartition(".")[0] for name in folder.entries.images}
    readable_stems = {stem for name, stem in stems.items() if not has_raw_suffix(name)}
    folder.entries.images = []
    for name, stem in stems.items():
        mask = _MASK_STEM.fullmatch(stem)
        is_companion = stem in readable_stems if has_raw_suffix(name) else mask and mask[1] in readable_stems
        (folder.companion_files if is_companion else folder.entries.images).append(name)


def _exclude_annotation_directories(folder: DirectoryNode) -> None:
    words = {child: tokenize_name(child.name) for child in folder.children if child.image_count}
    masks = {child for child in words if any(map(_ANNOTATION_WORD.fullmatch, words[child]))}
    if any(
        child.is_image_directory or IMAGE_DIRECTORY_NAMES.intersection(words[child])
        for child in words.keys() - masks
    ):
        folder.annotation_directories = [child.path for child in folder.children if child in masks]
        folder.children = [child for child in folder.children if child not in masks]


def _mark_affixed_splits(folder: DirectoryNode) -> None:
    """seg_train and seg_test are splits because they differ in nothing else. toy_train alone is not."""
    groups: dict[str, list[tuple[DirectoryNode, str, str]]] = defaultdict(list)
    for child in folder.children:
        split_word, affix = parse_split_name(child.name)
        if split_word and child.image_count:
            groups[normalize_name(affix)].append((child, split_word, affix))
    for group in groups.values():
        if len({SPLIT_NAMES[split_word] for _, split_word, _ in group}) < 2:
            continue
        members = {child for child, _, _ in group}
        has_other_domains = any(
            child.directory_type in (DirectoryType.CLASS_PARENT, DirectoryType.ANCESTOR)
            and child not in members
            for child in folder.children
        )
        for child, split_word, affix in group:
            child.split_word, child.split_affix = split_word, affix if has_other_domains else ""
            for grandchild in child.children:
                if grandchild.name == child.name:  # doubled by unzipping
                    grandchild.split_word = split_word
