"""A small drawn data set: the same shapes as shaded objects, paintings, cartoons and sketches."""

import math
from collections.abc import Callable
from itertools import filterfalse, islice, product
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from promea.errors import PromeaError, format_names
from promea.utils.outputs import is_unmodified_output, write_output

SOURCE_DOMAIN = "photo"
IMAGE_SIZE = 128
PRODUCER = "promea demo"
Random = np.random.Generator


def _build_radial_polygon(radii: list[float]) -> list[tuple[float, float]]:
    angles = np.linspace(0, 2 * math.pi, len(radii), endpoint=False)
    return [(r * math.sin(angle), -r * math.cos(angle)) for r, angle in zip(radii, angles, strict=True)]


def _build_symmetric_polygon(right: list[tuple[float, float]]) -> list[tuple[float, float]]:
    return right + [(-x, y) for x, y in reversed(right)]


OUTLINES = {
    "arrow": _build_symmetric_polygon([(0, -1), (0.7, -0.1), (0.25, -0.1), (0.25, 1)]),
    "bottle": _build_symmetric_polygon([(0.15, -1), (0.15, -0.5), (0.42, -0.15), (0.42, 1)]),
    "heart": _build_symmetric_polygon(
        [(0, -0.4), (0.25, -0.8), (0.65, -0.85), (0.95, -0.5), (0.85, 0), (0, 0.95)]
    ),
    "house": _build_symmetric_polygon([(0, -1), (0.95, -0.15), (0.65, -0.15), (0.65, 0.85)]),
    "star": _build_radial_polygon([1, 0.45] * 5),
    "tree": _build_symmetric_polygon(
        [(0, -1), (0.45, -0.3), (0.2, -0.3), (0.75, 0.55), (0.14, 0.55), (0.14, 1)]
    ),
}


def generate_shapes_dataset(directory: Path, images_per_class: int = 30, seed: int = 0) -> None:
    """Write DOMAIN/CLASS/N.png. Colour and background say nothing about the class. Existing files stay."""
    for path, (domain, class_name, index) in _list_images(directory, images_per_class).items():
        if not path.exists():
            with write_output(path, PRODUCER) as temporary:
                _render_image(domain, class_name, index, seed).save(temporary, "PNG")


def check_shapes_directory(directory: Path, images_per_class: int = 30, seed: int = 0) -> None:
    """Raise `PromeaError` if `directory` has a visible file that `draw_shapes` would not have written."""
    expected = _list_images(directory, images_per_class)

    def is_drawn(path: Path) -> bool:
        if path not in expected:
            return False
        if is_unmodified_output(path, PRODUCER):
            return True
        try:  # the images are reproducible, so those of another machine or version are recognized too
            with Image.open(path) as image:
                return np.array_equal(np.asarray(image), np.asarray(_render_image(*expected[path], seed)))
        except OSError:
            return False

    # Symbolic links to directories are listed as files.
    paths = (root / name for root, _, names in directory.walk() for name in names if name[0] != ".")
    if other_paths := list(islice(filterfalse(is_drawn, paths), 3)):
        raise PromeaError(
            f"{str(directory)!r} has files that {PRODUCER} did not draw, such as {format_names(other_paths)}: "
            "choose another --out"
        )


def _list_images(directory: Path, images_per_class: int) -> dict[Path, tuple[str, str, int]]:
    return {
        directory / domain / class_name / f"{index}.png": (domain, class_name, index)
        for domain, class_name, index in product(RENDERERS, OUTLINES, range(images_per_class))
    }


def _render_image(domain: str, class_name: str, index: int, seed: int) -> Image.Image:
    random = np.random.default_rng(
        [seed, list(RENDERERS).index(domain), list(OUTLINES).index(class_name), index]
    )
    pixels = RENDERERS[domain](_apply_random_transform(np.array(OUTLINES[class_name]), random), random)
    return Image.fromarray((255 * pixels.clip(0, 1)).astype(np.uint8))


def _apply_random_transform(outline: np.ndarray, random: Random) -> np.ndarray:
    angle = random.uniform(-0.5, 0.5)
    turn = np.array([[math.cos(angle), math.sin(angle)], [-math.sin(angle), math.cos(angle)]])
    shaky = (outline + random.normal(0, 0.04, outline.shape)) * random.uniform(0.28, 0.42, 2)
    return IMAGE_SIZE * (shaky @ turn + random.uniform(0.42, 0.58, 2))


def _render_mask(points: np.ndarray, line_width: int = 0, blur: float = 0.6) -> np.ndarray:
    """The filled shape, or its outline if `line_width` is given, as (SIDE, SIDE, 1) in [0, 1]."""
    image = Image.new("L", (IMAGE_SIZE, IMAGE_SIZE))
    corners = [*points.flatten(), *points[0]]
    if line_width:
        ImageDraw.Draw(image).line(corners, fill=255, width=line_width, joint="curve")
    else:
        ImageDraw.Draw(image).polygon(corners, fill=255)
    return np.asarray(image.filter(ImageFilter.GaussianBlur(blur)))[..., None] / 255


def _sample_noise(random: Random, rows: int, columns: int, channels: int = 3) -> np.ndarray:
    coarse = random.normal(size=(channels, rows, columns)).astype(np.float32)
    planes = [
        Image.fromarray(plane).resize((IMAGE_SIZE, IMAGE_SIZE), Image.Resampling.BICUBIC) for plane in coarse
    ]
    return np.stack([np.asarray(plane) for plane in planes], axis=-1)


def _composite_layers(below: np.ndarray, above: np.ndarray | float, mask: np.ndarray) -> np.ndarray:
    return below * (1 - mask) + above * mask


def _render_photo(points: np.ndarray, random: Random) -> np.ndarray:
    ground = random.uniform(0.2, 0.5, 3) + sum(
        0.2 / n**0.5 * _sample_noise(random, n, n, 1) for n in (4, 12, 40)
    )
    ground *= 1 - 0.4 * _render_mask(points + 4, blur=3)
    surface = (
        random.uniform(0.45, 0.95, 3)
        + 0.1 * _sample_noise(random, 3, 3, 1)
        + 0.04 * _sample_noise(random, 48, 48)
    )
    return _composite_layers(ground, surface, _render_mask(points))


def _render_painting(points: np.ndarray, random: Random) -> np.ndarray:
    canvas = random.uniform(0.3, 0.9, 3) + 0.14 * _sample_noise(random, 28, 5)
    paint = random.uniform(0.1, 0.8, 3) + 0.14 * _sample_noise(random, 5, 28)
    return _composite_layers(canvas, paint, _render_mask(points, blur=1.5))


def _render_cartoon(points: np.ndarray, random: Random) -> np.ndarray:
    paper = np.full((IMAGE_SIZE, IMAGE_SIZE, 3), random.uniform(0.75, 1, 3))
    flat = _composite_layers(paper, random.permutation([1, random.uniform(), 0.1]), _render_mask(points))
    return _composite_layers(flat, 0, _render_mask(points, line_width=4))


def _render_sketch(points: np.ndarray, random: Random) -> np.ndarray:
    paper = np.ones((IMAGE_SIZE, IMAGE_SIZE, 3))
    for _ in range(3):
        paper = _composite_layers(
            paper, 0.15, _render_mask(points + random.normal(0, 1.8, points.shape), line_width=1, blur=0.4)
        )
    return paper


RENDERERS: dict[str, Callable[[np.ndarray, Random], np.ndarray]] = {
    SOURCE_DOMAIN: _render_photo,
    "painting": _render_painting,
    "cartoon": _render_cartoon,
    "sketch": _render_sketch,
}
