"""Predict labels for sets of files, in several alignment modes at once."""

from collections.abc import Generator, Sequence
from contextlib import closing
from itertools import batched
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from promea.config.settings import Alignment, RuntimeConfig
from promea.data.loading import cache
from promea.data.loading.batch_decoding import Decoder
from promea.data.loading.image_store import open_store
from promea.models.classifier import Classifier
from promea.runtime.compilation import should_compile
from promea.runtime.device import DeviceContext, create_device_context
from promea.runtime.memory import compute_pixel_budget
from promea.serving.inference import BATCHES_PER_FETCH, Inference
from promea.utils.progress import create_progress_bar

# Cached images are loaded one chunk at a time, to leave memory for a concurrent training run.
CHUNK_BYTES = 128 << 20

BatchResults = Generator[tuple[Tensor, dict[int, str]], None, None]
"""Each batch's `MultiModePredictor` output, and the error message of each unreadable image by batch index."""


class FileSet(NamedTuple):
    paths: list[str]
    digests: np.ndarray


class Predictions(NamedTuple):
    """`is_readable` has one entry per file. The other arrays have one per readable file."""

    labels: dict[Alignment, np.ndarray]
    confidences: np.ndarray
    """In the first mode."""
    below_threshold: np.ndarray
    """Whether the gate aligns the image."""
    is_readable: np.ndarray
    errors: list[str]


class MultiModePredictor(Inference):
    """Returns floats: each mode's label, the first one's confidence, and 1 if the gate aligns the image."""

    def __init__(
        self, classifier: Classifier, context: DeviceContext, modes: tuple[Alignment, ...], compiled: bool
    ) -> None:
        super().__init__(classifier, context, modes[0], compiled)
        self.modes = modes

    def compute_outputs(self, pixels: Tensor) -> Tensor:
        probabilities, below_threshold = self.classifier.predict_modes(pixels, self.modes)
        labels = [mode_probabilities.argmax(1).float() for mode_probabilities in probabilities]
        gate = torch.zeros_like(labels[0]) if below_threshold is None else below_threshold.float()
        return torch.stack([*labels, probabilities[0].amax(1), gate], dim=1)


def predict_file_sets(
    classifier: Classifier,
    modes: tuple[Alignment, ...],
    file_sets: Sequence[FileSet],
    runtime: RuntimeConfig,
    use_cache: bool,
) -> list[Predictions]:
    """Predict labels in each alignment mode.

    `use_cache` is ignored if the decoded images exceed half the cache limit, or one chunk exceeds the memory
    budget.
    """
    context, image_size = create_device_context(runtime), classifier.config.image_size
    paths = [path for files in file_sets for path in files.paths]
    pixel_count = len(paths) * image_size**2
    pass_count = 2 if len(modes) > 1 or modes == ("blend",) else 1
    compiled = should_compile(runtime, context.device, pass_count * pixel_count)
    predictor = MultiModePredictor(classifier, context, modes, compiled)
    decoded_bytes = 3 * pixel_count
    fits_memory = min(decoded_bytes, CHUNK_BYTES) <= compute_pixel_budget(runtime, context.device)
    if use_cache and fits_memory and 2 * decoded_bytes <= cache.get_size_limit():
        results = _predict_from_cache(predictor, file_sets, runtime.decoder)
    else:
        results = _predict_from_files(predictor, paths, runtime.decoder)

    outputs, errors, offset = np.empty((len(paths), len(modes) + 2), np.float32), {}, 0
    with closing(results), create_progress_bar("Evaluating", len(paths)) as bar:
        # Several batches are queued on a GPU before the first copy to the host synchronizes with it.
        for queued_results in batched(results, BATCHES_PER_FETCH[context.device.type]):
            for rows, batch_errors in queued_results:
                outputs[offset : offset + len(rows)] = rows.cpu().numpy()
                errors.update({offset + index: message for index, message in batch_errors.items()})
                offset += len(rows)
                bar.update(len(rows))
    outputs[list(errors)] = -1

    predictions, offset = [], 0
    for files in file_sets:
        set_outputs = outputs[offset : offset + len(files.paths)]
        is_readable = set_outputs[:, -1] >= 0
        *labels, confidences, gate = set_outputs[is_readable].T
        messages = [errors[offset + index] for index in np.flatnonzero(~is_readable).tolist()]
        labels_by_mode = {mode: x.astype(np.int64) for mode, x in zip(modes, labels, strict=True)}
        predictions.append(Predictions(labels_by_mode, confidences, gate == 1, is_readable, messages))
        offset += len(files.paths)
    return predictions


def _predict_from_files(predictor: MultiModePredictor, paths: list[str], decoder: Decoder) -> BatchResults:
    with closing(predictor.predict_files(paths, decoder, len(paths))) as results:
        yield from ((rows, batch.errors) for batch, rows in results)


def _predict_from_cache(
    predictor: MultiModePredictor, file_sets: Sequence[FileSet], decoder: Decoder
) -> BatchResults:
    config = predictor.classifier.config
    image_size, bit_depth, resize = config.image_size, config.bit_depth, config.resize
    device, images_per_chunk = predictor.hardware.device, max(1, CHUNK_BYTES // (3 * image_size**2))
    for files in file_sets:
        for start in range(0, len(files.paths), images_per_chunk):
            chunk = slice(start, start + images_per_chunk)
            paths, digests = files.paths[chunk], files.digests[chunk]
            store = open_store(paths, digests, image_size, device, CHUNK_BYTES, decoder, bit_depth, resize)
            if store.pixels is None:
                yield from _predict_from_files(predictor, paths, decoder)
                continue
            rows = predictor.map_batches(store.pixels.split(predictor.batch_size), len(paths))
            yield torch.cat(list(rows)), store.decode_errors
