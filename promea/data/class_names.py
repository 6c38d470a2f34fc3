"""Class names: normalization, the user's class map, placeholder labels, and formatting for prompts."""

import json
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path

from promea.data.text_files import has_multiple_cells, read_csv_rows, read_lines
from promea.errors import PromeaError, format_names, require
from promea.utils.progress import log

_CLASS_MAP_FORMAT = "two columns, the name in the data and the name to use"
_CLASS_MAP_HEADER = re.compile(
    r"(from|to|old|new|source|target|original|mapped|data|model|folder|class|label|name|id|index|synonym|use|in|the)+"
)
_CLASS_ID = re.compile(r"[\W\d_]*|(class|label|category|id|[a-z])[\W_]*\d+", re.IGNORECASE)
_ID_PREFIX = re.compile(r"^(0\d+[._ -]+|\d+\.\s*|n\d{8}[_ -]+)(?=[^\W\d])")

_VLCS_DOMAINS = {"caltech", "caltech101", "labelme", "pascal", "voc", "voc2007", "sun", "sun09"}
_VLCS_CLASSES = {"0": "bird", "1": "car", "2": "chair", "3": "dog", "4": "person"}

# The normalized labels that annotation tools assign to unlabeled images.
_PLACEHOLDER_LABEL = re.compile(r"nolabels?|(un|not)(labell?ed|tagged|annotated)")
PLACEHOLDER_HINT = "That name is not a class; to keep it, add a line for it to --class-map FILE."


@lru_cache(maxsize=65536)
def normalize_name(name: str) -> str:
    """Return a comparison key that ignores case, Unicode normalization form and word separators."""
    text = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", name).casefold()).strip()
    # A leading or trailing hyphen is a sign (-1, A-), and a space between digits distinguishes 1_1 from 11.
    text = re.sub(r"(?<=[^\s-])[\s_-]+(?=[^\s-])|[\s_]+", " ", text)
    return re.sub(r"(?<!\d) | (?!\d)", "", text) or name


def is_placeholder_label(name: str) -> bool:
    return bool(_PLACEHOLDER_LABEL.fullmatch(normalize_name(name)))


def select_names(names: Iterable[str], requested: Iterable[str]) -> list[str]:
    """Return the `names` that equal one of `requested` after normalization."""
    keys = set(map(normalize_name, requested))
    return [name for name in names if normalize_name(name) in keys]


def read_class_map(path: str | Path) -> dict[str, str]:
    """Read a CSV or JSON file that maps labels in the data to class names."""
    path = Path(path)
    class_map: dict[str, str] = {}
    for label, name in _read_json_pairs(path) if path.suffix.lower() == ".json" else _read_csv_pairs(path):
        if class_map.setdefault(label, name) != name:
            raise PromeaError(f"{path} maps {label!r} to both {class_map[label]!r} and {name!r}. Keep one.")
    require(bool(class_map), f"{path} maps no class: expected {_CLASS_MAP_FORMAT}.")
    return class_map


def _read_json_pairs(path: Path) -> Iterator[tuple[str, str]]:
    try:
        pairs = json.loads("".join(read_lines(path)), object_pairs_hook=tuple, parse_int=str)
    except json.JSONDecodeError as error:
        raise PromeaError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(pairs, tuple) or not all(isinstance(name, str) and name.strip() for _, name in pairs):
        raise PromeaError(f'{path} must be one object that maps names to names, such as {{"hund": "dog"}}.')
    return ((label.strip(), name.strip()) for label, name in pairs)


def _read_csv_pairs(path: Path) -> Iterator[tuple[str, str]]:
    for index, (line, cells) in enumerate(read_csv_rows(path, has_multiple_cells)):
        names = [cell for cell in cells if cell]
        if len(names) != 2 or "\n" in "".join(names):
            raise PromeaError(f"{path}, line {line}: expected {_CLASS_MAP_FORMAT}; got {names}.")
        # An unrecognized header is harmless: it renames a class that does not exist.
        if index or not all(_CLASS_MAP_HEADER.fullmatch(normalize_name(name)) for name in names):
            yield names[0], names[1]


