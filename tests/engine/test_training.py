import json
import shutil
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import promea
from promea.cli import main
from promea.config.recipes import RECIPES
from promea.data.source_domain import SourceImages
from promea.data.train_validation_split import SplitIndices
from promea.engine import trainer
from promea.engine.metrics import Scores, compute_scores
from promea.errors import PromeaError
from tests.support import TINY_SETTINGS, read_weights, start_python, to_cli_arguments

ERM = TINY_SETTINGS | {"method": "erm"}


def create_source(labels):
    split = SplitIndices(np.arange(len(labels)), np.arange(0))
    return SourceImages(
        ("any",),
        [],
        np.array(labels),
        np.zeros_like(labels),
        np.arange(len(labels)),
        split,
        SimpleNamespace(),
    )


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.integers(1, 40), st.integers(1, 50), st.integers(0, 19), st.integers(0, 9), st.booleans())
def test_training_order_covers_epochs_and_is_independent_of_the_start_step(
    image_count, batch_size, start, seed, balanced
):
    source = create_source(np.arange(image_count) % 3)
    expected = np.stack(list(source.iterate_training_indices(seed, batch_size, range(20), balanced)))
    assert expected.shape == (20, batch_size)
    assert np.array_equal(
        list(source.iterate_training_indices(seed, batch_size, range(start, 20), balanced)), expected[start:]
    )
    epochs = expected.flatten()[: expected.size // image_count * image_count].reshape(-1, image_count)
    assert balanced or (np.sort(epochs) == np.arange(image_count)).all()


def test_balanced_sampling_equalizes_class_frequencies():
    source = create_source([0] * 95 + [1] * 5)
    label_counts = Counter(
        source.labels[np.concatenate(list(source.iterate_training_indices(0, 20, range(200), True)))].tolist()
    )
    assert label_counts[1] / 4000 == pytest.approx(0.5, abs=0.03)


def test_constant_predictions_lower_the_balanced_accuracy():
    scores = compute_scores(np.array([0] * 95 + [2] * 5), np.zeros(100, int), ["a", "b", "c"])
    assert scores == Scores(100, 95.0, 50.0, {"a": 100.0, "c": 0.0})


@pytest.mark.parametrize("views_per_image", [1, 2, 3])
@pytest.mark.parametrize("image_count", [1499, 1840, 2107, 3531])
def test_recipes_give_methods_equal_views_within_their_budget(image_count, views_per_image):
    for name, max_views in (("quick", 9_600), ("standard", 30_000)):
        recipe = RECIPES[name](image_count)
        views = (
            recipe.get_total_steps(image_count, views_per_image)
            * recipe.get_images_per_step(views_per_image)
            * views_per_image
        )
        assert recipe.views - 34 < views <= recipe.views <= max_views
    assert RECIPES["paper"](image_count).get_total_steps(image_count, views_per_image) == pytest.approx(
        75 * image_count / 16, abs=1
    )


def test_run_directory_records_settings_versions_data_and_metrics(tiny_run):
    record = json.loads((tiny_run / "run.json").read_text())
    assert record["settings"]["options"]["alpha"] == 0.3
    assert record["versions"]["promea"] == promea.__version__
    assert (record["data"]["training_images"], record["data"]["validation_images"]) == (30, 6)
    epochs = [json.loads(line) for line in (tiny_run / "metrics.jsonl").read_text().splitlines()]
    assert [(row["epoch"], row["selected"]) for row in epochs] == [(8, False), (16, True)]
    assert not (tiny_run / "checkpoint.pt").exists()


def test_selection_takes_the_best_candidate_on_source_validation(shapes, tmp_path, monkeypatch):
    # The first epoch is in the paper recipe's warm-up, and of two equal ones the later is taken.
    accuracies, heads = iter([99.0, 70.0, 70.0, 60.0]), []
    run_validation = trainer.Trainer._run_validation
    monkeypatch.setattr(trainer, "validate_method", lambda *_: Scores(6, next(accuracies), 0.0, {}))
    monkeypatch.setattr(
        trainer.Trainer,
        "_run_validation",
        lambda self: heads.append(self.method.network.head.weight.clone()) or run_validation(self),
    )
    model = promea.train(shapes, tmp_path, **ERM | {"recipe": "paper", "steps": 80})
    assert [torch.equal(model.classifier.network.head.weight, head) for head in heads] == [
        False,
        False,
        True,
        False,
    ]


def test_every_unreadable_file_is_reported_before_the_first_step(writable_shapes, tmp_path):
    truncated, empty = writable_shapes / "photo/star/1.png", writable_shapes / "photo/tree/2.png"
    truncated.write_bytes(truncated.read_bytes()[:200])
    empty.write_bytes(b"")
    (writable_shapes / "sketch/star/0.png").write_bytes(b"")
    with pytest.raises(PromeaError, match=r"(?s)^2 images.*--skip-bad-files") as raised:
        promea.train(writable_shapes, tmp_path / "run", **ERM)
    assert str(truncated) in str(raised.value)
    assert str(empty) in str(raised.value)
    assert len(promea.train(writable_shapes, tmp_path / "run", **ERM, skip_bad_files=True).classes) == 6


def test_source_smaller_than_a_batch_trains(shapes, prepared_settings, tmp_path):
    for name in ("heart", "star"):
        shutil.copytree(shapes / "photo" / name, tmp_path / "data" / name)
    model = promea.train(
        tmp_path / "data", tmp_path / "run", **prepared_settings | {"source": None, "batch_size": 32}
    )
    assert model.classes == ("heart", "star")


def test_numbered_classes_need_names_only_where_text_is_used(shapes, clip_settings, tmp_path):
    for index, name in enumerate(("heart", "star")):
        shutil.copytree(shapes / "photo" / name, tmp_path / "photo" / str(index))
    with pytest.raises(PromeaError, match="--class-map"):
        promea.train(tmp_path / "photo", tmp_path / "run", **clip_settings)
    assert promea.train(tmp_path / "photo", tmp_path / "erm", **ERM).classes == ("0", "1")
    (tmp_path / "names.csv").write_text("0,heart\n1,star\n")
    model = promea.train(
        tmp_path / "photo", tmp_path / "run", **clip_settings, class_map=tmp_path / "names.csv"
    )
    assert model.classes == ("heart", "star")


def test_training_preserves_the_data_directory_and_the_rng_state(writable_shapes, clip_settings, tmp_path):
    files, state = sorted(writable_shapes.rglob("*")), torch.get_rng_state()
    promea.train(writable_shapes, tmp_path / "run", **clip_settings)
    assert sorted(writable_shapes.rglob("*")) == files
    assert torch.equal(torch.get_rng_state(), state)


def test_unwritable_cache_gives_identical_weights(shapes, clip_settings, tmp_path, monkeypatch):
    promea.train(shapes, tmp_path / "cached", **clip_settings)
    (tmp_path / "file").touch()
    monkeypatch.setenv("PROMEA_CACHE", str(tmp_path / "file" / "cache"))
    assert (
        main(["train", str(shapes), "--out", str(tmp_path / "uncached"), *to_cli_arguments(clip_settings)])
        == 0
    )
    assert read_weights(tmp_path / "uncached") == read_weights(tmp_path / "cached")


def test_prepared_styles_match_fixed_prompts_and_do_not_import_clip(shapes, clip_settings, tmp_path):
    style_settings = {
        name: clip_settings[name] for name in ("source", "clip", "styles", "image_size", "device")
    }
    promea.prepare_styles(shapes, tmp_path / "styles.safetensors", **style_settings)
    promea.train(shapes, tmp_path / "fixed", **clip_settings, options={"prompt_rate": 0})
    code = """
import json, sys, promea
sys.modules.update(dict.fromkeys(["open_clip", "transformers", "tyro"]))
promea.train(*sys.argv[1:3], method="promea", prepared_styles=sys.argv[3], **json.loads(sys.argv[4]))
"""
    process = start_python(
        code, shapes, tmp_path / "prepared", tmp_path / "styles.safetensors", json.dumps(TINY_SETTINGS)
    )
    stderr = process.communicate()[1]
    assert process.returncode == 0, stderr
    assert read_weights(tmp_path / "prepared") == read_weights(tmp_path / "fixed")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"method": "magic"}, "unknown method 'magic'"),
        ({"recipe": "slow"}, r"'recipe' must be Literal\['quick'.*but got 'slow'"),
        ({"source": "moon"}, "no domain 'moon'"),
        ({"steps": 0}, "steps must be 1 or more, but got 0"),
        ({"steps": "ten"}, r"'steps' must be int \| None, but got 'ten'"),
        ({"styles": "sketch"}, r"must be tuple\[str"),
        ({"steps": True}, "but got True"),
        ({"learning_rate": float("inf")}, "but got inf"),
        ({"class_map": 3}, "but got 3"),
        ({"stepz": 3}, "unknown setting 'stepz'"),
        ({"options": {"alhpa": 1}}, "unknown option of erm 'alhpa'"),
        ({"options": {"diversity": 1}}, "no option 'diversity', which belongs to 'promea'"),
        ({"augmentation": {"hue": 3}}, "hue must be"),
        ({"backbone": "resnet19"}, "no backbone named 'resnet19'"),
        ({"backbone": "resnet18.nothing"}, r"resnet18\.nothing"),
        ({"weights": "missing.pt"}, r"missing\.pt"),
        ({"device": "cuda:99"}, "no device 'cuda:99'"),
    ],
)
def test_invalid_setting_raises_before_run_json_is_written(shapes, tmp_path, changes, message):
    with pytest.raises(PromeaError, match=message):
        promea.train(shapes, tmp_path, **ERM | changes)
    assert not (tmp_path / "run.json").exists()
