"""Several source domains: their splits, classes and duplicates."""

import shutil

import numpy as np
import pytest

from promea import PromeaError
from promea.config.settings import SourceConfig
from promea.data.source_domain import find_source


def list_split(files, domain):
    paths, is_training = np.array(files.paths), np.arange(len(files.paths)) < files.training_count
    return [paths[(files.domains == domain) & mask].tolist() for mask in (is_training, ~is_training)]


def test_each_source_keeps_its_split_in_any_order(shapes):
    files = find_source(shapes, SourceConfig(source=("sketch", "photo", "Photo")))
    assert (files.domain_names, files.name) == (("photo", "sketch"), "photo+sketch")
    assert files.fingerprint == find_source(shapes, SourceConfig(source=("photo", "sketch"))).fingerprint
    for index, name in enumerate(files.domain_names):
        assert list_split(files, index) == list_split(find_source(shapes, SourceConfig(source=name)), 0)
    assert all(f"/{files.classes[x]}/" in path for x, path in zip(files.labels, files.paths, strict=True))


def test_validation_excludes_training_images_of_another_source(writable_shapes):
    data = writable_shapes
    photo, sketch = (find_source(data, SourceConfig(source=name)) for name in ("photo", "sketch"))
    shutil.copyfile(photo.paths[0], sketch.paths[-1])
    files = find_source(data, SourceConfig(source=("photo", "sketch")))
    assert sketch.paths[-1] not in files.paths and len(files.paths) == len(photo.paths + sketch.paths) - 1


def test_differently_named_classes_require_a_class_map(writable_shapes, tmp_path):
    data = writable_shapes
    classes, sources = find_source(data, SourceConfig(source="photo")).classes, ("photo", "sketch")
    (data / "sketch" / classes[0]).rename(data / "sketch" / "synonym")
    with pytest.raises(PromeaError, match=r"different classes.*'synonym'"):
        find_source(data, SourceConfig(source=sources))
    (class_map := tmp_path / "map.csv").write_text(f"synonym,{classes[0]}\n")
    assert find_source(data, SourceConfig(source=sources, class_map=class_map)).classes == classes
    shutil.rmtree(data / "sketch" / "synonym")
    files = find_source(data, SourceConfig(source=sources))
    assert files.classes == classes and 0 not in files.labels[files.domains == 1]
