"""torch and Hugging Face datasets as the `data` argument."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import promea
from promea.data.adapters.datasets import materialize_dataset
from promea.data.layouts.detection import read_data
from promea.data.loading.image_decoding import load_resized_image
from promea.errors import PromeaError
from promea.utils.storage import get_cache_dir
from tests.support import TINY_SETTINGS, read_weights

ERM_SETTINGS = TINY_SETTINGS | {"method": "erm", "steps": 2}
IMAGE = np.zeros((8, 8, 3), np.uint8)


def read_samples(data, classes=None, source=None):
    """Return the (content, label, split) of each image, by domain."""
    with materialize_dataset(data, classes, 32, [source] if source else [], "data") as path:
        layout = read_data(path)
        return {
            name: [(Path(path).read_bytes(), *rest) for path, *rest in layout.get_domain(name).samples]
            for name in layout.domain_names
        }


def read_labels(data, classes=None):
    (rows,) = read_samples(data, classes).values()
    return [label for _, label, _ in rows]


class StreamingDataset(IterableDataset):
    classes = ("zebra", "ant")

    def __iter__(self):
        return ((IMAGE + index, index % 2) for index in range(3))


def test_path_image_folder_and_tensors_train_the_same_model(shapes, tmp_path):
    image_folder = ImageFolder(shapes / "photo")
    tensors = ImageFolder(shapes / "photo", v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]))
    variants = {
        "path": (shapes, None),
        "folder": (image_folder, None),
        "floats": (list(tensors), image_folder.classes),
    }
    states = [
        promea.train(data, tmp_path / name, classes=classes, **ERM_SETTINGS).state_dict()
        for name, (data, classes) in variants.items()
    ]
    assert read_weights(tmp_path / "path") == read_weights(tmp_path / "folder")
    # The reference is in the order of the files' digests, and the tensors are stored as other files.
    features = [state.pop("classifier.reference.features").sort(0).values for state in states]
    torch.testing.assert_close(features[2], features[0], atol=0.01, rtol=0.02)
    torch.testing.assert_close(states[2], states[0], atol=0, rtol=0)
    assert not list(get_cache_dir("datasets").iterdir())


def test_resume_accepts_equal_content_and_rejects_changed_content(tmp_path):
    images = torch.randint(
        256, (12, 3, 16, 16), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)
    )
    data = TensorDataset(images, torch.arange(12) % 2)
    for _ in range(2):
        assert promea.train(data, tmp_path, classes=["b", "a"], **ERM_SETTINGS).classes == ("a", "b")
    assert promea.evaluate(tmp_path, data, classes=["b", "a"]).domains["data"].images == 2
    images[3, 0, 0, 0] ^= 1
    with pytest.raises(PromeaError, match="have changed"):
        promea.train(data, tmp_path, classes=["b", "a"], **ERM_SETTINGS)


def test_evaluating_datasets_equals_evaluating_their_directories(tiny_run, shapes):
    domains = {path.name: ImageFolder(path) for path in shapes.iterdir()}
    expected = promea.evaluate(tiny_run, shapes)
    assert promea.evaluate(tiny_run, domains) == expected
    sketches = promea.evaluate(tiny_run, list(domains["sketch"]), classes=domains["sketch"].classes)
    assert sketches.target_mean == expected.domains["sketch"].accuracy


def test_subset_and_concat_dataset_yield_undecoded_files(shapes, tmp_path, caplog):
    for name in ("star", "tree"):
        shutil.copytree(shapes / "sketch" / name, tmp_path / name)
    (tmp_path / "tree/0.png").rename(tmp_path / "tree" / os.fsdecode(b"0\\\xff.png"))
    first, second = ImageFolder(shapes / "photo", v2.RandomCrop(9)), ImageFolder(tmp_path)
    (rows,) = read_samples(Subset(first + second, torch.tensor([0, 37, -6]))).values()
    expected = [("photo/arrow/0.png", "arrow"), ("sketch/star/1.png", "star"), ("sketch/tree/0.png", "tree")]
    assert set(rows) == {((shapes / path).read_bytes(), label, None) for path, label in expected}
    assert caplog.text.count("transform is not applied") == 1


@pytest.mark.parametrize("shape", [(5, 7), (32, 32), (20, 90), (100, 70)])
def test_in_memory_images_are_encoded_losslessly_with_bounded_size(shape, tmp_path):
    array = np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)
    tensor = torch.from_numpy(array).permute(2, 0, 1)
    variants = [array, Image.fromarray(array), tensor, tensor / 255, array / 255]
    (content,) = {content for content, _, _ in read_samples([(image, "a") for image in variants])["data"]}
    (tmp_path / "image").write_bytes(content)
    assert np.array_equal(load_resized_image(tmp_path / "image", 32), load_resized_image(array, 32))
    assert len(content) < 3 * 32 * 32 + 20


def test_labels_are_resolved_to_class_names():
    assert read_labels(StreamingDataset()) == ["zebra", "ant", "zebra"]
    assert read_labels(StreamingDataset(), ["x", "y"]) == ["x", "y", "x"]
    labels = [np.int64(1), torch.tensor(0), torch.tensor([1]), "cat"]
    assert read_labels([(IMAGE, label) for label in labels], ["x", "y"]) == ["y", "x", "y", "cat"]
    assert read_labels({"image": IMAGE, "label": 7} for _ in range(1)) == ["7"]


def test_dict_keys_name_domains_and_splits_and_only_the_source_is_read():
    data = {"photo": {"train": [(IMAGE, "a")], "validation": [(IMAGE + 1, "a")]}, "sketch": [None]}
    assert [split for _, _, split in read_samples(data, source="Photo")["photo"]] == ["train", "val"]
    assert read_samples({"train": [(IMAGE, "a")]})["data"][0][2] is None
    with pytest.raises(PromeaError, match="Item 0 of the dataset 'sketch'"):
        read_samples(data)


def test_random_transform_is_deterministic_and_preserves_the_rng_state(caplog):
    def generate_random_items():
        return ((torch.rand(3, 8, 8), 0) for _ in range(2))

    first = read_samples(generate_random_items())
    state = torch.manual_seed(5).get_state()
    assert read_samples(generate_random_items()) == first
    assert torch.equal(torch.get_rng_state(), state)
    assert "sampled once" in caplog.text


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([(IMAGE, 0), (torch.linspace(-2, 2, 192).view(3, 8, 8), 1)], "Item 1 .*Remove Normalize"),
        ([(IMAGE, 2)], "label 2 is out of range for 2 class names"),
        ([(IMAGE, torch.tensor([0.0, 1.0]))], "must be a class name or an integer"),
        ([IMAGE], r"must be \(image, label\)"),
        ([(3.5, 0)], "An image must be a path"),
        ([], "is empty"),
        ({}, "is empty"),
        (7, "not int"),
        (DataLoader([(IMAGE, 0)]), "DataLoader's .dataset"),
        ("folder", "class_map="),
    ],
)
def test_invalid_data_is_reported_and_leaves_no_files(data, message, tmp_path):
    with pytest.raises(PromeaError, match=message):
        promea.train(data, tmp_path / "run", classes=["a", "b"], **ERM_SETTINGS)
    assert not (tmp_path / "run").exists() and not list(get_cache_dir("datasets").iterdir())


def test_stale_temporary_directory_is_deleted_unless_locked():
    with materialize_dataset([(IMAGE, 0)], None, 32, (), "data") as active_manifest:
        (stale := get_cache_dir("datasets") / "stale").mkdir()
        for directory in (stale, active_manifest.parent):
            os.utime(directory, (0, 0))
        read_samples([(IMAGE, 0)])
        assert active_manifest.exists() and not stale.exists()


def test_hugging_face_dataset_keeps_its_bytes_labels_domains_and_splits(shapes):
    datasets = pytest.importorskip("datasets")
    paths = [shapes / "photo/star/0.png", shapes / "sketch/tree/0.png"]
    star, tree = (path.read_bytes() for path in paths)
    columns = {"image": [{"bytes": star, "path": None}, str(paths[1])], "label": [1, 0], "domain": ["p", "s"]}
    features = [datasets.Image(), datasets.ClassLabel(names=["tree", "star"]), datasets.Value("string")]
    data = datasets.Dataset.from_dict(columns, datasets.Features(dict(zip(columns, features, strict=True))))

    expected = {"p": [(star, "star", None)], "s": [(tree, "tree", None)]}
    for variant in (
        data,
        data.with_format("torch"),
        data.to_iterable_dataset(),
        datasets.DatasetDict(train=data),
    ):
        assert read_samples(variant) == expected
    without_domain = data.remove_columns("domain")
    splits = datasets.DatasetDict(train=without_domain.select([1]), test=without_domain.select([0]))
    assert read_samples(splits) == {"data": [(tree, "tree", "train"), (star, "star", "test")]}
    assert read_labels(without_domain.select([0]), ["x", "y"]) == ["y"]
    assert read_labels(Subset(without_domain, [0])) == ["star"]
    with pytest.raises(PromeaError, match=r"'img'.*path_column="):
        read_samples(data.rename_column("image", "img"))
