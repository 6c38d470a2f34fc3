"""The frozen CLIP model, loaded on first use."""

from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from promea.errors import PromeaError, format_names, get_first_line, require
from promea.ops.backbone.training_mode import BackboneKernelMode
from promea.prompts.text_encoder import TextEncoder
from promea.runtime.device import DeviceContext
from promea.runtime.pretrained import SkipInitialization, download_hub_file


class Clip:
    """`name` is an open_clip architecture or model directory, and `weights` a pretrained tag or a file."""

    def __init__(self, name: str, weights: str, hardware: DeviceContext) -> None:
        self.name, self.weights, self.hardware = name, weights, hardware
        self.is_directory = Path(name).is_dir()
        self.is_local = self.is_directory or Path(weights).is_file()
        self._model_id = f"local-dir:{name}" if self.is_directory else name

    @property
    def cache_key(self) -> list[object]:
        """A JSON value that changes whenever the model's outputs could."""
        paths = sorted(Path(self.name).iterdir()) if self.is_directory else [Path(self.weights)]
        files = filter(Path.is_file, paths)
        stats = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in files]
        return [self.name, self.weights, stats, self.hardware.device.type, str(self.hardware.dtype)]

    @cached_property
    def model(self) -> Any:
        open_clip, weights = _import_open_clip(), None if self.is_directory else self._resolve_weights_file()
        try:
            with SkipInitialization():
                model = open_clip.create_model(self._model_id, pretrained=weights, require_pretrained=True)
        except Exception as error:
            raise PromeaError(f"cannot load CLIP {self.name!r}: {get_first_line(error)}") from error
        is_causal = isinstance(model, open_clip.CLIP) and model.attn_mask is not None
        if not is_causal or model.text_pool_type != "argmax":
            raise PromeaError(f"clip={self.name!r} lacks CLIP's causal text encoder, which prompts require")
        return model.eval().requires_grad_(False)

    @cached_property
    def text_encoder(self) -> TextEncoder:
        tokenizer = _import_open_clip().get_tokenizer(self._model_id)
        return TextEncoder(self.model, tokenizer, self.hardware)

    @property
    def image_size(self) -> int:
        return self.model.visual.preprocess_cfg["size"][0]

    @torch.no_grad()
    def embed_images(self, images: Tensor) -> Tensor:
        """Return unit-norm embeddings (N, D) of RGB images (N, 3, H, W) in [0, 1]."""
        visual = self.model.visual.to(self.hardware.device, self.hardware.dtype)
        config, size = visual.preprocess_cfg, visual.preprocess_cfg["size"]
        mean, std = (images.new_tensor(config[key])[:, None, None] for key in ("mean", "std"))
        inputs = functional.interpolate((images - mean) / std, size, mode="bilinear", antialias=True)
        with BackboneKernelMode(self.hardware.kernel_dtype):
            return functional.normalize(visual(inputs.to(self.hardware.dtype)).float(), dim=1)

    def _resolve_weights_file(self) -> str:
        open_clip, name, weights = _import_open_clip(), self.name, self.weights
        require(name in open_clip.list_models(), f"clip={name!r} is no open_clip architecture or directory")
        if self.is_local:
            return weights
        published = open_clip.get_pretrained_cfg(name, weights)
        if not published.get("hf_hub"):
            tags = format_names(open_clip.list_pretrained_tags_by_model(name)) or "none"
            raise PromeaError(f"clip_weights={weights!r} is no file or tag of {name!r}; its tags: {tags}")
        # open_clip only warns about this mismatch, and then computes wrong features.
        if published.get("quick_gelu", False) != open_clip.get_model_config(name).get("quick_gelu", False):
            expected = name.removesuffix("-quickgelu") + ("-quickgelu" if published.get("quick_gelu") else "")
            raise PromeaError(f"clip_weights={weights!r} requires another activation: use --clip {expected}")
        repository = published["hf_hub"].rpartition("/")[0]
        return download_hub_file(repository, "open_clip_model.safetensors", "--clip-weights")


def find_published_clip(repository: str, preferred: Clip) -> Clip | None:
    """Return the CLIP whose weights are in a Hugging Face `repository`, or None if open_clip lists none.

    `preferred` is returned if it has that architecture, and either that tag or local files.
    """
    open_clip = _import_open_clip()
    for name, tag in open_clip.list_pretrained():
        published = open_clip.get_pretrained_cfg(name, tag)
        has_same_activation = published.get("quick_gelu", False) == name.endswith("-quickgelu")
        if published.get("hf_hub") == f"{repository}/" and has_same_activation:
            is_match = preferred.name == name and (preferred.weights == tag or preferred.is_local)
            return preferred if is_match else Clip(name, tag, preferred.hardware)
    return None


def _import_open_clip() -> Any:
    try:
        import open_clip
    except ImportError as error:
        raise PromeaError(
            "open_clip is not installed: install open_clip_torch, or train with --prepared-styles FILE "
            "made by `promea styles` on another machine"
        ) from error
    return open_clip
