"""The spectral operators of `torch.ops.promea` on canonical shapes, with their fake kernels and gradients.

An operator cannot return None, so an empty tensor represents an output that was not requested.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from promea.ops.custom_op import LIBRARY, define_operator
from promea.ops.spectral import interface
from promea.ops.spectral.backends import select_backend
from promea.ops.spectral.interface import AlignContext, Alignment, AlignOptions, NeedsInputGrad
from promea.ops.spectral.reference import Aligned

type Function = Callable[..., Any]
GradMask = Sequence[bool]  # which gradients to compute; `infer_schema` does not resolve `type` aliases
_BASE_TENSOR_TYPES = (Tensor, torch.nn.Parameter)


def _replace_none(tensor: Tensor | None, like: Tensor) -> Tensor:
    return like.new_empty(0) if tensor is None else tensor


def _make_operands(amplitude: Tensor, weights: Tensor | None, eps: float) -> interface.RecombineOperands:
    weights = None if weights is None else weights.contiguous()
    return interface.RecombineOperands(amplitude.contiguous(), weights, eps)


def _run_recombine(
    x: Tensor, amplitude: Tensor, weights: Tensor | None, eps: float, save: bool
) -> tuple[Tensor, Tensor]:
    operands = _make_operands(amplitude, weights, eps)
    output, spectrum = select_backend(x, operands.style_count).recombine(x, operands, save)
    return output, _replace_none(spectrum, amplitude)


def _run_recombine_backward(
    grad: Tensor, spectrum: Tensor, amplitude: Tensor, weights: Tensor | None, eps: float, mask: GradMask
) -> tuple[Tensor, Tensor, Tensor]:
    operands = _make_operands(amplitude, weights, eps)
    backend = select_backend(grad, operands.style_count)
    grads = backend.recombine_backward(grad, spectrum.contiguous(), operands, NeedsInputGrad(*mask))
    grad_x, grad_amplitude = _replace_none(grads.x, grad), _replace_none(grads.amplitude, amplitude)
    return grad_x, grad_amplitude, _replace_none(grads.weights, amplitude)


def _run_align(
    x: Tensor, bank: Tensor, eps: float, tau: float, threshold: float | None, softmax: bool, save: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    options = AlignOptions(eps, temperature=tau, threshold=threshold, softmax=softmax)
    output, spectrum, alignment = select_backend(x, bank.shape[0]).align(x, bank.contiguous(), options, save)
    return output, _replace_none(spectrum, bank), *alignment


def _run_align_backward(
    grad: Tensor,
    grad_weights: Tensor,
    grad_similarity: Tensor,
    spectrum: Tensor,
    bank: Tensor,
    alignment: Sequence[Tensor],
    eps: float,
    temperature: float,
    threshold: float | None,
    softmax: bool,
    mask: GradMask,
) -> tuple[Tensor, Tensor]:
    output_grads = Aligned(grad, grad_weights.contiguous(), grad_similarity.contiguous())
    options = AlignOptions(eps, temperature, threshold, softmax)
    alignment = Alignment(*map(Tensor.contiguous, alignment))
    context = AlignContext(spectrum.contiguous(), bank.contiguous(), alignment, options)
    grads = select_backend(grad, bank.shape[0]).align_backward(output_grads, context, NeedsInputGrad(*mask))
    return _replace_none(grads.x, grad), _replace_none(grads.amplitude, bank)


def _fake_recombine(x: Tensor, amplitude: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    save = arguments[-1]
    return x.new_empty(x.shape), amplitude.new_empty((*x.shape[:3], amplitude.shape[3], 2) if save else 0)


def _fake_align(x: Tensor, bank: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    return *_fake_recombine(x, bank, *arguments), *interface.allocate_alignment(x.shape[0], bank)


def _fake_grads(inputs: Sequence[Tensor], mask: GradMask) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape if is_needed else 0) for x, is_needed in zip(inputs, mask, strict=True))


def _fake_recombine_backward(grad: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    _, amplitude, weights, _, mask = arguments
    return _fake_grads([grad, amplitude, _replace_none(weights, amplitude)], mask)


def _fake_align_backward(grad: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    _, _, _, bank, *_, mask = arguments
    return _fake_grads([grad, bank], mask)


def _add_dispatcher_bypass(operator: Function, kernel: Function) -> Function:
    """Return a function that calls `kernel` directly unless torch needs to observe the call of `operator`.

    Dispatching into Python makes a call on (64, 512) signals 25 to 30% slower, and one on (1, 512) or
    (2, 3, 32, 32) 35 to 60% slower (CPU time, forward and backward, one EPYC core). torch has no public
    query for an active dispatch mode, functorch transform or profiler.
    """

    def call_operator(x: Tensor, operand: Tensor, *arguments: Any) -> Any:
        needs_dispatcher = (
            torch.compiler.is_compiling()
            or type(x) not in _BASE_TENSOR_TYPES
            or type(operand) not in _BASE_TENSOR_TYPES
            or x.is_meta
            or x.is_neg()
            or operand.is_neg()
            or torch.jit.is_tracing()
            or torch._C._len_torch_dispatch_stack()
            or torch._C._are_functorch_transforms_active()
            or torch._C._autograd._profiler_enabled()
        )
        return (operator if needs_dispatcher else kernel)(x, operand, *arguments)

    return call_operator


def _define_forward(
    name: str, kernel: Function, fake: Function, setup_context: Function, compute_grads: Function
) -> Function:
    """Define a differentiable operator whose last argument, `save`, is whether a backward pass may follow."""
    operator, compute_grads_once = define_operator(name, kernel, fake), once_differentiable(compute_grads)
    torch.library.register_autograd(operator, compute_grads_once, setup_context=setup_context, lib=LIBRARY)

    def forward(ctx: Any, *inputs: Any) -> Any:
        setup_context(ctx, inputs, outputs := kernel(*inputs))
        return outputs

    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        return (compute_grads_once if torch.is_grad_enabled() else compute_grads)(ctx, *grads)

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(name.title(), (torch.autograd.Function,), methods)
    return _add_dispatcher_bypass(operator, lambda *args: (function.apply if args[-1] else kernel)(*args))


def _define_backward(name: str, kernel: Function, fake: Function) -> Function:
    return _add_dispatcher_bypass(define_operator(name, kernel, fake), kernel)


def _setup_common_context(ctx: Any, inputs: tuple[Any, ...], *non_differentiable: Tensor) -> None:
    x, save = inputs[0], inputs[-1]
    if not save:
        raise ValueError("the backward pass requires the spectrum: expected save=True, got save=False")
    ctx.shape, ctx.dtype = x.shape, x.dtype
    ctx.mark_non_differentiable(*non_differentiable)
    # Otherwise autograd allocates a zero gradient of the spectrum's size in every backward pass.
    ctx.set_materialize_grads(False)


def _materialize_output_grad(ctx: Any, grad: Tensor | None, spectrum: Tensor) -> Tensor:
    return spectrum.new_zeros((), dtype=ctx.dtype).expand(ctx.shape) if grad is None else grad


def _select_grads(grads: Sequence[Tensor], mask: GradMask) -> tuple[Tensor | None, ...]:
    return tuple([grads[index] if is_needed else None for index, is_needed in enumerate(mask)])


def _setup_recombine_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    _, amplitude, weights, ctx.eps, _ = inputs
    _setup_common_context(ctx, inputs, output[1])
    ctx.save_for_backward(output[1], amplitude, weights)


def _compute_recombine_grads(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    spectrum, amplitude, weights = ctx.saved_tensors
    grad, mask = _materialize_output_grad(ctx, grad, spectrum), ctx.needs_input_grad
    return _select_grads(recombine_backward(grad, spectrum, amplitude, weights, ctx.eps, mask[:3]), mask)


def _setup_align_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    _, bank, *ctx.options, _ = inputs
    _setup_common_context(ctx, inputs, output[1], *output[4:])
    ctx.save_for_backward(bank, *output[1:])


def _compute_align_grads(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
    bank, spectrum, *alignment = ctx.saved_tensors
    grad, mask = _materialize_output_grad(ctx, grads[0], spectrum), ctx.needs_input_grad
    grad_weights = torch.zeros_like(alignment[0]) if grads[2] is None else grads[2]
    grad_similarity = torch.zeros_like(alignment[1]) if grads[3] is None else grads[3]
    arguments = grad, grad_weights, grad_similarity, spectrum, bank, alignment, *ctx.options
    return _select_grads(align_backward(*arguments, mask[:2]), mask)


recombine = _define_forward(
    "recombine", _run_recombine, _fake_recombine, _setup_recombine_context, _compute_recombine_grads
)
recombine_backward = _define_backward("recombine_backward", _run_recombine_backward, _fake_recombine_backward)
align = _define_forward("align", _run_align, _fake_align, _setup_align_context, _compute_align_grads)
align_backward = _define_backward("align_backward", _run_align_backward, _fake_align_backward)
