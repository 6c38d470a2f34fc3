"""The inference step, prepared for one device, precision and alignment mode."""

import copy
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from itertools import batched

import torch
from torch import Tensor, nn

from promea.config.settings import Alignment
from promea.data.loading.batch_decoding import DecodedBatch, Decoder, decode_batch, decode_batches
from promea.data.loading.image_decoding import ImageSource
from promea.models.classifier import Classifier
from promea.runtime.compilation import Compiler
from promea.runtime.cuda_graphs import Function, create_graph_wrapper
from promea.runtime.device import DeviceContext
from promea.runtime.torch_threads import map_on_single_cores
from promea.serving.fusion import fuse_conv_bn
from promea.serving.int16_layers import fuse_transformer_blocks, pack_remaining_layers
from promea.serving.onednn_fusion import fuse_convolutions

# For 224 px images. A CPU is fastest while a batch's activations fit in its cache.
BATCH_SIZES = {"cpu": 8, "cuda": 256}
# Results are fetched from a GPU this many batches at a time, so that it rarely waits for the host.
BATCHES_PER_FETCH = {"cpu": 1, "cuda": 8}


def get_inference_batch_size(device: torch.device, image_size: int) -> int:
    return max(1, min(1024, BATCH_SIZES[device.type] * 224**2 // image_size**2))


def optimize_for_inference(
    backbone: nn.Module, hardware: DeviceContext, image_size: int, compiled: bool = False
) -> nn.Module:
    """Return a frozen, fused form of `backbone` to run under autocast. `backbone` is modified in place."""
    kernel_dtype = None if compiled else hardware.kernel_dtype
    backbone.requires_grad_(False).eval()
    if not (kernel_dtype and fuse_transformer_blocks(backbone, kernel_dtype)):
        backbone = fuse_conv_bn(backbone)
    if hardware.device.type == "cpu" and not compiled:
        with torch.no_grad(), hardware.autocast():
            fuse_convolutions(
                backbone, get_inference_batch_size(hardware.device, image_size), image_size, kernel_dtype
            )
    if kernel_dtype == torch.float32:
        pack_remaining_layers(backbone)
    for layer in backbone.modules():
        if type(layer) in (nn.Conv2d, nn.Linear):
            layer.to(hardware.dtype)  # once, instead of by autocast at every call
    return backbone


class FixedShapeBackbone(nn.Module):
    """Runs a frozen backbone on a few fixed batch sizes, each compiled or captured once.

    On a GPU, a batch is padded to a power of two or to `batch_size`. Only the latter is compiled and
    autotuned.
    """

    def __init__(
        self, backbone: nn.Module, device: torch.device, batch_size: int, compiler: Compiler
    ) -> None:
        super().__init__()
        self.backbone, self.batch_size = backbone, batch_size
        wrap = create_graph_wrapper(device)
        padded_sizes = [2**power for power in range(batch_size.bit_length())] if device.type == "cuda" else []
        self.functions: dict[int, Function] = {size: wrap(backbone, autotune=False) for size in padded_sizes}
        self.functions[batch_size] = wrap(compiler(backbone))
        self.pads_batches = bool(padded_sizes)
        self.eval()

    def forward(self, inputs: Tensor) -> Tensor:
        image_count = len(inputs)
        padding_count = min(self.batch_size, 2 ** (image_count - 1).bit_length()) - image_count
        if self.pads_batches and padding_count > 0:
            padding = inputs[-1:].expand(padding_count, -1, -1, -1)
            inputs = torch.cat([inputs, padding]).contiguous(memory_format=torch.channels_last)
        return self.functions.get(len(inputs), self.backbone)(inputs)[:image_count]


class Inference:
    """Maps uint8 images (N, size, size, 3) on the device to probabilities, using a copy of `classifier`."""

    def __init__(
        self,
        classifier: Classifier,
        hardware: DeviceContext,
        alignment: Alignment | None = None,
        compiled: bool = False,
    ) -> None:
        device, image_size = hardware.device, classifier.config.image_size
        self.hardware, self.compiler = hardware, Compiler(compiled)
        self.alignment = classifier.resolve_alignment(alignment)
        self.batch_size = get_inference_batch_size(device, image_size)
        self.classifier = copy.deepcopy(classifier).to(device).eval().requires_grad_(False)
        network = self.classifier.network
        network.backbone = optimize_for_inference(network.backbone, hardware, image_size, compiled)
        if compiled or device.type == "cuda":
            network.backbone = FixedShapeBackbone(network.backbone, device, self.batch_size, self.compiler)

    @torch.no_grad()
    def __call__(self, pixels: Tensor) -> Tensor:
        with self.hardware.autocast():
            return self.compute_outputs(pixels)

    def get_worker_count(self, image_count: int) -> int:
        """Return the number of batches to run concurrently. One batch per core needs no synchronization."""
        thread_count = torch.get_num_threads()
        is_eager_cpu = self.hardware.device.type == "cpu" and not self.compiler.enabled
        return thread_count if is_eager_cpu and image_count >= 4 * thread_count * self.batch_size else 1

    def map_batches(self, batches: Iterable[Tensor], image_count: int) -> Iterator[Tensor]:
        """Return the outputs for batches on the device, in order. `image_count` may be an estimate."""
        worker_count = self.get_worker_count(image_count)
        return map_on_single_cores(self, batches, worker_count) if worker_count > 1 else map(self, batches)

    def predict_files(
        self, images: Iterable[ImageSource], decoder: Decoder, image_count: int
    ) -> Generator[tuple[DecodedBatch, Tensor], None, None]:
        """Yield each decoded batch with its outputs, in order. `image_count` may be an estimate."""
        config, device = self.classifier.config, self.hardware.device
        size, bit_depth, resize = config.image_size, config.bit_depth, config.resize

        def classify_sources(sources: Iterable[ImageSource]) -> tuple[DecodedBatch, Tensor]:
            batch = decode_batch(list(sources), size, bit_depth, resize)
            return batch, self(batch.pixels)

        if (worker_count := self.get_worker_count(image_count)) > 1 and decoder != "dali":
            yield from map_on_single_cores(classify_sources, batched(images, self.batch_size), worker_count)
        else:
            batches = decode_batches(images, size, self.batch_size, device, decoder, bit_depth, resize)
            with closing(batches):
                yield from ((batch, self(batch.pixels)) for batch in batches)

    def compute_outputs(self, pixels: Tensor) -> Tensor:
        return self.classifier(pixels, self.alignment)


class ScoringInference(Inference):
    def compute_outputs(self, pixels: Tensor) -> Tensor:
        return classify_images(self.classifier, pixels, self.alignment)


class FeatureInference(Inference):
    """Returns rows of probabilities, followed by the input of the head."""

    def compute_outputs(self, pixels: Tensor) -> Tensor:
        probabilities, _, features = self.classifier.compute_outputs(pixels, self.alignment)
        return torch.cat([probabilities, features], 1)


def classify_images(classifier: Classifier, pixels: Tensor, alignment: Alignment) -> Tensor:
    """Return rows of probabilities, followed by `ood_score` if `classifier` has a reference."""
    probabilities, ood_scores, _ = classifier.compute_outputs(pixels, alignment)
    return probabilities if ood_scores is None else torch.cat([probabilities, ood_scores[:, None]], 1)
