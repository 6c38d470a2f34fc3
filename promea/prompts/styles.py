"""The K style vectors of a run: amplitude coordinates, or text embeddings with `reading="feature"`."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn import functional

from promea.data.class_names import normalize_name
from promea.errors import PromeaError, format_names, get_first_line, require
from promea.formats.documents import parse_document
from promea.formats.styles import METADATA_KEY, StylesMetadata
from promea.models.aligner import AlignmentSpace
from promea.prompts.context import PromptContext, PromptEmbeddings
from promea.utils.outputs import write_output
from promea.utils.progress import create_progress_bar

PRODUCER = "promea styles"
COORDINATE_NORM = 2.5


class StyleVectors(NamedTuple):
    shared: Tensor
    """(K, D), from the domain prompts."""
    per_image: Tensor
    """(N, K, D), from the class prompts of each image's class."""


class Styles(nn.Module):
    """Constant style vectors, which need no CLIP. The buffer names are keys of checkpoints."""

    def __init__(self, names: Sequence[str], style_codes: Tensor, class_codes: Tensor) -> None:
        super().__init__()
        self.names = tuple(names)
        self.style_codes = nn.Buffer(style_codes.clone())
        self.class_codes = nn.Buffer(class_codes.clone())

    def get_vectors(self, labels: Tensor) -> StyleVectors:
        return StyleVectors(self.style_codes, self.class_codes[labels])

    def save(
        self, path: Path, classes: Sequence[str], space: AlignmentSpace, producer: str = PRODUCER
    ) -> None:
        """Write a styles file. `load_styles` reads it."""
        metadata = StylesMetadata(reading=space, words=self.names, classes=tuple(classes)).to_dict()
        tensors = {"style_codes": self.style_codes.cpu(), "class_codes": self.class_codes.cpu()}
        with write_output(path, producer) as temporary_path:
            temporary_path.write_bytes(safetensors.torch.save(tensors, {METADATA_KEY: json.dumps(metadata)}))


class LearnedStyles(Styles):
    """Styles with trainable prompts. `get_vectors` returns each vector as of its prompt's last encoding."""

    directions: Tensor | None
    """The Jacobian of `estimate_jacobian`, or None in the feature space."""

    def __init__(self, names: Sequence[str], context: PromptContext, jacobian: Tensor | None) -> None:
        classes = torch.arange(len(context.class_tokens), device=context.shared.device)
        class_codes = []
        with torch.no_grad(), create_progress_bar("Encoding prompts", len(classes), "classes") as bar:
            for chunk in classes.split(context.classes_per_pass):
                embeddings = context(chunk)
                class_codes.append(project_to_amplitude(embeddings.classes, jacobian))
                bar.update(len(chunk))
        super().__init__(names, project_to_amplitude(embeddings.styles, jacobian), torch.cat(class_codes))
        self.context = context
        self.register_buffer("directions", jacobian)

    def encode_prompts(self, labels: Tensor) -> tuple[StyleVectors, PromptEmbeddings]:
        """Return differentiable vectors from the fewest prompts that cover `labels`. Update the buffers."""
        encodes_all_classes = len(self.class_codes) <= len(labels)
        classes = torch.arange(len(self.class_codes), device=labels.device) if encodes_all_classes else labels
        embeddings = self.context(classes)
        shared = project_to_amplitude(embeddings.styles, self.directions)
        per_class = project_to_amplitude(embeddings.classes, self.directions)
        with torch.no_grad():
            self.style_codes.copy_(shared)
            # A repeated class is always written from its first index, so the order of writes has no effect.
            first_indices = (classes[:, None] == classes).int().argmax(1)
            self.class_codes.index_copy_(0, classes, per_class[first_indices])
        return StyleVectors(shared, per_class[labels] if encodes_all_classes else per_class), embeddings


@torch.no_grad()
def create_random_styles(context: PromptContext, jacobian: Tensor | None, seed: int) -> Styles:
    """An ablation: replace the prompt embeddings with constant random vectors of the same scale."""
    embeddings = context(torch.zeros(1, dtype=torch.long, device=context.shared.device)).styles
    generator, codes = torch.Generator().manual_seed(seed), []
    for _ in range(1 + len(context.class_tokens)):
        noise = torch.randn(embeddings.shape, generator=generator).to(embeddings.device)
        codes.append(project_to_amplitude(embeddings.std() * noise, jacobian))
    return Styles([f"random {i + 1}" for i in range(len(embeddings))], codes[0], torch.stack(codes[1:]))


def project_to_amplitude(embeddings: Tensor, jacobian: Tensor | None) -> Tensor:
    """Return 2.5 normalize(J (z - mean z)) over the K styles in (..., K, D), or `embeddings` without J.

    Centering within a class prevents the amplitude from leaking the label.
    """
    if jacobian is None:
        return embeddings
    normalized = functional.normalize(embeddings, dim=-1)
    # Not a matmul, which autocast would run in reduced precision.
    coordinates = ((normalized - normalized.mean(-2, keepdim=True))[..., None, :] * jacobian).sum(-1)
    return COORDINATE_NORM * functional.normalize(coordinates, dim=-1)


def load_styles(path: Path, classes: Sequence[str], space: AlignmentSpace) -> Styles:
    """Read a styles file, and select the rows of `classes` by their normalized names."""
    label = f"the styles file {str(path)!r}"
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = parse_document(StylesMetadata, json.loads(file.metadata()[METADATA_KEY]), path)
            style_codes, class_codes = file.get_tensor("style_codes"), file.get_tensor("class_codes")
    except (OSError, safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise PromeaError(f"cannot read {label} from `promea styles`: {get_first_line(error)}") from error
    require(metadata.reading == space, f"{label} has reading={metadata.reading!r}, expected {space!r}")
    rows = {normalize_name(name): row for row, name in enumerate(metadata.classes)}
    missing = [name for name in classes if normalize_name(name) not in rows]
    require(not missing, f"{label} lacks the classes {format_names(missing)}: prepare it from this dataset")
    return Styles(metadata.words, style_codes, class_codes[[rows[normalize_name(name)] for name in classes]])
