"""A seeded synthetic dataset and random styles. They are for timing only, and have no learnable signal."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from promea.prompts.amplitude import COORDINATE_COUNT
from promea.prompts.styles import Styles
from promea.runtime.threads import map_in_threads

CLASSES = ("dog", "elephant", "giraffe", "guitar", "horse", "house", "person")
STYLES = ("painting", "sketch", "cartoon", "statue", "diagram", "silhouette", "mosaic", "poster")
# Each image is a crop of one texture at a unique offset. The number of offsets per axis is prime.
OFFSETS_PER_AXIS = 1009
OFFSET_STRIDE = 104_729


def write_domain(
    directory: Path, count: int, image_size: int, suffix: str, classes: Sequence[str] = CLASSES
) -> None:
    """Write `count` distinct images with a photograph's spectrum (.jpg), or dark strokes on white (.png)."""
    if count > OFFSETS_PER_AXIS**2:
        raise ValueError(f"count must be at most {OFFSETS_PER_AXIS**2:,}, got {count:,}")
    texture = _generate_texture(OFFSETS_PER_AXIS + image_size)
    if suffix == ".png":
        texture = np.repeat(16 * np.abs(texture[..., :1]) - 2, 3, axis=2)
    canvas = (128 + 50 * texture).clip(0, 255).astype(np.uint8)
    for name in classes:
        (directory / name).mkdir(parents=True)

    def write_image(index: int) -> None:
        top, left = divmod(index * OFFSET_STRIDE % OFFSETS_PER_AXIS**2, OFFSETS_PER_AXIS)
        path = directory / classes[index % len(classes)] / f"{index}{suffix}"
        Image.fromarray(canvas[top : top + image_size, left : left + image_size]).save(path, quality=90)

    for _ in map_in_threads(write_image, range(count)):
        pass


def create_random_styles(style_names: Sequence[str], classes: Sequence[str]) -> Styles:
    generator = torch.Generator().manual_seed(0)
    style_vectors = 0.7 * torch.randn(
        1 + len(classes), len(style_names), COORDINATE_COUNT, generator=generator
    )
    return Styles(style_names, style_vectors[0], style_vectors[1:])


def _generate_texture(image_size: int) -> np.ndarray:
    noise = np.random.default_rng(0).standard_normal((3, image_size, image_size))
    radius = np.hypot(np.fft.fftfreq(image_size)[:, None], np.fft.rfftfreq(image_size)).clip(1 / 200)
    fields = np.fft.irfft2(np.fft.rfft2(noise) * radius**-1.3, s=(image_size, image_size))
    colors = fields.transpose(1, 2, 0) @ np.array([[1, 1, 1], [0.2, -0.2, 0], [0.15, 0.15, -0.3]])
    return colors / colors.std()
