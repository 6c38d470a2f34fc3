"""Preserve pretrained features during fine-tuning: learning rates, block freezing and WiSE-FT."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from promea.config.recipes import Recipe
from promea.config.settings import TrainConfig
from promea.models.custom_backbone import CUSTOM_BACKBONE_NAME

MAX_GRAD_NORM = 1.0
# AdamW's rate: each block has a fraction of the next one's, and new layers a multiple of the last one's.
LAYER_DECAY = 0.8
NEW_LAYER_RATE_SCALE = 3.0
BATCH_NORM_BUFFERS = ("running_mean", "running_var")


class BackboneProperties(NamedTuple):
    is_pretrained: bool
    """A timm model with pretrained weights. A custom module may be untrained, which only its user knows."""
    is_clip: bool
    """CLIP's image encoder as published, not fine-tuned on ImageNet."""
    has_batch_norm: bool

    @property
    def needs_clipping(self) -> bool:
        """Without BatchNorm, unclipped steps at a ResNet's learning rate collapse pretrained features."""
        return self.is_pretrained and not self.has_batch_norm

    @property
    def rate_scale(self) -> float:
        """Multiplies AdamW's default learning rate."""
        return 0.25 if self.is_clip else 1.0 if self.is_pretrained else 10.0


def inspect_backbone(backbone: nn.Module, settings: TrainConfig) -> BackboneProperties:
    config = getattr(backbone, "pretrained_cfg", {})
    is_pretrained = settings.weights != "random" and settings.backbone != CUSTOM_BACKBONE_NAME
    is_clip = "_clip" in config.get("architecture", "") and "ft_" not in config.get("tag", "")
    has_batch_norm = any(name.endswith(BATCH_NORM_BUFFERS) for name, _ in backbone.named_buffers())
    return BackboneProperties(is_pretrained, is_pretrained and is_clip, has_batch_norm)


def resolve_learning_rate(backbone: BackboneProperties, settings: TrainConfig, recipe: Recipe) -> float:
    """Return the peak learning rate of the network. Only SGD's default rate is scaled here."""
    if settings.learning_rate is not None or recipe.optimizer == "adamw":
        return recipe.learning_rate
    return recipe.learning_rate * (0.25 if backbone.is_clip else 0.5 if backbone.needs_clipping else 1.0)


def list_blocks(backbone: Any) -> list[list[nn.Parameter]]:
    """Return a timm backbone's parameters by block, from the stem to the output."""
    from timm.models import group_parameters

    groups = group_parameters(backbone, backbone.group_matcher(), return_values=True)
    depths = {parameter: depth for depth, group in groups.items() for parameter in group}
    blocks: dict[int, list[nn.Parameter]] = {}
    depth = max(depths.values())
    # timm assigns unmatched parameters to the last group, even if they precede the first block.
    for parameter in reversed(list(backbone.parameters())):
        depth = min(depth, depths[parameter])
        blocks.setdefault(depth, []).append(parameter)
    return list(reversed(blocks.values()))


def freeze_blocks(backbone: nn.Module, fraction: float) -> None:
    """Freeze `fraction` of `list_blocks`, or with 1 all of any module."""
    blocks = [list(backbone.parameters())] if fraction == 1 else list_blocks(backbone)
    for block in blocks[: round(fraction * len(blocks))]:
        for parameter in block:
            parameter.requires_grad_(False)


def compute_rate_scales(module: nn.Module, backbone: nn.Module) -> dict[nn.Parameter, float]:
    """Return the layer-wise multiplier of AdamW's rate for the parameters of `module`."""
    scales = dict.fromkeys(module.parameters(), NEW_LAYER_RATE_SCALE)
    for depth, block in enumerate(reversed(list_blocks(backbone))):
        scales |= dict.fromkeys(block, LAYER_DECAY**depth)
    return scales


def freeze_lowest_blocks(backbone: Any, fraction: float) -> None:
    """Freeze `fraction` of a timm backbone's blocks, counting the stem as one. The last is never frozen."""
    from timm.models import group_parameters

    blocks = list(group_parameters(backbone, backbone.group_matcher(), return_values=True).values())
    for block in blocks[: min(round(fraction * len(blocks)), len(blocks) - 1)]:
        for parameter in block:
            parameter.requires_grad_(False)


def get_trainable_state(module: nn.Module, prefix: str = "") -> dict[str, Tensor]:
    """Return the trainable parameters and BatchNorm's running statistics, without copying them."""
    state = {name: param.detach() for name, param in module.named_parameters(prefix) if param.requires_grad}
    buffers = module.named_buffers(prefix)
    return state | {name: tensor for name, tensor in buffers if name.endswith(BATCH_NORM_BUFFERS)}


def interpolate_weights(network: nn.Module, initial_state: Mapping[str, Tensor], alpha: float) -> None:
    """Set each tensor that is in `initial_state` to `(1 - alpha) * current + alpha * initial`, in place."""
    for name, tensor in get_trainable_state(network).items():
        if name in initial_state:
            tensor.lerp_(initial_state[name].to(tensor.device), alpha)
