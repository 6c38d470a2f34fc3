"""Calibrate a saved model on the data that it was trained on."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from torch import nn

from promea.config.settings import RuntimeConfig, SourceConfig
from promea.data.duplicates.digests import match_digests
from promea.data.source_domain import RecordedSource, find_source, open_source
from promea.data.train_validation_split import SplitIndices
from promea.engine.calibration import calibrate_classifier
from promea.engine.run_directory import RunDirectory
from promea.errors import format_names, require
from promea.models.reference import NameWeights
from promea.models.serialization import load_model, load_source_identities, save_model
from promea.runtime.device import create_device_context


def calibrate_model(
    run: Path,
    data: Path,
    output_directory: Path,
    settings: SourceConfig,
    runtime: RuntimeConfig,
    backbone: nn.Module | None,
) -> None:
    classifier, seen = load_model(run, backbone), load_source_identities(run)
    config, reference, record = classifier.config, classifier.reference, RunDirectory(run).read_record()
    if record:
        settings = replace(settings, split_seed=record.settings.split_seed)
    files = find_source(data, settings, RecordedSource.from_record(record) if record else None)
    require(
        tuple(files.classes) == config.classes,
        f"the data has the classes {format_names(files.classes)}; expected {format_names(config.classes)}",
    )
    # Another domain's labels would make this an adapted model that is not marked as one.
    is_training = match_digests(files.digests, seen.training.digests)
    require(
        bool(is_training.any()) or files.name == config.source,
        f"{files.name!r} has none of the model's training images; expected the source {config.source!r}",
    )
    hardware = create_device_context(runtime)
    with RunDirectory(output_directory).acquire_for_new_model():
        files = replace(files, bit_depth=config.bit_depth)
        source = open_source(
            files, config.image_size, settings.skip_bad_files, runtime, hardware, resize=config.resize
        )
        held_out = np.setdiff1d(source.split.validation, np.flatnonzero(is_training))
        require(len(held_out) > 0, f"the model was trained on every validation image of {files.name!r}")
        source = replace(source, split=SplitIndices(source.split.train, held_out))
        names = NameWeights(reference.known_weights, reference.unknown_weights) if reference else None
        calibrate_classifier(classifier, source, hardware, names)
        save_model(classifier, seen, output_directory)
