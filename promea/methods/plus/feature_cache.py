"""The outputs of a vision transformer's frozen blocks for fixed views of the source, computed once."""

import copy
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from promea.data.loading import cache
from promea.methods.base import Task
from promea.models.network import Network
from promea.models.serialization import WEIGHTS_FILE
from promea.ops.augment import recolour
from promea.runtime.device import DeviceContext
from promea.runtime.torch_threads import map_on_single_cores
from promea.serving.inference import optimize_for_inference
from promea.utils.progress import create_progress_bar

CACHE_VERSION = 1  # increment when the same settings would give other views
BATCH_SIZES = {"cpu": 8, "cuda": 64}


def count_frozen_blocks(transformer: Any) -> int:
    return sum(
        not any(parameter.requires_grad for parameter in block.parameters()) for block in transformer.blocks
    )


def count_tokens(transformer: Any, image_size: int) -> int:
    height, width = transformer.patch_embed.dynamic_feat_size((image_size, image_size))
    return height * width + transformer.num_prefix_tokens


def map_network_inputs(
    function: Callable[[Tensor], Tensor], batches: Iterable[Tensor], network: Network, hardware: DeviceContext
) -> Iterator[Tensor]:
    """Normalize each batch of RGB images in [0, 1] and apply `function`, on a CPU with one batch per core."""
    identity = torch.eye(3, 4, device=hardware.device)

    def process_batch(images: Tensor) -> Tensor:
        with torch.no_grad(), hardware.autocast():
            return function(
                recolour(images, identity, network.encoding, dtype=hardware.dtype, channels_last=True)
            )

    if hardware.device.type == "cpu":
        return map_on_single_cores(process_batch, batches, torch.get_num_threads())
    return map(process_batch, batches)


def load_view_outputs(
    network: Network, task: Task, render_view: Callable[[Tensor, int], Tensor], view_count: int, key: object
) -> Tensor:
    """Return float16 (N, V, T + 1, D) for the training images: T cached tokens, then the pretrained features.

    T is 0 if the whole backbone is frozen. `render_view(pixels, view_index)` returns RGB images, and `key`
    must identify it. The views do not depend on the seed, so other seeds and resumes read the disk cache.
    """
    source, hardware, indices = task.source, task.hardware, task.source.split.train
    transformer: Any = network.eval().backbone
    frozen_count = count_frozen_blocks(transformer)
    has_tokens = frozen_count < len(transformer.blocks)
    token_count = has_tokens * count_tokens(transformer, source.image_size)
    shape = len(indices), view_count, token_count + 1, network.head.in_features
    outputs = torch.empty(shape, dtype=torch.float16, device=hardware.device)
    parent, store = task.settings.init_from, source.store
    weights_file = Path(parent / WEIGHTS_FILE if parent else transformer.pretrained_cfg["file"]).resolve()
    weights_key = task.recipe.backbone, str(weights_file), weights_file.stat().st_mtime_ns, frozen_count
    pixels_key = source.image_size, store.resize, store.bit_depth, store.decoder, hardware.device.type
    name = cache.compute_entry_name(
        source.digests[indices], CACHE_VERSION, weights_key, pixels_key, hardware.arithmetic, view_count, key
    )
    if cache.load_entry(name, outputs.view(torch.uint8), len(indices)) is not None:
        return outputs

    transformer = optimize_for_inference(copy.deepcopy(transformer), hardware, source.image_size)

    def compute_outputs(inputs: Tensor) -> Tensor:
        if not has_tokens:
            return transformer(inputs)[:, None]
        last_tokens, ((patches, prefix),) = transformer.forward_intermediates(
            inputs, [frozen_count - 1], True, output_fmt="NLC"
        )
        return torch.cat([prefix, patches, transformer.forward_head(last_tokens)[:, None]], 1)

    batch_size = BATCH_SIZES[hardware.device.type]
    with (
        create_progress_bar("Computing frozen features", len(indices) * view_count, "views") as bar,
        torch.random.fork_rng([hardware.device] if hardware.device.type == "cuda" else []),
    ):
        torch.manual_seed(0)
        for view_index in range(view_count):
            views = (
                render_view(pixels, view_index) for pixels in source.iterate_batches(indices, batch_size)
            )
            results = map_network_inputs(compute_outputs, views, network, hardware)
            for rows, result in zip(outputs[:, view_index].split(batch_size), results, strict=True):
                rows.copy_(result.clamp(-65504, 65504))
                bar.update(len(result))
    cache.save_entry(name, outputs.view(torch.uint8), np.zeros(len(indices), bool))
    return outputs
