"""The inputs of each training step, loaded and precomputed for several steps at once."""

import itertools
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from promea.data.loading.batch_decoding import copy_to_device
from promea.methods.base import Method
from promea.runtime.cuda_graphs import create_graph_wrapper
from promea.runtime.distributed import DistributedContext

# A chunk divides the operator launches of `Method.get_precompute_function` by its number of steps.
MAX_STEPS_PER_CHUNK = 8
MAX_PIXELS_PER_CHUNK = 256 * 224**2


class StepInputs(NamedTuple):
    pixels: Tensor
    labels: Tensor
    domains: Tensor
    indices: np.ndarray
    precomputed: dict[str, Tensor]


def iterate_step_inputs(
    method: Method[Any], global_batch_size: int, steps: range, distributed: DistributedContext
) -> Generator[StepInputs, None, None]:
    """Yield this rank's inputs for each of `steps`. They do not depend on `steps.start`."""
    source, settings, device = method.task.source, method.task.settings, method.task.hardware.device
    shard = distributed.get_shard(global_batch_size)
    batch_size = shard.stop - shard.start
    chunk_steps = max(
        1, min(MAX_STEPS_PER_CHUNK, MAX_PIXELS_PER_CHUNK // (batch_size * source.image_size**2), steps.stop)
    )
    chunks = range(steps.start // chunk_steps, -(-steps.stop // chunk_steps))
    padded_steps = range(chunks.start * chunk_steps, chunks.stop * chunk_steps)
    order = source.iterate_training_indices(settings.seed, global_batch_size, padded_steps, settings.balanced)
    chunk_indices, prefetched = itertools.tee(
        np.stack(batches)[:, shard] for batches in itertools.batched(order, chunk_steps)
    )
    precompute = method.get_precompute_function(batch_size)
    if precompute is not None:
        precompute = create_graph_wrapper(device)(torch.no_grad()(precompute))

    with closing(source.store.iterate_batches(indices.ravel() for indices in prefetched)) as chunk_pixels:
        for chunk, indices, flat_pixels in zip(chunks, chunk_indices, chunk_pixels, strict=True):
            pixels = flat_pixels.unflatten(0, indices.shape)
            labels, domains = copy_to_device(
                np.stack([source.labels[indices], source.domains[indices]]), device
            )
            precomputed = {}
            if precompute is not None:
                with _seed_default_generator(device, [settings.seed, distributed.rank, chunk]):
                    precomputed = precompute(pixels)
            for offset in range(chunk_steps):
                if chunk * chunk_steps + offset in steps:
                    tensors = {name: tensor[offset] for name, tensor in precomputed.items()}
                    yield StepInputs(
                        pixels[offset], labels[offset], domains[offset], indices[offset], tensors
                    )


@contextmanager
def _seed_default_generator(device: torch.device, entropy: list[int]) -> Iterator[None]:
    """Seed the generator of `device` inside the block, so that a run can resume in the middle of a chunk."""
    on_gpu = device.type == "cuda"
    generator = torch.cuda.default_generators[device.index] if on_gpu else torch.default_generator
    state = generator.get_state()
    generator.manual_seed(int(np.random.SeedSequence(entropy, spawn_key=[1]).generate_state(1)[0]))
    try:
        yield
    finally:
        generator.set_state(state)
