import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from promea.data.layouts.detection import find_images, read_data
from promea.data.loading.batch_decoding import decode_batches
from promea.data.loading.image_decoding import load_resized_image, read_image
from promea.data.train_validation_split import compute_file_digests, split_source
from promea.errors import PromeaError


def split_counts(data):
    counts = {
        name: Counter(sample.split for sample in data.get_domain(name).samples) for name in data.domain_names
    }
    assert all(count.keys() == {"train", "val"} for count in counts.values())
    return {name: (count["train"], count["val"]) for name, count in counts.items()}


def pixels_of(path):
    return read_image(path).permute(1, 2, 0).numpy().astype(int)


def test_pacs(real_data, caplog):
    data = read_data(real_data / "pacs")
    assert split_counts(data) == {
        "art_painting": (1840, 208),
        "cartoon": (2107, 237),
        "photo": (1499, 171),
        "sketch": (3531, 398),
    }
    photo = data.get_source_domain("photo")
    assert photo.classes == ["dog", "elephant", "giraffe", "guitar", "horse", "house", "person"]
    split = split_source(photo, compute_file_digests([sample.path for sample in photo.samples]), seed=0)
    assert (len(split.train), len(split.validation)) == (1499, 171)
    assert not caplog.text


def test_officehome_lists_over_stand_in_images(real_data, tmp_path, caplog):
    shutil.copytree(real_data / "lists/officehome", tmp_path / "image_list", copy_function=shutil.copyfile)
    (tmp_path / "image_list").chmod(0o755)
    lines = [
        line
        for name in ("Art", "Clipart", "Product", "Real_World")
        for line in (tmp_path / f"image_list/{name}.txt").read_text().splitlines()
    ]
    paths = [tmp_path / line.split()[0].replace("Real_World", "Real World") for line in lines]
    for folder in {path.parent for path in paths}:
        folder.mkdir(parents=True)
    for path in paths:
        path.touch()
    data = read_data(tmp_path)
    assert split_counts(data) == {
        "Art": (2162, 265),
        "Clipart": (3909, 456),
        "Product": (3969, 470),
        "Real World": (3892, 465),
    }
    assert len(data.get_domain("Real_World").classes) == 65
    assert not caplog.text


def test_vlcs_with_a_map_of_synonyms(real_data):
    synonyms = {
        "bird": ["vogel", "flying"],
        "car": ["auto", "drive", "vehicle"],
        "chair": ["stuhl", "sit", "sofa"],
        "dog": ["hund", "husky"],
        "person": ["mensch", "sapiens"],
    }
    with pytest.raises(PromeaError, match="'drive', 'husky', 'sit'"):
        read_data(real_data / "vlcs-mini").get_domain("labelme").get_class_indices(list(synonyms))
    data = read_data(real_data / "vlcs-mini", {old: new for new, olds in synonyms.items() for old in olds})
    counts = {
        name: np.bincount(data.get_domain(name).get_class_indices(list(synonyms))).tolist()
        for name in data.domain_names
    }
    assert counts == {"caltech": [9, 20, 6, 11, 9], "labelme": [50, 14, 7, 6], "sun": [8, 9, 4, 19, 15]}


@pytest.mark.parametrize("name", ["basn0g16_to8", "basn2c16_to8", "basn4a08", "basn6a08"])
def test_pngsuite_against_independent_values(real_data, name):
    forms = real_data / "image-forms"
    rgba = np.reshape(json.loads((forms / f"pngsuite-expected/{name}.json").read_text()), (32, 32, 4))
    on_white = 255 + (rgba[..., :3] - 255) * rgba[..., 3:] / 255
    np.testing.assert_allclose(pixels_of(forms / f"pngsuite/{name[:8]}.png"), on_white, atol=1)


@pytest.mark.parametrize(
    ("name", "twin", "tolerance"),
    [
        ("exif/Portrait_3.jpg", "exif/Portrait_1.jpg", 3),
        ("exif/Portrait_6.jpg", "exif/Portrait_1.jpg", 3),
        ("pillow/pil_sample_cmyk.jpg", "pillow/pil_sample_rgb.jpg", 25),
        ("pillow/hopper.gif", "pillow/hopper.webp", 6),
    ],
)
def test_forms_of_one_picture_agree(real_data, name, twin, tolerance):
    pixels, expected = (pixels_of(real_data / "image-forms" / path) for path in (name, twin))
    assert np.abs(pixels - expected).mean() < tolerance


def test_all_image_forms_on_every_decoder(real_data, device, decoder):
    paths = list(find_images([real_data / "image-forms"]))
    assert len(paths) == 28
    (batch,) = decode_batches(paths, 64, 64, device, decoder)
    assert not batch.errors
    for path, pixels in zip(paths, batch.pixels.cpu().numpy(), strict=True):
        whole = Image.fromarray(read_image(path).permute(1, 2, 0).numpy())
        difference = np.abs(pixels.astype(int) - whole.resize((64, 64), Image.Resampling.BILINEAR))
        assert difference.mean() <= (1 if decoder == "dali" else 0), Path(path).name


@pytest.mark.parametrize("size", [128, 224])
def test_dali_is_within_its_tolerance_on_pacs(real_data, device, size):
    pytest.importorskip("nvidia.dali")
    paths = list(find_images([real_data / "pacs"]))[::100]
    (batch,) = decode_batches(paths, size, len(paths), device, "dali")
    difference = np.abs(
        batch.pixels.cpu().numpy().astype(int) - [load_resized_image(path, size) for path in paths]
    )
    assert 0 < difference.mean(axis=(1, 2, 3)).max() <= 1
    if device == "cpu":
        assert difference[:, 1:-1, 1:-1].max() <= 1
