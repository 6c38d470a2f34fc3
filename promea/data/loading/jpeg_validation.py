"""Which JPEG files DALI may be given, and in what form.

DALI fills in truncated files without a word, reads damaged EXIF differently from Pillow, and can crash the
process when its header parser rejects one file of a large batch. So it sees only ordinary, whole JPEGs,
without their metadata. Other formats it would decode on the host, where Pillow's threads do as well.
"""

import io
import os
import re
from pathlib import Path
from typing import NamedTuple

from promea.data.loading.image_decoding import ImageSource, get_orientation
from promea.data.loading.image_files import open_file, open_header

MAX_PIXELS = 64_000_000
_MAX_FILE_BYTES = 32 << 20
# Batches that are read ahead keep files up to this size in memory; larger ones are read again for their run.
_MAX_BUFFERED_FILE_BYTES = 256 << 10

_BASELINE, _EXTENDED, _PROGRESSIVE, _SCAN, _JFIF, _ADOBE = 0xC0, 0xC1, 0xC2, 0xDA, 0xE0, 0xEE
_TABLE_MARKERS = {0xC4, 0xDB, 0xDD}
_METADATA_MARKERS = {*range(0xE0, 0xF0), 0xFE}
# These two say how the colours are coded.
_COLOR_SPACE_SIGNATURES = {_JFIF: b"JFIF\0", _ADOBE: b"Adobe"}
# 8 bits; the size; grey, or colour sampled 4:4:4, 4:4:0, 4:2:2 or 4:2:0.
_SUPPORTED_FRAME = re.compile(rb"\x08....(\x01.[\x11\x22].|\x03.[\x11\x12\x21\x22]..\x11..\x11.)", re.DOTALL)
# The first marker after the header that is not a restart or, in a progressive file, a further table or scan.
_SCAN_END = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")
_PROGRESSIVE_END = re.compile(rb"\xff[^\x00\xd0-\xd7\xff\xc4\xda\xdd]")


class JpegFile(NamedTuple):
    source: bytes | Path
    pixel_count: int
    orientation: int

    def read_content(self) -> bytes:
        return _strip_metadata(self.source.read_bytes()) if isinstance(self.source, Path) else self.source


def read_jpeg(source: ImageSource) -> JpegFile | None:
    """The file for DALI, or None where Pillow is to read it."""
    if not isinstance(source, str | os.PathLike):
        return None
    try:
        with open_file(source) as file:
            if file.read(3) != b"\xff\xd8\xff" or os.fstat(file.fileno()).st_size > _MAX_FILE_BYTES:
                return None
            file.seek(0)
            data = file.read()
        header = open_header(io.BytesIO(data))
        data = _strip_metadata(data)
    except Exception:  # Pillow either copes with the fault or names it.
        return None
    if not 0 < (pixels := header.width * header.height) <= MAX_PIXELS:
        return None
    return JpegFile(
        data if len(data) <= _MAX_BUFFERED_FILE_BYTES else Path(source), pixels, get_orientation(header)
    )


def _strip_metadata(data: bytes) -> bytes:
    """The file without metadata and trailer. Raises ValueError if it is out of the ordinary."""
    kept, frames = [data[:2]], []
    start, marker = 2, 0
    while marker != _SCAN:
        prefix, marker, high, low = data[start : start + 4]
        end = start + 2 + 256 * high + low
        body = data[start + 4 : end]
        if marker in (_BASELINE, _EXTENDED, _PROGRESSIVE) and _SUPPORTED_FRAME.fullmatch(body):
            frames.append(marker)
        elif marker not in _METADATA_MARKERS and marker not in _TABLE_MARKERS and marker != _SCAN:
            raise ValueError("an unusual segment")
        if prefix != 0xFF or not body:
            raise ValueError("a damaged segment")
        codes_colour = (
            marker in _COLOR_SPACE_SIGNATURES
            and body.startswith(_COLOR_SPACE_SIGNATURES[marker])
            and len(body) >= 12
        )
        if marker not in _METADATA_MARKERS or codes_colour:
            kept.append(data[start:end])
        start = end
    last = (_PROGRESSIVE_END if frames == [_PROGRESSIVE] else _SCAN_END).search(data, start)
    if len(frames) != 1 or last is None or last[0] != b"\xff\xd9":
        raise ValueError("not one whole image")
    return b"".join([*kept, data[start : last.end()]])
