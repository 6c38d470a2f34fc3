"""Which files are images, and walking folders past junk and link loops."""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

from promea.errors import PromeaError, format_names

# Formats that cannot be read, such as HEIC and camera raw, count too: they are then reported, not dropped.
_RAW_SUFFIX = re.compile(r"dng|cr[23]|nef|nrw|arw|orf|rw2|raf|pef|srw")
_IMAGE_SUFFIX = re.compile(
    rf"jpe?g|jpe|jfif|mpo|a?png|gif|webp|avif|bmp|tiff?|p[bgpn]m|jp2|j2k|tga|hei[cf]|jxl|dcm|{_RAW_SUFFIX.pattern}"
)
# Labels and notes come one to an image in some sets; they are not worth opening.
_TEXT_SUFFIX = re.compile(r"txt|csv|tsv|json|xml|md|ya?ml")
_IMAGE_MAGIC_BYTES = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|II\*\0|MM\0\*|BM....\0{4}|....ftyp(avif|hei|mif1)",
    re.DOTALL,
)
_IGNORED_NAMES = {
    "__macosx",
    "__pycache__",
    "@eadir",
    "$recycle.bin",
    "lost+found",
    "system volume information",
}
_WILDCARD = re.compile(r"[*?\[]")

# Each pattern is the parts of a path that have still to match. With none left, everything below matches.
_Patterns = set[tuple[str, ...]]
_MATCH_ALL: _Patterns = {()}


@dataclass
class DirectoryEntries:
    """The names in one folder, sorted."""

    images: list[str] = field(default_factory=list)
    directories: list[str] = field(default_factory=list)
    other_files: list[str] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)
    broken_links: list[str] = field(default_factory=list)
    """Those with an image suffix are in `images`, so that they are reported as bad files."""
    error: str | None = None


def list_directory(path: str, above: tuple[str, ...]) -> DirectoryEntries:
    """`above` has the real paths of this folder and those that led to it; links back to them are junk."""
    found = DirectoryEntries()
    try:
        with os.scandir(path) as entries:
            for entry in entries:
                _select_entry_list(entry, above, found).append(entry.name)
    except OSError as error:
        return DirectoryEntries(error=f"Cannot list the folder {path}: {error.strerror}.")
    for names in (found.images, found.directories, found.other_files, found.ignored, found.broken_links):
        names.sort()
    return found


def _select_entry_list(entry: os.DirEntry[str], above: tuple[str, ...], found: DirectoryEntries) -> list[str]:
    if entry.name.startswith(".") or entry.name.lower() in _IGNORED_NAMES:
        return found.ignored
    suffix = entry.name.rpartition(".")[2].lower()
    try:
        if entry.is_dir():
            target = os.path.realpath(entry.path) if entry.is_symlink() else None
            loops = target is not None and any(Path(folder).is_relative_to(target) for folder in above)
            return found.ignored if loops else found.directories
        if entry.is_symlink() and not entry.is_file() and not _IMAGE_SUFFIX.fullmatch(suffix):
            return found.broken_links
        if entry.is_file() and not _IMAGE_SUFFIX.fullmatch(suffix) and not _TEXT_SUFFIX.fullmatch(suffix):
            with Path(entry.path).open("rb") as file:
                return found.images if _IMAGE_MAGIC_BYTES.match(file.read(16)) else found.other_files
    except OSError:
        pass  # The name decides, and reading the image will report the cause.
    return found.images if _IMAGE_SUFFIX.fullmatch(suffix) else found.other_files


def has_image_suffix(name: str) -> bool:
    _, dot, suffix = name.rpartition(".")
    return bool(dot and _IMAGE_SUFFIX.fullmatch(suffix.lower()))


def has_raw_suffix(name: str) -> bool:
    _, dot, suffix = name.rpartition(".")
    return bool(dot and _RAW_SUFFIX.fullmatch(suffix.lower()))


def find_images(paths: Iterable[str | Path]) -> Iterator[str]:
    """Each given file, and the images anywhere under each given folder, in a fixed order.

    A path that does not exist may be a pattern with `*`, `?`, `[]` and `**`, which must match an image.
    """
    given = [os.fspath(path) for path in paths]
    absent = dict.fromkeys(path for path in given if not os.path.lexists(path))
    if missing := [path for path in absent if not _WILDCARD.search(path)]:
        raise PromeaError(f"No such file or folder: {format_names(missing)}.")
    if unmatched := [pattern for pattern in absent if next(_expand_pattern(pattern), None) is None]:
        raise PromeaError(f"No such file or folder, and no image matches: {format_names(unmatched)}.")
    return (
        image
        for path in given
        for image in (_expand_pattern(path) if path in absent else expand_directory(path))
    )


def expand_directory(path: str) -> Iterable[str]:
    """The images under a folder; anything else stands for itself, whether or not it exists."""
    # Path.is_dir would raise for a name that is too long, or that may not be looked up.
    return _walk_images(path.rstrip(os.sep) + os.sep, (), _MATCH_ALL) if os.path.isdir(path) else [path]  # noqa: PTH112


def _expand_pattern(pattern: str) -> Iterator[str]:
    """Not `glob`, which follows link loops and enters junk. A folder that matches gives all its images."""
    folder, parts = "", os.path.expanduser(pattern).split(os.sep)  # noqa: PTH111, PTH206
    while len(parts) > 1 and os.path.isdir(folder + parts[0] + os.sep):  # noqa: PTH112
        folder += parts.pop(0) + os.sep
    # A final slash asks for folders, and so for whatever is in them.
    return _walk_images(folder, (), {(*filter(None, parts[:-1]), parts[-1] or "*")})


def _walk_images(prefix: str, above: tuple[str, ...], patterns: _Patterns) -> Iterator[str]:
    """`prefix` is a folder with its final slash, or empty for the current one."""
    path = prefix.rstrip(os.sep) or prefix or os.curdir
    above = (*above, os.path.realpath(path))
    found = list_directory(path, above)
    if found.error:
        yield path  # Reading it fails too, which gives the folder an error row of its own.
    yield from (prefix + name for name in found.images if () in _advance_patterns(name, patterns))
    for name in found.directories:
        if remaining := _advance_patterns(name, patterns):
            yield from _walk_images(prefix + name + os.sep, above, remaining)


def _advance_patterns(name: str, patterns: _Patterns) -> _Patterns:
    """What is left of the patterns once they have matched this name."""
    if () in patterns:
        return _MATCH_ALL
    remaining: _Patterns = set()
    for pattern in patterns:
        if pattern[0] == "**":
            remaining |= {pattern} | _advance_patterns(name, {pattern[1:]})
        elif name == pattern[0] or fnmatchcase(name, pattern[0]):
            remaining.add(pattern[1:])
    return remaining
