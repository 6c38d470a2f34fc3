"""File digests, which identify files with identical bytes."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from promea.runtime.threads import map_in_threads
from promea.utils.progress import create_progress_bar

UNREADABLE_DIGEST = 0
"""The digest of a file that cannot be read. Such files are not duplicates of each other."""


def compute_file_digests(paths: Sequence[str]) -> np.ndarray:
    """Return the first 64 bits of the SHA-256 of each file, as uint64."""
    digests = np.empty(len(paths), np.uint64)
    with create_progress_bar("Reading files", len(paths)) as progress_bar:
        for index, digest in enumerate(map_in_threads(_compute_file_digest, paths)):
            digests[index] = digest
            progress_bar.update()
    return digests


def _compute_file_digest(path: str) -> int:
    digest = hashlib.sha256()
    try:
        if not Path(path).is_file():  # opening a pipe would block
            return UNREADABLE_DIGEST
        with Path(path).open("rb", buffering=0) as file:
            while block := file.read(1 << 16):
                digest.update(block)
    except (OSError, ValueError):
        return UNREADABLE_DIGEST
    return int.from_bytes(digest.digest()[:8])


def match_digests(digests: np.ndarray, reference_digests: np.ndarray) -> np.ndarray:
    """Return a mask of the `digests` of readable files that occur in `reference_digests`."""
    return np.isin(digests, reference_digests) & (digests != UNREADABLE_DIGEST)
