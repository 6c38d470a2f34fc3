"""The public spectral operators: argument validation, and conversion to the shapes of `interface.py`."""

import math

import torch
from torch import Tensor

from promea.ops.spectral import reference, registration
from promea.ops.spectral.reference import Aligned, Mixing


def recombine(x: Tensor, amplitude: Tensor, *, ndim: int = 2, eps: float = 1e-4) -> Tensor:
    """Return the signal that has the Fourier amplitude `amplitude` and the phase of `x`.

    With X = rfftn(x, norm="ortho"), this is irfftn(amplitude * X / sqrt(|X|^2 + eps^2), norm="ortho").

    Args:
        x: A float32, bfloat16, float16 or float64 tensor (..., H, W), or (..., W) with `ndim=1`.
        amplitude: A real tensor that broadcasts against X, which is (..., H, W // 2 + 1).
        ndim: The number of trailing axes to transform, 1 or 2.
        eps: A non-negative regularizer of |X|.

    Returns:
        A tensor with the dtype and the last `ndim` sizes of `x`, and the broadcast leading axes.

    Raises:
        TypeError: A tensor is not real floating point.
        ValueError: The shapes or devices do not match, or `ndim` or `eps` is out of range.
    """
    spectrum_shape = _validate_arguments(x, amplitude, ndim, eps)
    shape = _broadcast_shapes(spectrum_shape, amplitude.shape, ndim)
    if shape != spectrum_shape:
        x = x.expand(*shape[:-1], -1)
    if 0 in shape:
        return _create_empty_output(x, amplitude)
    if x.dtype == torch.float64:
        return reference.recombine(x, amplitude, ndim=ndim, eps=eps)
    if amplitude.shape[-ndim:] != shape[-ndim:]:
        amplitude = amplitude.expand(*amplitude.shape[:-ndim], *shape[-ndim:])
    if (rank := len(shape)) <= ndim + 2:
        output = _dispatch_recombine(_view_as_4d(x, rank, ndim), _view_as_4d(amplitude, rank, ndim), eps)
        return output if rank == 4 else output.view_as(x)

    # Axes along which the amplitude is broadcast become the batch, and the others become the channels.
    leading_axes, sizes = list(range(rank - ndim)), (1,) * (rank - amplitude.ndim) + tuple(amplitude.shape)
    channel_axes = [axis for axis in leading_axes if sizes[axis] == shape[axis]]
    order = [axis for axis in leading_axes if axis not in channel_axes] + channel_axes
    permuted = x if order == leading_axes else x.movedim(order, leading_axes)
    channels, height = math.prod([shape[axis] for axis in channel_axes]), shape[-2] if ndim == 2 else 1
    planes = permuted.reshape(-1, channels, height, x.shape[-1])
    output = _dispatch_recombine(planes, amplitude.reshape(1, channels, height, -1), eps).view(permuted.shape)
    return output if order == leading_axes else output.movedim(leading_axes, order)


def mix_recombine(x: Tensor, bank: Tensor, weights: Tensor, *, ndim: int = 2, eps: float = 1e-4) -> Tensor:
    """Compute `recombine(x, weights @ bank)` without materializing the mixed amplitude.

    Args:
        x: A batch (B, ..., H, W), or (B, ..., W) with `ndim=1`.
        bank: K amplitudes (K, ...), each of which broadcasts to the half spectrum of one item of `x`.
        weights: The mixing weights (B, K).
        ndim: The number of trailing axes to transform, 1 or 2.
        eps: A non-negative regularizer of the magnitude of the spectrum of `x`.

    Returns:
        A tensor with the shape and dtype of `x`.

    Raises:
        TypeError: A tensor is not real floating point.
        ValueError: The shapes or devices do not match, `bank` is empty, or `ndim` or `eps` is out of range.
    """
    bank = _validate_and_expand_bank(x, bank, ndim, eps)
    _check_operand(x, weights, "weights")
    if weights.shape != (x.shape[0], bank.shape[0]):
        raise ValueError(f"weights must have shape {(x.shape[0], bank.shape[0])}, got {tuple(weights.shape)}")
    if x.numel() == 0:
        return _create_empty_output(x, bank, weights)
    if x.dtype == torch.float64:
        return reference.mix_recombine(x, bank.double(), weights.double(), ndim=ndim, eps=eps)
    planes, bank = _reshape_to_planes(x, ndim), _reshape_to_planes(bank, ndim)
    return _restore_shape(_dispatch_recombine(planes, bank, eps, _to_float32(weights)), x)


def align(
    x: Tensor,
    bank: Tensor,
    *,
    ndim: int = 2,
    eps: float = 1e-4,
    temperature: float = 0.07,
    threshold: float | None = None,
    mixing: Mixing = "softmax",
) -> Aligned:
    """Compute `mix_recombine` with weights from the cosines between |X| * radius and each bank[k] * radius.

    X is the spectrum of `x`, and radius the distance from the zero frequency. The cosines of a constant item
    are zero.

    Args:
        x: A batch (B, ..., H, W), or (B, ..., W) with `ndim=1`.
        bank: K amplitudes (K, ...), each of which broadcasts to the half spectrum of one item of `x`.
        ndim: The number of trailing axes to transform, 1 or 2.
        eps: A non-negative regularizer of |X|.
        temperature: The positive temperature of the softmax.
        threshold: Items with `similarity >= threshold` are returned unchanged.
        mixing: The weights are softmax(cosines / temperature) for "softmax", and cosines / K for "cosine".

    Returns:
        `output` with the shape and dtype of `x`, `weights` (B, K), and `similarity` (B,), the mean cosine.

    Raises:
        TypeError: A tensor is not real floating point.
        ValueError: The shapes or devices do not match, `bank` is empty, or an option is out of range.
    """
    bank, softmax = _validate_and_expand_bank(x, bank, ndim, eps), mixing == "softmax"
    if mixing not in ("softmax", "cosine"):
        raise ValueError(f"mixing must be 'softmax' or 'cosine', got {mixing!r}")
    if not temperature > 0:
        raise ValueError(f"temperature must be positive, got {temperature}")
    if x.numel() == 0:
        cosines = x.new_zeros(x.shape[0], bank.shape[0], dtype=torch.promote_types(x.dtype, torch.float32))
        weights = reference.compute_mixing_weights(cosines, temperature, softmax)
        return Aligned(_create_empty_output(x, bank), weights, cosines.mean(1))
    if x.dtype == torch.float64:
        return reference.align(
            x, bank.double(), ndim=ndim, eps=eps, temperature=temperature, threshold=threshold, mixing=mixing
        )
    save = torch.is_grad_enabled() and (x.requires_grad or bank.requires_grad)
    planes, bank = _reshape_to_planes(x, ndim), _to_float32(_reshape_to_planes(bank, ndim))
    output, _, *alignment = registration.align(planes, bank, eps, temperature, threshold, softmax, save)
    return Aligned(_restore_shape(output, x), *alignment[:2])


