"""Random drawings that have a style but depict no object."""

import colorsys
import math
from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor

# Lengths are in pixels of this canvas, which is then downsampled to antialias the lines.
CANVAS_SIZE = 448


def draw_clip_art(rng: np.random.Generator) -> Image.Image:
    """Draw flat colors inside black outlines: large shapes first, then small ones and open strokes."""
    hsv_colors = [rng.uniform((0, 0, 0.5), (1, 0.9, 1)) for _ in range(4)]
    *palette, background = (_to_uint8_color(np.array(colorsys.hsv_to_rgb(*hsv))) for hsv in hsv_colors)
    image = Image.new("RGB", (CANVAS_SIZE, CANVAS_SIZE), "white" if rng.random() < 0.8 else background)
    draw, line_width = ImageDraw.Draw(image), int(rng.integers(2, 7))
    radii = np.exp(rng.uniform(math.log(8), math.log(120), rng.integers(6, 24)))
    for radius in sorted(radii, reverse=True):
        x, y = rng.normal(CANVAS_SIZE / 2, CANVAS_SIZE / 5, 2).clip(0.8 * radius, CANVAS_SIZE - 0.8 * radius)
        outline = [(point.real, point.imag) for point in complex(x, y) + radius * _sample_closed_curve(rng)]
        if rng.random() < 0.25:
            outline = outline[: rng.integers(10, 40)]
        elif radius > 20:
            draw.polygon(outline, fill=palette[min(2, int(rng.exponential()))])
        else:
            draw.polygon(outline, fill=("white", "black", palette[2])[rng.integers(3)])
        draw.line(outline, fill="black", width=line_width, joint="curve")
    return image


def draw_brushwork(rng: np.random.Generator) -> Image.Image:
    """Draw strokes of similar color and orientation, many thin and a few wide."""
    count, base_color = 1200, rng.uniform(0.2, 0.7) + rng.normal(0, 0.1, 3)
    colors: np.ndarray = base_color + rng.normal(0, 0.18, (count, 1))
    colors = colors + rng.normal(0, rng.uniform(0.02, 0.12), (count, 3))
    widths = (rng.uniform(4, 20) / np.sqrt(rng.uniform(1e-4, 1, count))).clip(max=CANVAS_SIZE * 2 / 3)
    angles = rng.uniform(0, math.pi) + rng.normal(0, 0.7, count)
    offsets = widths[:, None] * np.stack([np.cos(angles), np.sin(angles)], axis=1)
    centers = rng.uniform(0, CANVAS_SIZE, (count, 2))
    endpoints = np.concatenate([centers - offsets, centers + offsets], axis=1)

    image = Image.new("RGB", (CANVAS_SIZE, CANVAS_SIZE), _to_uint8_color(base_color))
    draw = ImageDraw.Draw(image)
    for line, color, width in zip(endpoints.tolist(), colors, widths, strict=True):
        draw.line(line, fill=_to_uint8_color(color), width=round(width))
    return image


STYLES = {"clip_art": (draw_clip_art, 48), "brushwork": (draw_brushwork, 24)}
"""The drawing function and the image count of each style."""


def generate_content_free_images(styles: Sequence[str], size: int) -> list[Tensor]:
    """Return uint8 images (N, size, size, 3) for each of `styles`. They are the same in every run."""
    rng, image_sets = np.random.default_rng(0), []
    for draw_image, count in (STYLES[style] for style in styles):
        images = [draw_image(rng).resize((size, size), Image.Resampling.BILINEAR) for _ in range(count)]
        image_sets.append(torch.from_numpy(np.array(images)))
    return image_sets


def _sample_closed_curve(rng: np.random.Generator) -> np.ndarray:
    """Return a smooth closed curve near the unit circle, as complex numbers."""
    angles, frequencies = np.linspace(0, 2 * math.pi, 60), np.arange(2, 6)
    harmonics = np.cos(angles[:, None] * frequencies + rng.uniform(0, 2 * math.pi, len(frequencies)))
    radii = 1 + rng.random() * harmonics @ rng.normal(0, 0.25 / frequencies**0.7)
    x_scale, rotation = math.exp(rng.normal(0, 0.5)), np.exp(2j * math.pi * rng.random())
    return rotation * radii * (x_scale * np.cos(angles) + 1j * np.sin(angles) / x_scale)


def _to_uint8_color(color: np.ndarray) -> tuple[int, ...]:
    return tuple(min(255, max(0, int(255 * channel))) for channel in color.tolist())
