"""The upper bound ("limit" in the results): the bare compiled backbone on tensors already in memory."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn
from torch.nn import functional

from promea.runtime.device import DeviceContext


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    return torch.autocast(device.type, None if dtype == torch.float32 else dtype, dtype != torch.float32)


def compile_model(model: nn.Module, device: torch.device) -> Callable[..., Tensor]:
    """On a GPU, the compiled model uses CUDA graphs."""
    return torch.compile(model, dynamic=False, mode="reduce-overhead" if device.type == "cuda" else None)


def create_training_step(
    model: nn.Module, view_count: int, image_size: int, dtype: torch.dtype
) -> Callable[[], None]:
    inputs = _create_inputs(model, view_count, image_size, dtype)
    return _create_step(
        model, compile_model(model, inputs.device), inputs, lambda: autocast(inputs.device, dtype)
    )


def create_promea_training_step(
    model: nn.Module, view_count: int, image_size: int, hardware: DeviceContext
) -> Callable[[], None]:
    """On a CPU, use promea's kernels, so that a comparison isolates a method's overhead."""
    if hardware.device.type == "cuda":
        return create_training_step(model, view_count, image_size, hardware.dtype)
    inputs = _create_inputs(model, view_count, image_size, hardware.dtype)
    return _create_step(model, model, inputs, lambda: hardware.use_training_kernels(False, model))


def _create_step(
    model: nn.Module,
    forward: Callable[..., Tensor],
    inputs: Tensor,
    context: Callable[[], AbstractContextManager],
) -> Callable[[], None]:
    model.to(memory_format=torch.channels_last).train()
    labels = torch.randint(2, (len(inputs),), device=inputs.device)
    # One batch would soon be memorized, and its tiny gradients are denormal numbers, which are slow.
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6, momentum=0.9, weight_decay=5e-4, fused=True)

    def run_step() -> None:
        optimizer.zero_grad()
        with context():
            loss = functional.cross_entropy(forward(inputs), labels)
        loss.backward()
        optimizer.step()

    return run_step


def compile_for_inference(
    model: nn.Module, device: torch.device, dtype: torch.dtype
) -> Callable[[Tensor], Tensor]:
    """Freezing folds BatchNorm and prepacks the weights."""
    from torch._inductor import config

    forward = compile_model(model.to(memory_format=torch.channels_last).eval(), device)

    def compute_logits(inputs: Tensor) -> Tensor:
        with torch.no_grad(), config.patch(freezing=True), autocast(device, dtype):
            return forward(inputs)

    return compute_logits


def create_inference_step(
    model: nn.Module, batch_size: int, image_size: int, dtype: torch.dtype
) -> Callable[[], Tensor]:
    inputs = _create_inputs(model, batch_size, image_size, dtype)
    return functools.partial(compile_for_inference(model, inputs.device, dtype), inputs)


def _create_inputs(model: nn.Module, batch_size: int, image_size: int, dtype: torch.dtype) -> Tensor:
    inputs = torch.randn(
        batch_size, 3, image_size, image_size, dtype=dtype, device=next(model.parameters()).device
    )
    return inputs.contiguous(memory_format=torch.channels_last)
