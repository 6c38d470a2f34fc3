"""Convert decoded pixels of any bit depth, with or without alpha, to opaque 8-bit grayscale or RGB.

- EXIF orientation is applied. Color profiles are ignored. Of several frames, the first that is no thumbnail
  is read.
- Transparency is composited on white, or on black if most of the drawing and its outline is near white. A
  TIFF's alpha band that is almost nowhere opaque is ignored, since it is another spectral band.
- Floating-point gray from 0 to 1 or from 0 to 255 is scaled, and other ranges are rejected.
- The depth of a set of 16-bit images is the lowest of 8, 10, 12, 14 and 16 bits that holds their largest
  value, so a dark image stays dark. A TIFF that declares 12 bits is read as declared. `train` saves the
  source's depth, `predict` uses that or more for an image that exceeds it, and `evaluate` uses each target's
  own. Models of formats 1 to 3 use 16.
- Truncated and empty files, HEIC, camera raw, and TIFFs with many bands or float color are unreadable. A JPEG
  that lacks only its end marker is read.
"""

import re
import sys
from functools import reduce
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image, ImageFile, TiffImagePlugin

from promea.data.loading.image_files import open_header

if TYPE_CHECKING:
    from torch import Tensor

# Cameras store 10, 12 or 14 significant bits in 16-bit samples, and no header declares it.
BIT_DEPTHS = (8, 10, 12, 14, 16)
MIN_BIT_DEPTH, MAX_BIT_DEPTH = BIT_DEPTHS[0], BIT_DEPTHS[-1]

_WIDE_COLOR_RAW_MODE = re.compile(r"(RGB[AX]?;16)([BLN])")
# A float maximum between 1 and this is as likely an overshoot of the range 0 to 1 as a dark 0 to 255 image.
_MIN_FLOAT_LEVEL_MAXIMUM = 8
_MIN_LIGHT_LEVEL = 224
_MIN_OPAQUE_FRACTION = 0.01


def decode_low_bytes(image: Image.Image) -> np.ndarray | None:
    """Return the low bytes of a 16-bit color file that is not loaded yet, or None for any other image.

    Pillow keeps only the high bytes. Decoding the file with the opposite byte order gives the low ones.
    """
    if not isinstance(image, ImageFile.ImageFile) or not image.tile or image.fp is None or image.tell():
        return None
    arguments = image.tile[0].args
    match = _WIDE_COLOR_RAW_MODE.fullmatch(str(arguments[0] if isinstance(arguments, tuple) else arguments))
    if not match:
        return None
    is_big_endian = match[2] == "B" or (match[2] == "N" and sys.byteorder == "big")
    raw_mode = match[1] + ("L" if is_big_endian else "B")
    swapped = open_header(image.fp)
    swapped.tile = [
        tile._replace(args=(raw_mode, *tile.args[1:]) if isinstance(tile.args, tuple) else raw_mode)
        for tile in swapped.tile
    ]
    return np.asarray(swapped)[..., :3]


def reduce_bit_depth(
    image: Image.Image, low_bytes: np.ndarray | None, min_bit_depth: int
) -> tuple[Image.Image, int]:
    """Return the loaded image with 8-bit samples, and the bit depth at which its 16-bit samples were read."""
    if low_bytes is not None:
        pixels = np.array(image)
        values = pixels[..., :3].astype(np.uint16) << 8 | low_bytes
        bit_depth = _infer_bit_depth(values, min_bit_depth)
        if bit_depth == MAX_BIT_DEPTH:
            return image, bit_depth
        pixels[..., :3] = _scale_to_8_bit(values, 2**bit_depth - 1)
        return Image.fromarray(pixels), bit_depth
    if not image.mode.startswith(("I", "F")):
        return image, min_bit_depth

    values, bit_depth = np.asarray(image), min_bit_depth
    if image.mode == "F":
        white_level = 255 if values.max() >= _MIN_FLOAT_LEVEL_MAXIMUM else 1
    elif getattr(image, "tag_v2", {}).get(TiffImagePlugin.BITSPERSAMPLE) == (12,):
        white_level = 4095
    else:
        bit_depth = _infer_bit_depth(values, min_bit_depth)
        white_level = 2**bit_depth - 1
    grayscale = _scale_to_8_bit(values, white_level)
    if "transparency" in image.info:
        grayscale[values == image.info["transparency"]] = 255
    return Image.fromarray(grayscale), bit_depth


