"""Finding a table's images when its paths do not start at the table's directory."""

from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

from promea.data.class_names import normalize_name
from promea.data.domain import SPLIT_NAMES, SplitName
from promea.data.layouts.directory_tree import scan_directory_tree
from promea.data.layouts.file_search import has_image_suffix
from promea.data.layouts.naming_conventions import parse_split_name


class ImageIndex:
    """The images under `root`, by every trailing part of their paths, with and without the suffix."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._files: dict[str, list[tuple[str, str]]] = defaultdict(list)
        self._directory_keys: dict[str, set[str]] = {}
        self._directory_splits: dict[str, SplitName | None] = {}
        for folder in scan_directory_tree(root).walk():
            directory, parts = str(folder.path), folder.path.relative_to(root).parts
            parsed = [parse_split_name(part) for part in parts]
            self._directory_keys[directory] = {
                *map(normalize_name, parts),
                *(normalize_name(name) for _, name in parsed),
            }
            self._directory_splits[directory] = next((SPLIT_NAMES[word] for word, _ in parsed if word), None)
            prefixes = ["".join(f"{part}/" for part in parts[start:]) for start in range(len(parts) + 1)]
            for name in folder.entries.images:
                file = directory, name
                for key in {name, name.rpartition(".")[0] if has_image_suffix(name) else name}:
                    for prefix in prefixes:
                        self._files[prefix + key].append(file)

    def find_candidates(
        self, path: str, split: SplitName | None, preferred_keys: set[str], excluded_keys: Collection[str]
    ) -> list[str]:
        """Return the files that `path` may mean.

        Directories of `split` and those named by `preferred_keys` win. Those named by `excluded_keys`, and
        those on the other side of the train/test split, never match.
        """
        parts = path.replace("?d=", "/").strip("/").split("/")  # Label Studio's URL of a local file
        for start in range(len(parts)):
            files = self._files.get("/".join(parts[start:]), [])
            if 0 < start == len(parts) - 1:  # a bare name is no evidence against the path's directories
                files = [file for file in files if file[0] == str(self.root)]
            scores = {}
            for directory, name in files:
                keys, directory_split = self._directory_keys[directory], self._directory_splits[directory]
                if {split, directory_split} != {"train", "test"} and keys.isdisjoint(excluded_keys):
                    scores[f"{directory}/{name}"] = len(keys & preferred_keys), split == directory_split
            if scores:
                best = max(scores.values())
                return [file for file, score in scores.items() if score == best]
        return []
