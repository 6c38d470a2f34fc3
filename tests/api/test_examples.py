import re
import runpy
import sys

import pytest

import promea
from tests.support import ROOT, TINY_SETTINGS


@pytest.mark.parametrize(
    ("name", "options", "modes"),
    [
        ("pytorch_loop.py", [], ["off", "gate", "blend"]),
        ("lightning_module.py", ["--backbone", "test_resnet"], ["blend"]),
    ],
)
def test_training_loop_example_prints_accuracies(
    name, options, modes, shapes, prepared_settings, monkeypatch, capsys, tmp_path
):
    if "lightning" in name:
        pytest.importorskip("lightning")
    tiny_arguments = [
        "--styles",
        prepared_settings["prepared_styles"],
        "--epochs",
        1,
        "--size",
        32,
        "--no-pretrained",
    ]
    arguments = [name, shapes / "photo", shapes / "sketch", *tiny_arguments, *options]
    monkeypatch.setattr(sys, "argv", list(map(str, arguments)))
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
    assert re.findall(r"alignment (\w+): \d+\.\d%", capsys.readouterr().out) == modes
    assert not list(tmp_path.iterdir())


def test_custom_method_example_applies_and_validates_option(shapes, tmp_path):
    settings = TINY_SETTINGS | {"method": ROOT / "examples/own_method.py"}
    models = [
        promea.train(shapes, tmp_path / str(most), **settings, options={"most": most}) for most in (0, 1)
    ]
    assert models[0].classifier.config.method == "own_method.py"
    first, second = (model.predict(shapes / "sketch/star/0.png")[0].confidence for model in models)
    assert first != second
    with pytest.raises(promea.PromeaError, match="most must be from 0 to 1, but got 2"):
        promea.train(shapes, tmp_path / "run", **settings, options={"most": 2})
