"""Save and load `model.safetensors` and its manifest `model.json`. Loading runs no code from either file."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from promea import __version__
from promea.data.duplicates.signatures import ImageIdentities
from promea.errors import PromeaError, format_names, get_first_line, require
from promea.formats import model as schema
from promea.formats.documents import read_document, write_document
from promea.models.aligner import Aligner, AlignerConfig
from promea.models.classifier import Classifier, ModelConfig
from promea.models.custom_backbone import CUSTOM_BACKBONE_NAME, create_custom_network
from promea.models.graph_serialization import deserialize_graph, serialize_graph
from promea.models.network import Network, create_network
from promea.models.reference import NameWeights, SourceReference
from promea.utils.progress import log
from promea.utils.storage import write_atomically

MANIFEST_FILE = "model.json"
WEIGHTS_FILE = "model.safetensors"
_REFERENCE_KEYS = ("features", "labels", "known_weights", "unknown_weights")
_CORRUPTION_ERRORS = (OSError, LookupError, TypeError, ValueError, AttributeError, RuntimeError, SyntaxError)


class SourceImageIdentities(NamedTuple):
    """A model's training and validation images, which `evaluate` excludes together with their duplicates."""

    training: ImageIdentities
    validation: ImageIdentities


def save_model(classifier: Classifier, identities: SourceImageIdentities, directory: Path) -> None:
    config, network = classifier.config, classifier.network
    tensors, storages = {}, set()
    for key, value in classifier.state_dict().items():
        # safetensors rejects tied weights. Copying the others too would raise a large model's peak memory.
        storage = value.untyped_storage().data_ptr()
        tensors[key] = value.to("cpu", copy=storage in storages).contiguous()
        storages.add(storage)
    for (digests_key, signatures_key), images in zip(schema.IDENTITY_TENSORS, identities, strict=True):
        tensors[digests_key] = torch.tensor(images.digests.view(np.int64))
        tensors[signatures_key] = torch.tensor(images.signatures)
    graph = serialize_graph(network.backbone, config.image_size)
    if graph is None and config.backbone == CUSTOM_BACKBONE_NAME:
        log.warning("The backbone's graph cannot be serialized, so loading the run requires backbone=module")
    weights = safetensors.torch.save(tensors, msgspec.to_builtins(schema.WeightsMetadata(graph)) or None)
    with write_atomically(directory / WEIGHTS_FILE) as temporary_path:
        temporary_path.write_bytes(weights)
    model = schema.ModelRecord(
        config.classes,
        config.backbone,
        config.image_size,
        config.method,
        config.source,
        config.alignment,
        config.bit_depth,
        config.sources,
    )
    aligner = None
    if classifier.aligner is not None:
        aligner_config = classifier.aligner.config
        # Converted, because the checksum of an integer would differ from that of the float that is read.
        values = (
            float(aligner_config.temperature),
            float(aligner_config.threshold),
            aligner_config.flatness_threshold,
        )
        aligner = schema.AlignerRecord(
            aligner_config.style_names, aligner_config.space, aligner_config.mixing, *values
        )
    manifest = schema.ModelManifest(
        promea=__version__,
        model=model,
        aligner=aligner,
        additions=schema.ExtraLayersRecord(network.normalized_stage, network.neck_width),
        reference=None if classifier.reference is None else classifier.reference.config,
        adaptation=config.adaptation,
        preprocessing=schema.PREPROCESSING[config.resize],
        weights_sha256=hashlib.sha256(weights).hexdigest(),
        manifest_sha256=None,
    )
    # The manifest is written last, so a directory that has it contains a complete model.
    manifest = msgspec.structs.replace(manifest, manifest_sha256=manifest.compute_checksum())
    write_document(manifest, directory / MANIFEST_FILE)


def load_model(directory: Path, backbone: nn.Module | None = None) -> Classifier:
    """Return the classifier in a run directory, on the CPU and in evaluation mode.

    `backbone` provides the architecture of a run that was trained with a custom module.
    """
    with _open_model(directory) as (manifest, file), torch.random.fork_rng(devices=[]):
        state_keys = set(file.keys()).difference(*schema.IDENTITY_TENSORS)
        state = {key: file.get_tensor(key) for key in state_keys}
        config, extra_layers = _build_model_config(manifest), manifest.additions
        graph = msgspec.convert(file.metadata() or {}, schema.WeightsMetadata).promea_layers
        if graph is not None and backbone is None:
            weight = state["network.neck.0.weight" if extra_layers.neck_width else "network.head.weight"]
            network = Network(
                deserialize_graph(graph), weight.shape[1], len(config.classes), torch.empty(3, 4)
            )
            network.normalized_stage = extra_layers.normalised_stage  # the graph contains the norm layer
        else:
            network = _create_network_from_class(config, backbone)
            if extra_layers.normalised_stage is not None:
                network.add_stage_norm(extra_layers.normalised_stage)
        if extra_layers.neck_width is not None:
            network.add_neck(extra_layers.neck_width)
        classifier = Classifier(config, network, _build_aligner(manifest.aligner, file))
        if manifest.reference is not None:
            features, labels, *names = (state[f"reference.{key}"].clone() for key in _REFERENCE_KEYS)
            classifier.reference = SourceReference(manifest.reference, features, labels, NameWeights(*names))
        if backbone is not None:
            _check_state_shapes(classifier.state_dict(), state)
        classifier.load_state_dict(state)
        return classifier.eval()


