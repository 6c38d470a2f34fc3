"""Decode one image to upright 8-bit RGB and resize it: the preprocessing that every code path shares."""

import io
import os
import threading
from contextlib import suppress
from typing import IO, TYPE_CHECKING, NamedTuple, TypeGuard, cast

import numpy as np
from PIL import ExifTags, Image

from promea.config.recipes import ResizeMode
from promea.data.loading.image_files import open_file, open_header, repair_image
from promea.data.loading.pixel_formats import (
    MIN_BIT_DEPTH,
    convert_array,
    decode_low_bytes,
    reduce_bit_depth,
    remove_alpha,
)
from promea.data.loading.pixel_limits import PILLOW_LIMIT_HINT, PixelBudget, check_image_size
from promea.data.loading.resize_variants import get_padded_path
from promea.errors import PromeaError

if TYPE_CHECKING:
    from torch import Tensor

type EncodedImage = bytes | bytearray | memoryview | IO[bytes]
type ImageSource = str | os.PathLike[str] | EncodedImage | Image.Image | np.ndarray | Tensor

PAD_VALUE = 128
# libjpeg's reduced decoding aliases little as long as it leaves this many pixels for each output pixel.
_DRAFT_OVERSAMPLING = 3
_EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

_pixel_budget: PixelBudget
# A caller's stream or lazily loaded PIL image may be passed to two threads at once.
_image_locks: list[threading.Lock]


def _create_locks() -> None:
    global _pixel_budget, _image_locks
    _pixel_budget, _image_locks = PixelBudget(100_000_000), [threading.Lock() for _ in range(61)]


_create_locks()
# A child process would otherwise wait for threads that exist only in its parent.
os.register_at_fork(after_in_child=_create_locks)


class DecodedImage(NamedTuple):
    pixels: np.ndarray
    bit_depth: int
    """The depth at which 16-bit samples were read, and otherwise the caller's minimum."""
    file_format: str | None
    stored_size: tuple[int, int]


def read_image(path: ImageSource, bit_depth: int = MIN_BIT_DEPTH) -> "Tensor":
    """Read an image as training and prediction do, without resizing it.

    Args:
        path: The path of an image file, its content as bytes or a binary stream, a PIL image, an array
            (H, W, C) or a tensor (C, H, W).
        bit_depth: Minimum bit depth. 16-bit samples are read at the lowest of 8, 10, 12, 14 and 16 bits that
            holds their maximum and is at least this value.

    Returns:
        An RGB tensor of uint8 with shape (3, H, W), with the EXIF orientation applied.

    Raises:
        PromeaError: If the image cannot be read. The message names the file and the cause.
        TypeError: If `path` has an unsupported type.
    """
    import torch

    return torch.from_numpy(decode_image(path, None, bit_depth).pixels).permute(2, 0, 1).contiguous()


def load_resized_image(
    image: ImageSource, size: int, bit_depth: int = MIN_BIT_DEPTH, resize: ResizeMode = "stretch"
) -> np.ndarray:
    """Return the uncropped image as uint8 (size, size, 3), resized by antialiased bilinear interpolation.

    "stretch" scales each axis to `size`. "pad" scales the upright image to `compute_fitted_size`, centers it
    and fills the remainder with `PAD_VALUE`. An odd row or column of padding is at the bottom or right.
    """
    if resize == "pad" and isinstance(image, str):
        image = get_padded_path(image) or image
    return decode_image(image, size, bit_depth, resize=resize).pixels


