"""What the name of a directory or table says about its split and domain."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from promea.data.class_names import normalize_name
from promea.data.domain import SPLIT_NAMES

# Directories that only say "the images are in here".
IMAGE_DIRECTORY_NAMES = frozenset({"images", "imgs", "jpegimages"})
_GENERIC_WORDS = IMAGE_DIRECTORY_NAMES | frozenset(
    {"image", "img", "data", "dataset", "set", "split", "splits", "list", "index", "manifest", "export"}
    | {"metadata", "label", "labels", "classes", "annotation", "annotations", "default", "parquet", "csv"}
    | {"part", "partial", "shard", "chunk", "file", "snappy", "gz", "zstd", "all", "full"}
)
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+|[^\W\d_]+")
# Shard numbers and content hashes, as Hugging Face, Arrow and Spark write them.
_SHARD_SUFFIX = re.compile(
    r"\d+-of-\d+.*|(?<![^\W_])(0\d{3,}|c000)(?![^\W_])|[0-9a-f]{8}(-?[0-9a-f]{4}){2,}[0-9a-f-]*"
)


class TableLocation(NamedTuple):
    """The domain and split of the rows that have no column for them."""

    domain: str
    split: str = ""


def tokenize_name(name: str) -> list[str]:
    return [word.casefold() for word in _WORD.findall(name)]


def parse_split_name(name: str) -> tuple[str | None, str]:
    """Return the split word in `name`, and the remainder without generic words.

    `photo_train_images` gives ("train", "photo"), and `metadata` gives (None, "").
    """
    name = _SHARD_SUFFIX.sub("", name)
    split_word = next((word for word in tokenize_name(name) if SPLIT_NAMES.get(word)), None)
    removed = _GENERIC_WORDS | {split_word}
    remainder = _WORD.sub(lambda word: "" if word[0].casefold() in removed else word[0], name)
    return split_word, remainder.strip(" _.-")


def get_table_domain(table: Path) -> str:
    """Return the domain name of a table that is given as DATA: its own, or else its directory's."""
    split_word, remainder = parse_split_name(table.stem)
    if remainder:
        return remainder if split_word else table.stem
    names = (
        directory.name for directory in table.parents if normalize_name(directory.name) not in SPLIT_NAMES
    )
    return next(names) or table.stem


def parse_partitions(table: Path) -> dict[str, str]:
    """Return the columns that directories such as `domain=photo` hold in place of the file."""
    pairs = (name.partition("=") for name in table.parent.parts if "=" in name)
    return {column: unquote(value) for column, _, value in pairs}


def parse_table_locations(tables: Sequence[Path], root: Path) -> list[TableLocation]:
    """Return the domain and split that each table's path under `root` implies."""
    stem_names = [parse_split_name(table.stem)[1] for table in tables]
    stem_names = ["" if re.fullmatch(r"[\W\d_]*", name) else name for name in stem_names]
    names_by_directory: dict[Path, set[str]] = {}
    for table, name in zip(tables, stem_names, strict=True):
        names_by_directory.setdefault(table.parent, set()).add(normalize_name(name))

    distinct_names, locations = set(map(normalize_name, stem_names)), []
    for table, stem_name in zip(tables, stem_names, strict=True):
        values = {}
        for directory in table.parent.relative_to(root).parts:
            if "=" in directory:
                continue
            split_word, remainder = parse_split_name(directory)
            if split_word:
                values["split"] = split_word
            if remainder:
                values["domain"] = remainder if split_word else directory
        if split_word := parse_split_name(table.stem)[0]:
            values["split"] = split_word
        compared_names = names_by_directory[table.parent] if "domain" in values else distinct_names
        if stem_name and len(compared_names) > 1:
            values["domain"] = stem_name
        values |= {normalize_name(column): value for column, value in parse_partitions(table).items()}
        locations.append(TableLocation(values.get("domain", root.name), values.get("split", "")))
    return locations
