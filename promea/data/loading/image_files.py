"""Opening image files by content, and naming the cause when that fails."""

import io
import os
import re
import stat
import struct
from contextlib import suppress
from pathlib import Path
from typing import IO

from PIL import ExifTags, Image, ImageFile, JpegImagePlugin, PngImagePlugin, TiffImagePlugin

from promea.data.layouts.file_search import has_raw_suffix
from promea.data.loading.pixel_limits import check_image_size

# TGA has no signature, so it is tried last. HEIF is there once the host program registers pillow-heif.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "TIFF", "BMP", "AVIF", "PPM", "JPEG2000", "HEIF", "TGA")
_JPEG_FRAME_MARKERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_JPEG_END_MARKER = b"\xff\xd9"
# More than libjpeg's Huffman decoder reads ahead.
_JPEG_PADDING_BYTES = 16
_PNG_METADATA_CHUNKS = (b"iCCP", b"zTXt", b"iTXt", b"tEXt")
# Deflate expands at most 1,032 times, so a smaller chunk stays within Pillow's limit of 1 MiB.
_MAX_PNG_METADATA_BYTES = 1000


def open_file(path: str | os.PathLike[str]) -> IO[bytes]:
    path = Path(path)
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise ValueError("it is not a file, or is a folder that cannot be listed")
    if not status.st_size:
        raise ValueError("the file is empty")
    if has_raw_suffix(path.name):
        raise ValueError("camera raw is not supported. Export it as JPEG or TIFF, for example with darktable")
    return path.open("rb")


def open_header(file: IO[bytes]) -> ImageFile.ImageFile:
    """Identify an image by its content without decoding it.

    The plugins are called directly because `Image.open` applies Pillow's process-wide pixel limit.
    """
    file.seek(0)
    prefix = file.read(16)
    Image.init()
    for name in filter(Image.OPEN.__contains__, _FORMATS):
        factory, accepts_prefix = Image.OPEN[name]
        if accepts_prefix is None or accepts_prefix(prefix):
            file.seek(0)
            with suppress(SyntaxError, IndexError, TypeError, struct.error):  # a plugin's "not my format"
                image = _open_jpeg(file) if name == "JPEG" else factory(file, "")
                _seek_full_resolution_page(image)
                check_image_size(image.size)
                return image
    raise ValueError(_describe_unidentified_file(file, prefix))


def repair_image(file: IO[bytes], error: Exception) -> Image.Image:
    """Return the image of a file whose pixel data is complete although reading it raised `error`.

    Raises `error` again if pixel data is missing.
    """
    file.seek(0)
    prefix = file.read(4)
    file.seek(0)
    if prefix.startswith(b"\x89PNG") and "MAX_TEXT" in str(error):
        return PngImagePlugin.PngImageFile(io.BytesIO(_remove_large_png_metadata(file.read())))
    if prefix.startswith(b"\xff\xd8\xff") and isinstance(error, OSError):
        content = file.read()
        # If only the end marker is missing, the bytes that follow have no effect on the pixels.
        with suppress(OSError, ValueError):
            first, second = (_decode_padded_jpeg(content, padding) for padding in (b"\x00", b"\xaa"))
            if first.tobytes() == second.tobytes():
                return first
    raise error


def _decode_padded_jpeg(content: bytes, padding: bytes) -> Image.Image:
    content = content.removesuffix(b"\xff") + padding * _JPEG_PADDING_BYTES
    # libjpeg fills in missing blocks once it has seen the end marker, which only a progressive file needs.
    if open_header(io.BytesIO(content)).info.get("progressive"):
        content += _JPEG_END_MARKER
    image = open_header(io.BytesIO(content))
    image.load()
    return image


def _remove_large_png_metadata(content: bytes) -> bytes:
    chunks, offset = [content[:8]], 8
    while offset < len(content):
        length, chunk_type = int.from_bytes(content[offset : offset + 4]), content[offset + 4 : offset + 8]
        if chunk_type not in _PNG_METADATA_CHUNKS or length <= _MAX_PNG_METADATA_BYTES:
            chunks.append(content[offset : offset + length + 12])
        offset += length + 12
    return b"".join(chunks)


def _open_jpeg(file: IO[bytes]) -> ImageFile.ImageFile:
    """Pillow's JPEG plugin applies the pixel limit itself, and that limit is below some phones' photos."""
    file.seek(2)
    while len(segment := file.read(9)) == 9 and segment[0] == 0xFF and segment[1] not in _JPEG_FRAME_MARKERS:
        file.seek(max(2, int.from_bytes(segment[2:4])) - 7, os.SEEK_CUR)
    size_offset = file.tell() - 4
    size = int.from_bytes(segment[7:9]), int.from_bytes(segment[5:7])
    file.seek(0)
    is_frame = len(segment) == 9 and segment[0] == 0xFF
    if not is_frame or Image.MAX_IMAGE_PIXELS is None or size[0] * size[1] <= Image.MAX_IMAGE_PIXELS:
        return JpegImagePlugin.JpegImageFile(file)
    # The plugin parses a copy that declares one pixel, and then decodes the original.
    content = bytearray(file.read())
    content[size_offset : size_offset + 4] = struct.pack(">HH", 1, 1)
    image = JpegImagePlugin.JpegImageFile(io.BytesIO(content))
    image.fp, image._size = file, size
    image.tile = [tile._replace(extents=(0, 0, *size)) for tile in image.tile]
    return image


def _seek_full_resolution_page(image: ImageFile.ImageFile) -> None:
    while isinstance(image, TiffImagePlugin.TiffImageFile) and (
        image.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & 1
    ):
        try:
            image.seek(image.tell() + 1)
        except EOFError:
            raise ValueError(
                "it is a TIFF whose pages are all thumbnails, like camera raw. Export it as JPEG or TIFF"
            ) from None


def _describe_unidentified_file(file: IO[bytes], prefix: bytes) -> str:
    if re.match(rb"....ftyp(hei|hev|mif1|msf1)", prefix, re.DOTALL):
        return "HEIC is not supported. Convert it to JPEG, for example with heif-convert"
    if prefix.startswith(b"version https://"):
        return "it is a Git LFS pointer. Fetch the image with 'git lfs pull'"
    if prefix.startswith(tuple(TiffImagePlugin.PREFIXES)):
        with suppress(Exception):  # a corrupt directory gets the general message
            return _describe_tiff(file, prefix)
    return "it is damaged, or not an image in a supported format such as JPEG or PNG"


def _describe_tiff(file: IO[bytes], prefix: bytes) -> str:
    is_big_tiff = 43 in prefix[2:4]
    tags = TiffImagePlugin.ImageFileDirectory_v2(prefix if is_big_tiff else prefix[:8])
    file.seek(tags.next)
    tags.load(file)
    band_count = tags.get(TiffImagePlugin.SAMPLESPERPIXEL, 1)
    bit_count = tags[TiffImagePlugin.BITSPERSAMPLE][0]
    sample_type = "floating-point" if 3 in tags.get(TiffImagePlugin.SAMPLEFORMAT, ()) else "integer"
    return (
        f"it is a TIFF with {band_count} band(s) of {bit_count}-bit {sample_type} samples, in a layout "
        "that is not supported. Convert it to 8- or 16-bit grayscale or RGB, for example with "
        "'gdal_translate -b 1 -b 2 -b 3 -ot Byte -scale -co PHOTOMETRIC=RGB IN.tif OUT.tif'"
    )
