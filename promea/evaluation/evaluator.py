"""Score a model on the domains of a dataset."""

import copy
import dataclasses
from collections.abc import Sequence
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from torch import nn

from promea.config.settings import DEFAULT_TABLE_CONFIG, Alignment, RuntimeConfig, TableConfig
from promea.data.class_names import normalize_name, read_class_map, select_names
from promea.data.domain import Domain, require_known_classes
from promea.data.duplicates.identification import identify_images
from promea.data.duplicates.matching import compute_duplicate_mask
from promea.data.duplicates.signatures import ImageIdentities
from promea.data.layouts.detection import read_data
from promea.data.loading.pixel_formats import MIN_BIT_DEPTH
from promea.engine.metrics import compute_confusion, compute_scores
from promea.errors import format_names, require
from promea.evaluation.error_analysis import (
    PRODUCER,
    DomainPredictions,
    ImagePrediction,
    write_error_page,
    write_predictions,
)
from promea.evaluation.predictions import FileSet, Predictions, predict_file_sets
from promea.evaluation.results import DomainScores, Evaluation
from promea.evaluation.source_overlap import find_overlaps
from promea.models.classifier import Classifier, ModelConfig
from promea.models.serialization import load_model, load_source_identities
from promea.utils.outputs import check_output
from promea.utils.progress import log

_UNKNOWN_CLASS = -1


class _Selection(NamedTuple):
    """The images of one domain that are scored."""

    indices: np.ndarray
    files: FileSet
    bit_depth: int


def evaluate_modes(
    run: Path,
    data: str | Path,
    modes: Sequence[Alignment | None] | None,
    class_map: Path | None,
    runtime: RuntimeConfig,
    *,
    images_per_domain: int | None = None,
    use_cache: bool = True,
    backbone: nn.Module | None = None,
    table: TableConfig = DEFAULT_TABLE_CONFIG,
    shared_classes: bool = False,
    predictions_path: Path | None = None,
    errors_path: Path | None = None,
) -> dict[Alignment, Evaluation]:
    """Score a saved model in several alignment modes, decoding each image once.

    Args:
        modes: None stands for the model's default mode. `modes=None` is every mode, the default first.
        images_per_domain: the size of a sample that depends only on the images' content.
        use_cache: read and write decoded images in the disk cache.
        shared_classes: exclude the classes that the model lacks, instead of raising `PromeaError`.
        predictions_path: a CSV file for each image's prediction in the first mode.
        errors_path: an HTML file for the most confident of its errors.
    """
    output_paths = [path for path in (predictions_path, errors_path) if path]
    require(
        len({*map(Path.resolve, output_paths)}) == len(output_paths),
        "predictions and errors name the same file",
    )
    for path in output_paths:
        check_output(path, PRODUCER)
    domains = read_domains(data, class_map, table, images_per_domain)
    classifier, source_identities = load_model(run, backbone), load_source_identities(run)
    config = classifier.config
    if modes is None:
        modes = [None, *classifier.alignment_modes]
    require(len(modes) > 0, f"expected at least one alignment mode, but got {modes=}")
    resolved_modes = tuple(dict.fromkeys(map(classifier.resolve_alignment, modes)))
    if not shared_classes:
        advice = "Or score only the classes that the model knows with --shared-classes."
        require_known_classes(domains.values(), config.classes, advice)
    identities = {name: _identify_domain(domain) for name, domain in domains.items()}
    overlaps = find_overlaps(identities, config.source_names, source_identities)
    sources = [name for name, overlap in overlaps.items() if overlap.is_source] or list(config.source_names)

    labels = {name: _find_labels(domain, config.classes) for name, domain in domains.items()}
    source_images, selections = ImageIdentities.concatenate(source_identities), {}
    for name, domain in domains.items():
        is_scored = ~overlaps[name].is_excluded & (labels[name] != _UNKNOWN_CLASS)
        bit_depth = _select_bit_depth(config.bit_depth, source_images, identities[name], name in sources)
        selections[name] = _select_images(domain, identities[name], is_scored, images_per_domain, bit_depth)
        if count := overlaps[name].duplicate_count:
            kind = "source or labeled" if config.adaptation else "source"
            log.warning("%d images of %r are duplicates of %s images, and are not scored", count, name, kind)
    has_images = any(len(selection.indices) for selection in selections.values())
    require(has_images, f"{data} has no image of the model's classes that was not used for training")

    is_adapted = config.adaptation is not None
    results = {
        mode: Evaluation(sources[0], config.method, mode, other_sources=sources[1:], adapted=is_adapted)
        for mode in resolved_modes
    }
    domain_predictions = []
    for name, predicted in _predict_domains(classifier, resolved_modes, selections, runtime, use_cache):
        true_labels = labels[name][selections[name].indices][predicted.is_readable]
        if output_paths and len(true_labels):
            paths = compress(selections[name].files.paths, predicted.is_readable)
            names = (
                [config.classes[i] for i in x] for x in (true_labels, predicted.labels[resolved_modes[0]])
            )
            images = list(map(ImagePrediction, paths, *names, predicted.confidences.tolist()))
            domain_predictions.append(DomainPredictions(name, images, selections[name].bit_depth))
        scored_keys = {normalize_name(config.classes[label]) for label in np.unique(true_labels)}
        unscored_classes = [c for c in domains[name].classes if normalize_name(c) not in scored_keys]
        if not len(true_labels):
            log.warning("%r is not scored: it has no readable image that was not used for training", name)
        for mode, result in results.items():
            result.unreadable += predicted.errors
            if unscored_classes:
                result.unscored_classes[name] = unscored_classes
            if len(true_labels):
                result.domains[name] = DomainScores(
                    **vars(compute_scores(true_labels, predicted.labels[mode], config.classes)),
                    confusion=compute_confusion(true_labels, predicted.labels[mode], config.classes),
                    gate_aligned=None if mode == "off" else float(100 * predicted.below_threshold.mean()),
                    majority_baseline=float(100 * np.bincount(true_labels).max() / len(true_labels)),
                    excluded_duplicates=overlaps[name].duplicate_count,
                    excluded_unknown_classes=int((labels[name] == _UNKNOWN_CLASS).sum()),
                )
    if predictions_path:
        write_predictions(domain_predictions, predictions_path)
    if errors_path:
        write_error_page(domain_predictions, errors_path)
    return results