def check_class_map(
    class_map: Mapping[str, str], labels: Collection[str], domain_names: Iterable[str], path: Path
) -> None:
    """Warn about keys of `class_map` that match no label of the dataset at `path`. Raise if none matches."""
    keys = set(map(normalize_name, labels))
    if not _VLCS_DOMAINS.isdisjoint(map(normalize_name, domain_names)):
        keys.update(name for label, name in _VLCS_CLASSES.items() if label in labels)
    unmatched = [name for name in class_map if normalize_name(name) not in keys]
    if len(unmatched) == len(class_map):
        raise PromeaError(
            f"The class map renames nothing: its first column has {format_names(class_map)}, but {path} has "
            f"the classes {format_names(sorted(labels))}. List those first, or omit --class-map."
        )
    if unmatched:
        log.warning(f"The class map's names {format_names(unmatched)} match no class in {path}.")


def find_placeholder_labels(
    labels: Collection[str], class_map: Mapping[str, str], generic_labels: Collection[str] = ()
) -> set[str]:
    """Return the labels such as no_label, and the `generic_labels`, that are not keys of `class_map`."""
    placeholders, keys = set(generic_labels), {label: normalize_name(label) for label in labels}
    # If "label" is a class, "no_label" is the negative class of the same task.
    if not any(re.fullmatch(r"(has|with)?labels?|labell?ed|tagged", key) for key in keys.values()):
        placeholders.update(filter(is_placeholder_label, keys))
    mapped_keys = set(map(normalize_name, class_map))
    return {label for label in placeholders if normalize_name(label) not in mapped_keys}


def resolve_class_names(
    domain_name: str, label_groups: Iterable[Iterable[str]], class_map: Mapping[str, str]
) -> dict[str, str]:
    """Return the class name for each label.

    A group holds the labels of one split, where two spellings of one name may be two classes and are an
    error. Across groups (train/Dog, val/dog) they are the same class.
    """
    groups = [sorted(set(group)) for group in label_groups]
    labels = {label for group in groups for label in group}
    is_vlcs = normalize_name(domain_name) in _VLCS_DOMAINS and labels <= _VLCS_CLASSES.keys()
    default_names = _VLCS_CLASSES if is_vlcs and len(labels) >= 4 else {}
    canonical_names: dict[str, str] = {}
    class_names = {}
    for group in groups:
        # An entry that equals a label applies only to that label, so a map can distinguish "a" from "A".
        by_key = {normalize_name(label): class_map[label] for label in sorted(class_map.keys() - group)}
        spellings = defaultdict(set)
        for label in group:
            key, default = normalize_name(label), default_names.get(label, label)
            name = class_map.get(label) or by_key.get(key) or by_key.get(normalize_name(default)) or default
            class_names[label] = canonical_names.setdefault(normalize_name(name), name)
            spellings[key, normalize_name(name)].add(unicodedata.normalize("NFC", name))
        if collisions := next((sorted(names) for names in spellings.values() if len(names) > 1), None):
            raise PromeaError(
                f"In domain {domain_name!r}, the classes {format_names(collisions)} have the same name. "
                "Rename them, or use --class-map FILE to merge or distinguish them."
            )
    return class_names


def format_prompt_names(classes: Sequence[str]) -> list[str]:
    """Return each class name as lowercase words, such as "alarm clock" for Alarm_Clock."""
    hint = "Give them English names with --class-map FILE, a CSV with lines such as '0,dog'."
    class_ids = [name for name in classes if _CLASS_ID.fullmatch(name)]
    if class_ids and 2 * len(class_ids) >= len(classes):
        raise PromeaError(f"The class names {format_names(class_ids)} mean nothing in a text prompt. {hint}")
    non_latin_names = [name for name in classes if re.search(r"[^\W\x00-\u024f]", name)]
    if class_ids or non_latin_names:
        log.warning(f"The class names {format_names(class_ids + non_latin_names)} make poor prompts. {hint}")

    # Strip the IDs from 001.Albatross and n02085620-Chihuahua, unless only they distinguish two classes.
    stripped = {name: _format_words(_ID_PREFIX.sub("", name)) for name in classes}
    counts = Counter(stripped[name] for name in classes)
    return [stripped[name] if counts[stripped[name]] == 1 else _format_words(name) for name in classes]


def _format_words(name: str) -> str:
    spaced_name = re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])|_", " ", unicodedata.normalize("NFC", name))
    return " ".join(spaced_name.lower().split())
