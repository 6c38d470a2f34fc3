"""A backbone with a linear head, and its construction from a timm name."""

import math
import re
import textwrap
import warnings
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from promea.config.settings import IMAGE_SIZES
from promea.errors import PromeaError, format_names, get_first_line, require
from promea.models.normalization import create_normalization_matrix
from promea.models.stages import find_stage
from promea.models.transformer_blocks import embed_tokens, reads_only_class_token, run_blocks
from promea.runtime.device import disable_autocast
from promea.runtime.pretrained import SkipInitialization, download_hub_file


class Network(nn.Module):
    """Maps normalized images (N, 3, H, W) to logits (N, num_classes)."""

    encoding: Tensor
    """The normalization matrix (3, 4), which `promea.ops.augment` applies to produce the inputs."""

    def __init__(self, backbone: nn.Module, num_features: int, num_classes: int, encoding: Tensor) -> None:
        super().__init__()
        self.backbone = backbone
        self.neck: nn.Module = nn.Identity()
        self.head = nn.Linear(num_features, num_classes)
        self.register_buffer("encoding", encoding)
        self.normalized_stage: int | None = None
        self.neck_width: int | None = None
        self.reads_class_token = reads_only_class_token(backbone)

    def add_stage_norm(self, stage_number: int) -> None:
        """Append an affine instance norm to a stage of the backbone."""
        path, num_channels = find_stage(self.backbone, stage_number)
        norm = nn.InstanceNorm2d(num_channels, affine=True)
        self.backbone.set_submodule(path, nn.Sequential(self.backbone.get_submodule(path), norm))
        self.normalized_stage = stage_number

    def add_neck(self, width: int) -> nn.Linear:
        """Insert a linear layer, which is returned, and a LeakyReLU before a new head."""
        layer = nn.Linear(self.head.in_features, width)
        self.neck, self.neck_width = nn.Sequential(layer, nn.LeakyReLU()), width
        self.head = nn.Linear(width, self.head.out_features)
        return layer

    def extract_feature_map(self, inputs: Tensor) -> Tensor:
        """Return the last feature map (N, C, H, W) in the compute dtype, for `pool_feature_map`."""
        backbone: Any = self.backbone
        output = backbone.forward_features(inputs) if hasattr(backbone, "forward_head") else None
        if output is None or output.ndim != 4 or getattr(backbone, "output_fmt", "NCHW") != "NCHW":
            raise PromeaError(
                f"this method requires a convolutional feature map, and {type(backbone).__name__} exposes "
                "none: choose another --backbone, such as one of timm's ResNets"
            )
        return output

    def pool_feature_map(self, feature_map: Tensor) -> Tensor:
        backbone: Any = self.backbone
        return backbone.forward_head(feature_map).float()

    def extract_features(self, inputs: Tensor) -> Tensor:
        backbone: Any = self.backbone
        # The shortcut calls neither of these two modules, so their hooks would not fire.
        if (
            backbone.training
            and self.reads_class_token
            and not (backbone._forward_hooks or backbone.blocks[-1]._forward_hooks)
        ):
            return run_blocks(backbone, embed_tokens(backbone, inputs), 0, class_token_only=True)
        return backbone(inputs).float()

    def compute_logits(self, features: Tensor) -> Tensor:
        with disable_autocast(features):
            return self.head(self.neck(features))

    def forward(self, inputs: Tensor) -> Tensor:
        return self.compute_logits(self.extract_features(inputs))


@cache
def create_meta_backbone(name: str) -> nn.Module:
    """Return the timm architecture on the meta device, for inspection only."""
    import timm

    _get_pretrained_config(name)  # raises for an unknown name
    with torch.device("meta"):
        return timm.create_model(name, num_classes=0)