def compute_fitted_size(dimensions: tuple[int, int], size: int) -> tuple[int, int]:
    """Scale (width, height) so that the longer side is `size`. Round half up, to at least 1 pixel."""
    longer_side = max(dimensions)
    width, height = (max(1, (2 * side * size + longer_side) // (2 * longer_side)) for side in dimensions)
    return width, height


def is_encoded_image(source: object) -> TypeGuard[EncodedImage]:
    """Whether `source` is the content of an image file: a bytes-like object or a stream."""
    return isinstance(source, bytes | bytearray | memoryview) or callable(getattr(source, "read", None))


def read_encoded_image(source: EncodedImage) -> bytes:
    """Return a copy of the file content. A seekable stream is read from offset 0."""
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    if isinstance(source, io.TextIOBase):
        raise TypeError("An image stream must be binary: open the file with mode 'rb'.")
    with _image_locks[id(source) % len(_image_locks)]:
        with suppress(AttributeError, OSError):  # pipes and HTTP responses cannot seek
            source.seek(0)
        return source.read()


def decode_image(
    source: ImageSource,
    size: int | None,
    bit_depth: int = MIN_BIT_DEPTH,
    draft: bool = False,
    resize: ResizeMode = "stretch",
) -> DecodedImage:
    """With `draft`, a large JPEG file is decoded at reduced resolution, which is faster and approximate."""
    is_path_or_image = isinstance(source, str | os.PathLike | Image.Image)
    if not (is_path_or_image or is_encoded_image(source) or hasattr(source, "shape")):
        raise TypeError(
            "An image must be a path, the bytes or binary stream of a file, a PIL image, an array or a "
            f"tensor, not {type(source).__name__}."
        )
    try:
        if isinstance(source, str | os.PathLike):
            with open_file(source) as file:
                return _decode_file(file, size, bit_depth, resize, draft)
        if isinstance(source, Image.Image):
            with _image_locks[id(source) % len(_image_locks)]:
                return _convert_image(source, size, bit_depth, resize)
        if is_encoded_image(source):
            if not (content := read_encoded_image(source)):
                raise ValueError("it has 0 bytes")
            return _decode_file(io.BytesIO(content), size, bit_depth, resize, draft)
        image = convert_array(cast("np.ndarray | Tensor", source), bit_depth)
        return _convert_image(image, size, bit_depth, resize)
    except Exception as error:  # Pillow's decoders raise many exception types for corrupt files.
        cause = (getattr(error, "strerror", None) or str(error) or type(error).__name__).rstrip(".")
        if isinstance(error, Image.DecompressionBombError):
            cause += f". {PILLOW_LIMIT_HINT}"
        name = os.fspath(source) if isinstance(source, str | os.PathLike) else "the image"
        raise PromeaError(f"Cannot read {name}: {cause}.") from error


def _decode_file(
    file: IO[bytes], size: int | None, bit_depth: int, resize: ResizeMode, draft: bool
) -> DecodedImage:
    try:
        return _convert_image(open_header(file), size, bit_depth, resize, draft)
    except (OSError, ValueError) as error:
        return _convert_image(repair_image(file, error), size, bit_depth, resize)


def _convert_image(
    image: Image.Image, size: int | None, bit_depth: int, resize: ResizeMode, draft: bool = False
) -> DecodedImage:
    stored_size, file_format, box = image.size, image.format, None
    check_image_size(stored_size)
    if 0 in stored_size:
        raise ValueError(f"it has no pixels: its size is {image.width} x {image.height}")
    if draft and size and file_format == "JPEG" and get_orientation(image) not in _EXIF_TRANSPOSES:
        _, box = image.draft(None, (_DRAFT_OVERSAMPLING * size,) * 2) or (None, None)
    with _pixel_budget.reserve_pixels(image.width * image.height):
        low_bytes = decode_low_bytes(image)
        image.load()  # before the orientation is read: the TIFF plugin applies it while loading
        stored_orientation = get_orientation(image)
        # Each step rebinds the name, so that at most two full-size copies are alive.
        image, bit_depth = reduce_bit_depth(image, low_bytes, bit_depth)
        image = remove_alpha(image, is_tiff=file_format == "TIFF")
        if stored_orientation in _EXIF_TRANSPOSES:
            image = image.transpose(_EXIF_TRANSPOSES[stored_orientation])
        if size is not None and resize == "pad":
            image = _resize_and_pad(image, size, box)
        elif size is not None:
            image = image.resize((size, size), Image.Resampling.BILINEAR, box)
        pixels = np.array(image if image.mode == "RGB" else image.convert("RGB"))
    return DecodedImage(pixels, bit_depth, file_format, stored_size)


def _resize_and_pad(
    image: Image.Image, size: int, box: tuple[float, float, float, float] | None
) -> Image.Image:
    fitted = image.resize(compute_fitted_size(image.size, size), Image.Resampling.BILINEAR, box)
    square = Image.new("RGB", (size, size), (PAD_VALUE,) * 3)
    square.paste(fitted.convert("RGB"), ((size - fitted.width) // 2, (size - fitted.height) // 2))
    return square


def get_orientation(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Corrupt metadata does not make the pixels unreadable.
        return 1
