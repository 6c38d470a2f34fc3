"""Where caches live, and how a file is replaced without ever being half written."""

import hashlib
import json
import os
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from promea.errors import PromeaError, get_first_line
from promea.utils.progress import log


def get_cache_root() -> Path:
    if configured_root := os.environ.get("PROMEA_CACHE"):
        return Path(configured_root)
    try:
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "promea"
    except RuntimeError:  # the user ID has no account, as in many containers
        return _create_temporary_cache_root()


def _create_temporary_cache_root() -> Path:
    """The cache holds compiled code, so a directory that other users can write to is not used."""
    root = Path(tempfile.gettempdir(), f"promea-cache-{os.getuid()}")
    root.mkdir(0o700, exist_ok=True)
    status = root.lstat()
    if status.st_uid != os.getuid() or status.st_mode & 0o022:
        raise PermissionError(f"the cache directory {str(root)!r} is not private: set PROMEA_CACHE or HOME")
    return root


def get_cache_dir(kind: str) -> Path:
    """The folder for one kind of cached file."""
    folder = get_cache_root() / kind
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def hash_json(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def hash_path(path: Path) -> str:
    """Return "sha256:" and the digest of a file, or of the names and contents of a directory's files."""
    if path.is_dir():
        visible = sorted(child for child in path.iterdir() if not child.name.startswith("."))
        # Sweep results record the digests of directories with 32 digits for each file.
        return "sha256:" + hash_json([(child.name, hash_path(child)[:39]) for child in visible])
    with path.open("rb") as file:
        return "sha256:" + hashlib.file_digest(file, "sha256").hexdigest()


def compute_cached[T](kind: str, key: object, compute: Callable[[], T]) -> T:
    """A JSON value that depends on the JSON value `key` alone. A cache that fails only costs time."""
    name = hashlib.sha256(json.dumps(key).encode()).hexdigest()[:32] + ".json"
    with suppress(OSError, ValueError):
        return json.loads((get_cache_root() / kind / name).read_bytes())
    value = compute()
    try:
        write_json(get_cache_dir(kind) / name, value)
    except OSError as error:
        log.warning("Cannot cache the %s (%s). PROMEA_CACHE moves the cache.", kind, error)
    return value


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that takes the place of `path` once the block has written it whole."""
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        yield temporary
        with temporary.open("rb+") as written:
            os.fsync(written.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def remove_partial_files(path: Path) -> None:
    """Delete what a killed process left while replacing `path`. No other process may be writing it."""
    for partial in path.parent.glob(f".{path.name}.*.partial"):
        partial.unlink()


def write_json(path: Path, content: object) -> None:
    with write_atomically(path) as temporary:
        # A name from a folder need not be valid Unicode, and its escape is valid JSON.
        text = json.dumps(content, indent=2, ensure_ascii=False) + "\n"
        temporary.write_text(text, encoding="utf-8", errors="backslashreplace")


def read_versioned_json(path: Path, newest: int) -> dict[str, Any]:
    """Read a JSON object that has a `format` number, refusing one from a later release."""
    try:
        content = json.loads(path.read_bytes())
        check_format(content["format"], newest, path)
    except (ValueError, KeyError, TypeError) as error:
        raise PromeaError(f"{str(path)!r} is damaged: {get_first_line(error)}") from error
    return content


def check_format(found: int, newest: int, path: Path) -> None:
    if found > newest:
        raise PromeaError(
            f"{str(path)!r} has format {found}, and this promea reads up to format {newest}: upgrade promea"
        )
