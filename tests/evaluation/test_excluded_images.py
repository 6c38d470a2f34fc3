"""No score includes a training image, or a duplicate of one."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

import promea
from promea.cli import main
from promea.config.settings import RuntimeConfig
from promea.data.loading import batch_decoding
from promea.errors import PromeaError
from promea.evaluation.evaluator import TargetScorer
from promea.models.serialization import load_model
from tests.support import ROOT, TINY_SETTINGS

ERM_SETTINGS = TINY_SETTINGS | {"method": "erm", "steps": 1, "source": None}
FP32_SETTINGS = {"device": "cpu", "precision": "fp32"}


def copy_domain(source, target):
    """Add a resized JPEG copy of each image of `source` to `target`."""
    for path in list(source.glob("*/*.png")):
        (target / path.parent.name).mkdir(parents=True, exist_ok=True)
        with Image.open(path) as image:
            size = image.width * 3 // 2, image.height * 5 // 4
            image.resize(size).save(target / path.parent.name / f"copy-{path.stem}.jpg", quality=90)


def test_source_duplicates_in_target_change_no_score(tiny_run, writable_shapes):
    expected = promea.evaluate(tiny_run, writable_shapes, **FP32_SETTINGS)
    copy_domain(writable_shapes / "photo", writable_shapes / "sketch")
    shutil.copyfile(writable_shapes / "photo/star/0.png", writable_shapes / "cartoon/star/copy.png")
    actual = promea.evaluate(tiny_run, writable_shapes, **FP32_SETTINGS)
    counts = {name: scores.excluded_duplicates for name, scores in actual.domains.items()}
    assert counts == {"cartoon": 1, "painting": 0, "photo": 0, "sketch": 36}
    assert actual.targets == expected.targets
    assert all(actual.domains[name].confusion == expected.domains[name].confusion for name in counts)
    curve_point = TargetScorer(writable_shapes, None, RuntimeConfig(**FP32_SETTINGS))(load_model(tiny_run))
    assert curve_point == {name: expected.domains[name].accuracy for name in expected.targets}


def test_pil_images_are_recognized_as_training_images(tiny_run, shapes):
    items = [(Image.open(path).copy(), path.parent.name) for path in shapes.glob("photo/*/*.png")]
    result = promea.evaluate(tiny_run, items)
    assert (result.domains["data"].images, result.domains["data"].excluded_duplicates) == (6, 0)
    assert result.target_mean is None


def test_format_1_model_excludes_duplicates_of_training_files_in_data(tmp_path):
    released = ROOT / "tests/released/format-1"
    copy_domain(shutil.copytree(released / "cartoon", tmp_path / "cartoon"), tmp_path / "other")
    scores = promea.evaluate(released / "finished", tmp_path).domains["other"]
    assert (scores.images, scores.excluded_duplicates) == (3, 12)


def test_domains_merged_by_table_are_all_sources(shapes, tmp_path, capsys):
    paths = [*shapes.glob("photo/*/*.png"), *shapes.glob("cartoon/*/[01].png")]
    table = tmp_path / "merged.csv"
    table.write_text("scan,species\n" + "".join(f"{path},{path.parent.name}\n" for path in paths))
    promea.train(table, tmp_path / "run", label_column="species", **ERM_SETTINGS)
    result = promea.evaluate(tmp_path / "run", shapes)
    assert (result.sources, result.targets) == (["photo", "cartoon"], ["painting", "sketch"])
    assert result.domains["photo"].images + result.domains["cartoon"].images == 72 - 42

    assert promea.evaluate(tmp_path / "run", table, label_column="species").domains["merged"].images == 6
    for command in (["evaluate", str(tmp_path / "run")], ["data", "check"]):
        assert main([*command, str(table), "--label-column", "species", "--json"]) == 0
        assert list(json.loads(capsys.readouterr().out)["domains"]) == ["merged"]


def test_table_settings_select_dataset_keys(tiny_run, shapes):
    items = [{"file": f"star/{index}.png", "kind": "star"} for index in range(3)]
    table = {"path_column": "file", "label_column": "kind", "image_root": shapes / "sketch"}
    assert promea.evaluate(tiny_run, items, **table).domains["data"].images == 3


def test_unknown_classes_are_listed_per_domain_or_excluded(tiny_run, writable_shapes):
    (writable_shapes / "cartoon/star").rename(writable_shapes / "cartoon/sun")
    (writable_shapes / "sketch/tree").rename(writable_shapes / "sketch/bush")
    with pytest.raises(PromeaError, match=r"(?s)'cartoon'.*'sun'.*'sketch'.*'bush'.*--shared-classes"):
        promea.evaluate(tiny_run, writable_shapes)
    result = promea.evaluate(tiny_run, writable_shapes, shared_classes=True)
    assert (result.domains["sketch"].images, result.domains["sketch"].excluded_unknown_classes) == (30, 6)
    assert result.unscored_classes == {"cartoon": ["sun"], "sketch": ["bush"]}


def test_imbalanced_data_reports_rare_classes_and_majority_baseline(tmp_path, capsys, caplog):
    generator = np.random.default_rng(0)
    for label, count in {"common": 30, "rare": 2, "single": 1}.items():
        (directory := tmp_path / "data" / label).mkdir(parents=True)
        for index in range(count):
            Image.fromarray(generator.integers(0, 256, (8, 8), np.uint8)).save(directory / f"{index}.png")
    promea.train(tmp_path / "data", tmp_path / "run", **ERM_SETTINGS)
    assert "--balanced" in caplog.text and "'single' of 'data' are too small to validate" in caplog.text
    assert main(["evaluate", str(tmp_path / "run"), str(tmp_path / "data")]) == 0
    output = capsys.readouterr().out
    assert "most frequent class scores 75.0" in output and "no image of 'single' is scored" in output


def test_source_bit_depth_is_saved_and_used_for_inference(tmp_path, monkeypatch):
    generator = np.random.default_rng(0)
    for domain, white_level in {"lab": 4095, "field": 1023}.items():
        for label, fraction in {"bright": 1, "dim": 0.2}.items():
            (directory := tmp_path / "data" / domain / label).mkdir(parents=True)
            for index in range(3):
                values = generator.integers(0, fraction * white_level, (32, 32), np.uint16)
                Image.fromarray(values).save(directory / f"{index}.png")
    maxima, load_resized = {}, batch_decoding.load_resized_image

    def record_maximum(path, *arguments):
        pixels = load_resized(path, *arguments)
        maxima[tuple(str(path).split("/")[-3:-1])] = round(pixels.max() / 51)
        return pixels

    monkeypatch.setattr(batch_decoding, "load_resized_image", record_maximum)
    expected = {("lab", "bright"): 5, ("lab", "dim"): 1}
    model = promea.train(tmp_path / "data", tmp_path / "run", **ERM_SETTINGS | {"source": "lab"})
    assert (model.classifier.config.bit_depth, maxima) == (12, expected)
    model.predict(tmp_path / "data/lab")
    model.predict(tmp_path / "data/lab/dim/0.png")
    assert maxima == expected
    large_dim_image = np.full((200, 200), 800, np.uint16)
    (actual,), (reference,) = (
        model.predict(iter([image])) for image in (large_dim_image, large_dim_image / 4095)
    )
    assert actual.confidence == reference.confidence
    maxima.clear()
    promea.evaluate(tmp_path / "run", tmp_path / "data")
    assert maxima == expected | {("field", "bright"): 5, ("field", "dim"): 1}
