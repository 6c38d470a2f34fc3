"""Compares an operator's outputs and gradients with the float64 reference."""

import pytest
import torch

from promea import _C, ops
from promea.ops.spectral import reference

OPERATORS = ["recombine", "mix_recombine", "align"]
BACKENDS = [
    "torch",
    "cpu-pass",
    *(f"cpu:{name}" for name in _C.list_instruction_sets()),
    *(pytest.param(name, marks=pytest.mark.gpu) for name in ("cuda", "triton")),
]


def make_random_tensor(*shape, seed=0):
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed))


def make_inputs(name, shape, ndim=2, style_count=3):
    """Return inputs for operator `name`. Spectral slopes differ, so that all mixing weights differ."""

    def make_power_law(count, max_slope):
        slopes = torch.linspace(0, max_slope, count).view(-1, *[1] * (len(shape) - 1))
        return (reference.compute_frequency_radius(shape[-ndim:]) + 0.05) ** -slopes

    # Noise has bins of near-zero magnitude, whose phase is inaccurate in float32. This signal has none.
    x = 0.5 + reference.recombine(
        make_random_tensor(*shape), 0.1 * make_power_law(shape[0], 1), ndim=ndim, eps=1e-9
    )
    spectrum_shape = (*shape[:-1], shape[-1] // 2 + 1)
    if name == "recombine":
        return [x, make_random_tensor(*spectrum_shape, seed=1) * make_power_law(shape[0], 2)]
    bank = make_random_tensor(style_count, *spectrum_shape[1:], seed=1) * make_power_law(style_count, 2)
    return [x, bank] if name == "align" else [x, bank, make_random_tensor(shape[0], style_count, seed=2)]


def compute_outputs_and_grads(function, inputs, grad_indices=None, **options):
    """Return the outputs, and the gradients of a fixed random projection for the inputs at `grad_indices`."""
    grad_indices = range(len(inputs)) if grad_indices is None else grad_indices
    inputs = [tensor.detach().requires_grad_(index in grad_indices) for index, tensor in enumerate(inputs)]
    outputs = function(*inputs, **options)
    outputs = list(outputs) if isinstance(outputs, tuple) else [outputs]
    if not grad_indices:
        return outputs, {}
    grad_outputs = [
        (make_random_tensor(*output.shape, seed=9) - 0.5).bfloat16().to(output) for output in outputs
    ]
    gradients = torch.autograd.grad(outputs, [inputs[index] for index in grad_indices], grad_outputs)
    return outputs, dict(zip(grad_indices, gradients, strict=True))


def compute_relative_error(actual, expected):
    assert actual.shape == expected.shape
    difference = (actual.detach().cpu().double() - expected.detach()).norm()
    return float(difference / expected.detach().norm().clamp_min(1e-12))


def check_operator(name, inputs, device="cpu", grad_indices=None, tolerance=1e-5, **options):
    outputs, gradients = compute_outputs_and_grads(
        getattr(ops, name), [tensor.to(device) for tensor in inputs], grad_indices, **options
    )
    expected_outputs, expected_gradients = compute_outputs_and_grads(
        getattr(reference, name), [tensor.cpu().double() for tensor in inputs], grad_indices, **options
    )
    assert outputs[0].dtype == inputs[0].dtype
    for index, (output, expected) in enumerate(zip(outputs, expected_outputs, strict=True)):
        assert compute_relative_error(output, expected) < tolerance, f"output {index}"
    for index, gradient in gradients.items():
        # The phase of a small bin is ill-conditioned, so the gradient of x is less accurate in any FFT.
        # The gradient of a weight is a long sum with cancellation.
        grad_tolerance = max(tolerance, [1e-3, 1e-5, 1e-4][index])
        assert compute_relative_error(gradient, expected_gradients[index]) < grad_tolerance, (
            f"gradient {index}"
        )
