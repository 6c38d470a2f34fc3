"""Learnable prompts: `[shared context] [domain context] [style name]`, optionally followed by `[class]`."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from promea.errors import require
from promea.prompts.name_tokens import tokenize_names
from promea.prompts.text_encoder import TextEncoder, TokenTree

# All class names are padded to the longest, so one very long name would slow down every prompt.
PREFERRED_CLASS_LENGTH = 16
# Attention is quadratic in the length of the packed sequence, so many classes take several passes.
MAX_CLASS_TOKENS_PER_PASS = 768


class PromptEmbeddings(NamedTuple):
    source: Tensor
    """(D,)"""
    styles: Tensor
    """(K, D)"""
    classes: Tensor
    """(requested classes, K, D)"""


class PromptContext(nn.Module):
    """The trainable contexts of the K style prompts. The source prompt keeps the initial context."""

    def __init__(
        self,
        encoder: TextEncoder,
        source_style: str,
        style_names: Sequence[str],
        class_names: Sequence[str],
        shared_context: str,
        domain_context: str,
    ) -> None:
        super().__init__()
        self.text_encoder, self.style_count = encoder, len(style_names)
        shared_ids, domain_ids = encoder.tokenize(shared_context), encoder.tokenize(domain_context)
        style_ids = [encoder.tokenize(name) for name in style_names]
        self.style_lengths = [len(ids) for ids in style_ids]
        max_length = encoder.context_length - 2 - len(shared_ids + domain_ids) - max(self.style_lengths)
        max_length = max(max_length, PREFERRED_CLASS_LENGTH)  # an overlong style is rejected below
        class_ids = tokenize_names(class_names, encoder.tokenize, max_length, PREFERRED_CLASS_LENGTH)
        # A class's branch includes the end-of-text token, which also pads it.
        class_lengths = [len(ids) + 1 for ids in class_ids]
        self.branch_length = max(class_lengths)
        padded_ids = [ids + [encoder.end_id] * (self.branch_length - len(ids)) for ids in class_ids]
        vocabulary, class_tokens = torch.tensor(padded_ids).unique(return_inverse=True)
        tokens_per_class = self.style_count * self.branch_length
        self.classes_per_pass = min(len(class_ids), max(1, MAX_CLASS_TOKENS_PER_PASS // tokens_per_class))

        self.shared = nn.Parameter(encoder.embed_tokens(shared_ids))
        self.specific = nn.Parameter(encoder.embed_tokens(domain_ids).repeat(self.style_count, 1, 1))
        tree, domain_ends = self._build_token_tree()
        length, limit = max(map(len, tree.paths)), encoder.context_length
        require(length <= limit, f"a prompt has {length} tokens, over CLIP's {limit} tokens: shorten styles")

        source_embedding = encoder.encode_phrases(f"{shared_context} {domain_context}", [source_style])[0]
        style_tokens = encoder.embed_tokens([token for ids in style_ids for token in ids])
        self.source_embedding = nn.Buffer(source_embedding, persistent=False)
        self.start_token = nn.Buffer(encoder.embed_tokens([encoder.start_id]), persistent=False)
        self.end_token = nn.Buffer(encoder.embed_tokens([encoder.end_id]), persistent=False)
        self.style_tokens = nn.Buffer(style_tokens, persistent=False)
        self.class_vocabulary = nn.Buffer(encoder.embed_tokens(vocabulary.tolist()), persistent=False)
        self.class_tokens = nn.Buffer(class_tokens, persistent=False)
        self.class_lengths = nn.Buffer(torch.tensor(class_lengths), persistent=False)
        self.positions = nn.Buffer(tree.get_positions(), persistent=False)
        self.mask = nn.Buffer(tree.build_attention_mask(), persistent=False)
        self.domain_ends = nn.Buffer(torch.tensor(domain_ends), persistent=False)
        self.to(encoder.hardware.device)

    def forward(self, classes: Tensor) -> PromptEmbeddings:
        """Encode the domain prompts, and the class prompts of the class indices `classes`."""
        segments = [self.start_token, self.shared]
        for context, style in zip(self.specific, self.style_tokens.split(self.style_lengths), strict=True):
            segments += [context, style, self.end_token]
        domain_tokens, style_count = torch.cat(segments), self.style_count
        passes = [self._encode_pass(domain_tokens, chunk) for chunk in classes.split(self.classes_per_pass)]
        per_class = torch.cat([output[style_count:] for output in passes]).unflatten(0, (-1, style_count))
        return PromptEmbeddings(self.source_embedding, passes[0][:style_count], per_class)

    def _encode_pass(self, domain_tokens: Tensor, classes: Tensor) -> Tensor:
        branches = classes[:, None].expand(-1, self.style_count).flatten()
        tokens = torch.cat([domain_tokens, self.class_vocabulary[self.class_tokens[branches].flatten()]])
        length = len(tokens)
        start_indices = torch.arange(len(domain_tokens), length, self.branch_length, device=tokens.device)
        end_indices = torch.cat([self.domain_ends, start_indices + self.class_lengths[branches] - 1])
        return self.text_encoder(tokens, self.positions[:length], self.mask[:length, :length], end_indices)

    def _build_token_tree(self) -> tuple[TokenTree, list[int]]:
        """Return the layout of one pass, and the indices of the domain prompts' end-of-text tokens."""
        tree, style_ends, domain_ends = TokenTree(), [], []
        shared_end = tree.add_branch(1 + len(self.shared))
        for length in self.style_lengths:
            style_ends.append(tree.add_branch(self.specific.shape[1] + length, shared_end))
            domain_ends.append(tree.add_branch(1, style_ends[-1]))
        for style_end in style_ends * self.classes_per_pass:
            tree.add_branch(self.branch_length, style_end)
        return tree, domain_ends


def compute_diversity_loss(embeddings: PromptEmbeddings, temperature: float) -> Tensor:
    """Return -mean_k KL(softmax(z_k / T) || softmax(z_source / T)), where z_source is constant."""
    styles = functional.log_softmax(embeddings.styles / temperature, dim=-1)
    source = functional.log_softmax(embeddings.source / temperature, dim=-1)
    return -(styles.exp() * (styles - source)).sum(-1).mean()
