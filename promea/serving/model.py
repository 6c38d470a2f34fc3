"""`Model`: a trained classifier that predicts labels for files and in-memory images."""

import dataclasses
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing
from itertools import batched, chain
from operator import length_hint
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from promea.config.settings import Alignment, RuntimeConfig
from promea.data.layouts.file_search import expand_directory
from promea.data.loading.batch_decoding import DecodedBatch, decode_batch, decode_batches
from promea.data.loading.image_decoding import ImageSource, is_encoded_image
from promea.errors import require
from promea.models.classifier import Classifier
from promea.models.serialization import load_model
from promea.models.tracing import has_forward_hooks
from promea.runtime.compilation import should_compile
from promea.runtime.device import create_device_context
from promea.runtime.modules import preserve_training_flags
from promea.runtime.torch_threads import map_on_single_cores
from promea.serving.image_snapshots import PATH_TYPES, is_encoded_array, snapshot_images
from promea.serving.inference import BATCHES_PER_FETCH, classify_images, get_inference_batch_size
from promea.serving.inference_cache import InferenceCache
from promea.serving.prediction import Prediction, build_predictions

# To estimate the image count, `predict` reads ahead any number of paths, but only this many in-memory images.
MAX_READ_AHEAD_IMAGES = 256

type Images = ImageSource | Iterable[ImageSource]
type _Results = Generator[tuple[DecodedBatch, Tensor], None, None]


