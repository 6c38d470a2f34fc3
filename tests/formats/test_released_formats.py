"""Files that released versions wrote. They are never regenerated: every later release must open them."""

import copy
import json
import shutil

import pytest
import torch

import promea
from promea.engine.train_step import TrainStep
from promea.errors import PromeaError
from tests.support import ROOT

RELEASED = ROOT / "tests" / "released"
# The fixture, its source domain, its styles file, the step of its checkpoint, and the tolerance of the
# final probabilities. Another processor rounds the last steps differently. promea-plus now samples other
# views in them, which changes its BatchNorm statistics.
STOPPED_RUNS = [
    ("format-1", "cartoon", "styles.safetensors", 23, 0.02),
    ("a8a36a0", "shapes/cartoon", "styles/cartoon.safetensors", 28, 0.1),
]


def assert_recorded_probabilities(model, fixture, source, tolerance):
    images = [promea.read_image(path) for path in sorted(fixture.glob(f"{source}/*/0.png"))]
    pixels = torch.stack(images).permute(0, 2, 3, 1)
    assert model.classes == ("heart", "star", "tree")
    for alignment, expected in json.loads((fixture / "probabilities.json").read_text()).items():
        torch.testing.assert_close(model(pixels, alignment), torch.tensor(expected), atol=tolerance, rtol=0)


def read_settings(run, styles):
    settings = json.loads((run / "run.json").read_text())["settings"]
    return settings | {"prepared_styles": styles, "precision": "fp32", "device": "cpu"}


@pytest.mark.parametrize("name", sorted(path.name for path in RELEASED.glob("format-*")))
def test_released_model_gives_the_recorded_probabilities(name):
    fixture = RELEASED / name
    assert_recorded_probabilities(promea.load(fixture / "finished"), fixture, "cartoon", 1e-3)
    assert promea.evaluate(fixture / "finished", fixture / "cartoon").domains["cartoon"].images == 3


@pytest.mark.parametrize("name", sorted(path.name for path in RELEASED.glob("format-*")))
def test_released_finished_run_matches_its_settings(name, tmp_path, caplog):
    run = shutil.copytree(RELEASED / name / "finished", tmp_path / "run")
    settings = read_settings(run, None if name == "format-2" else RELEASED / "format-1/styles.safetensors")
    with caplog.at_level("INFO", "promea"):
        promea.train(RELEASED / name / "cartoon", run, **settings)
    assert "already finished" in caplog.text


@pytest.mark.parametrize(("name", "source", "styles", "step", "tolerance"), STOPPED_RUNS)
def test_released_run_resumes_unless_an_option_changed(
    name, source, styles, step, tolerance, tmp_path, monkeypatch
):
    fixture = RELEASED / name
    run = shutil.copytree(fixture / "stopped", tmp_path / "run")
    settings = read_settings(run, fixture / styles)
    with pytest.raises(PromeaError, match=r"noise: was 0\.[46], is now 0\.1"):
        promea.train(fixture / source, run, **settings | {"options": settings["options"] | {"noise": 0.1}})

    stored_tensors, states, run_step = torch.load(run / "checkpoint.pt")["tensors"], {}, TrainStep.__call__

    def run_recorded_step(train_step, step_index, *inputs):
        states[step_index] = copy.deepcopy(train_step.get_state())
        return run_step(train_step, step_index, *inputs)

    monkeypatch.setattr(TrainStep, "__call__", run_recorded_step)
    model = promea.train(fixture / source, run, **settings)
    assert list(states) == list(range(step, 30))
    torch.testing.assert_close(states[step], stored_tensors, atol=0, rtol=0)
    model.classifier.reference = None  # the recorded probabilities are uncalibrated
    assert_recorded_probabilities(model, fixture, source, tolerance)
