"""Replace a frozen backbone's transformer blocks, linear layers and convolutions by their int16 forms."""

from typing import Any

import torch
from torch import Tensor, nn

from promea.models.tracing import has_forward_hooks
from promea.models.transformer_blocks import is_plain_transformer, reads_only_class_token
from promea.ops.backbone.linear import (
    MIN_FEATURES,
    PackedConvolution,
    PackedLinear,
    compute_attention,
    supports_convolution,
)


class FusedBlock(nn.Module):
    """A timm `Block` in six kernel calls. It returns the first `query_count` tokens, or all for None."""

    def __init__(self, block: Any, kernel_dtype: torch.dtype, query_count: int | None) -> None:
        super().__init__()
        self.head_count, self.kernel_dtype, self.query_count = block.attn.num_heads, kernel_dtype, query_count
        weight, bias = _fold_norm(block.norm1, block.attn.qkv)
        width = len(weight) // 3
        self.query = PackedLinear(weight[:width], bias[:width], kernel_dtype, block.norm1.eps)
        self.key_value = PackedLinear(weight[width:], bias[width:], kernel_dtype, block.norm1.eps)
        self.projection = PackedLinear(*_fold_scale(block.attn.proj, block.ls1), kernel_dtype)
        activation = type(block.mlp.act).__name__
        self.fc1 = PackedLinear(
            *_fold_norm(block.norm2, block.mlp.fc1), kernel_dtype, block.norm2.eps, activation
        )
        self.fc2 = PackedLinear(*_fold_scale(block.mlp.fc2, block.ls2), kernel_dtype)

    def forward(self, tokens: Tensor) -> Tensor:
        keys_values, tokens = self.key_value(tokens), tokens[:, : self.query_count]
        attended = compute_attention(self.query(tokens), keys_values, self.head_count, self.kernel_dtype)
        tokens = self.projection(attended, residual=tokens)
        return self.fc2(self.fc1(tokens), residual=tokens)


def fuse_transformer_blocks(backbone: Any, kernel_dtype: torch.dtype) -> bool:
    """If `backbone` is a plain transformer without hooks, fuse its blocks in place and return True."""
    if not is_plain_transformer(backbone) or has_forward_hooks(backbone):
        return False
    reads_class_token = reads_only_class_token(backbone)
    for index in range(len(backbone.blocks)):
        query_count = 1 if reads_class_token and index == len(backbone.blocks) - 1 else None
        with torch.autocast("cpu", enabled=False):
            backbone.blocks[index] = FusedBlock(backbone.blocks[index], kernel_dtype, query_count)
    return True


def pack_remaining_layers(backbone: nn.Module) -> None:
    """Replace `forward` of each supported float32 layer. Its weight stays, for a parent that reads it."""
    for layer in backbone.modules():
        if type(layer) is nn.Linear and min(layer.weight.shape) >= MIN_FEATURES:
            vars(layer).setdefault("forward", PackedLinear(layer.weight, layer.bias, torch.float32))
        elif type(layer) is nn.Conv2d and supports_convolution(layer):
            vars(layer).setdefault("forward", PackedConvolution(layer))


def _fold_norm(norm: nn.LayerNorm, layer: nn.Linear) -> tuple[Tensor, Tensor]:
    shift = torch.zeros_like(norm.weight) if norm.bias is None else norm.bias
    return layer.weight * norm.weight, nn.functional.linear(shift, layer.weight, layer.bias)


def _fold_scale(layer: nn.Linear, layer_scale: nn.Module) -> tuple[Tensor, Tensor | None]:
    if (gamma := getattr(layer_scale, "gamma", None)) is None:
        return layer.weight, layer.bias
    return layer.weight * gamma[:, None], None if layer.bias is None else layer.bias * gamma
