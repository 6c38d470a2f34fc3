"""Recognize timm's plain vision transformers, and skip the work that their class token does not need."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from promea.ops.backbone.linear import GELU_COEFFICIENTS

# Types are compared by name, so that a custom backbone does not import timm.
_BLOCK_LAYERS = {
    "": "Block",
    "attn": "Attention",
    "mlp": "Mlp",
    **dict.fromkeys(["norm1", "norm2"], "LayerNorm"),
    **dict.fromkeys(["ls1", "ls2"], "LayerScale"),
    **dict.fromkeys(["attn.qkv", "attn.proj", "mlp.fc1", "mlp.fc2"], "Linear"),
}


def is_plain_transformer(backbone: Any) -> bool:
    """Whether `backbone` is a timm `VisionTransformer` whose blocks have no optional layer or dropout."""
    name = type(backbone).__module__, type(backbone).__name__
    return name == ("timm.models.vision_transformer", "VisionTransformer") and all(
        map(_is_plain_block, backbone.blocks)
    )


def reads_only_class_token(backbone: Any) -> bool:
    return is_plain_transformer(backbone) and backbone.global_pool == "token" and backbone.attn_pool is None


def embed_tokens(transformer: Any, inputs: Tensor) -> Tensor:
    """Return the input (N, T, D) of the first block."""
    tokens = transformer._pos_embed(transformer.patch_embed(inputs))
    return transformer.norm_pre(transformer.patch_drop(tokens))


def run_blocks(transformer: Any, tokens: Tensor, start: int, class_token_only: bool) -> Tensor:
    """Return the features (N, D) for `tokens` (N, T, D), the input of block `start`."""
    *blocks, last = transformer.blocks[start:]
    for block in blocks:
        tokens = block(tokens)
    tokens = _compute_class_token(last, tokens) if class_token_only else last(tokens)
    return transformer.forward_head(transformer.norm(tokens)).float()


def _compute_class_token(block: Any, tokens: Tensor) -> Tensor:
    attention, normalized, token = block.attn, block.norm1(tokens), tokens[:, :1]
    sizes = [attention.attn_dim, 2 * attention.attn_dim]
    biases = (None, None) if attention.qkv.bias is None else attention.qkv.bias.split(sizes)
    query, keys_values = map(
        functional.linear, (normalized[:, :1], normalized), attention.qkv.weight.split(sizes), biases
    )
    heads = (
        x.unflatten(2, (attention.num_heads, -1)).transpose(1, 2) for x in (query, *keys_values.chunk(2, 2))
    )
    attended = functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
    token = token + block.ls1(attention.proj(attended))
    return token + block.ls2(block.mlp(block.norm2(token)))


def _is_plain_block(block: Any) -> bool:
    layers = {
        name: type(layer).__name__
        for name, layer in block.named_modules()
        if not (
            type(layer) is nn.Identity or (type(layer) is nn.Dropout and layer.p == 0) or name == "mlp.act"
        )
    }
    return (
        layers.items() <= _BLOCK_LAYERS.items()
        and layers.keys() >= _BLOCK_LAYERS.keys() - {"ls1", "ls2"}
        and type(block.mlp.act).__name__ in GELU_COEFFICIENTS
        and getattr(block.mlp.act, "approximate", "none") == "none"
        and block.norm1.weight is not None
    )