def _dispatch_recombine(x: Tensor, amplitude: Tensor, eps: float, weights: Tensor | None = None) -> Tensor:
    needs_grad = x.requires_grad or amplitude.requires_grad or (weights is not None and weights.requires_grad)
    save = needs_grad and torch.is_grad_enabled()
    return registration.recombine(x, _to_float32(amplitude), weights, eps, save)[0]


def _check_operand(x: Tensor, operand: Tensor, name: str) -> None:
    if not operand.is_floating_point():
        raise TypeError(f"{name} must be a real floating-point tensor, got {operand.dtype}")
    if operand.device != x.device:
        raise ValueError(f"{name} is on {operand.device}, expected the device of x, {x.device}")


def _validate_arguments(
    x: Tensor, amplitude: Tensor, ndim: int, eps: float, name: str = "amplitude"
) -> tuple[int, ...]:
    """Validate the arguments that all operators have, and return the shape of the half spectrum of `x`."""
    if x.dtype not in (torch.float32, torch.bfloat16, torch.float16, torch.float64):
        raise TypeError(f"x must be float32, bfloat16, float16 or float64, got {x.dtype}")
    _check_operand(x, amplitude, name)
    if ndim not in (1, 2):
        raise ValueError(f"ndim must be 1 or 2, got {ndim}")
    if not eps >= 0:
        raise ValueError(f"eps must be non-negative, got {eps}")
    shape = tuple(x.shape)
    if len(shape) < ndim or 0 in shape[-ndim:]:
        raise ValueError(f"x must end in {ndim} non-empty axes, got shape {shape}")
    return (*shape[:-1], shape[-1] // 2 + 1)


def _broadcast_shapes(spectrum: tuple[int, ...], amplitude: tuple[int, ...], ndim: int) -> tuple[int, ...]:
    """Replaces `torch.broadcast_shapes`, which imports sympy. Only leading axes of `spectrum` may expand."""
    if amplitude == spectrum[-len(amplitude) :]:
        return spectrum
    shape = [1] * (len(amplitude) - len(spectrum)) + list(spectrum)
    for axis in range(-len(amplitude), 0):
        if shape[axis] == 1 and axis < -ndim:
            shape[axis] = amplitude[axis]
        elif amplitude[axis] != 1 and amplitude[axis] != shape[axis]:
            raise ValueError(f"amplitude must broadcast to half spectrum {spectrum}, got {tuple(amplitude)}")
    return tuple(shape)


def _validate_and_expand_bank(x: Tensor, bank: Tensor, ndim: int, eps: float) -> Tensor:
    item_shape = _validate_arguments(x, bank, ndim, eps, "bank")[1:]
    if x.ndim == ndim:
        raise ValueError(f"x must have a batch axis before its last {ndim} axes, got shape {tuple(x.shape)}")
    if bank.ndim == 0 or bank.shape[0] == 0:
        raise ValueError(f"bank must contain at least one amplitude, got shape {tuple(bank.shape)}")
    if bank.shape[1:] == item_shape:
        return bank
    if _broadcast_shapes(item_shape, bank.shape[1:], ndim) != item_shape:
        raise ValueError(f"bank[k] must broadcast to half spectrum {item_shape}, got {tuple(bank[0].shape)}")
    return reference.expand_bank(bank, x)


# The next four functions skip no-op views and casts: each costs a microsecond, which shows on small inputs.
def _reshape_to_planes(batch: Tensor, ndim: int) -> Tensor:
    shape = batch.shape
    if ndim == 2 and len(shape) == 4:
        return batch
    return batch.reshape(shape[0], -1, shape[-2] if ndim == 2 else 1, shape[-1])


def _view_as_4d(tensor: Tensor, rank: int, ndim: int) -> Tensor:
    """`tensor` must broadcast to `rank` axes, of which at most two precede the last `ndim`."""
    if tensor.ndim == 4:
        return tensor
    shape = (1,) * (rank - tensor.ndim) + tuple(tensor.shape)
    batch_size, channels, *_ = *shape[:-ndim], 1, 1
    return tensor.view(batch_size, channels, shape[-2] if ndim == 2 else 1, shape[-1])


def _restore_shape(output: Tensor, x: Tensor) -> Tensor:
    return output if output.shape == x.shape else output.view_as(x)


def _to_float32(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == torch.float32 else tensor.float()


def _create_empty_output(x: Tensor, *operands: Tensor) -> Tensor:
    """Return an empty output that depends on every input, so that `backward` produces zero gradients."""
    return x + sum(operand.sum() for operand in operands)