class Model(nn.Module):
    """A trained classifier, as returned by `promea.load` and `promea.train`.

    Calling it returns differentiable probabilities. `predict` and `stream` use an optimized copy of the
    weights, which is rebuilt whenever the weights have changed.

    Attributes:
        classes: The class names, in the order of the probabilities.
        classifier: The module that contains the network and the aligner.
    """

    classifier: Classifier

    def __init__(self, classifier: Classifier, runtime: RuntimeConfig) -> None:
        super().__init__()
        self._inference_cache = InferenceCache()
        self.runtime = runtime
        self.hardware = create_device_context(runtime)
        self.classifier = classifier.to(self.hardware.device)
        self.eval()

    @classmethod
    def load(cls, run: Path, runtime: RuntimeConfig, backbone: nn.Module | None = None) -> "Model":
        model = cls(load_model(run, backbone), runtime)
        model._inference_cache.is_shared = False
        return model

    # nn.Module exposes its children only through `_modules` and `__getattr__`. Until one of them is used, no
    # other code can have a reference to the weights, and `predict` need not compare them with a snapshot.
    @property
    def _modules(self) -> dict[str, nn.Module | None]:  # type: ignore[override]
        self._inference_cache.is_shared = True
        return vars(self)["_modules"]

    @_modules.setter
    def _modules(self, modules: dict[str, nn.Module | None]) -> None:
        vars(self)["_modules"] = modules

    def __getattr__(self, name: str) -> Any:
        if name == "classifier":
            self._inference_cache.is_shared = True
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "classifier":
            self._inference_cache.is_shared = True
        super().__setattr__(name, value)

    @property
    def _classifier(self) -> Classifier:
        """`classifier`, for code that exposes no reference to it. Does not mark it as shared."""
        return vars(self)["_modules"]["classifier"]

    @property
    def classes(self) -> tuple[str, ...]:
        return self._classifier.config.classes

    def forward(self, pixels: Tensor, alignment: Alignment | None = None) -> Tensor:
        """Compute differentiable class probabilities on the device of the weights.

        Args:
            pixels: uint8 RGB images of shape (N, size, size, 3).
            alignment: The alignment mode. Default: the mode saved with the model.

        Returns:
            Probabilities of shape (N, len(classes)), on the device of `pixels`.

        Raises:
            PromeaError: If the model does not support `alignment`.
        """
        device = self.classifier.network.encoding.device
        return self.classifier(pixels.to(device), alignment).to(pixels.device)

    def predict(
        self, images: Images, alignment: Alignment | None = None, *, top_k: int = 1
    ) -> list[Prediction]:
        """Classify one image or several.

        Args:
            images: A file or directory path, bytes, a binary stream, a PIL image, an array or a tensor; or an
                iterable of those. Arrays and tensors are RGB, so pass an OpenCV frame, which is BGR, as
                `frame[..., ::-1]`. One with three axes is always one image, so pass a grayscale batch
                (N, H, W) as `batch[:, None]`.
            alignment: The alignment mode. Default: the mode saved with the model.
            top_k: The number of labels in `Prediction.top`.

        Returns:
            One `Prediction` per image, in order. That of an unreadable image has `error` set.

        Raises:
            PromeaError: If the model does not support `alignment`, or `top_k` is less than 1.
            TypeError: If an item is not one of the types above.
        """
        return list(chain.from_iterable(self._predict_batches(images, alignment, top_k, is_streaming=False)))

    def stream(
        self, images: Images, alignment: Alignment | None = None, expected: int = 0, *, top_k: int = 1
    ) -> Iterator[Prediction]:
        """Classify images lazily, in bounded memory.

        Args:
            images: As for `predict`, except that directories are not expanded.
            alignment: The alignment mode. Default: the mode saved with the model.
            expected: The approximate image count, if `images` has no length. It selects the execution
                strategy, such as compilation and the number of threads.
            top_k: The number of labels in `Prediction.top`.

        Yields:
            One `Prediction` per image, in order. Errors are as for `predict`.
        """
        with closing(self.stream_batches(images, alignment, expected, top_k=top_k)) as batches:
            yield from chain.from_iterable(batches)

    def stream_batches(
        self, images: Images, alignment: Alignment | None = None, expected: int = 0, *, top_k: int = 1
    ) -> Generator[list[Prediction], None, None]:
        """Like `stream`, with the same arguments, but yield one list of predictions per batch."""
        return self._predict_batches(images, alignment, top_k, expected, is_streaming=True)

    def train(self, mode: bool = True) -> Self:
        for child in self._get_children():
            child.train(mode)
        self.training = mode
        return self

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Called by `to`, `cuda` and `cpu`. Also updates the device on which `predict` runs."""
        for child in self._get_children() if recurse else ():
            child._apply(fn)
        super()._apply(fn, recurse=False)
        self._inference_cache.clear()
        device = fn(torch.empty(0, device=self.hardware.device)).device
        if device != self.hardware.device and device.type in BATCHES_PER_FETCH:
            self.runtime = dataclasses.replace(self.runtime, device=str(device))
            self.hardware = create_device_context(self.runtime)
        return self

    def _get_children(self) -> list[nn.Module]:
        """Return `children()` without marking the classifier as shared."""
        return [child for child in vars(self)["_modules"].values() if child is not None]

    def _predict_batches(
        self, images: Images, alignment: Alignment | None, top_k: int, count: int = 0, *, is_streaming: bool
    ) -> Generator[list[Prediction], None, None]:
        """`count` estimates the image count. Unless `is_streaming`, directories are expanded and counted."""
        require(isinstance(top_k, int | np.integer) and top_k >= 1, f"top_k={top_k!r}; expected an int >= 1")
        config, mode = self._classifier.config, self._classifier.resolve_alignment(alignment)
        sources = _to_image_iterable(images)
        count = count or length_hint(sources)
        errors: dict[int, str] = {}  # filled by `snapshot_images` while `sources` is consumed
        with ExitStack() as stack:
            if not _is_pixel_batch(sources, config.image_size):
                is_collection = isinstance(sources, list | tuple | np.ndarray | Tensor)
                sources = sources if is_streaming else _expand_directories(sources)
                sources = snapshot_images(
                    sources, config.image_size, errors, is_collection, config.bit_depth, config.resize
                )
                stack.callback(sources.close)
                if not is_streaming:
                    first_sources = _read_ahead(sources)
                    sources, count = chain(first_sources, sources), max(len(first_sources), count)
            hooked = self._inference_cache.is_shared and has_forward_hooks(self._classifier)
            results = self._run_hooked(sources, mode) if hooked else self._run_optimized(sources, mode, count)
            stack.callback(results.close)
            classes, offset = np.array(config.classes, dtype=object), 0
            fetches = batched(results, BATCHES_PER_FETCH[self.hardware.device.type])
            for batch, output in chain.from_iterable(fetches):
                indices = range(offset, offset + len(batch.sources)) if errors else ()
                row_errors = batch.errors | {i - offset: errors.pop(i) for i in indices if i in errors}
                offset += len(batch.sources)
                yield build_predictions(batch.sources, output.cpu().numpy(), row_errors, classes, top_k)

    def _run_optimized(self, images: Any, mode: Alignment, image_count: int) -> _Results:
        config, device, decoder = self._classifier.config, self.hardware.device, self.runtime.decoder
        pixel_count = image_count * (2 if mode == "blend" else 1) * config.image_size**2
        compiled = should_compile(self.runtime, device, pixel_count)
        inference = self._inference_cache.get_inference(self._classifier, self.hardware, mode, compiled)
        batch_size = inference.batch_size

        def classify_batch(batch: DecodedBatch) -> tuple[DecodedBatch, Tensor]:
            return batch, inference(batch.pixels.to(device).contiguous())

        if _is_pixel_batch(images, config.image_size):
            starts = range(0, len(images), batch_size)
            batches = (_to_decoded_batch(images[start : start + batch_size]) for start in starts)
            if (worker_count := inference.get_worker_count(image_count)) > 1:
                yield from map_on_single_cores(classify_batch, batches, worker_count)
            else:
                yield from map(classify_batch, batches)
        elif image_count == 1 and decoder != "dali":
            # Starting threads or DALI takes longer than decoding one image.
            for sources in batched(images, batch_size):
                batch = decode_batch(list(sources), config.image_size, config.bit_depth, config.resize)
                yield classify_batch(batch)
        else:
            yield from inference.predict_files(images, decoder, image_count)

    def _run_hooked(self, images: Any, mode: Alignment) -> _Results:
        """Run the classifier itself, because the optimized copy has other layers and none of their hooks."""
        classifier, config, device = self._classifier, self._classifier.config, self.hardware.device
        batch_size, decoder = get_inference_batch_size(device, config.image_size), self.runtime.decoder
        batches = decode_batches(
            images, config.image_size, batch_size, device, decoder, config.bit_depth, config.resize
        )
        with closing(batches):
            for batch in batches:
                with preserve_training_flags(classifier), torch.no_grad(), self.hardware.autocast():
                    outputs = classify_images(classifier.eval(), batch.pixels, mode)
                yield batch, outputs


def _expand_directories(images: Iterable[Any]) -> Iterator[Any]:
    for image in images:
        yield from expand_directory(os.fspath(image)) if isinstance(image, PATH_TYPES) else [image]


def _read_ahead(sources: Iterator[Any]) -> list[Any]:
    first_sources, in_memory_count = [], 0
    for source in sources:
        first_sources.append(source)
        in_memory_count += not isinstance(source, PATH_TYPES)
        if in_memory_count == MAX_READ_AHEAD_IMAGES:
            break
    return first_sources


def _to_image_iterable(images: Any) -> Iterable[Any]:
    """Wrap in a list a single image, or a value of an unsupported type, which the decoder then rejects."""
    if is_encoded_image(images) or is_encoded_array(images) or isinstance(images, str | Mapping):
        return [images]
    if isinstance(images, np.ndarray | Tensor):
        # A one-dimensional array contains paths, or images of different sizes.
        is_batch = images.ndim > 3 or (isinstance(images, np.ndarray) and images.ndim == 1)
        return images if is_batch else [images]
    return images if isinstance(images, Iterable) or hasattr(images, "__getitem__") else [images]


def _is_pixel_batch(images: object, size: int) -> bool:
    """Return whether `images` is a uint8 batch of the model's input size, in NHWC or NCHW order."""
    return (
        isinstance(images, np.ndarray | Tensor)
        and images.dtype == (torch.uint8 if isinstance(images, Tensor) else np.uint8)
        and images.shape[1:] in ((size, size, 3), (3, size, size))
    )


def _to_decoded_batch(pixels: np.ndarray | Tensor) -> DecodedBatch:
    # Copied, because torch supports neither read-only arrays nor the negative strides of reversed channels.
    tensor = pixels if isinstance(pixels, Tensor) else torch.from_numpy(pixels.copy())
    tensor = tensor if tensor.shape[3] == 3 else tensor.permute(0, 2, 3, 1)
    return DecodedBatch([None] * len(tensor), tensor, {})
