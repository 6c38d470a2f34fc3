"""Write the files that users name: atomically, and never over content that promea did not write.

A file is replaced only if it is empty, or if the same producer wrote exactly its bytes. The evidence is a
signature of the producer and the content. It is stored twice: in an extended attribute, which moves with the
file and outlives the cache, and in the cache, which covers copies and file systems without such attributes.

A file with neither copy, as after a download to another machine, counts as the user's. If one is written or
edited during the work, it stays, and the output gets another name beside it.
"""

import hashlib
import os
import shutil
import stat
import sys
import tempfile
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from io import BufferedReader
from pathlib import Path
from typing import BinaryIO

from promea.errors import PromeaError, format_names, require
from promea.utils.partial_files import create_partial_file, preserve_interrupts
from promea.utils.storage import get_cache_dir

_SIGNATURE_ATTRIBUTE = "user.promea.signature"
_SIGNATURE_CACHE = "outputs"
_MAX_SYMLINK_DEPTH = 40


@contextmanager
def write_output(path: Path, producer: str) -> Iterator[Path]:
    """Yield an empty temporary file, which becomes `path` if the block ends without an exception.

    `producer` names the command or function, such as "promea predict". `check_output` runs before the block
    and again before the rename. Parent directories are created, symbolic links are followed, and an existing
    file's permissions are kept. A pipe or terminal receives the content once it is complete.
    """
    check_output(path, producer)
    if _is_stream(path):
        with create_partial_file(Path(tempfile.gettempdir(), "promea-output"), 0o600) as temporary:
            with preserve_interrupts():
                yield temporary
            with temporary.open("rb") as content, _open_stream(path) as stream:
                shutil.copyfileobj(content, stream)
        return

    destination = path.resolve()
    destination.parent.mkdir(parents=True, exist_ok=True)
    mode = stat.S_IMODE(destination.stat().st_mode) if destination.exists() else 0o666
    with create_partial_file(destination, mode) as temporary:
        with preserve_interrupts():
            yield temporary
        with temporary.open("rb") as file:
            _store_signature(file, producer)
            os.fsync(file.fileno())
        try:
            check_output(destination, producer)
        except PromeaError as error:
            alternative = destination.with_stem(f"{destination.stem[:50]}.{uuid.uuid4().hex[:8]}")
            temporary.rename(alternative)
            raise PromeaError(f"{error}. The new output is in {str(alternative)!r}") from None
        with suppress(OSError):  # there is no earlier file, or the file system has no permissions
            shutil.copymode(destination, temporary)
        temporary.replace(destination)


@contextmanager
def open_output(path: Path, producer: str) -> Iterator[BinaryIO]:
    """`write_output` for sequential writers. A pipe or terminal receives the bytes as they are flushed."""
    if _is_stream(path):
        with _open_stream(path) as stream:
            yield stream
    else:
        with write_output(path, producer) as temporary, temporary.open("wb") as file:
            yield file


def check_output(path: Path, producer: str) -> None:
    """Raise `PromeaError` unless `write_output` may write `path`. Call it before slow work."""
    if _is_stream(path):
        return
    name, destination = repr(str(path)), Path(os.path.realpath(path))
    require(not destination.is_dir(), f"{name} is a directory, but the output is a file")
    if os.path.lexists(destination):
        require(destination.is_file(), f"{name} is not a regular file, so it is not overwritten")
        status = destination.stat()
        if status.st_size and not is_unmodified_output(destination, producer):
            raise PromeaError(
                f"{name} exists and is not an unedited output of {producer}, so it is not overwritten: "
                "choose another name, or delete it first"
            )
        is_writable = bool(status.st_mode & 0o222) and os.access(destination, os.W_OK)
        require(is_writable, f"{name} is read-only, so it is not overwritten")
    directory = next(parent for parent in destination.parents if os.path.lexists(parent))
    if not (directory.is_dir() and os.access(directory, os.W_OK | os.X_OK)):
        raise PromeaError(f"cannot write {name}: {str(directory)!r} is not a writable directory")


def is_unmodified_output(path: Path, producer: str) -> bool:
    """Return whether `path` is a regular file with exactly the bytes that `producer` wrote."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        signature = _compute_signature(file, producer)
        if sys.platform == "linux":
            with suppress(OSError):
                if os.getxattr(file.fileno(), _SIGNATURE_ATTRIBUTE) == signature.encode():
                    return True
    with suppress(OSError):
        return (get_cache_dir(_SIGNATURE_CACHE) / signature).exists()
    return False


def _compute_signature(file: BufferedReader, producer: str) -> str:
    return hashlib.file_digest(file, lambda: hashlib.sha256(f"{producer}\0".encode())).hexdigest()


def _store_signature(file: BufferedReader, producer: str) -> None:
    """If neither copy can be stored, the file is later treated as the user's."""
    signature = _compute_signature(file, producer)
    if sys.platform == "linux":
        with suppress(OSError):
            os.setxattr(file.fileno(), _SIGNATURE_ATTRIBUTE, signature.encode())
    with suppress(OSError):
        (get_cache_dir(_SIGNATURE_CACHE) / signature).touch()


def _is_stream(path: Path) -> bool:
    return path.is_fifo() or path.is_char_device() or _find_descriptor(path) is not None


def _open_stream(path: Path) -> BinaryIO:
    # Opening /dev/stdout by name would truncate the file that the shell redirected it to.
    descriptor = _find_descriptor(path)
    return path.open("wb") if descriptor is None else os.fdopen(os.dup(descriptor), "wb")


def _find_descriptor(path: Path) -> int | None:
    """Return the file descriptor that a path such as /dev/stdout or /dev/fd/63 names."""
    for _ in range(_MAX_SYMLINK_DEPTH):
        if path.name.isdecimal() and os.path.realpath(path.parent) == os.path.realpath("/dev/fd"):
            return int(path.name)
        if not path.is_symlink():
            break
        path = path.parent / path.readlink()
    return None


def resolve_output_format[F: str](path: Path, format: F | None, suffixes: Mapping[str, F]) -> F | None:
    """Return `format`, or else the format of the suffix of `path`. Raise `PromeaError` if they conflict."""
    suffix_format, formats = suffixes.get(path.suffix.lower()), dict.fromkeys(suffixes.values())
    require(format in (None, *formats), f"unknown {format=}; expected one of {format_names(formats)}")
    if format and suffix_format and format != suffix_format:
        raise PromeaError(f"{format=}, but {str(path)!r} has the suffix of {suffix_format}")
    return format or suffix_format
