"""CLIP embeddings of short phrases, cached on disk so that a second run does not load the text encoder."""

import base64
from collections.abc import Sequence
from itertools import batched

import torch
from torch import Tensor
from torch.nn import functional

from promea.prompts.clip import Clip
from promea.prompts.name_tokens import tokenize_names
from promea.utils.progress import create_progress_bar
from promea.utils.storage import compute_cached

CACHE_VERSION = 1  # increment when the same phrases would get different embeddings
PHOTO_PREFIX = "a photo of a"
# Of the seven templates that OpenAI selected on ImageNet, those that end in the name.
TEMPLATES = (
    "itap of a",
    "a bad photo of the",
    "a origami",
    "a photo of the large",
    "art of the",
    "a photo of the small",
)
PHRASES_PER_PASS = 96  # attention is quadratic in the length of the packed sequence
MAX_PHRASE_COUNT = 4000  # with many classes, each is averaged over fewer styles


def list_imagenet_names() -> list[str]:
    from timm.data import ImageNetInfo

    return [synonyms.partition(",")[0] for synonyms in ImageNetInfo().label_descriptions()]


def embed_names(clip: Clip, names: Sequence[str], prefix: str = PHOTO_PREFIX) -> Tensor:
    """Return unit-norm CPU embeddings (len(names), D) of `prefix` followed by each name."""

    def compute_base64_embeddings() -> str:
        encoder, embeddings = clip.text_encoder, []
        # Reports the names that `embed_phrases` truncates.
        tokenize_names(names, encoder.tokenize, encoder.context_length - 3 - len(encoder.tokenize(prefix)))
        with create_progress_bar("Encoding names", len(names), "names") as bar:
            for chunk in batched(names, PHRASES_PER_PASS):
                embeddings.append(encoder.embed_phrases(prefix, chunk).cpu())
                bar.update(len(chunk))
        return base64.b64encode(torch.cat(embeddings).numpy().tobytes()).decode()

    key = [CACHE_VERSION, prefix, list(names), clip.cache_key]
    buffer = bytearray(base64.b64decode(compute_cached("phrases", key, compute_base64_embeddings)))
    return torch.frombuffer(buffer, dtype=torch.float32).view(len(names), -1)


def embed_names_in_styles(clip: Clip, names: Sequence[str], prefix: str, styles: Sequence[str]) -> Tensor:
    """Average each name's embedding over `prefix` and prefixes such as "a statue of a", on CLIP's device."""
    prefixes = [prefix, *(f"{'an' if style[0] in 'aeiou' else 'a'} {style} of a" for style in styles)]
    return _average_embeddings(clip, names, prefixes).to(clip.hardware.device)


def embed_names_in_templates(clip: Clip, names: Sequence[str], prefix: str | None) -> Tensor:
    """Average each name's CPU embedding over `TEMPLATES`, unless `prefix` replaces them."""
    return _average_embeddings(clip, names, [prefix] if prefix else TEMPLATES)


def _average_embeddings(clip: Clip, names: Sequence[str], prefixes: Sequence[str]) -> Tensor:
    prefix_count = max(1, MAX_PHRASE_COUNT // len(names))
    embeddings = [embed_names(clip, names, text) for text in prefixes[:prefix_count]]
    return functional.normalize(torch.stack(embeddings).sum(0), dim=1)
