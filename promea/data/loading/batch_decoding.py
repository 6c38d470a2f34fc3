"""Decode images into batches of resized pixels on a device, prefetching on a thread pool."""

import math
from collections.abc import Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import batched
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from promea.config.recipes import ResizeMode
from promea.data.loading import dali
from promea.data.loading.image_decoding import ImageSource, load_resized_image
from promea.data.loading.jpeg_validation import JpegFile, read_jpeg
from promea.data.loading.pixel_formats import MIN_BIT_DEPTH
from promea.errors import PromeaError
from promea.runtime.threads import count_usable_cpus, prefetch_results
from promea.utils.progress import log

Decoder = Literal["auto", "pillow", "dali"]

# Additional threads would mostly wait for the GIL.
_MAX_THREADS = 16
_IMAGES_PER_TASK = 8


class DecodedBatch(NamedTuple):
    sources: list[Any]
    pixels: Tensor
    """uint8 (N, H, W, 3). The rows that are keys of `errors` are zero."""
    errors: dict[int, str]


def select_decoder(
    decoder: str, device: torch.device | str, resize: ResizeMode = "stretch"
) -> Literal["pillow", "dali"]:
    device = _resolve_device_index(device)
    if decoder not in ("auto", "pillow", "dali"):
        raise PromeaError(f"decoder must be 'auto', 'pillow' or 'dali', not {decoder!r}.")
    if resize == "pad":
        return "pillow"
    if decoder == "pillow" or (decoder == "auto" and (device.type != "cuda" or not dali.is_installed())):
        return "pillow"
    if not (reason := dali.get_unavailable_reason(device)):
        return "dali"
    if decoder == "dali":
        raise PromeaError(f"decoder='dali' cannot be used: {reason}.")
    log.warning(f"Decoding with Pillow, because {reason}.")
    return "pillow"


def describe_decoder(device: torch.device | str) -> str:
    """Describe the default decoder of `device` and the reason for it."""
    device = _resolve_device_index(device)
    pillow = f"Pillow on {_get_thread_count()} threads"
    if device.type != "cuda":
        return f"{pillow} (DALI is the default only on a GPU)"
    reason = dali.get_unavailable_reason(device)
    return f"{pillow} ({reason})" if reason else f"DALI on the GPU for JPEG; {pillow} for other formats"


def decode_batches(
    images: Iterable[ImageSource],
    image_size: int,
    batch_size: int,
    device: torch.device | str,
    decoder: Decoder = "auto",
    bit_depth: int = MIN_BIT_DEPTH,
    resize: ResizeMode = "stretch",
) -> Generator[DecodedBatch]:
    """Yield every image exactly once, in order. An unreadable image affects only its own row."""
    if image_size < 1 or batch_size < 1:
        raise ValueError(f"image_size and batch_size must be positive, not {image_size} and {batch_size}")
    decoder = select_decoder(decoder, device, resize)
    return decode_groups(batched(images, batch_size), image_size, device, decoder, bit_depth, resize)


def decode_batch(
    sources: Sequence[Any], image_size: int, bit_depth: int = MIN_BIT_DEPTH, resize: ResizeMode = "stretch"
) -> DecodedBatch:
    """Decode one batch with Pillow on the calling thread."""
    batch = _PendingBatch(sources, image_size, bit_depth, resize, jpeg_decoder=None)
    batch.read_images(range(len(sources)))
    return DecodedBatch(batch.sources, torch.from_numpy(batch.host_pixels), batch.errors)


