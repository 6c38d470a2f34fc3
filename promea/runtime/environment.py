"""What this installation would use on this machine, and why."""

import os
import platform
import shutil
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata

import torch

from promea import __version__
from promea.config.settings import RuntimeConfig, TrainConfig
from promea.data.loading.batch_decoding import describe_decoder
from promea.ops.augment import backends as pixel_backends
from promea.ops.backbone.convolution import BACKBONE_KERNELS
from promea.ops.spectral import backends
from promea.runtime.device import create_device_context
from promea.utils.storage import get_cache_root

LIBRARIES = ("torch", "triton", "timm", "open_clip_torch", "transformers", "pillow", "numpy")


def get_library_versions() -> dict[str, str]:
    found = {"promea": __version__, "python": platform.python_version()}
    for library in LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            found[library] = metadata.version(library)
    return found


def describe_environment(device_name: str) -> Iterator[tuple[str, str]]:
    hardware = create_device_context(RuntimeConfig(device=device_name))
    device = hardware.device
    yield "versions", ", ".join(f"{name} {version}" for name, version in get_library_versions().items())
    yield "device", str(hardware)
    if device.type == "cuda":
        yield "CUDA graphs", "in use for training and inference"
    elif not torch.cuda.is_available():
        yield "GPU", "none is visible" if torch.version.cuda else "this torch is built without CUDA"
    for name, state in backends.get_backend_statuses(device):
        yield f"operators: {name}", state
    yield pixel_backends.get_backend_status(device)
    if device.type == "cpu":
        problem = BACKBONE_KERNELS.get_unavailable_reason(device)
        yield "convolution kernels", f"not used: {problem}" if problem else "in use with bf16"
    yield "decoder", describe_decoder(device)
    compiler = shutil.which(os.environ.get("CXX", "g++"))
    when = "for long jobs" if device.type == "cuda" else "with --compile on"
    yield "torch.compile", f"{when}, using {compiler}" if compiler else "no C++ compiler: jobs run eagerly"
    yield "cache", str(get_cache_root())
    yield from _describe_pretrained_models()


def _describe_pretrained_models() -> Iterator[tuple[str, str]]:
    from huggingface_hub import try_to_load_from_cache

    files = {
        "backbone": ("timm/resnet18.tv_in1k", "model.safetensors"),
        "CLIP": ("timm/vit_base_patch32_clip_224.openai", "open_clip_model.safetensors"),
        "language model": (TrainConfig.language_model, "model.safetensors"),
    }
    for role, (repository, filename) in files.items():
        cached = isinstance(try_to_load_from_cache(repository, filename), str)
        yield f"default {role}", f"{repository}: {'cached' if cached else 'downloads at first use'}"
