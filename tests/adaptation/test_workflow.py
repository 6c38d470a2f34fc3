"""`assess`, `adapt` and `calibrate`, through the command line and the Python functions."""

import csv
import json
import shutil

import numpy as np
import pytest
from PIL import Image

import promea
from promea.cli import main
from promea.errors import PromeaError
from tests.support import ROOT, TINY_SETTINGS

COLORS = {"<b>red": (170, 80, 80), "green": (80, 170, 80), "blue": (80, 80, 170)}
NEW_CLASS = "blue"


def write_images(directory, color, count):
    rng = np.random.default_rng([count, *color])
    directory.mkdir(parents=True)
    for index in range(count):
        blocks = np.add(color, rng.normal(0, 6, 3)) + rng.normal(0, 12, (8, 8, 3))
        image = Image.fromarray(blocks.clip(0, 255).astype(np.uint8))
        image.resize((32, 32), Image.Resampling.NEAREST).save(directory / f"{index}.png")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """The domain `cast` has a green color cast, and `line` is like the source with one more class."""
    directory = tmp_path_factory.mktemp("colors")
    for name, color in COLORS.items():
        write_images(directory / "line" / name, color, 20)
        if name != NEW_CLASS:
            write_images(directory / "photo" / name, color, 60)
            write_images(directory / "cast" / name, np.add(color, (-70, 70, 0)), 25)
    return directory


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    directory = tmp_path_factory.mktemp("runs") / "parent"
    augmentation = {"hue": 0, "grey": 0, "jitter": 0}
    settings = TINY_SETTINGS | {
        "method": "erm",
        "steps": 30,
        "learning_rate": 0.02,
        "augmentation": augmentation,
    }
    promea.train(data, directory, **settings)
    return directory


def write_labels(path, domain, count=5):
    rows = [(x, x.parent.name) for x in sorted(domain.rglob("*.png")) if int(x.stem) < count]
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("path", "label"), *rows])
    return path


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def test_unfamiliar_images_need_review_and_lose_confidence(run, data):
    model = promea.load(run)
    familiar, unfamiliar = (model.predict(data / "line" / name) for name in ("green", NEW_CLASS))
    assert max(x.ood_score for x in familiar) < min(x.ood_score for x in unfamiliar)
    assert np.mean([x.needs_review for x in familiar]) < 0.5
    assert all(x.needs_review for x in unfamiliar)
    assert max(x.confidence for x in unfamiliar) < np.median([x.confidence for x in familiar])


def test_estimate_holds_on_familiar_images_and_is_declined_on_others(run, data):
    result = promea.assess(run, [data / "line" / name for name in COLORS if name != NEW_CLASS])
    assert (result.images, result.reason, result.warnings) == (40, None, [])
    assert result.estimated_accuracy > 85
    assert result.class_frequencies == result.source_class_frequencies == {"<b>red": 50, "green": 50}
    result = promea.assess(run, data / "cast")
    assert (result.estimated_accuracy, result.interval) == (None, None)
    assert "unlike those" in result.reason
    assert "predicted as 'green'" in result.warnings[0]


