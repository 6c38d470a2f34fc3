"""Decoded pixels on disk, so that a set is decoded once and not once a run.

An entry is the pixels (none for a set that streams), one byte an image that marks the bad ones, and a CRC-32.
The cache is only ever a saving: whatever goes wrong with it, the images are decoded again.
"""

import hashlib
import os
import shutil
import time
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import PIL
import torch
from torch import Tensor

from promea.errors import PromeaError
from promea.utils.progress import create_progress_bar, log
from promea.utils.storage import get_cache_dir, write_atomically

# Raise this whenever the same file would give other pixels.
_PREPROCESSING_VERSION = 2
_DEFAULT_LIMIT_GB = 20
_BLOCK_BYTES = 16 << 20
_STALE_AFTER_SECONDS = 3600


def compute_entry_name(digests: np.ndarray, *settings: object) -> str:
    description = repr((_PREPROCESSING_VERSION, PIL.__version__, *settings)).encode()
    return hashlib.sha256(description + digests.tobytes()).hexdigest()[:32] + ".pixels"


def load_entry(name: str, pixels: Tensor, count: int) -> list[int] | None:
    """Fill `pixels` and return the bad images' positions, or None without an intact entry."""
    try:
        path = get_cache_dir("images") / name
        with path.open("rb") as file:
            if os.fstat(file.fileno()).st_size != pixels.numel() + count + 4:
                return None
            checksum = 0
            buffer = np.empty(_BLOCK_BYTES, np.uint8)
            for block in _iterate_blocks(pixels, "Loading cached images"):
                values = buffer[: len(block)]
                file.readinto(values.data)
                checksum = zlib.crc32(values.data, checksum)
                block.copy_(torch.from_numpy(values))
            bad = file.read(count)
            if zlib.crc32(bad, checksum) != int.from_bytes(file.read()):
                return None
    except OSError:
        return None
    with suppress(OSError):
        os.utime(path)  # eviction goes by last use
    return np.flatnonzero(np.frombuffer(bad, np.uint8)).tolist()


def save_entry(name: str, pixels: Tensor, bad: np.ndarray) -> None:
    size = pixels.numel() + len(bad) + 4
    limit = get_size_limit()
    if size > limit:
        return
    try:
        folder = get_cache_dir("images")
        _evict_entries(folder, keep_bytes=limit - size)
        # The run's checkpoints may need the same disk.
        if 2 * size > shutil.disk_usage(folder).free:
            raise OSError(f"the disk of {folder} is nearly full")
        with write_atomically(folder / name) as temporary, temporary.open("wb") as file:
            checksum = 0
            for block in _iterate_blocks(pixels, "Caching images"):
                values = block.cpu().numpy().data
                checksum = zlib.crc32(values, checksum)
                file.write(values)
            file.write(bad.tobytes() + zlib.crc32(bad.tobytes(), checksum).to_bytes(4))
    except OSError as error:
        log.warning(f"The decoded images are not cached ({error}). PROMEA_CACHE moves the cache.")


def _iterate_blocks(pixels: Tensor, description: str) -> Iterator[Tensor]:
    values = pixels.view(-1)
    with create_progress_bar(description, len(values) >> 20, "MiB") as bar:
        for start in range(0, len(values), _BLOCK_BYTES):
            block = values[start : start + _BLOCK_BYTES]
            yield block
            bar.update(len(block) >> 20)


def get_size_limit() -> int:
    setting = os.environ.get("PROMEA_CACHE_GB") or _DEFAULT_LIMIT_GB
    try:
        return int(float(setting) * 1e9)
    except (ValueError, OverflowError):
        raise PromeaError(f"PROMEA_CACHE_GB must be a number of gigabytes, not {setting!r}.") from None


def _evict_entries(folder: Path, keep_bytes: int) -> None:
    """Remove the entries that were used longest ago, and what killed runs left half written."""
    entries = []
    for path in folder.iterdir():
        with suppress(FileNotFoundError):  # a parallel run removed it
            status = path.stat()
            if path.suffix == ".pixels":
                entries.append((status.st_mtime_ns, status.st_size, path))
            elif path.suffix == ".partial" and time.time() - status.st_mtime > _STALE_AFTER_SECONDS:
                path.unlink()
    for _, size, path in sorted(entries, reverse=True):
        keep_bytes -= size
        if keep_bytes < 0:
            path.unlink(missing_ok=True)
