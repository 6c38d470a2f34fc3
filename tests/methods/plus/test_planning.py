"""`--backbone auto` and the training on cached features, with tiny stand-ins for the published weights."""

import json
import shutil
import signal

import pytest
import timm
import torch
from safetensors.torch import save_file

import promea
from promea.cli import main
from promea.engine.train_step import TrainStep
from promea.errors import Interrupted, PromeaError
from promea.methods.plus import backbone_selection, feature_cache, text_head
from promea.methods.plus.backbone_selection import BackboneProbe, Candidate
from promea.models import network as network_module
from tests.support import read_weights

TRANSFORMER, RESNET = "test_vit", backbone_selection.DEFAULT_BACKBONE
SETTINGS = {"source": "photo", "image_size": 32, "steps": 4, "device": "cpu", "precision": "fp32"}


@pytest.fixture(scope="module")
def weights_files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("weights")
    for name in (TRANSFORMER, RESNET):
        torch.manual_seed(0)
        save_file(
            timm.create_model(name, **{"img_size": 32} if name == TRANSFORMER else {}).state_dict(),
            directory / name,
        )
    return {
        name: shutil.move(directory / name, directory / f"{name}.safetensors")
        for name in (TRANSFORMER, RESNET)
    }


@pytest.fixture
def hub(weights_files, monkeypatch, tmp_path):
    """The files of an offline hub cache, by backbone. CLIP is absent."""
    files = dict(weights_files)

    def get_cached_file(repository, filename, option):
        for name, path in files.items():
            if repository.startswith(f"timm/{name}"):
                return str(path)
        raise PromeaError(f"cannot get {repository}: offline")

    monkeypatch.setattr(network_module, "download_hub_file", get_cached_file)
    monkeypatch.setattr(backbone_selection, "DINOV2", TRANSFORMER)
    monkeypatch.setattr(backbone_selection, "MIN_TRANSFORMER_SIZE", 32)
    monkeypatch.setenv("PROMEA_CACHE", str(tmp_path / "cache"))
    return files


@pytest.fixture
def settings(hub, clip_settings):
    return (
        SETTINGS
        | {name: clip_settings[name] for name in ("clip", "styles")}
        | {"options": {"check_augmentation": False}}
    )


@pytest.fixture
def transformer_settings(hub, settings):
    del hub[RESNET]
    return settings


def read_record(run):
    return json.loads((run / "run.json").read_text())


def stop_after_first_step(monkeypatch, *arguments, **settings):
    run_step = TrainStep.__call__
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(TrainStep, "__call__", lambda *x: signal.raise_signal(signal.SIGTERM) or run_step(*x))
        promea.train(*arguments, **settings)


def test_default_probes_the_cached_candidates_and_records_its_evidence(shapes, settings, tmp_path, caplog):
    with caplog.at_level("INFO", "promea"):
        model = promea.train(shapes, tmp_path / "run", **settings | {"precision": "auto"})
    record, backbone = read_record(tmp_path / "run"), model.classifier.config.backbone
    assert (record["settings"]["backbone"], record["recipe"]["backbone"]) == ("auto", backbone)
    accuracies = record["overrides"]["backbone_accuracies"]
    assert list(accuracies) == [TRANSFORMER, RESNET]
    assert all(list(tests) == ["plain", "restyled"] for tests in accuracies.values())
    assert f"among the cached backbones, without {backbone_selection.CLIP}" in caplog.text
    assert f"Selected {backbone}" in caplog.text


def test_transformer_trains_only_its_last_blocks_and_serves(shapes, transformer_settings, hub, tmp_path):
    run, image = tmp_path / "run", shapes / "sketch" / "star" / "0.png"
    model = promea.train(shapes, run, **transformer_settings)
    initial = network_module.create_network(TRANSFORMER, 6, 32, "pretrained").backbone.state_dict()
    actual = model.classifier.network.backbone.state_dict()
    changed_keys = [key for key in initial if not torch.equal(initial[key], actual[key])]
    assert {key.removeprefix("blocks.").split(".")[0] for key in changed_keys} == {"4", "5", "norm"}
    assert model.predict(image, alignment="gate")[0].label in model.classes
    assert main(["preview", str(run), str(image), "--out", str(tmp_path / "preview.png")]) == 0
    assert promea.export_model(run, tmp_path / "model.pt2").max_difference < 1e-4


def test_transformer_continues_from_its_parent(shapes, transformer_settings, tmp_path):
    promea.train(shapes, tmp_path / "parent", **transformer_settings)
    settings = transformer_settings | {"source": "cartoon", "init_from": tmp_path / "parent"}
    promea.train(shapes, tmp_path / "run", **settings)
    actual, parent = (
        promea.load(tmp_path / name).classifier.network.head.weight for name in ("run", "parent")
    )
    assert 0 < (actual - parent).norm() < 0.1 * parent.norm()


def test_model_without_styles_can_be_previewed(shapes, transformer_settings, tmp_path):
    options = transformer_settings["options"] | {"styles": 0}
    model = promea.train(shapes, tmp_path / "run", **transformer_settings | {"options": options})
    assert model.classifier.aligner is None
    image, output = shapes / "sketch" / "star" / "0.png", tmp_path / "preview.svg"
    assert main(["preview", str(tmp_path / "run"), str(image), "--out", str(output)]) == 0
    assert "specks" in output.read_text()


