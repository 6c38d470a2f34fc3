import dataclasses
import hashlib
import json
import shutil

import pytest
import safetensors.torch

import promea
from promea.config.settings import TrainConfig, parse_with_runtime
from promea.engine.run import run_training
from promea.errors import PromeaError
from promea.models import serialization
from tests.support import ROOT, start_python


@pytest.fixture
def run_directory(tiny_run, tmp_path):
    return shutil.copytree(tiny_run, tmp_path / "run")


def edit_manifest(run_directory, change):
    manifest = json.loads((run_directory / "model.json").read_text())
    change(manifest)
    (run_directory / "model.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda manifest: manifest.update(format=99), "format 99.*upgrade"),
        (lambda manifest: manifest.pop("format"), "corrupt"),
        (lambda manifest: manifest.pop("aligner"), "corrupt"),
        (lambda manifest: manifest["model"].pop("source"), "corrupt"),
        (lambda manifest: manifest["model"]["classes"].pop(), "corrupt"),
        (lambda manifest: manifest["model"].update(image_size="big"), "corrupt"),
        (lambda manifest: manifest.update(format=3), "corrupt"),
        (lambda manifest: manifest.pop("manifest_sha256"), "corrupt"),
        (lambda manifest: manifest.update(extra=1), "corrupt.*unknown field `extra`"),
        (lambda manifest: manifest["aligner"].update(extra=1), "corrupt.*unknown field `extra`"),
    ],
)
def test_corrupt_or_newer_manifest_raises(run_directory, change, message):
    edit_manifest(run_directory, change)
    with pytest.raises(PromeaError, match=message):
        promea.load(run_directory)


@pytest.mark.parametrize(
    "load",
    [
        serialization.load_model,
        serialization.load_model_config,
        serialization.load_aligner,
        serialization.load_source_identities,
    ],
)
@pytest.mark.parametrize("corruption", ["classes", "size", "threshold", "weights"])
def test_every_loader_verifies_both_files(run_directory, load, corruption):
    changes = {
        "classes": lambda manifest: manifest["model"]["classes"].reverse(),
        "size": lambda manifest: manifest["model"].update(image_size=64),
        "threshold": lambda manifest: manifest["aligner"].update(threshold=0.0),
        "weights": lambda _: (run_directory / "model.safetensors").write_bytes(
            weights[:-1] + bytes([weights[-1] ^ 1])
        ),
    }
    weights = (run_directory / "model.safetensors").read_bytes()
    edit_manifest(run_directory, changes[corruption])
    with pytest.raises(PromeaError, match=r"corrupt.*checksum"):
        load(run_directory)


def test_manifest_has_the_keys_of_format_4(run_directory):
    manifest = json.loads((run_directory / "model.json").read_text())
    sections = [manifest, manifest["model"], manifest["aligner"], manifest["additions"]]
    assert [" ".join(section) for section in sections] == [
        "format promea model aligner additions preprocessing weights_sha256 manifest_sha256 reference",
        "classes backbone image_size method source alignment bit_depth",
        "words reading mixing temperature threshold evenness",
        "normalised_stage neck_width",
    ]
    checksum = manifest.pop("manifest_sha256")
    assert checksum == hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()


def test_integer_aligner_values_pass_the_checksum(run_directory):
    classifier = serialization.load_model(run_directory)
    classifier.aligner.config = dataclasses.replace(classifier.aligner.config, temperature=1, threshold=0)
    serialization.save_model(classifier, serialization.load_source_identities(run_directory), run_directory)
    assert serialization.load_aligner(run_directory).config == classifier.aligner.config


def test_unknown_keys_are_rejected_in_old_manifests_and_in_weights_metadata(tmp_path):
    run_directory = shutil.copytree(ROOT / "tests/released/format-1/finished", tmp_path / "run")
    weights = safetensors.torch.save(
        safetensors.torch.load((run_directory / "model.safetensors").read_bytes()), {"a": ""}
    )
    (run_directory / "model.safetensors").write_bytes(weights)
    edit_manifest(
        run_directory, lambda manifest: manifest.update(weights_sha256=hashlib.sha256(weights).hexdigest())
    )
    with pytest.raises(PromeaError, match="unknown field `a`"):
        promea.load(run_directory)
    edit_manifest(run_directory, lambda manifest: manifest.update(extra=1))
    with pytest.raises(PromeaError, match="unknown field `extra`"):
        promea.load(run_directory)


def test_reformatted_manifest_passes_the_checksum(run_directory):
    expected = serialization.load_model_config(run_directory)
    edit_manifest(run_directory, lambda _: None)
    assert serialization.load_model_config(run_directory) == expected


def test_training_raises_for_a_finished_run_with_truncated_weights(run_directory, shapes, prepared_settings):
    (run_directory / "model.safetensors").write_bytes(
        (run_directory / "model.safetensors").read_bytes()[:1000]
    )
    settings, runtime = parse_with_runtime(
        prepared_settings | {"steps": 40, "learning_rate": 0.05}, TrainConfig
    )
    with pytest.raises(PromeaError, match=r"corrupt.*delete model\.json"):
        run_training(shapes, run_directory, settings, runtime)


def test_hub_backbone_name_in_the_manifest_is_rejected(tmp_path):
    run_directory = shutil.copytree(ROOT / "tests/released/format-1/finished", tmp_path / "run")
    edit_manifest(run_directory, lambda manifest: manifest["model"].update(backbone="hf-hub:someone/model"))
    with pytest.raises(PromeaError, match="no backbone"):
        promea.load(run_directory)


@pytest.mark.parametrize("name", ["model.json", "model.safetensors"])
@pytest.mark.parametrize(
    "corruption",
    [lambda b: b[: len(b) // 2], lambda b: b"", lambda b: b[:-5] + bytes([b[-5] ^ 0x80]) + b[-4:]],
)
def test_corrupt_file_raises(run_directory, name, corruption):
    (run_directory / name).write_bytes(corruption((run_directory / name).read_bytes()))
    with pytest.raises(PromeaError, match="corrupt"):
        promea.load(run_directory)


def test_missing_or_unfinished_run_raises(run_directory, tmp_path):
    with pytest.raises(PromeaError, match="nowhere' does not exist"):
        promea.load(tmp_path / "nowhere")
    (run_directory / "model.json").unlink()
    with pytest.raises(PromeaError, match="same train command again"):
        promea.load(run_directory)


def test_prediction_needs_only_the_model_files_and_no_pickle_clip_or_training_code(shapes, run_directory):
    for path in run_directory.iterdir():
        if not path.name.startswith("model."):
            path.unlink()
    code = """
import sys, promea
sys.addaudithook(lambda event, _: event in ("pickle.find_class", "socket.connect") and sys.exit(event))
assert promea.load(sys.argv[1], device="cpu").predict(sys.argv[2])[0].label
forbidden = ("open_clip", "transformers", "nvidia.dali", "promea.engine", "promea.methods", "promea.prompts")
forbidden += ("timm", "torchvision", "torch._dynamo")  # seconds of start-up
print([name for name in sys.modules if name.startswith(forbidden)])
"""
    output, errors = start_python(code, run_directory, shapes / "sketch/star/0.png").communicate()
    assert output.strip() == "[]", errors
