"""Split lists: text files such as photo_train_kfold.txt, with lines such as `photo/dog/1.jpg 0`.

A list only assigns images to a split. The class is the image's directory, so neither the order of the
numeric labels nor whether they start at 0 or 1 matters.

- A list is `DOMAIN_SPLIT.txt`, `DOMAIN_SPLIT_kfold.txt` or `SPLIT.txt`, in or beside a directory between DATA
  and the classes. Split directories take precedence, then lists with relative paths.
- A line matches by the end of its path, so another machine's absolute paths work.
- For an image in several lists, training wins over validation, and validation over test. A test list that
  names the whole domain is ignored.
- A missing image gives a warning. So does an image in no list, which is not trained on.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from promea.data.class_names import normalize_name
from promea.data.domain import SPLIT_NAMES, SPLIT_PRECEDENCE, Domain, Sample, SplitName
from promea.data.layouts.directory_tree import DirectoryNode, DirectoryType
from promea.data.text_files import read_lines
from promea.errors import format_names

_FILE_NAME = re.compile(
    rf"(?:(?P<domain>.+?)[ _.-])??(?P<split>{'|'.join(SPLIT_NAMES)})(?:[ _.-](?:kfold|list|split))?\.txt",
    re.IGNORECASE,
)
# The path ends at its suffix, so it may contain spaces.
_LINE = re.compile(r"""(?i)["']?(?P<path>[^#].*?\.[a-z]\w{1,4})["']?(?:[\s,;|]+(?P<label>[^/\\]*))?""")

type _SampleIndices = dict[str | tuple[str, str], int]


class SplitList(NamedTuple):
    path: Path
    split: SplitName
    entries: list[tuple[str, str]]
    """The path and the label of each line that belongs to the domain."""


def apply_split_lists(
    domain: Domain, relative_paths: list[str], domain_node: DirectoryNode, ancestors: Sequence[DirectoryNode]
) -> Domain:
    """Return `domain` with the splits that its lists define.

    `relative_paths` has each sample's path starting at its class directory, which a listed path must end in.
    `ancestors` are the directories from DATA down to the parent of the classes.
    """
    samples, warnings = list(domain.samples), list(domain.warnings)
    if not (split_lists := _find_split_lists(domain_node, ancestors, warnings)):
        return domain
    # The exact path is looked up first, then a normalized one that another system may have written.
    indices: _SampleIndices = {}
    for index, path in enumerate(relative_paths):
        indices[path] = indices[_normalize_relative_path(path.split("/"))] = index
    used_paths, empty_paths = [], []
    for split_list in sorted(split_lists, key=lambda split_list: SPLIT_PRECEDENCE.index(split_list.split)):
        path, split = str(split_list.path), split_list.split
        listed_indices = _match_entries(split_list, indices, samples, warnings)
        # PACS's test list is the complete domain, for use as a target, so it holds out nothing.
        if split == "test" and len(listed_indices) in (0, len(samples)):
            continue
        used_paths.append(path)
        unassigned_indices = [index for index in listed_indices if not samples[index].split]
        for index in unassigned_indices:
            samples[index] = samples[index]._replace(split=split)
        if split != "test" and not unassigned_indices:
            empty_paths.append(path)
        if split == "val" and (repeat_count := len(listed_indices) - len(unassigned_indices)):
            warnings.append(f"{repeat_count} images of {path} are also listed for training, and stay there.")
    return Domain(domain.name, samples, domain.classes, used_paths, warnings, empty_paths)


def _find_split_lists(
    domain_node: DirectoryNode, ancestors: Sequence[DirectoryNode], warnings: list[str]
) -> list[SplitList]:
    """Return the lists of one directory. Lists of absolute paths are unofficial, and have lowest priority."""
    # Search the ancestors and their subdirectories, but neither the classes nor other domains.
    nodes = []
    for node in ancestors:
        nodes.append(node)
        for child in node.children:
            if not child.image_count or (child.type is DirectoryType.CLASS and node is not ancestors[-1]):
                nodes += child.walk()
    groups = {node.path: group for node in nodes if (group := list(_read_split_lists(node, domain_node)))}
    if not groups:
        return []

    def has_absolute_paths(group: list[SplitList]) -> bool:
        return any(re.match(r"/|[A-Za-z]:", path) for item in group for path, _ in item.entries[:1])

    directory = min(groups, key=lambda path: (has_absolute_paths(groups[path]), -len(groups[path])))
    if has_absolute_paths(groups[directory]):
        warnings.append(f"The lists in {directory} contain absolute paths: they may be no official split.")
    if len(groups) > 1:
        warnings.append(f"There are split lists in {format_names(groups)}; those in {directory} are used.")
    return groups[directory]


def _read_split_lists(node: DirectoryNode, domain_node: DirectoryNode) -> Iterator[SplitList]:
    key = normalize_name(domain_node.name)
    for match in filter(None, map(_FILE_NAME.fullmatch, node.entries.other_files)):
        path, split = node.path / match[0], SPLIT_NAMES[match["split"].lower()]
        if not split or normalize_name(match["domain"] or domain_node.name) != key:
            continue
        entries = [
            (line["path"].replace("\\", "/"), (line["label"] or "").strip("\"' \t,;|"))
            for line in filter(None, map(_LINE.fullmatch, map(str.strip, read_lines(path))))
        ]
        # A list may cover several domains. If no line names this one, the list's own path must.
        domain_entries = [entry for entry in entries if key in map(normalize_name, entry[0].split("/")[:-2])]
        if domain_entries or match["domain"] or node.path.is_relative_to(domain_node.path):
            yield SplitList(path, split, domain_entries or entries)


def _normalize_relative_path(parts: Sequence[str]) -> tuple[str, str]:
    return normalize_name(parts[0]), unicodedata.normalize("NFC", "/".join(parts[1:])).casefold()


def _match_entries(
    split_list: SplitList, indices: _SampleIndices, samples: list[Sample], warnings: list[str]
) -> set[int]:
    """Return the indices of the samples that `split_list` names."""
    listed_indices, missing_paths = set(), []
    classes_by_label = defaultdict(set)
    for path, label in split_list.entries:
        parts = [part for part in path.split("/") if part]
        for suffix in (parts[start:] for start in range(len(parts) - 1)):
            index = indices.get("/".join(suffix), indices.get(_normalize_relative_path(suffix)))
            if index is not None:
                listed_indices.add(index)
                classes_by_label[label].add(samples[index].label)
                break
        else:
            missing_paths.append(path)
    if examples := format_names(missing_paths, 3):
        warnings.append(f"{len(missing_paths)} images that {split_list.path} lists are missing: {examples}.")
    for label, classes in classes_by_label.items():
        if label and len(classes) > 1:
            warnings.append(
                f"{split_list.path} assigns the label {label} to images of {format_names(sorted(classes))}. "
                "The directories define the classes; to use other labels, pass a CSV as DATA."
            )
            break
    return listed_indices
