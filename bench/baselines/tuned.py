"""The eager baseline with PyTorch's optimizations: autocast, channels last, compile, persistent workers."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import Dataset

from bench.baselines import eager, upper_bound


def create_erm_step(
    model: nn.Module, images: Dataset, device: torch.device, dtype: torch.dtype
) -> Callable[[], Tensor]:
    forward = upper_bound.compile_model(model.to(memory_format=torch.channels_last).train(), device)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9, weight_decay=5e-4, fused=True)
    batches = eager.cycle_batches(images, eager.TRAINING_BATCH_SIZE, device, persistent=True)

    def run_step() -> Tensor:
        inputs, labels = next(batches)
        optimizer.zero_grad()
        with upper_bound.autocast(device, dtype):
            loss = functional.cross_entropy(
                forward(inputs.to(dtype, memory_format=torch.channels_last)), labels
            )
        loss.backward()
        optimizer.step()
        return loss.detach()

    return run_step


def create_predictor(
    model: nn.Module, images: Dataset, device: torch.device, dtype: torch.dtype
) -> Callable[[], Tensor]:
    """Return a function that gives each image's highest probability."""
    forward = upper_bound.compile_for_inference(model, device, dtype)
    loader = eager.create_loader(
        images, eager.INFERENCE_BATCH_SIZES[device.type], device, persistent_workers=True
    )

    def predict_confidences() -> Tensor:
        batches = (batch.to(device, non_blocking=True) for batch in loader)
        logits = (forward(batch.to(dtype, memory_format=torch.channels_last)) for batch in batches)
        return torch.cat([batch.float().softmax(1).amax(1) for batch in logits]).cpu()

    return predict_confidences
