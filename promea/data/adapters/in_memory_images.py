"""Validate and encode PIL images, arrays and tensors, which a user's transforms may have processed."""

import math
import struct
import zlib
from typing import Any

import numpy as np
from PIL import Image, TiffImagePlugin
from torch import Tensor

from promea.data.adapters.manifest_writer import ResizedVariants
from promea.data.loading.image_decoding import decode_image, get_orientation, load_resized_image, read_image
from promea.data.loading.pixel_formats import to_channels_last
from promea.errors import PromeaError

# Bicubic resizing overshoots [0, 1] by less than this, and normalization by more.
_MAX_OVERSHOOT = 0.25


def check_unit_range(values: np.ndarray | Tensor, hint: str) -> None:
    low, high = float(values.min()), float(values.max())
    if not -_MAX_OVERSHOOT <= low <= high <= 1 + _MAX_OVERSHOOT:
        raise PromeaError(f"pixels span [{low:.3g}, {high:.3g}], not [0, 1]: they look normalized. {hint}")


def clip_to_unit_range(image: Any) -> Any:
    """Clip a floating-point image to [0, 1], or reject it if it looks normalized. Return others unchanged."""
    is_float_array = isinstance(image, np.ndarray) and image.dtype.kind == "f"
    if is_float_array or (isinstance(image, Tensor) and image.is_floating_point()):
        check_unit_range(image, "Remove Normalize from the transform: promea normalizes for its backbone.")
        return image.clip(0, 1)
    return image


def encode_image(image: Any, image_size: int, supports_pad: bool = False) -> bytes | ResizedVariants:
    """Return a file that decodes at `image_size` to the same pixels as `image`. Compressing is slower.

    A large image is stretched. With `supports_pad`, a large non-square one also gets a padded variant.
    """
    image = clip_to_unit_range(image)
    # 16-bit samples are not scaled, because their bit depth is inferred from the whole domain.
    if isinstance(image, Image.Image) and image.mode.startswith("I;16") and not _has_pixel_metadata(image):
        image = np.asarray(image).astype(np.uint16)
    if str(getattr(image, "dtype", "")).endswith("uint16"):
        return _encode_16_bit_png(to_channels_last(image))
    dimensions = image.size if isinstance(image, Image.Image) else sorted(getattr(image, "shape", ()))[-2:]
    if math.prod(dimensions) < image_size**2:
        return _encode_ppm(read_image(image).permute(1, 2, 0).numpy())
    if not supports_pad or dimensions[0] == dimensions[1]:
        return _encode_ppm(load_resized_image(image, image_size))
    # Decoded once, because a lazily loaded PIL image loses the low bytes of 16-bit color when it is loaded.
    upright = Image.fromarray(decode_image(image, None).pixels)
    stretched, padded = (
        load_resized_image(upright, image_size),
        load_resized_image(upright, image_size, resize="pad"),
    )
    return ResizedVariants(_encode_ppm(stretched), _encode_ppm(padded))


def _encode_ppm(pixels: np.ndarray) -> bytes:
    return b"P6 %d %d 255\n" % (pixels.shape[1], pixels.shape[0]) + pixels.tobytes()


def _has_pixel_metadata(image: Image.Image) -> bool:
    """Whether the header changes the meaning of the samples."""
    declared_bits = getattr(image, "tag_v2", {}).get(TiffImagePlugin.BITSPERSAMPLE, (16,))
    return declared_bits != (16,) or get_orientation(image) != 1 or "transparency" in image.info


def _encode_16_bit_png(values: np.ndarray) -> bytes:
    """Pillow cannot write 16-bit color."""
    height, width, channel_count = np.atleast_3d(values).shape
    header = struct.pack(">IIBBBBB", width, height, 16, {1: 0, 2: 4, 3: 2, 4: 6}[channel_count], 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    chunks = (b"IHDR" + header, b"IDAT" + zlib.compress(rows, 1), b"IEND")
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        (len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4) for chunk in chunks
    )