def resolve_backbone(name: str, image_size: int) -> tuple[str, int]:
    """Return the timm name to build, and `image_size` rounded to a multiple of its patch size."""
    name = resolve_activation(name)
    modules = create_meta_backbone(name).modules()
    # A patch embedding is a first convolution that tiles the image without padding.
    stem = next((module for module in modules if isinstance(module, nn.Conv2d)), None)
    patch_size = 1
    if type(stem) is nn.Conv2d and stem.kernel_size == stem.stride and stem.padding == (0, 0):
        patch_size = math.lcm(*stem.stride)
    return name, max(image_size // patch_size, math.ceil(IMAGE_SIZES.start / patch_size)) * patch_size


def resolve_activation(name: str) -> str:
    """Return the QuickGELU name for OpenAI's CLIP weights, which timm also lists under names with GELU."""
    if re.search(r"_clip_\d", name) and "quickgelu" in str(_get_pretrained_config(name).notes):
        return name.replace("_clip_", "_clip_quickgelu_")
    return name


def create_network(name: str, num_classes: int, image_size: int, weights: str | None) -> Network:
    """`weights` is "pretrained", "random" or a file path. With None, the caller must load the weights."""
    import timm

    config = _get_pretrained_config(name)
    arguments: dict[str, Any] = {"img_size": image_size} if config.fixed_input_size else {}
    if weights not in (None, "random"):
        weights_file = locate_weights(name, weights)
        arguments |= {"pretrained": True, "pretrained_cfg_overlay": {"file": weights_file}}
    try:
        with warnings.catch_warnings() if weights == "random" else SkipInitialization():
            backbone: Any = timm.create_model(name, num_classes=0, **arguments)
    except Exception as error:
        reason = get_first_line(error)
        if weights is not None and reason.startswith("Error(s) in loading state_dict"):
            details = textwrap.shorten(str(error).partition("\n")[2], 200)
            reason = f"{_describe_keys(name, weights_file)}. {details}"
        raise PromeaError(f"cannot build {name!r} with weights={weights!r}: {reason}") from error
    # timm only logs a mismatched file, and `SkipInitialization` leaves the missing parameters NaN.
    missing_keys = (key for key, weight in backbone.named_parameters() if weight.isnan().any())
    if weights is not None and (key := next(missing_keys, None)):
        raise PromeaError(
            f"weights={weights!r} lacks {key} of {name!r}: {_describe_keys(name, weights_file)}"
        )

    encoding = create_normalization_matrix((config.mean, config.std))
    return Network(backbone, _measure_num_features(backbone, name, image_size), num_classes, encoding)


def _describe_keys(name: str, weights_file: str) -> str:
    import timm

    actual, expected = timm.models.load_state_dict(weights_file), timm.create_model(name).state_dict()
    return f"the file has the keys {format_names(actual, 4)}; expected {format_names(expected, 4)}"


def _get_pretrained_config(name: str) -> Any:
    import timm

    # `is_model` also rejects "hf-hub:" and "local-dir:" names, which a saved model must never resolve.
    require(timm.is_model(name), f"timm has no backbone named {name!r}; expected one of timm.list_models()")
    try:
        return timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    except RuntimeError as error:
        raise PromeaError(f"timm has no backbone named {name!r}: {get_first_line(error)}") from error


def locate_weights(name: str, weights: str) -> str:
    """Return the path of the weights file, which is downloaded if `weights` is "pretrained"."""
    config = _get_pretrained_config(name)
    if weights != "pretrained":
        require(Path(weights).is_file(), f"the weights file {weights!r} does not exist")
        return weights
    require(config.hf_hub_id, f"timm publishes no weights for {name!r}: set --weights to a file or random")
    filename = str(config.hf_hub_filename or "model.safetensors")
    # CLIP's repositories store both encoders in one file, under open_clip's file name.
    if filename == "open_clip_pytorch_model.bin" or config.tag == "openai":
        filename = "open_clip_model.safetensors"
    return download_hub_file(config.hf_hub_id, filename, "--weights")


def _measure_num_features(backbone: nn.Module, name: str, image_size: int) -> int:
    """Run the backbone, because timm's attributes differ between families. This validates `image_size`."""
    try:
        with torch.no_grad():
            return backbone.eval()(torch.zeros(1, 3, image_size, image_size)).shape[1]
    except (RuntimeError, AssertionError) as error:
        raise PromeaError(f"{name!r} rejects image_size={image_size}: {get_first_line(error)}") from error
    finally:
        backbone.train()
