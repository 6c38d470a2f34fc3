"""How large one image may be, and how many pixels all threads may hold at once."""

import ctypes
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from PIL import Image

MAX_PIXELS = 250_000_000
PILLOW_LIMIT_HINT = (
    f"Shrink or tile the image or, for up to {MAX_PIXELS:,} pixels, raise PIL.Image.MAX_IMAGE_PIXELS"
)

_MALLOC_TRIM_PIXELS = 16_000_000
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def check_image_size(size: tuple[int, int]) -> None:
    if size[0] * size[1] > MAX_PIXELS:
        raise ValueError(
            f"it has {size[0]} x {size[1]} pixels, and the limit is {MAX_PIXELS:,}. Shrink it or cut it into "
            "tiles, for example with 'vips thumbnail' or 'vips dzsave'"
        )


def raise_pillow_limit() -> None:
    """Let TIFF, WebP and GIF files reach `MAX_PIXELS`. This is process-wide, so only commands call it."""
    Image.MAX_IMAGE_PIXELS = MAX_PIXELS


class PixelBudget:
    """Bounds the pixels that all threads hold at once. An image larger than the budget is decoded alone."""

    def __init__(self, pixels: int) -> None:
        self._capacity = self._available = pixels
        self._queue_lock = threading.Lock()
        self._released = threading.Condition()

    @contextmanager
    def reserve_pixels(self, pixels: int) -> Iterator[None]:
        share = min(pixels, self._capacity)
        # Waiting at the head of the queue keeps small images from starving a large one.
        with self._queue_lock, self._released:
            self._released.wait_for(lambda: self._available >= share)
            self._available -= share
        try:
            yield
        finally:
            if pixels > _MALLOC_TRIM_PIXELS and _malloc_trim:
                _malloc_trim(0)  # glibc would keep what each thread has freed, for that thread alone
            with self._released:
                self._available += share
                self._released.notify()