def test_commands_go_from_an_assessment_to_an_adapted_model(run, data, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    parent_files, images = read_files(run), str(data / "cast")
    assert main(["assess", str(run), images, "--json"]) == 0
    assessment = json.loads(capsys.readouterr().out)
    page, labels = (tmp_path / "assessment/assessment.html").read_text(), tmp_path / "assessment/labels.csv"
    assert (page.count("<img"), "<b>" in page, "&lt;b&gt;red" in page) == (48, False, True)
    assert labels.read_text().splitlines() == ["path,label", *(f"{x}," for x in assessment["to_label"])]

    labels.write_text("path,label\n" + "".join(f"{x},{x.split('/')[-2]}\n" for x in assessment["to_label"]))
    assert main(["assess", str(run), images]) == 1  # it must not overwrite the labels
    assert main(["adapt", str(run), images, "--out", "adapted", "--labels", str(labels), "--json"]) == 0
    adaptation = json.loads(capsys.readouterr().out)
    assert adaptation["accuracy_before"] < 70 < 90 < adaptation["accuracy"]
    assert read_files(run) == parent_files
    record = json.loads((tmp_path / "adapted/model.json").read_text())["adaptation"]
    assert (record["parent"], record["parent_sha256"]) == (
        "parent",
        json.loads(parent_files["model.json"])["weights_sha256"],
    )

    evaluation = promea.evaluate("adapted", data, shared_classes=True)
    assert evaluation.adapted
    assert evaluation.domains["cast"].images == 50 - adaptation["labels"]
    assert evaluation.domains["cast"].accuracy > 90
    assert main(["evaluate", "adapted", str(data), "--shared-classes"]) == 0
    assert "this is not domain generalization" in capsys.readouterr().out
    assert promea.assess("adapted", images).unfamiliar < 20


def test_adapt_without_evidence_predicts_as_the_parent(run, data, tmp_path, capsys):
    assert main(["adapt", str(run), str(data / "cast"), "--out", str(tmp_path / "new")]) == 0
    assert "Changed nothing" in capsys.readouterr().out
    assert promea.load(tmp_path / "new").predict(data / "cast") == promea.load(run).predict(data / "cast")


@pytest.mark.parametrize("frequencies", [["equal"], ["green=25", "<b>red=25"]])
def test_class_frequencies_suffice(run, data, tmp_path, frequencies):
    arguments = [str(run), str(data / "cast"), "--out", str(tmp_path / "new"), "--class-frequencies"]
    assert main(["adapt", *arguments, *frequencies]) == 0
    assert promea.evaluate(tmp_path / "new", data / "cast").domains["cast"].accuracy > 90
    assert "without labels" in promea.assess(tmp_path / "new", data / "cast").reason


def test_new_class_is_predicted_and_exported(run, data, tmp_path):
    labels = write_labels(tmp_path / "labels.csv", data / "line")
    assert promea.adapt(run, data / "line", tmp_path / "new", labels=labels).new_classes == [NEW_CLASS]
    assert promea.load(tmp_path / "new").classes == ("<b>red", "green", NEW_CLASS)
    assert promea.evaluate(tmp_path / "new", data / "line").domains["line"].accuracy > 90
    assert promea.export_model(tmp_path / "new", tmp_path / "new.pt2").max_difference < 1e-3


def test_adapt_never_writes_into_a_run(run, data):
    files = read_files(run)
    with pytest.raises(PromeaError, match="Give another --out"):
        promea.adapt(run, data / "cast", run)
    assert read_files(run) == files


def test_unreadable_image_is_reported(run, data, tmp_path):
    images = shutil.copytree(data / "cast", tmp_path / "images")
    (images / "green/0.png").write_text("not an image")
    result = promea.assess(run, images)
    assert (result.images, len(result.unreadable)) == (49, 1)
    labels = write_labels(tmp_path / "labels.csv", images)
    with pytest.raises(PromeaError, match="--skip-bad-files"):
        promea.adapt(run, images, tmp_path / "new", labels=labels)
    result = promea.adapt(run, images, tmp_path / "new", labels=labels, skip_bad_files=True)
    assert (result.images, result.labels) == (49, 9)


def test_released_model_is_assessed_after_calibration(tmp_path, capsys):
    released = ROOT / "tests/released/format-3"
    run, images = shutil.copytree(released / "finished", tmp_path / "old"), released / "cartoon"
    before = promea.load(run).predict(images)
    assert {(x.ood_score, x.needs_review) for x in before} == {(None, None)}
    with pytest.raises(PromeaError, match="promea calibrate RUN DATA --out NEW_RUN"):
        promea.assess(run, images)
    assert main(["calibrate", str(run), str(images), "--out", str(tmp_path / "new")]) == 0
    after = promea.load(tmp_path / "new").predict(images)
    assert [x.label for x in after] == [x.label for x in before]
    assert all(np.isfinite(x.ood_score) for x in after)
    assert promea.assess(tmp_path / "new", images).images == len(after)


def test_calibration_on_a_target_is_rejected(run, data, tmp_path):
    with pytest.raises(PromeaError, match="none of the model's training images"):
        promea.calibrate(run, data, tmp_path / "new", source="cast")
