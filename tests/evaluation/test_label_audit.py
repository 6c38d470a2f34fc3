import json

import numpy as np
import pytest
from PIL import Image

import promea
from promea.cli import main
from promea.errors import PromeaError
from promea.evaluation import label_audit


@pytest.mark.parametrize("seed", range(3))
def test_changed_labels_of_separable_classes_have_high_odds(seed):
    rng = np.random.default_rng(seed)
    labels = rng.choice([2, 5, 6, 9], 400)
    features = 2 * rng.normal(size=(10, 30))[labels] + rng.normal(size=(400, 30))
    noisy_labels = np.where(rng.random(400) < 0.05, rng.permutation(labels), labels)
    suggestions, odds = label_audit.compute_label_odds([features, 100 * features + 7], noisy_labels)
    assert np.array_equal(odds >= label_audit.MIN_ODDS, noisy_labels != labels)
    assert np.array_equal(suggestions, labels)


@pytest.mark.models
def test_command_lists_a_wrong_label_and_skips_what_it_cannot_audit(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(label_audit, "BACKBONES", ("resnet18.tv_in1k",))
    monkeypatch.setattr(label_audit, "IMAGE_SIZE", 32)
    rng = np.random.default_rng(0)
    for channel, (name, count) in enumerate({"red": 20, "green": 20, "blue": 2}.items()):
        (tmp_path / name).mkdir()
        for index in range(count):
            pixels = rng.integers(0, 30, (32, 32, 3)) + 200 * np.eye(3)[channel]
            Image.fromarray(pixels.astype(np.uint8)).save(tmp_path / name / f"{name}{index}.png")
    moved = (tmp_path / "red" / "red3.png").rename(tmp_path / "green" / "red3.png")
    (tmp_path / "green" / "corrupt.png").write_bytes(b"corrupt")
    assert main(["data", "check", str(tmp_path), "--audit", "--json"]) == 1
    output = capsys.readouterr()
    (issue,) = json.loads(output.out)["label_issues"]
    assert (issue["path"], issue["label"], issue["suggested_label"]) == (str(moved), "green", "red")
    assert "not audited: 'blue'" in output.err


def test_too_large_a_domain_is_rejected(shapes, monkeypatch):
    monkeypatch.setattr(label_audit, "MAX_IMAGES_TIMES_CLASSES", 10)
    with pytest.raises(PromeaError, match="supports a product of 10"):
        promea.audit_labels(shapes)
