"""Classify images with a file from `promea export`, using only ONNX Runtime, NumPy and Pillow.

python examples/serve_onnx.py model.onnx photo.jpg drawing.png
"""

import json
import os
import sys
from collections.abc import Iterator, Sequence

import numpy as np
from PIL import Image, ImageOps

# ONNX Runtime reports its use over the network, unless this is set before it starts.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
import onnxruntime


def read_pixels(path: str, size: int, bit_depth: int = 8, pad: bool = False) -> np.ndarray:
    """promea's preprocessing: upright, 8 bits, opaque, and stretched or padded to the square."""
    with Image.open(path) as original:
        tiff_bits = getattr(original, "tag_v2", {}).get(258)
        has_wide_color = original.mode.startswith("RGB") and any(
            ";16" in str(tile.args) for tile in original.tile
        )
        image = ImageOps.exif_transpose(original)
    if has_wide_color and bit_depth < 16 and np.asarray(image)[..., :3].max() < 64:
        raise ValueError(
            f"{path} is 16-bit color of a lower depth, which Pillow truncates: convert it to 8 bits"
        )
    if image.mode.startswith(("I", "F")):  # `convert` would clip these where they need scaling
        values = np.asarray(image)
        if image.mode == "F":
            white_level = 255 if values.max() >= 8 else 1
        else:
            levels = (2**bits - 1 for bits in range(bit_depth, 17, 2) if values.max() < 2**bits)
            white_level = 4095 if tiff_bits == (12,) else next(levels, 65535)
        if not 0 <= values.min() <= values.max() <= white_level:
            raise ValueError(f"the values of {path} are not within 0 to {white_level}")
        gray = np.rint(values * (255 / white_level)).astype(np.uint8)
        gray[values == image.info.get("transparency", -1)] = 255
        image = Image.fromarray(gray)
    elif image.has_transparency_data:
        rgba = image.convert("RGBA")
        color, alpha = np.asarray(rgba)[..., :3], np.asarray(rgba)[..., 3]
        # A TIFF's fourth band that is almost nowhere opaque is infrared.
        if not (
            tiff_bits and np.ptp(color, (0, 1)).any() and (alpha == 255).sum() < 0.01 * (alpha > 0).sum()
        ):
            padded = np.pad(alpha, 1, "edge")
            neighbors = [alpha, padded[:-2, 1:-1], padded[2:, 1:-1], padded[1:-1, :-2], padded[1:-1, 2:]]
            outline, is_light = alpha - np.min(neighbors, 0), color.min(2) >= 224
            is_mostly_light = all(2 * mask[is_light].sum() > mask.sum() for mask in (alpha, outline))
            image = Image.new("RGB", image.size, "black" if is_mostly_light else "white")
            image.paste(rgba, mask=rgba)
    width = height = size
    if pad:  # keep the aspect ratio, rounding half up
        longer_side = max(image.size)
        width, height = (max(1, (2 * side * size + longer_side) // (2 * longer_side)) for side in image.size)
    resized = image.convert("RGB").resize((width, height), Image.Resampling.BILINEAR)
    square = Image.new("RGB", (size, size), (128, 128, 128))
    square.paste(resized, ((size - width) // 2, (size - height) // 2))
    return np.asarray(square)


def classify(
    session: onnxruntime.InferenceSession, paths: Sequence[str], batch_size: int = 8
) -> Iterator[tuple[str, float]]:
    """Yield the label and its probability for each image."""
    metadata = session.get_modelmeta().custom_metadata_map
    classes, size = json.loads(metadata["classes"]), int(metadata["image_size"])
    bit_depth = int(metadata.get("bit_depth", 16))
    pad = metadata.get("preprocessing") == "pad-antialiased-linear"
    for start in range(0, len(paths), batch_size):
        batch_paths = paths[start : start + batch_size]
        pixels = np.stack([read_pixels(path, size, bit_depth, pad) for path in batch_paths])
        (probabilities,) = session.run(["probabilities"], {"pixels": pixels})
        yield from ((classes[row.argmax()], float(row.max())) for row in probabilities)


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    _, model, *paths = sys.argv
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    for path, (label, confidence) in zip(paths, classify(session, paths), strict=True):
        print(f"{path}\t{label}\t{confidence:.4f}")
