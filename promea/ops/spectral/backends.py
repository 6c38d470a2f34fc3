"""Backend selection: the first backend that passes its self-test and supports the input shape.

- `cpu`: one fused kernel, for sides up to 32,768. Its result does not depend on the thread count.
- `cpu-pass`: `torch.fft`, with fused passes between the transforms.
- `cuda`: one fused kernel from compute capability 8.0, for sides without a prime factor above 13, if a plane
  fits in shared memory: up to 234 px on an H100, 198 px on an A100 and 150 px on 8.6 and 8.9. An odd width
  takes twice the space.
- `triton`: cuFFT, with Triton passes between the transforms.
- `torch`: plain torch operations.

To add one, implement `SpectralBackend`, or `FrequencyKernels` for `TorchFftBackend`, and list it in
`_BACKEND_LOADERS` and in the tests' `reference_check.BACKENDS`.
"""

import functools
import os
import pkgutil
from collections.abc import Iterator

import torch
from torch import Tensor

from promea.errors import PromeaError
from promea.ops.kernel_validation import CPU, ValidatedKernel, make_test_inputs, require_close
from promea.ops.spectral import interface
from promea.ops.spectral.interface import NeedsInputGrad, SpectralBackend
from promea.ops.spectral.reference import Aligned
from promea.ops.spectral.torch_fft_backend import FrequencyKernels, TorchFftBackend

# name: (device type, callable from a device to a backend), fastest first. Modules are imported on demand.
_BACKEND_LOADERS = {
    "cpu": ("cpu", "promea.ops.spectral.native_backends:CpuBackend"),
    "cpu-pass": ("cpu", "promea.ops.spectral.native_backends:load_cpu_pass_backend"),
    "cuda": ("cuda", "promea.ops.spectral.native_backends:CudaBackend"),
    "triton": ("cuda", "promea.ops.spectral.triton_backend:load_triton_backend"),
}
_FALLBACK_NAME = "torch"
_FALLBACK_BACKEND = TorchFftBackend(FrequencyKernels())


def select_backend(x: Tensor, style_count: int) -> SpectralBackend:
    device = x.device
    for candidate in _get_candidates("cpu" if x.is_cpu else device.type):  # `device.type` is the slower query
        backend = candidate.get(device)
        if backend is not None and backend.supports_input(x, style_count):
            return backend
    return _FALLBACK_BACKEND


def get_backend_statuses(device: torch.device | str) -> list[tuple[str, str]]:
    """Return the name and status of each backend for `device`, in order of preference."""
    device = torch.empty(0, device=device).device
    statuses, fallback_status = [], "in use"
    for candidate in _get_candidates(device.type):
        if backend := candidate.get(device):
            statuses.append((candidate.name, f"in use: {backend.description}"))
            fallback_status = "fallback"
        else:
            statuses.append((candidate.name, f"not used: {candidate.get_unavailable_reason(device)}"))
    return [*statuses, (_FALLBACK_NAME, f"{fallback_status}: plain torch.fft")]


def reset_backends() -> None:
    """Discard the loaded backends, so that the next call reads the environment and repeats the self-tests."""
    _get_candidates.cache_clear()


@functools.cache
def _get_candidates(device_type: str) -> list[ValidatedKernel[SpectralBackend]]:
    forced_name = os.environ.get("PROMEA_BACKEND")
    if forced_name and forced_name not in (names := [*_BACKEND_LOADERS, _FALLBACK_NAME]):
        raise PromeaError(f"PROMEA_BACKEND is {forced_name!r}, expected one of {', '.join(names)}")
    return [
        ValidatedKernel(name, functools.partial(_load_backend, loader), run_self_test)
        for name, (backend_device_type, loader) in _BACKEND_LOADERS.items()
        if backend_device_type == device_type and (not forced_name or name == forced_name)
    ]


def _load_backend(loader: str, device: torch.device) -> SpectralBackend:
    return pkgutil.resolve_name(loader)(device)


def run_self_test(backend: SpectralBackend, device: torch.device) -> None:
    require_close(_run_operators(backend, device), _run_operators(_FALLBACK_BACKEND, CPU))


def _run_operators(backend: SpectralBackend, device: torch.device) -> Iterator[Tensor | None]:
    """Yield every output and gradient of every operator on one small input."""
    shapes = (2, 2, 18, 20), (2, 2, 18, 20), (3, 2, 18, 11), (2, 3), (2,)
    x, grad, bank, weights, grad_similarity = make_test_inputs(device, *shapes)
    for amplitude, mixing_weights in [(bank[:2], None), (bank, weights)]:
        operands = interface.RecombineOperands(amplitude, mixing_weights, eps=1e-2)
        output, spectrum = backend.recombine(x, operands, True)
        assert spectrum is not None
        yield output
        needs_grad = NeedsInputGrad(True, True, mixing_weights is not None)
        yield from backend.recombine_backward(grad, spectrum, operands, needs_grad)
    options = interface.AlignOptions(eps=1e-2, temperature=0.07, threshold=None, softmax=True)
    output, spectrum, alignment = backend.align(x, bank, options, True)
    assert spectrum is not None
    yield from (output, *alignment)
    context = interface.AlignContext(spectrum, bank, alignment, options)
    grads = Aligned(grad, weights, grad_similarity)
    yield from backend.align_backward(grads, context, NeedsInputGrad(True, True))
