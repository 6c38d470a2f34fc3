"""Random access to resized images, which stay on the device if they fit and are streamed otherwise."""

import math
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from promea.config.recipes import ResizeMode
from promea.data.duplicates.digests import UNREADABLE_DIGEST, compute_file_digests
from promea.data.loading import cache, dali
from promea.data.loading.batch_decoding import DecodedBatch, copy_to_device, decode_groups, select_decoder
from promea.data.loading.pixel_formats import MIN_BIT_DEPTH
from promea.data.loading.resize_variants import get_padded_path
from promea.errors import PromeaError
from promea.utils.progress import create_progress_bar

_MAX_BATCH_BYTES = 32 << 20


@dataclass
class ImageStore:
    paths: Sequence[str] = field(repr=False)
    image_size: int
    device: torch.device
    decoder: str
    pixels: Tensor | None = field(repr=False)
    """uint8 (N, H, W, 3), or None if the images are streamed from their files."""
    bit_depth: int = MIN_BIT_DEPTH
    resize: ResizeMode = "stretch"
    decode_errors: dict[int, str] = field(default_factory=dict)
    """The error message of each unreadable image, by ascending index. Its pixels are zero."""

    def iterate_batches(self, index_batches: Iterable[np.ndarray]) -> Generator[Tensor]:
        """Yield uint8 (N, H, W, 3) on the device for each array of indices.

        A streaming store consumes `index_batches` a few arrays ahead of the batch that it yields.
        """
        if self.pixels is not None:
            for indices in index_batches:
                yield self.pixels.index_select(0, copy_to_device(np.array(indices, np.int64), self.device))
            return
        unreadable_paths = {self.paths[index] for index in self.decode_errors}
        with self._open_stream(index_batches) as stream:
            for sources, pixels, errors in stream:
                for row, message in errors.items():
                    if sources[row] not in unreadable_paths:
                        raise PromeaError(f"{message} It was readable when it was first decoded.")
                yield pixels

    def decode_files(self, indices: Sequence[int]) -> None:
        """Fill `pixels`, unless the store streams, and `decode_errors` at the ascending `indices`."""
        batch_size = max(1, min(256, _MAX_BATCH_BYTES // (3 * self.image_size**2)))
        groups = [indices[start : start + batch_size] for start in range(0, len(indices), batch_size)]
        with create_progress_bar("Decoding images", len(indices)) as bar, self._open_stream(groups) as stream:
            for group, (_, pixels, errors) in zip(groups, stream, strict=True):
                self.decode_errors.update({group[row]: message for row, message in errors.items()})
                if self.pixels is not None:
                    self.pixels[copy_to_device(np.array(group), self.device)] = pixels
                bar.update(len(pixels))

    def _open_stream(self, index_batches: Iterable[Iterable[int]]) -> closing[Generator[DecodedBatch]]:
        groups = ([self.paths[index] for index in indices] for indices in index_batches)
        batches = decode_groups(
            groups, self.image_size, self.device, self.decoder, self.bit_depth, self.resize
        )
        return closing(batches)


def open_store(
    paths: Sequence[str],
    digests: np.ndarray,
    image_size: int,
    device: torch.device | str,
    memory_limit: int,
    decoder: str = "auto",
    bit_depth: int = MIN_BIT_DEPTH,
    resize: ResizeMode = "stretch",
) -> ImageStore:
    """Load the files from the cache or decode all of them, so that `decode_errors` is complete."""
    if len(digests) != len(paths):
        raise ValueError(f"digests has {len(digests)} entries, expected one for each of {len(paths)} paths")
    device, pixels = torch.device(device), None
    shape = (len(paths), image_size, image_size, 3)
    if math.prod(shape) <= memory_limit:
        with suppress(torch.OutOfMemoryError):  # another process occupies the GPU memory
            pixels = torch.empty(shape, dtype=torch.uint8, device=device)
    decoder = select_decoder(decoder, device, resize)
    store = ImageStore(paths, image_size, device, decoder, pixels, bit_depth, resize)

    cached_pixels = torch.empty(0, dtype=torch.uint8) if pixels is None else pixels
    backend = f"dali {dali.get_version()} {device.type}" if store.decoder == "dali" else "pillow"
    settings: list[object] = [image_size, backend, pixels is None, bit_depth]
    if resize == "pad":
        # `digests` covers only the stretched variants of in-memory images, which have no aspect ratio.
        padded_paths = {
            index: padded for index, path in enumerate(paths) if (padded := get_padded_path(path))
        }
        settings += [resize, list(padded_paths), compute_file_digests(list(padded_paths.values())).tobytes()]
    name = cache.compute_entry_name(digests, *settings)
    if (retry_indices := cache.load_entry(name, cached_pixels, len(paths))) is not None:
        # A retry puts the current paths into the messages, and recovers from a transient failure.
        store.decode_files(retry_indices)
        return store

    store.decode_files(range(len(paths)))
    # A file that could not be hashed has no content key, so it is never loaded from the cache.
    retry_mask = digests == UNREADABLE_DIGEST
    retry_mask[list(store.decode_errors)] = True
    cache.save_entry(name, cached_pixels, retry_mask)
    return store
