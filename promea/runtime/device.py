"""Select the device and precision of a job."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from promea.config.settings import RuntimeConfig
from promea.errors import require
from promea.ops.backbone.stem import fuse_resnet_stems
from promea.ops.backbone.training_mode import BackboneKernelMode
from promea.ops.backbone.validation import BACKBONE_KERNELS
from promea.runtime.threads import count_usable_cpus

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32, "int16": torch.float32}


@dataclass(frozen=True)
class DeviceContext:
    device: torch.device
    dtype: torch.dtype
    """The compute dtype of convolutions and matrix products. Weights and spectra stay in float32."""
    uses_int16: bool = False
    """Whether a backbone's float32 products are computed in int16, on promea's AVX2 kernels."""

    @property
    def arithmetic(self) -> str:
        return "int16" if self.uses_int16 else str(self.dtype).removeprefix("torch.")

    @property
    def kernel_dtype(self) -> torch.dtype | None:
        """The key in `BACKBONE_KERNELS` of the kernels to use, if any."""
        is_requested = self.device.type == "cpu" and (self.uses_int16 or self.dtype == torch.bfloat16)
        return self.dtype if is_requested and BACKBONE_KERNELS[self.dtype].get(self.device) else None

    def autocast(self) -> torch.autocast:
        # Cached casts would outlive a CUDA graph's capture.
        enabled = self.dtype != torch.float32
        return torch.autocast(self.device.type, self.dtype if enabled else None, enabled, cache_enabled=False)

    @contextmanager
    def use_training_kernels(self, compiled: bool, model: nn.Module) -> Iterator[None]:
        """Enable autocast and, in eager mode on a CPU, promea's backbone kernels, to compute a loss."""
        with self.autocast(), ExitStack() as stack:
            if self.device.type == "cpu" and self.arithmetic != "float32" and not compiled:
                if kernel_dtype := self.kernel_dtype:
                    stack.enter_context(fuse_resnet_stems(model, kernel_dtype))
                stack.enter_context(BackboneKernelMode(kernel_dtype))
            yield

    def use_device(self) -> AbstractContextManager[object]:
        """Make this the current device inside the block."""
        return torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext()

    def __str__(self) -> str:
        cpu_name = f"CPU ({torch.get_num_threads()} threads)"
        name = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else cpu_name
        return f"{name}, {self.arithmetic}"


def create_device_context(runtime: RuntimeConfig) -> DeviceContext:
    device = _resolve_device(runtime.device)
    # torch counts the machine's cores and ignores a container's CPU quota.
    if torch.get_num_threads() > count_usable_cpus():
        torch.set_num_threads(count_usable_cpus())
    require(
        runtime.precision != "fp16" or device.type == "cuda",
        f"precision='fp16' requires a CUDA device, but the device is {str(device)!r}; use bf16 or fp32",
    )
    dtype, uses_int16 = DTYPES.get(runtime.precision) or select_native_dtype(device), False
    # With AVX-512, float32 is as fast as the AVX2 kernels.
    prefers_int16 = (device.type, dtype, torch.backends.cpu.get_cpu_capability()) == (
        "cpu",
        torch.float32,
        "AVX2",
    )
    if runtime.precision == "int16" or (runtime.precision == "auto" and prefers_int16):
        is_cpu = device.type == "cpu"
        reason = BACKBONE_KERNELS[dtype].get_unavailable_reason(device) if is_cpu else "it requires a CPU"
        require(not reason or runtime.precision == "auto", f"precision='int16' is unavailable: {reason}")
        uses_int16 = not reason
    return DeviceContext(device, dtype, uses_int16)


def select_native_dtype(device: torch.device) -> torch.dtype:
    """Return the fastest dtype. An emulated one is slower than float32, so support alone is not enough."""
    if device.type == "cuda":
        major, _ = torch.cuda.get_device_capability(device)
        return torch.bfloat16 if major >= 8 else torch.float16 if major == 7 else torch.float32
    has_bf16 = torch.cpu.get_capabilities().get("avx512_bf16")
    return torch.bfloat16 if has_bf16 and torch.ops.mkldnn._is_mkldnn_bf16_supported() else torch.float32


def disable_autocast(tensor: Tensor) -> torch.autocast:
    """Disable autocast on the device of `tensor`, for arithmetic that needs float32."""
    return torch.autocast(tensor.device.type, enabled=False)


def _resolve_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device("cpu")
    visible = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if name == "cuda" and visible:
        return torch.device("cuda", torch.cuda.current_device())
    require(name in visible, f"there is no device {name!r}; available: {', '.join(['cpu', *visible])}")
    return torch.device(name)
