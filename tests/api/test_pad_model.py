"""Every entry point gives a model that was trained with resize="pad" the same pixels."""

import json
import runpy

import numpy as np
import pytest
import torch
from PIL import Image

import promea
from promea.cli import main
from promea.config.settings import RuntimeConfig
from promea.data.loading.image_decoding import load_resized_image
from promea.errors import PromeaError
from promea.evaluation.evaluator import evaluate_modes
from tests.support import ROOT, TINY_SETTINGS, to_cli_arguments

SETTINGS = TINY_SETTINGS | {"method": "erm", "steps": 40, "learning_rate": 0.05, "precision": "fp32"}


def write_images(directory):
    """The classes differ only in their aspect ratio, so a stretched image has no class information."""
    rng = np.random.default_rng(0)
    for domain in ("photo", "target"):
        for label, size in {"tall": (50, 130), "wide": (130, 50)}.items():
            (directory / domain / label).mkdir(parents=True)
            for index in range(12):
                image = Image.fromarray(rng.integers(0, 256, (6, 6, 3), np.uint8)).resize(size)
                image.save(directory / domain / label / f"{index}.png")


def read_dataset(directory):
    return [(np.array(Image.open(path)), path.parent.name) for path in sorted(directory.glob("*/*.png"))]


def test_training_evaluation_prediction_and_onnx_agree(tmp_path):
    data, run = tmp_path / "data", tmp_path / "run"
    write_images(data)
    assert main(["train", str(data), "--out", str(run), "--resize", "pad", *to_cli_arguments(SETTINGS)]) == 0
    record = json.loads((run / "run.json").read_text())
    assert record["settings"]["resize"] == record["recipe"]["resize"] == "pad"
    assert json.loads((run / "model.json").read_text())["preprocessing"] == "pad-antialiased-linear"
    with pytest.raises(PromeaError, match="resize: was 'pad', is now 'stretch'"):
        promea.train(data, run, **SETTINGS, resize="stretch")

    datasets = {domain.name: read_dataset(domain) for domain in data.iterdir()}
    promea.train(datasets, tmp_path / "in-memory", **SETTINGS, resize="pad")
    for directory in (run, tmp_path / "in-memory"):
        assert promea.evaluate(directory, data).target_mean == 100
        assert promea.evaluate(directory, datasets).target_mean == 100
    assert evaluate_modes(run, data, ["off"], None, RuntimeConfig(device="cpu"))["off"].target_mean == 100

    model, paths = promea.load(run, device="cpu", precision="fp32"), sorted(data.glob("target/*/*.png"))
    pixels = torch.from_numpy(np.stack([load_resized_image(path, 32, resize="pad") for path in paths]))
    expected = model(pixels).detach().max(1).values.numpy()

    def check_predictions(predictions):
        labels, confidences = zip(*predictions, strict=True)
        assert list(labels) == [path.parent.name for path in paths]
        np.testing.assert_allclose(confidences, expected, atol=1e-4)

    arrays = [array for array, _ in datasets["target"]]
    for predictions in (
        model.predict(paths),
        [model.predict(path)[0] for path in paths],
        model.predict(arrays),
        model.predict([path.read_bytes() for path in paths]),
        model.stream(iter(arrays)),
        model.stream(map(Image.open, paths)),
        model.stream(map(Image.fromarray, arrays)),
    ):
        check_predictions((prediction.label, prediction.confidence) for prediction in predictions)
    with model.classifier.network.head.register_forward_hook(lambda *_: None):
        check_predictions((prediction.label, prediction.confidence) for prediction in model.predict(paths))

    onnxruntime = pytest.importorskip("onnxruntime")
    promea.export_model(run, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx", providers=["CPUExecutionProvider"])
    check_predictions(runpy.run_path(str(ROOT / "examples" / "serve_onnx.py"))["classify"](session, paths))
