"""The self-test that a kernel must pass on a device before it is used there."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from promea.utils.progress import log

CPU = torch.device("cpu")


class KernelUnavailableError(Exception):
    """The kernel is disabled or does not support the device. Unlike a failure, this is not logged."""


@dataclass
class ValidatedKernel[Kernel]:
    """Loads a kernel at its first use on each device, and caches it unless `run_self_test` raises."""

    name: str
    load_kernel: Callable[[torch.device], Kernel]
    run_self_test: Callable[[Kernel, torch.device], None]
    _kernels: dict[torch.device, Kernel | None] = field(default_factory=dict)
    _unavailable_reasons: dict[torch.device, str] = field(default_factory=dict)

    def get(self, device: torch.device) -> Kernel | None:
        if device not in self._kernels:
            # The self-test synchronizes the device, which would invalidate a CUDA graph capture.
            if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
                return None
            self._kernels[device] = self._load_and_validate(device)
        return self._kernels[device]

    def get_unavailable_reason(self, device: torch.device) -> str | None:
        self.get(device)
        return self._unavailable_reasons.get(device)

    def _load_and_validate(self, device: torch.device) -> Kernel | None:
        try:
            kernel = self.load_kernel(device)
            self.run_self_test(kernel, device)
            return kernel
        except KernelUnavailableError as error:
            reason = str(error)
        except ModuleNotFoundError as error:
            reason = f"{error.name} is not installed"
        except Exception as error:  # Drivers and compilers raise many types, and a slower fallback exists.
            reason = f"failed its self-test: {type(error).__name__}: {error}"
            log.warning("The %s backend is not used on %s: it %s", self.name, device, reason)
        self._unavailable_reasons[device] = reason
        return None


def make_test_inputs(device: torch.device, *shapes: tuple[int, ...]) -> list[Tensor]:
    """Return uniform float32 tensors that are equal on all devices, without using the global generator."""
    generator = torch.Generator().manual_seed(0)
    tensors = [torch.rand(shape, generator=generator, dtype=torch.float32, device=CPU) for shape in shapes]
    return [tensor.to(device) for tensor in tensors]


def require_close(
    actual: Iterable[Tensor | None], expected: Iterable[Tensor | None], tolerance: float = 1e-3
) -> None:
    """Raise `ArithmeticError` if an error exceeds `tolerance` times the largest expected magnitude."""
    for index, (output, reference) in enumerate(zip(actual, expected, strict=True)):
        if reference is None:
            continue
        if output is None or output.shape != reference.shape:
            raise ArithmeticError(f"output {index} is missing or its shape is not {tuple(reference.shape)}")
        reference = reference.cpu().float()
        error = float((output.cpu().float() - reference).abs().max() / reference.abs().max())
        if not error <= tolerance:
            raise ArithmeticError(f"output {index} differs from the reference by {error:.1e} > {tolerance}")
