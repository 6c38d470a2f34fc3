"""The reference and CPU backends of the pixel operators, and backend selection."""

import functools
import os
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from promea.ops import kernel_validation
from promea.ops.kernel_validation import CPU, KernelUnavailableError, ValidatedKernel, require_close

# The fused kernels use 32-bit offsets within an image, and float32 coordinates.
MAX_PIXELS = 2**28
MAX_IMAGE_SIZE = 2**24


class AugmentBackend:
    """The reference implementation in torch. A fused backend overrides every method.

    Each method writes `out`, which is (N, 3, H, W), not empty, and contiguous or channels-last. `images`
    and the `warp`, `color` and `normalization` matrices are contiguous; `x` and `grad` have any strides.
    """

    dtypes: tuple[torch.dtype, ...] = (torch.float32, torch.bfloat16, torch.float16, torch.float64)

    def augment(
        self, images: Tensor, warp: Tensor, color: Tensor, normalization: Tensor, out: Tensor
    ) -> None:
        x = _scale_to_unit_range(images, out)
        ys, xs = ((2 * torch.arange(n, device=x.device, dtype=x.dtype) + 1) / n - 1 for n in x.shape[2:])
        grid = _apply_affine(warp, xs, ys[:, None]).permute(0, 2, 3, 1)
        warped = functional.grid_sample(x, grid, padding_mode="border", align_corners=False)
        self.recolour(warped, color, normalization, out)

    def encode(self, images: Tensor, normalization: Tensor, out: Tensor) -> None:
        out.copy_(_apply_color_matrix(normalization, _scale_to_unit_range(images, out)))

    def recolour(self, x: Tensor, color: Tensor, normalization: Tensor, out: Tensor) -> None:
        out.copy_(_apply_color_matrix(normalization, _apply_color_matrix(color, x).clamp_(0, 1)))

    def recolour_backward(
        self, grad: Tensor, x: Tensor, color: Tensor, normalization: Tensor, out: Tensor
    ) -> None:
        rgb = _apply_color_matrix(color, x)
        grad_rgb = torch.where((rgb >= 0) & (rgb <= 1), _apply_transposed_matrix(normalization, grad), 0)
        out.copy_(_apply_transposed_matrix(color, grad_rgb))


class CpuAugmentBackend(AugmentBackend):
    """The kernels of csrc/augment/kernels.cpp."""

    dtypes = (torch.float32, torch.bfloat16)

    def __init__(self) -> None:
        import promea._C as extension

        self._C = extension

    def augment(
        self, images: Tensor, warp: Tensor, color: Tensor, normalization: Tensor, out: Tensor
    ) -> None:
        self._C.augment(images, warp, color, normalization, out, torch.get_num_threads())

    def encode(self, images: Tensor, normalization: Tensor, out: Tensor) -> None:
        self._C.encode(images.permute(0, 3, 1, 2), normalization, out, torch.get_num_threads())

    def recolour(self, x: Tensor, color: Tensor, normalization: Tensor, out: Tensor) -> None:
        self._C.recolour(x.detach(), color, normalization, out, torch.get_num_threads())

    def recolour_backward(
        self, grad: Tensor, x: Tensor, color: Tensor, normalization: Tensor, out: Tensor
    ) -> None:
        grad, x = grad.detach(), x.detach()
        self._C.recolour_backward(grad, x, color, normalization, out, torch.get_num_threads())


REFERENCE_BACKEND = AugmentBackend()


def select_backend(out: Tensor, *inputs: Tensor) -> AugmentBackend:
    """Return the fused backend if it supports `out` and the floating-point `inputs`, else the reference."""
    height, width = out.shape[2:]
    backend = _get_fused_backend(out.device.type).get(out.device)
    if backend is None or height * width > MAX_PIXELS or max(height, width) > MAX_IMAGE_SIZE:
        return REFERENCE_BACKEND
    return backend if all(tensor.dtype in backend.dtypes for tensor in (out, *inputs)) else REFERENCE_BACKEND


def get_backend_status(device: torch.device | str) -> tuple[str, str]:
    """Return the name of the fused backend for `device`, and "in use" or the reason why it is not used."""
    device = torch.empty(0, device=device).device
    backend = _get_fused_backend(device.type)
    reason = backend.get_unavailable_reason(device)
    return backend.name, f"not used: {reason}" if reason else "in use"


@functools.cache
def _get_fused_backend(device_type: str) -> ValidatedKernel[AugmentBackend]:
    name = "triton" if device_type == "cuda" else device_type
    return ValidatedKernel(f"{name} augmentation", _load_fused_backend, run_self_test)


def _load_fused_backend(device: torch.device) -> AugmentBackend:
    if os.environ.get("PROMEA_BACKEND") == "torch":
        raise KernelUnavailableError("PROMEA_BACKEND is 'torch'")
    if device.type == "cpu":
        return CpuAugmentBackend()
    if device.type != "cuda":
        raise KernelUnavailableError(f"the kernels support cpu and cuda devices, got {device.type}")
    from promea.ops.augment.triton_backend import TritonAugmentBackend

    return TritonAugmentBackend()


def run_self_test(backend: AugmentBackend, device: torch.device) -> None:
    # The tolerance allows for one ULP of bfloat16.
    require_close(_run_operators(backend, device), _run_operators(REFERENCE_BACKEND, CPU), tolerance=1e-2)


def _run_operators(backend: AugmentBackend, device: torch.device) -> Iterator[Tensor]:
    """Run each operator with the dtypes and alignment of training, which select the same compiled code."""
    shapes = (2, 3, 16, 48), (2, 2, 3), (2, 3, 4), (3, 4)
    x, warp, color, normalization = kernel_validation.make_test_inputs(device, *shapes)
    images, color = (255 * x).to(torch.uint8).permute(0, 2, 3, 1).contiguous(), 2 * color - 0.75
    out = torch.empty_like(x, dtype=torch.bfloat16, memory_format=torch.channels_last)
    backend.augment(images, warp, color, normalization, out)
    yield out
    backend.encode(images, normalization, out)
    yield out
    backend.recolour(x, color[0], normalization, out)
    yield out
    backend.recolour_backward(out.copy_(x), x, color[0], normalization, grad_x := torch.empty_like(x))
    yield grad_x


def _scale_to_unit_range(images: Tensor, out: Tensor) -> Tensor:
    return images.permute(0, 3, 1, 2).to(torch.promote_types(out.dtype, torch.float32)) / 255


def _apply_affine(matrix: Tensor, *planes: Tensor) -> Tensor:
    # Not a matmul, which autocast and TF32 would round.
    *columns, result = matrix[..., None, None].unbind(-3)
    for column, plane in zip(columns, planes, strict=True):
        result = torch.addcmul(result, column, plane)
    return result


def _apply_color_matrix(matrix: Tensor, x: Tensor) -> Tensor:
    return _apply_affine(matrix, *x.split(1, dim=1))


def _apply_transposed_matrix(matrix: Tensor, x: Tensor) -> Tensor:
    return _apply_color_matrix(functional.pad(matrix[:, :3].T, (0, 1)), x)
