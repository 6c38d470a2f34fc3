"""A few images out of whatever a user has at hand."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sized
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image
from torch import Tensor
from torch.utils.data import IterableDataset

from promea.data.adapters.in_memory_images import clip_to_unit_range
from promea.data.layouts.file_search import find_images
from promea.data.loading.image_decoding import load_resized_image
from promea.errors import require

if TYPE_CHECKING:
    from torch.utils.data import Dataset

type ImageCollection = str | os.PathLike[str] | Image.Image | Iterable[Any] | Dataset[Any]
"""A file or folder, an image, or a list, data set or DataLoader of images, with or without labels."""


def remove_label(item: Any) -> Any:
    if isinstance(item, Mapping) and "image" in item:
        return item["image"]
    return item[0] if isinstance(item, tuple | list) else item


def sample_pixels(images: ImageCollection, count: int, size: int) -> np.ndarray:
    """At most `count` images as uint8 (N, size, size, 3): spread evenly where they can be indexed."""
    chosen = islice(_iterate_images(images, count), count)
    pixels = [load_resized_image(clip_to_unit_range(image), size) for image in chosen]
    require(bool(pixels), "there are no sample images")
    return np.stack(pixels)


def _iterate_images(images: Any, count: int) -> Iterator[Any]:
    if isinstance(images, str | os.PathLike):
        images = list(find_images([os.fspath(images)]))
    elif isinstance(images, Image.Image) or (isinstance(images, np.ndarray | Tensor) and images.ndim <= 3):
        images = [images]
    items = images
    if (
        isinstance(images, Sized)
        and hasattr(images, "__getitem__")
        and not isinstance(images, IterableDataset)
    ):
        taken = min(count, len(images))
        items = (images[at * len(images) // taken] for at in range(taken))
    for image in map(remove_label, items):
        yield from image if getattr(image, "ndim", 0) == 4 else [image]