def decode_groups(
    groups: Iterable[Sequence[Any]],
    image_size: int,
    device: torch.device | str,
    decoder: str,
    bit_depth: int,
    resize: ResizeMode,
) -> Generator[DecodedBatch]:
    """Yield one batch for each group of images. `decoder` is a result of `select_decoder`."""
    device, thread_count = _resolve_device_index(device), _get_thread_count()
    jpeg_decoder = dali.JpegDecoder(image_size, device, thread_count) if decoder == "dali" else None
    readers = ThreadPoolExecutor(thread_count, "promea-decode")
    # One thread finishes the batches in order, because a DALI pipeline is not thread-safe.
    finisher = ThreadPoolExecutor(1, "promea-finish")

    def submit_batch(sources: Sequence[Any]) -> Future[_PendingBatch]:
        batch = _PendingBatch(sources, image_size, bit_depth, resize, jpeg_decoder)
        task_size = max(1, min(_IMAGES_PER_TASK, math.ceil(len(sources) / thread_count)))
        tasks = [readers.submit(batch.read_images, rows) for rows in batched(range(len(sources)), task_size)]
        return finisher.submit(batch.finish_decoding, tasks)

    try:
        for batch in prefetch_results(map(submit_batch, groups), depth=2):
            errors = dict(sorted(batch.errors.items()))
            yield DecodedBatch(batch.sources, batch.assemble_pixels(device), errors)
    finally:
        readers.shutdown(cancel_futures=True)
        finisher.shutdown(cancel_futures=True)


class _PendingBatch:
    def __init__(
        self,
        sources: Sequence[Any],
        image_size: int,
        bit_depth: int,
        resize: ResizeMode,
        jpeg_decoder: dali.JpegDecoder | None,
    ) -> None:
        self.sources, self.jpeg_decoder = list(sources), jpeg_decoder
        self.image_size, self.bit_depth, self.resize = image_size, bit_depth, resize
        self.host_pixels = np.zeros((len(sources), image_size, image_size, 3), np.uint8)
        self.errors: dict[int, str] = {}
        self.jpeg_files: dict[int, JpegFile] = {}
        self.dali_outputs: list[tuple[list[int], Tensor]] = []

    def read_images(self, rows: Iterable[int]) -> None:
        for row in rows:
            if self.jpeg_decoder and (jpeg := read_jpeg(self.sources[row])):
                self.jpeg_files[row] = jpeg
            else:
                self._decode_with_pillow(row)

    def _decode_with_pillow(self, row: int) -> None:
        try:
            self.host_pixels[row] = load_resized_image(
                self.sources[row], self.image_size, self.bit_depth, self.resize
            )
        except PromeaError as error:
            self.errors[row] = str(error)

    def finish_decoding(self, tasks: list[Future[None]]) -> Self:
        for task in tasks:
            task.result()
        if self.jpeg_decoder:
            self.dali_outputs = list(self.jpeg_decoder.decode_files(self.jpeg_files))
            for row in self.jpeg_files.keys() - {row for rows, _ in self.dali_outputs for row in rows}:
                self._decode_with_pillow(row)
        return self

    def assemble_pixels(self, device: torch.device) -> Tensor:
        if not self.dali_outputs:
            return copy_to_device(self.host_pixels, device)
        pixels = torch.empty(self.host_pixels.shape, dtype=torch.uint8, device=device)
        pillow_rows = set(range(len(pixels)))
        for rows, decoded in self.dali_outputs:
            if decoded.is_cuda:
                # It was allocated on DALI's stream, which must not reuse it before this stream has read it.
                decoded.record_stream(torch.cuda.current_stream(device))
            oriented = dali.apply_orientation(decoded, self.jpeg_files[rows[0]].orientation)
            pixels.index_copy_(0, copy_to_device(np.array(rows), device), oriented)
            pillow_rows.difference_update(rows)
        if rows := sorted(pillow_rows):
            pillow_pixels = copy_to_device(self.host_pixels[rows], device)
            pixels.index_copy_(0, copy_to_device(np.array(rows), device), pillow_pixels)
        return pixels


def copy_to_device(values: np.ndarray, device: torch.device) -> Tensor:
    """Copy to `device` without blocking the host. On a CPU, the result shares memory with `values`."""
    tensor = torch.from_numpy(values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def _resolve_device_index(device: torch.device | str) -> torch.device:
    """The current CUDA device is thread-local, so other threads need an explicit index."""
    device = torch.device(device)
    lacks_index = device.type == "cuda" and device.index is None
    return torch.device("cuda", torch.cuda.current_device()) if lacks_index else device


def _get_thread_count() -> int:
    return min(count_usable_cpus(), _MAX_THREADS)
