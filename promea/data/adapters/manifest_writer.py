"""Write in-memory images as files and a CSV manifest, so that one pipeline reads all data."""

import csv
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from promea.data.loading.resize_variants import PADDED_SUFFIX, STRETCHED_SUFFIX

MANIFEST_FILENAME = "images.csv"


class ResizedVariants(NamedTuple):
    """The file content of one image in each resize mode.

    The manifest lists only `stretched`, so digests, duplicates and the split do not depend on the mode.
    `load_resized_image` finds `padded` by its suffix.
    """

    stretched: bytes
    padded: bytes


class ManifestRow(NamedTuple):
    image: bytes | ResizedVariants | Path
    """The content of a file, or the absolute path of an existing file, which is not copied."""
    label: str
    domain: str
    split: str = ""


def write_manifest_rows(directory: Path, subdirectory: str, rows: Iterable[ManifestRow]) -> None:
    """Append `rows` to the manifest in `directory`, and write their images to the new `subdirectory`."""
    (directory / subdirectory).mkdir()
    manifest_path = directory / MANIFEST_FILENAME
    with manifest_path.open("a", encoding="utf-8", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file)
        if not file.tell():
            writer.writerow(["path", "label", "domain", "split"])
        for index, (image, *fields) in enumerate(rows):
            # Named by index, because the original file names may be duplicated or absent.
            name = f"{subdirectory}/row-{index:09}"
            if isinstance(image, bytes):
                (directory / name).write_bytes(image)
            elif isinstance(image, ResizedVariants):
                (directory / (name + PADDED_SUFFIX)).write_bytes(image.padded)
                name += STRETCHED_SUFFIX
                (directory / name).write_bytes(image.stretched)
            elif (path := str(image)).isprintable() and path == path.strip() and "\\" not in path:
                name = path
            else:  # the path would not survive a round trip through the manifest
                (directory / name).symlink_to(image)
            writer.writerow([name, *fields])


def get_name_by_index(names: Sequence[str], index: int | None) -> str:
    """Return "" for an invalid index, such as the -1 with which Hugging Face marks an unlabeled row."""
    return names[index] if index is not None and 0 <= index < len(names) else ""
