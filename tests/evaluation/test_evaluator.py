import shutil

import pytest
import torch

import promea
from promea.config.settings import RuntimeConfig, TrainConfig, parse_with_runtime
from promea.data.loading import batch_decoding
from promea.engine.run import run_training
from promea.errors import PromeaError
from promea.evaluation import predictions
from promea.evaluation.evaluator import TargetScorer, evaluate_modes
from promea.models.network import Network
from tests.support import TINY_SETTINGS, read_weights

EXACT = RuntimeConfig(device="cpu", precision="fp32")


def test_scores_are_those_of_predict_with_every_image_once(shapes, tiny_run):
    result = promea.evaluate(tiny_run, shapes, precision="fp32")
    model = promea.load(tiny_run, precision="fp32")
    expected = {}
    for target in ("cartoon", "painting", "sketch"):
        right = [p.label == p.path.split("/")[-2] for p in model.predict(shapes / target)]
        expected[target] = 100 * sum(right) / 36
        assert result.domains[target].images == len(right) == 36
    assert {name: result.domains[name].accuracy for name in result.targets} == pytest.approx(expected)
    assert result.target_mean == pytest.approx(sum(expected.values()) / 3)


def test_the_source_is_scored_only_on_unseen_images_even_if_renamed(writable_shapes, tiny_run):
    assert promea.evaluate(tiny_run, writable_shapes).domains["photo"].images == 6
    (writable_shapes / "photo").rename(writable_shapes / "mine")
    result = promea.evaluate(tiny_run, writable_shapes)
    assert (result.source, result.domains["mine"].images) == ("mine", 6)
    assert result.targets == ["cartoon", "painting", "sketch"]
    assert promea.evaluate(tiny_run, writable_shapes / "mine").target_mean is None


def test_classes_match_by_name(writable_shapes, tiny_run, tmp_path):
    before = (
        promea.evaluate(tiny_run, writable_shapes / "cartoon", precision="fp32").domains["cartoon"].classes
    )
    shutil.rmtree(writable_shapes / "cartoon" / "arrow")
    (writable_shapes / "cartoon" / "star").rename(writable_shapes / "cartoon" / "Stern")
    with pytest.raises(PromeaError, match="Stern"):
        promea.evaluate(tiny_run, writable_shapes / "cartoon")
    (tmp_path / "map.csv").write_text("Stern,star\n")
    after = promea.evaluate(
        tiny_run, writable_shapes / "cartoon", class_map=tmp_path / "map.csv", precision="fp32"
    )
    del before["arrow"]
    assert after.domains["cartoon"].classes == before


def test_an_unreadable_image_is_named_and_in_no_score(writable_shapes, tiny_run):
    (writable_shapes / "sketch/star/0.png").write_bytes(b"")
    result = promea.evaluate(tiny_run, writable_shapes)
    assert result.domains["sketch"].images == 35
    assert ["sketch/star/0.png" in message for message in result.unreadable] == [True]


def test_all_modes_cost_two_passes_and_equal_each_alone(shapes, tiny_run, monkeypatch):
    alone = {
        mode: promea.evaluate(tiny_run, shapes, alignment=mode, device="cpu", precision="fp32")
        for mode in ("blend", "off", "always", "gate")
    }
    passes, features = [], Network.extract_features
    monkeypatch.setattr(
        Network, "extract_features", lambda self, x: passes.append(len(x)) or features(self, x)
    )
    together = evaluate_modes(tiny_run, shapes, None, None, EXACT)
    assert list(together.items()) == list(alone.items())
    assert sum(passes) == 2 * 114
    passes.clear()
    evaluate_modes(tiny_run, shapes, ["gate"], None, EXACT)
    assert sum(passes) == 114


def test_a_repeated_evaluation_decodes_only_the_bad_files_again(writable_shapes, tiny_run, monkeypatch):
    monkeypatch.setattr(predictions, "CHUNK_BYTES", 10 * 3 * 32**2)
    (writable_shapes / "sketch/star/0.png").write_bytes(b"")
    streamed = evaluate_modes(tiny_run, writable_shapes, None, None, EXACT, use_cache=False)
    assert evaluate_modes(tiny_run, writable_shapes, None, None, EXACT) == streamed
    decoded, load = [], batch_decoding.load_resized_image
    monkeypatch.setattr(
        batch_decoding, "load_resized_image", lambda path, *rest: decoded.append(path) or load(path, *rest)
    )
    assert evaluate_modes(tiny_run, writable_shapes, None, None, EXACT) == streamed
    assert decoded == [str(writable_shapes / "sketch/star/0.png")]


def test_a_sample_follows_content_and_not_names(shapes, writable_shapes, tiny_run):
    for path in list(writable_shapes.rglob("*.png")):
        path.rename(path.with_stem(f"renamed{9 - int(path.stem)}"))
    first, second = (
        evaluate_modes(tiny_run, data, ["off"], None, EXACT, images_per_domain=10)["off"]
        for data in (shapes, writable_shapes)
    )
    assert first == second
    assert [each.images for each in first.domains.values()] == [10, 10, 6, 10]


@pytest.mark.parametrize("method", ["erm", "promea"])
def test_a_watcher_sees_the_served_model_and_cannot_change_the_run(
    shapes, prepared_settings, tmp_path, method
):
    given = (TINY_SETTINGS if method == "erm" else prepared_settings) | {
        "method": method,
        "steps": 30,
        "precision": "fp32",
    }
    settings, runtime = parse_with_runtime(given, TrainConfig)
    scorer, curve = TargetScorer(shapes, None, runtime, images_per_domain=20), {}

    def watch(step, views, classifier):
        curve[step, views] = scorer(classifier)
        for tensor in classifier.state_dict().values():
            tensor.copy_(torch.rand(()))

    run_training(shapes, tmp_path / "watched", settings, runtime, validation_callback=watch)
    run_training(shapes, tmp_path / "alone", settings, runtime)
    assert read_weights(tmp_path / "watched") == read_weights(tmp_path / "alone")
    assert list(curve) == [(20, 240), (30, 360)]
    results = evaluate_modes(tmp_path / "alone", shapes, None, None, runtime, images_per_domain=20)
    assert len(results) == (1 if method == "erm" else 4)
    default = next(iter(results.values()))
    assert curve[30, 360] == {name: default.domains[name].accuracy for name in default.targets}
