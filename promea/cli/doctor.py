"""promea doctor: the backends and files that this installation would use on this machine, and why."""

import os
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from promea.cli.parsing import parse_command
from promea.cli.process_setup import prepare_process
from promea.cli.text_tables import format_table
from promea.config.settings import RuntimeConfig, TrainConfig
from promea.utils.storage import get_cache_root

# The Hugging Face repository and weights file of each default model.
_DEFAULT_MODELS = {
    "backbone": ("timm/resnet18.tv_in1k", "model.safetensors"),
    "DINOv2": ("timm/vit_small_patch14_dinov2.lvd142m", "model.safetensors"),
    "CLIP": ("timm/vit_base_patch32_clip_224.openai", "open_clip_model.safetensors"),
    "language model": (TrainConfig.language_model, "model.safetensors"),
}


@dataclass(frozen=True)
class DoctorCommand:
    device: str = "auto"
    """cpu, cuda or cuda:N. By default the first visible GPU, or else the CPU."""


def main(arguments: Sequence[str]) -> None:
    command = parse_command(DoctorCommand, "doctor", arguments)
    prepare_process()
    print("\n".join(format_table(["component", "status"], list(describe_environment(command.device)))))


def describe_environment(device_name: str) -> Iterator[tuple[str, str]]:
    """Yield `(component, status)` rows. This runs each backend's self-test."""
    import torch
    from huggingface_hub import try_to_load_from_cache

    from promea.data.loading.batch_decoding import describe_decoder
    from promea.ops.augment.backends import get_backend_status
    from promea.ops.backbone.validation import BACKBONE_KERNELS
    from promea.ops.spectral.backends import get_backend_statuses
    from promea.runtime.device import create_device_context
    from promea.runtime.environment import get_library_versions

    context = create_device_context(RuntimeConfig(device=device_name))
    device = context.device
    yield "versions", ", ".join(f"{name} {version}" for name, version in get_library_versions().items())
    yield "device", str(context)
    if device.type == "cuda":
        yield "CUDA graphs", "in use for training and inference"
    elif not torch.cuda.is_available():
        yield "GPU", "none is visible" if torch.version.cuda else "this torch is built without CUDA"
    yield from ((f"operators: {name}", status) for name, status in get_backend_statuses(device))
    yield get_backend_status(device)
    if device.type == "cpu":
        reason = BACKBONE_KERNELS[context.dtype].get_unavailable_reason(device)
        status = (
            "in use" if context.kernel_dtype else f"not used: {reason or 'float32 with AVX-512 is as fast'}"
        )
        yield "backbone kernels", status
    yield "decoder", describe_decoder(device)
    compiler = shutil.which(os.environ.get("CXX", "g++"))
    usage = "for long jobs" if device.type == "cuda" else "with --compile on"
    yield "torch.compile", f"{usage}, using {compiler}" if compiler else "no C++ compiler: jobs run eagerly"
    yield "cache", str(get_cache_root())
    for role, (repository, filename) in _DEFAULT_MODELS.items():
        is_cached = isinstance(try_to_load_from_cache(repository, filename), str)
        yield f"default {role}", f"{repository}: {'cached' if is_cached else 'downloads at first use'}"
