"""A saved model: the manifest `model.json`, and the metadata and extra tensors of `model.safetensors`."""

from typing import Annotated, Any, Final, Literal, NamedTuple

import msgspec

from promea.config.recipes import ResizeMode
from promea.config.settings import Alignment
from promea.formats.documents import Document, Schema
from promea.utils.storage import hash_json

Preprocessing = Literal["stretch-antialiased-linear", "pad-antialiased-linear"]
PREPROCESSING: Final[dict[ResizeMode, Preprocessing]] = {
    "stretch": "stretch-antialiased-linear",
    "pad": "pad-antialiased-linear",
}
IDENTITY_TENSORS = ("trained_on", "trained_on_signatures"), ("validated_on", "validated_on_signatures")
"""The keys of the digests and signatures of the training and validation images. Absent means unknown."""

# torch.fx writes names into Python source, so they are restricted to these characters.
NAME_PATTERN = r"(?a)\A[A-Za-z0-9]\w*(\.[A-Za-z0-9]\w*)*\Z"
Name = Annotated[str, msgspec.Meta(pattern=NAME_PATTERN)]


class ModelRecord(Schema, frozen=True, omit_defaults=True):
    classes: tuple[str, ...]
    backbone: str
    image_size: int
    method: str
    source: str
    alignment: Alignment
    bit_depth: int
    sources: tuple[str, ...] = ()
    """The domains of `source`, if it has several."""


class AlignerRecord(Schema, frozen=True):
    words: tuple[str, ...]
    reading: Literal["image", "feature"]
    mixing: Literal["softmax", "cosine"]
    temperature: float
    threshold: float
    evenness: float | None
    """`AlignerConfig.flatness_threshold`."""


class ExtraLayersRecord(Schema, frozen=True):
    """The arguments of `Network.add_stage_norm` and `Network.add_neck`, if the method called them."""

    normalised_stage: int | None
    neck_width: int | None


class ReferenceRecord(Schema, frozen=True, kw_only=True):
    """The values of a `SourceReference`. Accuracies are in percent."""

    class_frequencies: tuple[float, ...]
    """Of the training images."""
    held_out_images: int
    held_out_accuracy: float | None
    restyled_accuracy: float | None
    """An adapted model has None here, and its labeled images in the place of the held-out ones."""
    temperature: float = 1.0
    temperature_exponent: float = 0.0
    ood_offset: float = 0.0
    ood_scale: float = 1.0


class AdaptationRecord(Schema, frozen=True):
    """Marks a model that has seen images of a target domain. Accuracies are in percent."""

    parent: str
    """The name of the parent's directory."""
    parent_sha256: str
    """The parent's `weights_sha256`."""
    images: int
    labels: int
    corrections: tuple[str, ...]
    accuracy_before: float | None
    accuracy: float | None
    """Balanced, and cross-validated on the labels."""


class ModelManifest(Document, frozen=True, omit_defaults=True):
    KIND = "model"
    FORMAT = 4

    promea: str
    model: ModelRecord
    aligner: AlignerRecord | None
    additions: ExtraLayersRecord
    preprocessing: Preprocessing
    weights_sha256: str
    manifest_sha256: str | None
    """The result of `compute_checksum`; None in a manifest that was written without one."""
    reference: ReferenceRecord | None = None
    adaptation: AdaptationRecord | None = None

    def compute_checksum(self) -> str:
        """Hash the other values, so that whitespace and line endings have no effect."""
        return hash_json({key: value for key, value in self.to_dict().items() if key != "manifest_sha256"})


class WeightsMetadata(Schema, frozen=True, omit_defaults=True):
    promea_layers: str | None = None
    """A `GraphRecord` as JSON. It is stored with the weights, so that their checksum covers it."""


class BlockSpan(NamedTuple):
    """The block at `path` makes the calls with indices in `range(start, stop)`. Stored as an array."""

    path: Name
    start: int
    stop: int
    inputs: tuple[int, ...]
    output: int


class GraphRecord(Schema, frozen=True):
    """A backbone's graph. In an argument, `{"result": i}` is the result of call i, or the input if i is 0."""

    layers: dict[Name, tuple[str, dict[Name, Any]]]
    """By module path: the class name and the constructor's arguments."""
    calls: list[tuple[str, str, list[Any], dict[Name, Any]]]
    """The opcode, target, positional arguments and keyword arguments of calls 1 to n."""
    output: dict[Literal["result"], int]
    blocks: list[BlockSpan] | None = None
    """If absent, blocks are inferred from the module paths."""
