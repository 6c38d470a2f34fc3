"""CLIP's text encoder, run on a prefix tree of prompts.

Attention is causal, so prompts with a common prefix share its activations, and tokens after the end-of-text
token have no effect. All prompts are packed into one sequence in which a token attends to its ancestors.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from promea.runtime.device import DeviceContext, disable_autocast


class TokenTree:
    """The layout of a packed sequence. `paths[i]` holds the indices from the root to token i."""

    def __init__(self) -> None:
        self.paths: list[list[int]] = []

    def add_branch(self, length: int, parent: int | None = None) -> int:
        """Append a chain of `length` tokens below the token `parent`, and return the index of the last."""
        path = [] if parent is None else self.paths[parent]
        for _ in range(length):
            path = [*path, len(self.paths)]
            self.paths.append(path)
        return path[-1]

    def get_positions(self) -> Tensor:
        return torch.tensor([len(path) - 1 for path in self.paths])

    def build_attention_mask(self) -> Tensor:
        """Return 0 where the row's token may attend to the column's, and -inf elsewhere."""
        mask = torch.full((len(self.paths), len(self.paths)), -torch.inf)
        rows = [path[-1] for path in self.paths for _ in path]
        mask[rows, [index for path in self.paths for index in path]] = 0
        return mask


class TextEncoder:
    """Not an `nn.Module`, so that its frozen weights stay out of optimizers and checkpoints."""

    def __init__(self, model: Any, tokenizer: Any, hardware: DeviceContext) -> None:
        self.hardware, self.tokenizer = hardware, tokenizer
        self.start_id, self.end_id = tokenizer.sot_token_id, tokenizer.eot_token_id
        self.token_embedding = model.token_embedding.weight
        self.positional_embedding = model.positional_embedding.to(hardware.device)
        self.context_length = len(self.positional_embedding)
        self.transformer = model.transformer.to(hardware.device)
        self.final_norm = model.ln_final.to(hardware.device)
        self.projection = model.text_projection.to(hardware.device)
        # Cast once what autocast would cast in every step. Norms and the residual stream stay in float32.
        for weight in self.transformer.parameters():
            if weight.ndim == 2:
                weight.data = weight.data.to(hardware.dtype)

    def tokenize(self, text: str) -> list[int]:
        return [token for token in self.tokenizer.encode(text) if token not in (self.start_id, self.end_id)]

    def embed_tokens(self, tokens: Sequence[int]) -> Tensor:
        return self.token_embedding[list(tokens)].to(self.hardware.device)

    def __call__(self, tokens: Tensor, positions: Tensor, mask: Tensor, end_indices: Tensor) -> Tensor:
        """Return unnormalized embeddings of the prompts whose end-of-text tokens are at `end_indices`."""
        inputs, projection = tokens + self.positional_embedding[positions], self.projection
        with self.hardware.autocast():
            hidden = self.transformer(inputs[None], attn_mask=mask)[0]
        with disable_autocast(hidden):
            hidden = self.final_norm(hidden[end_indices].float())
            return projection(hidden) if isinstance(projection, nn.Module) else hidden @ projection

    def embed_phrases(self, prefix: str, suffixes: Sequence[str]) -> Tensor:
        """Like `encode_phrases`, with unit norm."""
        return functional.normalize(self.encode_phrases(prefix, suffixes), dim=1)

    @torch.no_grad()
    def encode_phrases(self, prefix: str, suffixes: Sequence[str]) -> Tensor:
        """Return unnormalized embeddings (len(suffixes), D) of `prefix` followed by each suffix."""
        tokens, tree, end_indices = [self.start_id, *self.tokenize(prefix)], TokenTree(), []
        prefix_end = tree.add_branch(len(tokens))
        for suffix in suffixes:
            branch = [*self.tokenize(suffix)[: self.context_length - prefix_end - 2], self.end_id]
            tokens += branch
            end_indices.append(tree.add_branch(len(branch), prefix_end))
        layout = tree.get_positions(), tree.build_attention_mask(), torch.tensor(end_indices)
        return self(self.embed_tokens(tokens), *(tensor.to(self.hardware.device) for tensor in layout))
