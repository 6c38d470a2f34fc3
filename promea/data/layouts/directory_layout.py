"""The directory layout: `[DOMAIN/][SPLIT/]CLASS/IMAGE` and its variants.

A directory of classes belongs to the domain named by its nearest ancestor, itself included, that is neither
a split (train, val, ...) nor an image directory (images, imgs, ...).

- The splits are `train`, `training`; `val`, `valid`, `validation`, `crossval`, `dev`; and `test`, `testing`.
  Siblings that differ only in that word, such as `seg_train` and `seg_test`, are splits too. `full` and `all`
  are the whole domain, and are skipped beside a `train`.
- The image directories are `images`, `imgs` and `JPEGImages`. Wrapper directories and symbolic links are
  followed, unless they loop.
- A class's subdirectories belong to it, if most classes hold their images directly. Otherwise the classes
  read as domains, and a table is needed.
- A file is an image by its suffix or its first bytes. Hidden names, `__MACOSX` and `@eaDir` are ignored.
- Excluded with a warning: images in no class directory, empty classes, broken links, masks beside their
  images (`masks/`, `labels/`, `1_mask.png`), camera raw beside its JPEG, and the classes `no_label`,
  `unlabeled` and `images` unless the class map names them.
- Dassl's VLCS classes 0 to 4 become bird, car, chair, dog and person.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from promea.data.class_names import (
    PLACEHOLDER_HINT,
    find_placeholder_labels,
    normalize_name,
    resolve_class_names,
)
from promea.data.domain import SPLIT_NAMES, SPLIT_PRECEDENCE, Domain, Sample, SplitName
from promea.data.layouts.directory_tree import DirectoryNode, DirectoryType
from promea.data.layouts.naming_conventions import parse_split_name
from promea.data.layouts.split_lists import apply_split_lists
from promea.errors import PromeaError, format_names, require

# The nodes from DATA down to a directory, both included.
type _NodePath = tuple[DirectoryNode, ...]


class ClassParentDirectory:
    """A directory of classes, with the domain and split that its ancestors imply."""

    def __init__(self, ancestors: _NodePath) -> None:
        self.ancestors, self.node = ancestors, ancestors[-1]
        self.class_nodes = self.node.nonempty_children
        # The name of DATA is never a split: pets/train, passed as DATA, is a complete domain.
        root, *nodes = ancestors
        self.split_word = next((node.split_word for node in reversed(nodes) if node.split_word), None)
        self.split = SPLIT_NAMES.get(self.split_word or "")
        nodes = [node for node in nodes if node.can_name_domain]
        self.domain_node = nodes[-1] if nodes else root
        self.domain_name = self.domain_node.split_affix or self.domain_node.name
        self.domain_key = tuple(node.name for node in nodes[:-1])
        """Equal for the splits of one domain, and different for other domains of the same name."""


class DirectoryLayout:
    def __init__(self, root: DirectoryNode) -> None:
        self.root = root
        self.table_warnings: list[str] = []
        paths = list(_find_terminal_paths((root,)))
        self.class_parents = [ClassParentDirectory(path) for path in paths if path[-1].contains_classes]
        self._unlabeled_directories = [path[-1] for path in paths if path[-1].type is DirectoryType.CLASS]
        self.class_directories = [node for parent in self.class_parents for node in parent.class_nodes]
        self.labels = {node.name for node in self.class_directories}
        names = [parent.domain_name for parent in reversed(self.class_parents)]
        self.domain_names = sorted({normalize_name(name): name for name in names}.values())
        # photo_train and photo select the domain whose training split is the directory photo_train.
        self.aliases = {
            normalize_name(alias): parent.domain_name
            for parent in self.class_parents
            for node in parent.ancestors
            if node.is_affixed_split and parent.split == "train"
            for alias in (node.name, parse_split_name(node.name)[1])
        }

    @property
    def broken_links(self) -> list[str]:
        """The broken symbolic links at the level of a class or domain directory."""
        ancestors = (node for parent in self.class_parents for node in parent.ancestors)
        nodes = dict.fromkeys([self.root, *ancestors])
        return [str(node.path / name) for node in nodes for name in node.entries.broken_links]

    @property
    def warnings(self) -> list[str]:
        nodes = list(self.root.walk())
        annotation_paths = [path for node in nodes for path in node.annotation_directories]
        companion_paths = [node.path / name for node in nodes for name in node.companion_files]
        excluded_paths: dict[str, Sequence[object]] = {
            "These symbolic links are broken, so their images are missing": self.broken_links,
            "These directories contain masks or annotations and are skipped": annotation_paths,
            "These files are masks or camera raw versions of other images and are skipped": companion_paths,
        }
        return [
            *self.table_warnings,
            *(_describe_unlabeled_images(node.image_count, node) for node in self._unlabeled_directories),
            *(f"{reason}: {format_names(paths, 5)}." for reason, paths in excluded_paths.items() if paths),
            *(node.entries.error for node in nodes if node.entries.error),
        ]

    @property
    def ambiguous_directories(self) -> list[str]:
        """Siblings of domains that contain images. They may be classes, and the domains nested classes."""
        paths = {parent.domain_node.path.parent for parent in self.class_parents if not parent.split_word}
        return [node.name for node in self._unlabeled_directories if node.path.parent in paths]

    def read_domain(self, name: str, class_map: Mapping[str, str]) -> Domain | None:
        if not (parents := list(_find_class_parents(normalize_name(name), (self.root,)))):
            return None
        # Of several domains with the same name, select the shallowest.
        depth = min(len(parent.domain_key) for parent in parents)
        parents = [parent for parent in parents if len(parent.domain_key) == depth]
        split_words = {parent.split_word for parent in parents}
        if len({parent.domain_key for parent in parents}) > 1 or len(split_words) < len(parents):
            paths = format_names(parent.node.path for parent in parents)
            raise PromeaError(f"The directories {paths} name the same domain. Rename one or pass it as DATA.")
        if any(parent.split == "train" for parent in parents):
            # VLCS's full/ repeats train/ and crossval/.
            parents = [parent for parent in parents if parent.split or not parent.split_word]
        return _build_domain(parents, class_map)


def _find_terminal_paths(ancestors: _NodePath) -> Iterator[_NodePath]:
    """Extend `ancestors` to each directory that directly contains classes, only images, or nothing."""
    if ancestors[-1].type is DirectoryType.ANCESTOR:
        for child in ancestors[-1].children:
            yield from _find_terminal_paths((*ancestors, child))
    else:
        yield ancestors


def _find_class_parents(key: str, ancestors: _NodePath) -> Iterator[ClassParentDirectory]:
    """Search regardless of the types of the ancestors, so that other domains cannot affect the result."""
    parent = ClassParentDirectory(ancestors)
    if parent.node.type is DirectoryType.CLASS_PARENT and normalize_name(parent.domain_name) == key:
        yield parent
        return
    for child in parent.node.children:
        if child.children:
            yield from _find_class_parents(key, (*ancestors, child))


def _build_domain(parents: list[ClassParentDirectory], class_map: Mapping[str, str]) -> Domain:
    name, domain_node = parents[0].domain_name, parents[0].domain_node
    parents = sorted(parents, key=lambda parent: SPLIT_PRECEDENCE.index(parent.split))
    for parent in parents:
        parent.node.check_readable()

    class_nodes = [node for parent in parents for node in parent.class_nodes]
    generic_labels = {node.name for node in class_nodes if node.is_image_directory or node.is_affixed_split}
    placeholders = find_placeholder_labels({node.name for node in class_nodes}, class_map, generic_labels)
    label_groups = ({node.name for node in parent.class_nodes} - placeholders for parent in parents)
    classes = resolve_class_names(name, label_groups, class_map)
    samples: list[Sample] = []
    relative_paths: list[str] = []
    for parent in parents:
        for node in parent.class_nodes:
            if node.name not in placeholders:
                label, prefix_length = classes[node.name], len(str(node.path)) - len(node.name)
                for path, split in _iterate_images(node, parent.split):
                    samples.append(Sample(path, label, split))
                    relative_paths.append(path[prefix_length:].replace(os.sep, "/"))

    nodes = (node for parent in parents for node in (parent.domain_node, parent.node))
    image_counts = {node: len(node.entries.images) for node in nodes}
    warnings = [_describe_unlabeled_images(count, node) for node, count in image_counts.items() if count]
    warnings += [
        f"{node.image_count} images in {node.path} are skipped. {PLACEHOLDER_HINT}"
        for node in class_nodes
        if node.name in placeholders
    ]
    children = (node for parent in parents for node in parent.node.children)
    if empty_paths := format_names(node.path for node in children if _is_empty_class(node)):
        warnings.append(f"These class directories have no image and are skipped: {empty_paths}.")
    require(bool(samples), " ".join([f"Domain {name!r} has no labeled image.", *warnings]))
    domain = Domain(name, samples, sorted(set(classes.values())), warnings=warnings)
    if (splits := {sample.split for sample in samples}) == {None}:
        return apply_split_lists(domain, relative_paths, domain_node, parents[0].ancestors)
    empty_split_paths = [
        str(node.path)
        for node in domain_node.children
        if not node.image_count and SPLIT_NAMES.get(normalize_name(node.name)) in {"train", "val"} - splits
    ]
    return replace(domain, empty_split_paths=empty_split_paths)


def _describe_unlabeled_images(image_count: int, node: DirectoryNode) -> str:
    return f"{image_count} images in {node.path} are in no class directory and are skipped."


def _is_empty_class(node: DirectoryNode) -> bool:
    names = (name for descendant in node.walk() for name in descendant.entries.other_files)
    return not node.image_count and not any(name.lower().endswith((".txt", ".csv")) for name in names)


def _iterate_images(node: DirectoryNode, split: SplitName | None) -> Iterator[tuple[str, SplitName | None]]:
    prefix = f"{node.path}{os.sep}"
    yield from ((prefix + name, split) for name in node.entries.images)
    use_child_splits = not split and node.has_split_children
    for child in node.children:
        child_split = SPLIT_NAMES.get(child.split_word or "") if use_child_splits else split
        yield from _iterate_images(child, child_split)