class TargetScorer:
    """Scores a model on the target domains during training. For plotting only, never for model selection."""

    def __init__(
        self,
        data: str | Path,
        class_map: Path | None,
        runtime: RuntimeConfig,
        *,
        images_per_domain: int | None = None,
        table: TableConfig = DEFAULT_TABLE_CONFIG,
    ) -> None:
        self.domains = read_domains(data, class_map, table, images_per_domain)
        self.runtime = runtime
        self.images_per_domain = images_per_domain
        self._selections: dict[ModelConfig, dict[str, _Selection]] = {}

    def __call__(self, classifier: Classifier) -> dict[str, float]:
        """Return each target's accuracy in the default mode, excluding duplicates of source images."""
        config, mode = classifier.config, classifier.config.alignment
        if config not in self._selections:
            self._selections[config] = self._select_targets(config)
        selections, accuracies = self._selections[config], {}
        for name, predicted in _predict_domains(classifier, (mode,), selections, self.runtime):
            if len(indices := selections[name].indices[predicted.is_readable]):
                labels = self.domains[name].get_class_indices(config.classes)[indices]
                accuracies[name] = compute_scores(labels, predicted.labels[mode], config.classes).accuracy
        return accuracies

    def _select_targets(self, config: ModelConfig) -> dict[str, _Selection]:
        chunks, targets = [ImageIdentities.from_digests(np.empty(0, np.uint64))], dict(self.domains)
        for name in select_names(self.domains, config.source_names):
            is_used = np.array([sample.split != "test" for sample in targets[name].samples])
            chunks.append(_identify_domain(targets.pop(name)).select(is_used))
        source_images, selections = ImageIdentities.concatenate(chunks), {}
        for name, domain in targets.items():
            images = _identify_domain(domain)
            is_scored = ~compute_duplicate_mask(images, source_images)
            bit_depth = _select_bit_depth(config.bit_depth, source_images, images, is_source=False)
            selections[name] = _select_images(domain, images, is_scored, self.images_per_domain, bit_depth)
        return selections


def read_domains(
    data: str | Path, class_map: Path | None, table: TableConfig, images_per_domain: int | None
) -> dict[str, Domain]:
    require(images_per_domain is None or images_per_domain >= 1, f"{images_per_domain=} must be at least 1")
    dataset = read_data(data, read_class_map(class_map) if class_map else None, table)
    return {domain.name: domain for domain in map(dataset.get_domain, dataset.domain_names)}


def sample_indices(digests: np.ndarray, count: int | None) -> np.ndarray:
    """Return the indices of the `count` smallest digests: a pseudorandom sample independent of file paths."""
    return np.argsort(digests, kind="stable")[:count]


def _identify_domain(domain: Domain) -> ImageIdentities:
    return identify_images([sample.path for sample in domain.samples])


def _find_labels(domain: Domain, classes: Sequence[str]) -> np.ndarray:
    labels = domain.get_class_indices([*classes, *domain.find_unknown_classes(classes)])
    return np.where(labels < len(classes), labels, _UNKNOWN_CLASS)


def _select_bit_depth(
    model_bit_depth: int, source_images: ImageIdentities, images: ImageIdentities, is_source: bool
) -> int:
    """A target may come from another camera, so its depth is inferred from its images if the source's was."""
    is_inferred = model_bit_depth == source_images.bit_depth
    has_wide_samples = images.bit_depth > MIN_BIT_DEPTH
    return images.bit_depth if is_inferred and has_wide_samples and not is_source else model_bit_depth


def _select_images(
    domain: Domain, images: ImageIdentities, is_scored: np.ndarray, count: int | None, bit_depth: int
) -> _Selection:
    indices = np.sort(np.flatnonzero(is_scored)[sample_indices(images.digests[is_scored], count)])
    paths = [domain.samples[index].path for index in indices.tolist()]
    return _Selection(indices, FileSet(paths, images.digests[indices]), bit_depth)


def _predict_domains(
    classifier: Classifier,
    modes: tuple[Alignment, ...],
    selections: dict[str, _Selection],
    runtime: RuntimeConfig,
    use_cache: bool = True,
) -> list[tuple[str, Predictions]]:
    """Return each domain's predictions, in the order of `selections`. One pass serves each bit depth."""
    predictions: dict[str, Predictions] = {}
    for bit_depth in {selection.bit_depth for selection in selections.values()}:
        names = [name for name, selection in selections.items() if selection.bit_depth == bit_depth]
        if bit_depth < classifier.config.bit_depth:
            log.warning(
                f"{format_names(names)} use {bit_depth} bits and are scaled by that range here; "
                f"predict scales by the source's {classifier.config.bit_depth} bits"
            )
        configured = copy.copy(classifier)
        configured.config = dataclasses.replace(classifier.config, bit_depth=bit_depth)
        file_sets = [selections[name].files for name in names]
        results = predict_file_sets(configured, modes, file_sets, runtime, use_cache)
        predictions.update(zip(names, results, strict=True))
    return [(name, predictions[name]) for name in selections]
