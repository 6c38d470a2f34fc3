"""Keep a transformer's training on a CPU within the memory limit, by recomputing its activations."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from promea.config.settings import RuntimeConfig
from promea.methods.base import Method
from promea.ops.backbone.training_mode import BackboneKernelMode
from promea.runtime.device import DeviceContext
from promea.runtime.memory import get_memory_limit
from promea.utils.progress import log

LIBRARY_BYTES = 1_300_000_000
# Besides a trained weight: its gradient, AdamW's two moments, the selected state and validation's copy.
COPIES_PER_TRAINED_WEIGHT = 5
# Gradients in flight and heap fragmentation add to the saved activations.
ACTIVATION_OVERHEAD = 1.3


def select_recomputed_blocks(method: Method[Any], runtime: RuntimeConfig) -> Sequence[nn.Module]:
    """Return the backbone's blocks if their activations would exceed the limit, or else none."""
    task, backbone = method.task, method.network.backbone
    blocks = getattr(backbone, "blocks", None)
    # A second forward pass would update BatchNorm's statistics twice.
    if task.hardware.device.type != "cpu" or method.backbone_properties.has_batch_norm:
        return []
    if not isinstance(blocks, nn.Sequential | nn.ModuleList):
        return []
    limit = get_memory_limit() if runtime.memory_gb is None else runtime.memory_gb * 1e9
    pixels = task.source.store.pixels
    weight_bytes = sum(
        x.nbytes * (1 + COPIES_PER_TRAINED_WEIGHT * x.requires_grad) for x in method.parameters()
    )
    activation_bytes = ACTIVATION_OVERHEAD * task.recipe.batch_size * _measure_saved_bytes(method)
    total = LIBRARY_BYTES + (0 if pixels is None else pixels.nbytes) + weight_bytes + activation_bytes
    if total <= limit:
        return []
    log.info(
        f"Recomputing activations, which is slower: a step needs {total / 1e9:.1f} GB of {limit / 1e9:.1f}"
    )
    return list(blocks)


@contextmanager
def recompute_activations(blocks: Sequence[nn.Module], hardware: DeviceContext) -> Iterator[None]:
    """Within the context, each block saves only its input, and runs again in the backward pass."""
    for block in blocks:
        block.forward = partial(  # type: ignore[method-assign]
            checkpoint,
            block.forward,
            use_reentrant=False,
            context_fn=lambda: (nullcontext(), BackboneKernelMode(hardware.kernel_dtype)),
        )
    try:
        yield
    finally:
        for block in blocks:
            del block.forward


def _measure_saved_bytes(method: Method[Any]) -> int:
    """Return the size of the activations that the backward pass needs for one view."""
    storages, size = {}, method.task.source.image_size

    def record_storage(tensor: Tensor) -> None:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

    with (
        torch.random.fork_rng(devices=[]),
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(record_storage, lambda _: torch.empty(0)),
    ):
        method.network.backbone(torch.zeros(1, 3, size, size))
    weights = {parameter.untyped_storage().data_ptr() for parameter in method.parameters()}
    return sum(storage.nbytes() for address, storage in storages.items() if address not in weights)
