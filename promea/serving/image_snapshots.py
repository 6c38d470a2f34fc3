"""Copy the caller's in-memory images, so that they can be read ahead.

A generator may reuse or close an image once it is advanced, so each image is copied first. A large copy is
resized at once, so the memory of later stages, whose limits are image counts, is independent of image sizes.
"""

import io
import os
import threading
from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import numpy as np
from PIL import Image, ImageFile
from torch import Tensor

from promea.config.recipes import ResizeMode
from promea.data.loading.image_decoding import is_encoded_image, load_resized_image, read_encoded_image
from promea.data.loading.image_files import open_header
from promea.errors import PromeaError, get_first_line
from promea.runtime.threads import count_usable_cpus

# Limits on the copies that are queued for resizing. An image above the byte limit is resized alone.
MAX_PENDING_BYTES = 96 << 20
MAX_PENDING_IMAGES = 64
# A copy of up to this many bytes per pixel of the model's input is yielded without resizing.
_MAX_BYTES_PER_INPUT_PIXEL = 8
PATH_TYPES = (str, os.PathLike)

_file_lock = threading.Lock()


def _reset_file_lock() -> None:
    global _file_lock
    _file_lock = threading.Lock()


os.register_at_fork(after_in_child=_reset_file_lock)


def snapshot_images(
    images: Iterable[Any],
    size: int,
    errors: dict[int, str],
    is_collection: bool,
    bit_depth: int,
    resize: ResizeMode = "stretch",
) -> Generator[Any, None, None]:
    """Yield one source for each of `images`, in order. Paths are unchanged.

    An unreadable image is replaced by zeros, and its error message is stored in `errors` under its index.
    `is_collection` indicates that the images come from a list or an array, and not from an iterator.
    """
    pending: deque[tuple[int, Any, int]] = deque()
    pending_bytes = 0
    pool: ThreadPoolExecutor | None = None

    def record_error(index: int, error: PromeaError) -> np.ndarray:
        errors[index] = str(error)  # not the exception, whose traceback would keep the image alive
        return np.zeros((size, size, 3), np.uint8)

    def pop_oldest_source() -> Any:
        nonlocal pending_bytes
        index, source, byte_count = pending.popleft()
        pending_bytes -= byte_count
        try:
            return source.result() if isinstance(source, Future) else source
        except PromeaError as error:
            return record_error(index, error)

    try:
        for index, image in enumerate(images):
            if not pending and isinstance(image, PATH_TYPES):
                yield image
                continue
            try:
                source, byte_count = _take_snapshot(image, size, is_collection, bit_depth, resize)
            except PromeaError as error:
                source, byte_count = record_error(index, error), 0
            if byte_count > _MAX_BYTES_PER_INPUT_PIXEL * size**2:
                pool = pool or ThreadPoolExecutor(count_usable_cpus(), "promea-resize")
                source = pool.submit(load_resized_image, source, size, bit_depth, resize)
            pending.append((index, source, byte_count))
            pending_bytes += byte_count
            while pending and (
                pending_bytes > MAX_PENDING_BYTES
                or len(pending) > MAX_PENDING_IMAGES
                or not isinstance(oldest := pending[0][1], Future)
                or oldest.done()
            ):
                yield pop_oldest_source()
        while pending:
            yield pop_oldest_source()
    finally:
        if pool:
            pool.shutdown(cancel_futures=True)


def is_encoded_array(image: object) -> bool:
    """Return whether `image` is a file's content as a flat uint8 array, as from `np.frombuffer`."""
    return isinstance(image, np.ndarray | Tensor) and image.ndim == 1 and str(image.dtype).endswith("uint8")


def _take_snapshot(
    image: Any, size: int, is_in_collection: bool, bit_depth: int, resize: ResizeMode
) -> tuple[Any, int]:
    """Return a source that later changes to `image` do not affect, and its memory use in bytes."""
    if is_encoded_array(image):
        image = (image.numpy(force=True) if isinstance(image, Tensor) else image).tobytes()
    if is_encoded_image(image):
        try:
            content = read_encoded_image(image)
        except (OSError, ValueError) as error:
            raise PromeaError(f"Cannot read the image: {get_first_line(error).rstrip('.')}.") from error
        return content, len(content)
    if isinstance(image, ImageFile.ImageFile) and (content := _read_undecoded_file(image)):
        return content, len(content) + 4 * image.width * image.height
    if is_in_collection:  # the caller holds every image, so none is reused and a reference costs nothing
        return image, 0
    if isinstance(image, np.ndarray):
        return np.array(image), image.nbytes
    if isinstance(image, Tensor):
        return image.detach().to("cpu", copy=True), image.nbytes
    if type(image) is Image.Image:
        with suppress(ValueError):  # it is closed, which `load_resized` reports
            return image.copy(), 4 * image.width * image.height
    if isinstance(image, Image.Image):  # a copy would lack the file's tags
        return load_resized_image(image, size, bit_depth, resize), 0
    return image, 0


def _read_undecoded_file(image: ImageFile.ImageFile) -> bytes:
    """Return the file's content if `image` is unchanged since `Image.open`, and otherwise empty bytes.

    Decoding `image` itself would leave its pixels in the caller's object.
    """
    if image._im is not None or image.fp is None or image.tell() != 0:
        return b""
    try:
        with _file_lock:  # another thread may be reading the same image
            position = image.fp.tell()
            content = read_encoded_image(image.fp)
            image.fp.seek(position)
        reopened = open_header(io.BytesIO(content))
    except (OSError, ValueError):
        return b""
    attributes = ("format", "size", "mode", "tile", "info", "_exif")
    return content if all(getattr(image, name) == getattr(reopened, name) for name in attributes) else b""