def remove_alpha(image: Image.Image, is_tiff: bool) -> Image.Image:
    """Return the 8-bit image in mode RGB or, where that gives the same pixels for a third of the work, L."""
    if not image.has_transparency_data:
        return image if image.mode in ("RGB", "L") else image.convert("RGB")
    image = image.convert("LA") if image.mode == "La" else image
    image = image if image.mode == "RGBA" else image.convert("RGBA")
    alpha = image.getchannel("A")
    if alpha.getextrema() == (255, 255) or (is_tiff and _is_spectral_band(image, alpha)):
        return image.convert("RGB")
    background = Image.new("RGB", image.size, "black" if _is_light_drawing(image) else "white")
    background.paste(image, mask=alpha)
    return background


def convert_array(source: "np.ndarray | Tensor", min_bit_depth: int) -> Image.Image:
    values = to_channels_last(source)
    if values.dtype == np.uint16:
        values = _scale_to_8_bit(values, 2 ** _infer_bit_depth(values, min_bit_depth) - 1)
    elif values.dtype.kind in "fb":
        values = _scale_to_8_bit(values, 1)
    elif values.dtype != np.uint8:
        raise ValueError(f"the range of {values.dtype} is unknown. Pass uint8, uint16, or floats in [0, 1]")
    return Image.fromarray(values)


def to_channels_last(source: "np.ndarray | Tensor") -> np.ndarray:
    """Read arrays as (H, W, C) and tensors as (C, H, W), unless only the other order has 1 to 4 channels."""
    if isinstance(source, np.ndarray):
        values, axes = source, (2, 0)
    else:
        values, axes = (source.float() if source.is_floating_point() else source).numpy(force=True), (0, 2)
    if values.ndim == 3 and (channel_axes := [axis for axis in axes if 1 <= values.shape[axis] <= 4]):
        values = np.moveaxis(values, channel_axes[0], 2)
        return values[..., 0] if values.shape[2] == 1 else values
    if values.ndim != 2:
        raise ValueError(f"its shape {values.shape} is not (H, W), (H, W, C) or (C, H, W) with C from 1 to 4")
    return values


def _infer_bit_depth(values: np.ndarray, min_bit_depth: int) -> int:
    required = max(min_bit_depth, int(values.max()).bit_length())
    return next((bit_depth for bit_depth in BIT_DEPTHS if bit_depth >= required), MAX_BIT_DEPTH)


def _scale_to_8_bit(values: np.ndarray, white_level: int) -> np.ndarray:
    low, high = values.min(), values.max()
    if not 0 <= low <= high <= white_level:
        raise ValueError(f"its {values.dtype} values span {low} to {high}, not within 0 to {white_level}")
    result = np.empty(values.shape, np.uint8)
    for row in range(0, len(values), 256):
        result[row : row + 256] = np.rint(values[row : row + 256] * (255 / white_level))
    return result


def _is_spectral_band(image: Image.Image, alpha: Image.Image) -> bool:
    """Aerial tiles often tag near infrared as alpha. Unlike alpha, it is almost nowhere at its maximum."""
    counts = alpha.histogram()
    has_color_content = any(low != high for low, high in np.array(image.getextrema())[:3])
    return has_color_content and counts[255] < _MIN_OPAQUE_FRACTION * sum(counts[1:])


def _is_light_drawing(image: Image.Image) -> bool:
    """Whether most of the visible content and most of its outline would be invisible on white."""
    pixels = np.asarray(image)
    alpha = pixels[..., 3]
    is_light = _compute_minimum(pixels[..., 0], pixels[..., 1], pixels[..., 2]) >= _MIN_LIGHT_LEVEL

    def is_mostly_light(weights: np.ndarray) -> bool:
        return bool(2 * weights.sum(where=is_light) > weights.sum())

    if not is_mostly_light(alpha):
        return False
    padded = np.pad(alpha, 1, "edge")
    neighbors = padded[:-2, 1:-1], padded[2:, 1:-1], padded[1:-1, :-2], padded[1:-1, 2:]
    return is_mostly_light(alpha - _compute_minimum(alpha, *neighbors))


def _compute_minimum(*arrays: np.ndarray) -> np.ndarray:
    """Not nested calls of `np.minimum`, whose overloads take mypy many minutes to resolve."""
    return reduce(np.minimum, arrays)