@pytest.mark.parametrize("freeze", [None, 1.0])
def test_resume_keeps_the_choice_and_needs_no_cache(
    shapes, transformer_settings, hub, weights_files, tmp_path, monkeypatch, freeze
):
    settings = transformer_settings | {"freeze": freeze}
    promea.train(shapes, tmp_path / "whole", **settings)
    stop_after_first_step(monkeypatch, shapes, tmp_path / "resumed", **settings)
    hub.update(weights_files)
    monkeypatch.setenv("PROMEA_CACHE", str(tmp_path / "empty cache"))
    monkeypatch.delattr(BackboneProbe, "select_backbone")
    promea.train(shapes, tmp_path / "resumed", **settings)
    assert read_weights(tmp_path / "resumed") == read_weights(tmp_path / "whole")


def test_another_seed_reuses_the_plan_and_the_features(shapes, transformer_settings, tmp_path, monkeypatch):
    promea.train(shapes, tmp_path / "first", **transformer_settings)
    monkeypatch.delattr(BackboneProbe, "select_backbone")
    monkeypatch.delattr(feature_cache, "map_network_inputs")
    promea.train(shapes, tmp_path / "second", **transformer_settings, seed=1)
    assert read_weights(tmp_path / "second") != read_weights(tmp_path / "first")


def test_target_domains_affect_neither_the_choice_nor_the_model(
    shapes, writable_shapes, settings, tmp_path, monkeypatch
):
    promea.train(shapes, tmp_path / "with", **settings)
    for target in ("cartoon", "painting", "sketch"):
        shutil.rmtree(writable_shapes / target)
    monkeypatch.setenv("PROMEA_CACHE", str(tmp_path / "empty cache"))
    promea.train(writable_shapes, tmp_path / "without", **settings)
    assert read_record(tmp_path / "with")["overrides"] == read_record(tmp_path / "without")["overrides"]
    assert read_weights(tmp_path / "with") == read_weights(tmp_path / "without")


def test_run_that_started_with_the_resnet_resumes_under_the_default(shapes, settings, tmp_path, monkeypatch):
    settings["options"] |= {"head": "means", "doodles": 0}
    stop_after_first_step(monkeypatch, shapes, tmp_path / "run", **settings, backbone=RESNET)
    assert promea.train(shapes, tmp_path / "run", **settings).classifier.config.backbone == RESNET


def test_setting_that_presumes_the_resnet_keeps_it(shapes, settings, tmp_path, caplog):
    settings["options"] |= {"head": "means", "doodles": 0}
    with caplog.at_level("INFO", "promea"):
        promea.train(shapes, tmp_path / "auto", **settings, learning_rate=0.01)
    assert "presume its training: doodles, learning_rate" in caplog.text
    promea.train(shapes, tmp_path / "explicit", **settings, learning_rate=0.01, backbone=RESNET)
    assert read_weights(tmp_path / "auto") == read_weights(tmp_path / "explicit")


def test_auto_is_rejected_by_other_methods_and_by_sweeps(shapes, tmp_path):
    for changes in ({"method": "erm"}, {"recipe": "paper"}):
        with pytest.raises(PromeaError, match="backbone='auto' requires method='promea-plus'"):
            promea.train(shapes, tmp_path / "run", **SETTINGS, backbone="auto", **changes)
    with pytest.raises(PromeaError, match="one fixed backbone"):
        promea.sweep(shapes, tmp_path / "sweep", methods=["promea-plus"], backbone="auto")


def test_no_cached_weights_raises(shapes, settings, hub, tmp_path):
    hub.clear()
    with pytest.raises(PromeaError, match="cannot get"):
        promea.train(shapes, tmp_path, **settings)


@pytest.mark.parametrize(
    ("zero_shot", "error_counts", "expected", "uses_text"),
    [
        (0.92, (0, 0, 0), "clip", True),
        (0.75, (20, 30, 30), "clip", True),
        (0.4, (20, 30, 30), "dino", False),
        (None, (20, 18, 17), "dino", False),
        (None, (20, 20, 5), "resnet", False),
        (0.4, (30, 10, 10), "clip", False),
    ],
)
def test_selection_rule(monkeypatch, zero_shot, error_counts, expected, uses_text):
    candidates = [Candidate(name, 224) for name in ("dino", "clip", "resnet")]
    results = {
        x: (torch.arange(100) >= count).float()[:, None].expand(-1, 2)
        for x, count in zip(candidates, error_counts, strict=True)
    }
    probe = BackboneProbe(*[None] * 6)
    monkeypatch.setattr(probe, "_score_zero_shot", lambda _: zero_shot)
    monkeypatch.setattr(probe, "_score_probe", results.get)
    monkeypatch.setattr(probe, "_compute_accuracy", lambda is_correct: is_correct.mean().item())
    selection = probe.select_backbone(candidates, candidates[1])
    assert (selection.candidate.name, selection.uses_text) == (expected, uses_text)


def test_names_that_describe_a_class_are_not_unknown():
    names, labels = torch.eye(202), torch.arange(2).repeat(5)
    features = names[labels] + 0.98 * names[2] * (labels == 0)[:, None]
    zero_shot = text_head.ZeroShotHead(names, names[:2], 100.0, names)
    known, unknown = text_head.select_name_weights(features, labels, zero_shot)
    assert (known.argmax(1).tolist(), unknown.argmax(1).tolist()) == ([0, 1], list(range(3, 202)))


def test_text_head_keeps_correct_names_and_repairs_swapped_ones():
    torch.manual_seed(0)
    labels, embeddings = torch.arange(90) % 3, torch.eye(3, 8)
    features = 0.2 * embeddings[labels] + 0.02 * torch.randn(90, 8) + torch.eye(8)[7]
    for order in ([0, 1, 2], [1, 0, 2]):
        head = text_head.ZeroShotHead(torch.eye(8), 0.2 * embeddings[order], 100.0, embeddings)
        weight, bias = text_head.fit_text_head(features, labels, head)
        assert torch.equal((features @ weight.T + bias).argmax(1), labels)
