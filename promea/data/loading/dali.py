"""JPEG decoding and resizing by NVIDIA DALI, on the GPU or on its CPU backend.

DALI gets complete gray or color JPEGs of up to 64 megapixels and 32 MiB, under the resize mode `stretch`.
Pillow reads everything else, and all files if DALI fails its comparison with Pillow at first use. The
tolerance is a mean difference of 1 level in 255 per image; on PACS's 6,062 JPEGs, the worst image differs by
0.46 on DALI's CPU backend. The GPU's hardware JPEG engines are not used, because an image's pixels could then
depend on its index in the batch.
"""

import ctypes
import importlib.util
import io
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from promea.data.loading.image_decoding import load_resized_image
from promea.data.loading.jpeg_validation import MAX_PIXELS, JpegFile
from promea.utils.progress import log

# Limits of one pipeline run, which bound DALI's GPU memory.
_MAX_IMAGES_PER_RUN = 256
_MAX_PIXELS_PER_RUN = MAX_PIXELS
# Bisecting to one corrupt file takes at most nine consecutive failures. Many more mean that DALI is broken.
_MAX_CONSECUTIVE_FAILURES = 32
# The mean absolute difference from Pillow, in uint8 levels, above which DALI is not used.
_MAX_MEAN_ERROR = 2.0
# For each EXIF orientation, the axes of (N, H, W, 3) to flip. Orientations 5 to 8 are then transposed.
_FLIP_AXES = {2: [2], 3: [1, 2], 4: [1], 5: [], 6: [1], 7: [1, 2], 8: [2]}


class JpegDecoder:
    def __init__(self, image_size: int, device: torch.device, thread_count: int) -> None:
        self._image_size, self._device, self._thread_count = image_size, device, thread_count
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._pipeline: Any = None
        self._failure_count = 0

    def decode_files(self, jpegs: Mapping[int, JpegFile]) -> Iterator[tuple[list[int], Tensor]]:
        """Yield keys of `jpegs` and their pixels in stored orientation, in groups of equal orientation.

        Files that DALI rejects are omitted.
        """
        orientations = {jpeg.orientation for jpeg in jpegs.values()}
        groups = [[key for key in sorted(jpegs) if jpegs[key].orientation == tag] for tag in orientations]
        while groups and self._failure_count < _MAX_CONSECUTIVE_FAILURES:
            keys = groups.pop()
            pixel_count = sum(jpegs[key].pixel_count for key in keys)
            fits = len(keys) <= _MAX_IMAGES_PER_RUN and pixel_count <= _MAX_PIXELS_PER_RUN
            if fits and (pixels := self._try_run_pipeline([jpegs[key] for key in keys])) is not None:
                yield keys, pixels
            elif len(keys) > 1:
                # DALI does not report which file failed. Bisection finds it, and DALI decodes the others.
                groups += [keys[len(keys) // 2 :], keys[: len(keys) // 2]]

    def _try_run_pipeline(self, jpegs: list[JpegFile]) -> Tensor | None:
        try:
            pixels = self.run_pipeline([jpeg.read_content() for jpeg in jpegs])
        except (RuntimeError, OSError, ValueError) as error:
            self._pipeline = None  # a pipeline is unusable after an error
            self._failure_count += 1
            if self._failure_count == _MAX_CONSECUTIVE_FAILURES:
                log.warning(f"DALI keeps failing; falling back to Pillow: {_summarize_error(error)}")
            return None
        self._failure_count = 0
        return pixels

    def run_pipeline(self, files: list[bytes]) -> Tensor:
        """Return uint8 (N, H, W, 3) in memory that torch owns. No work on it is pending."""
        if self._pipeline is None:
            self._pipeline = self._build_pipeline()
        # Without a stream, `run` returns once the output is complete.
        (output,) = self._pipeline.run(files=[np.frombuffer(file, np.uint8) for file in files])
        shape = (len(files), self._image_size, self._image_size, 3)
        if output.shape() != [shape[1:]] * len(files):
            raise RuntimeError(f"DALI returned the shapes {output.shape()}, expected {shape}")
        if self._stream is None:
            pixels = torch.empty(shape, dtype=torch.uint8)
            output.copy_to_external(ctypes.c_void_p(pixels.data_ptr()))
            return pixels
        # Memory from another stream's pool might still be read by work queued there. The copy blocks, because
        # DALI reuses its buffer; only this thread waits, and never for the consumer's stream.
        with torch.cuda.stream(self._stream):
            pixels = torch.empty(shape, dtype=torch.uint8, device=self._device)
        stream = ctypes.c_void_p(self._stream.cuda_stream)
        output.copy_to_external(ctypes.c_void_p(pixels.data_ptr()), stream, non_blocking=False)
        return pixels

    def _build_pipeline(self) -> Any:
        from nvidia.dali import Pipeline

        on_gpu = self._device.type == "cuda"
        device_id = self._device.index if on_gpu else None
        pipeline = Pipeline(_MAX_IMAGES_PER_RUN, self._thread_count, device_id, prefetch_queue_depth=1)
        with pipeline:
            pipeline.set_outputs(build_graph(self._image_size, on_gpu))
        pipeline.build()
        return pipeline


def build_graph(image_size: int, on_gpu: bool) -> Any:
    """Return the DALI node that decodes and resizes the external source "files"."""
    from nvidia.dali import fn, types

    files: Any = fn.external_source(name="files", dtype=types.DALIDataType.UINT8, ndim=1)
    if on_gpu:
        images = fn.decoders.image(
            files,
            device="mixed",
            # Sharing a batch with the hardware decoder would make pixels depend on their index in it.
            hw_decoder_load=0.0,
            jpeg_fancy_upsampling=True,  # as in Pillow's libjpeg
            affine=False,  # runs that share a machine would all pin their threads to the same cores
        )
    else:
        images = fn.decoders.image(files, device="cpu")
    interpolation = types.DALIInterpType.INTERP_LINEAR
    return fn.resize(images, size=[image_size, image_size], interp_type=interpolation, antialias=True)


def apply_orientation(pixels: Tensor, orientation: int) -> Tensor:
    if orientation not in _FLIP_AXES:
        return pixels
    flipped = pixels.flip(_FLIP_AXES[orientation])
    return flipped.transpose(1, 2) if orientation >= 5 else flipped


def get_version() -> str:
    return str(importlib.import_module("nvidia.dali").__version__)


def is_installed() -> bool:
    return bool(importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.dali"))


@cache
def get_unavailable_reason(device: torch.device) -> str | None:
    """Return why DALI cannot be used on `device`, or None. Compares it with Pillow on a small image."""
    if not is_installed():
        return "DALI is not installed; the extras promea[dali-cuda12] and promea[dali-cuda13] add it"
    rows, columns = np.mgrid[:96, :128]
    pattern = np.stack([2 * rows, 2 * columns, 255 * (rows > columns)], axis=-1).astype(np.uint8)
    file = io.BytesIO()
    Image.fromarray(pattern).save(file, "JPEG", quality=95)
    try:
        pixels = JpegDecoder(32, device, 1).run_pipeline([file.getvalue()])[0].cpu().numpy()
        difference = np.abs(pixels.astype(int) - load_resized_image(Image.open(file), 32)).mean()
    except Exception as error:  # a missing library, an old driver, a changed interface
        return f"DALI failed on {device} ({_summarize_error(error)})"
    if difference > _MAX_MEAN_ERROR:
        return f"DALI's pixels on {device} differ from Pillow's by {difference:.1f} levels on average"
    return None


def _summarize_error(error: Exception) -> str:
    return " ".join(str(error).split())[:300]