def load_model_config(directory: Path) -> ModelConfig:
    with _open_model(directory) as (manifest, _):
        return _build_model_config(manifest)


def read_weights_checksum(directory: Path) -> str:
    return read_document(schema.ModelManifest, directory / MANIFEST_FILE).weights_sha256


def load_aligner(directory: Path) -> Aligner | None:
    """Load the aligner without building the backbone."""
    with _open_model(directory) as (manifest, file):
        return _build_aligner(manifest.aligner, file)


def load_source_identities(directory: Path) -> SourceImageIdentities:
    with _open_model(directory) as (_, file):
        return SourceImageIdentities(*(_read_identities(file, *keys) for keys in schema.IDENTITY_TENSORS))


@contextmanager
def _open_model(directory: Path) -> Iterator[tuple[schema.ModelManifest, Any]]:
    """Verify both checksums, and yield the manifest and the open weights file. Errors name `directory`."""
    require(directory.is_dir(), f"the run directory {str(directory)!r} does not exist")
    if not (directory / MANIFEST_FILE).exists():
        raise PromeaError(
            f"{str(directory)!r} contains no finished model ({MANIFEST_FILE} is missing); "
            "if its training was stopped, run the same train command again"
        )
    manifest = read_document(schema.ModelManifest, directory / MANIFEST_FILE)
    try:
        if manifest.manifest_sha256 not in (None, manifest.compute_checksum()):
            raise ValueError(f"{MANIFEST_FILE} does not match its checksum, so it was edited or corrupted")
        with (directory / WEIGHTS_FILE).open("rb") as stream:
            if hashlib.file_digest(stream, "sha256").hexdigest() != manifest.weights_sha256:
                raise ValueError(f"{WEIGHTS_FILE} does not match the checksum in {MANIFEST_FILE}")
        with safe_open(directory / WEIGHTS_FILE, "pt") as file:
            yield manifest, file
    except (*_CORRUPTION_ERRORS, SafetensorError) as error:
        raise PromeaError(f"the model in {str(directory)!r} is corrupt: {get_first_line(error)}") from error
    except PromeaError as error:
        raise PromeaError(f"cannot load the model in {str(directory)!r}: {error}") from error


def _build_model_config(manifest: schema.ModelManifest) -> ModelConfig:
    resize = next(mode for mode, name in schema.PREPROCESSING.items() if name == manifest.preprocessing)
    return ModelConfig(
        **msgspec.structs.asdict(manifest.model), resize=resize, adaptation=manifest.adaptation
    )


def _build_aligner(record: schema.AlignerRecord | None, file: Any) -> Aligner | None:
    if record is None:
        return None
    values = record.temperature, record.threshold, record.evenness
    config = AlignerConfig(record.words, record.reading, record.mixing, *values)
    return Aligner(config, file.get_tensor("aligner.bank").clone())


def _read_identities(file: Any, digests_key: str, signatures_key: str) -> ImageIdentities:
    keys = file.keys()
    stored = file.get_tensor(digests_key) if digests_key in keys else torch.empty(0, dtype=torch.int64)
    digests = stored.numpy().astype(np.uint64)
    if signatures_key not in keys:
        return ImageIdentities.from_digests(digests)
    return ImageIdentities(digests, file.get_tensor(signatures_key).numpy().copy())


def _create_network_from_class(config: ModelConfig, backbone: nn.Module | None) -> Network:
    if config.backbone != CUSTOM_BACKBONE_NAME:
        require(backbone is None, f"its backbone is timm's {config.backbone!r}, so backbone must be None")
        # The tag only identifies the initial weights, and a later timm version may not list it.
        architecture = config.backbone.partition(".")[0]
        return create_network(architecture, len(config.classes), config.image_size, weights=None)
    if backbone is None:
        raise PromeaError(
            "it was trained with a custom module, whose code is not saved. "
            "Load it in Python, with a module of the same architecture: promea.load(run, backbone=module)"
        )
    return create_custom_network(backbone, len(config.classes), config.image_size)


def _check_state_shapes(actual: dict[str, Tensor], expected: dict[str, Tensor]) -> None:
    shapes = [{(key, tensor.shape) for key, tensor in state.items()} for state in (actual, expected)]
    keys = sorted({key.removeprefix("network.backbone.") for key, _ in shapes[0] ^ shapes[1]})
    require(not keys, f"backbone has another architecture; these tensors differ: {format_names(keys, 5)}")
