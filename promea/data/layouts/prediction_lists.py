"""Lists of unlabeled images for `promea predict`: one path per line, or a table with a path column.

Blank lines, `#` comments, quotes, backslashes and a label after the path are accepted. A relative path starts
from the working directory or from the list's; it is an error if these give different files. A missing file
gives an error row, whereas a missing argument stops the command. Rows follow the arguments, then the lists,
then standard input, which must end before the model loads.
"""

# pathlib would normalize the paths, raise for names that are too long, and dominate the run time.
# ruff: noqa: PTH111, PTH118, PTH120

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from promea.data.layouts.file_search import expand_directory, has_image_suffix
from promea.data.layouts.tables.columns import infer_columns
from promea.data.text_files import DELIMITERS, read_csv_rows, read_lines
from promea.errors import PromeaError

_QUOTES = "\"'“”‘’"  # noqa: RUF001
_SUFFIX_BEFORE_LABEL = re.compile(rf"\.\w+(?=[{_QUOTES}]?[\s{DELIMITERS}])")


def read_path_list(path: Path) -> Iterator[str]:
    """Yield the images that a file lists. Missing images are included, so that each gets an error row."""
    if not path.is_file() and path.exists() and not path.is_dir():  # a pipe, which can be read only once
        with path.open("rb") as pipe:
            yield from read_path_stream(pipe, str(path))
        return
    rows = read_csv_rows(path, _is_header)
    _, header = next(rows, (0, []))
    entries: Iterable[tuple[int, str]] = enumerate(read_lines(path), 1)
    # A single word such as `img` may be a directory to search instead of a header.
    if len(header) > 1 or (header and not _find_existing_paths(header[0], str(path.parent))):
        index = infer_columns(header)["path"]
        # Concatenated files repeat the header.
        entries = ((number, "".join(cells[index : index + 1])) for number, cells in rows if cells != header)
    yield from _resolve_entries(entries, str(path), os.path.dirname(path))


def read_path_stream(lines: Iterable[bytes], name: str) -> Iterator[str]:
    """Return the images that a program such as `find` lists. File names need not be valid Unicode."""
    decoded_lines = (line.decode("utf-8-sig", "surrogateescape") for line in lines)
    return _resolve_entries(enumerate(decoded_lines, 1), name, "")


def _is_header(cells: list[str]) -> bool:
    return "path" in infer_columns(cells) and not any(map(has_image_suffix, cells))


def _resolve_entries(entries: Iterable[tuple[int, str]], name: str, directory: str) -> Iterator[str]:
    for line_number, line in entries:
        if "\0" in line:
            raise PromeaError(f"{name}, line {line_number} is not UTF-8 text: expected one path per line.")
        text = line.strip().strip(DELIMITERS + " ")
        if not text.strip(_QUOTES):
            continue
        candidates = _generate_candidates(line.rstrip("\r\n"), text)
        paths = next(filter(None, (_find_existing_paths(path, directory) for path in candidates)), [])
        if len(paths) > 1:
            raise PromeaError(
                f"{name}, line {line_number}: both {paths[0]!r} and {paths[1]!r} exist. List absolute paths, "
                "or pass the list on standard input to resolve paths from the working directory."
            )
        if paths:
            yield from expand_directory(paths[0])
        elif not text.startswith("#"):
            yield candidates[-1]


def _generate_candidates(line: str, text: str) -> list[str]:
    """Return the paths that `line` may denote, the most literal first. An error row names the last."""
    path = text
    for suffix in _SUFFIX_BEFORE_LABEL.finditer(text):
        # Several paths on one line must not be parsed as a path and its label.
        if has_image_suffix(suffix[0]) and not has_image_suffix(text[suffix.end() :].strip(_QUOTES)):
            path = text[: suffix.end()]
            break
    path = os.path.expanduser(path.strip(_QUOTES))
    return [line, text, path.replace("\\", "/"), path]


def _find_existing_paths(path: str, directory: str) -> list[str]:
    """Resolve a relative `path` against both the working directory and the list's `directory`."""
    paths = list(filter(os.path.exists, dict.fromkeys([path, os.path.join(directory, path)])))
    return paths[:1] if len(paths) == 2 and Path(paths[0]).samefile(paths[1]) else paths
