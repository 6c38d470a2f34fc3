"""The manual's commands run, its generated pages are current, and its site builds without a broken link."""

import dataclasses
import re
import runpy
import shlex
import shutil
import subprocess
import sys

import pytest

import promea
from promea.cli import COMMANDS, main
from promea.config.settings import RuntimeConfig, TrainConfig
from promea.experiments.sweeps.config import SweepConfig
from tests.support import ROOT, TINY_SETTINGS, to_cli_arguments

DOCS = ROOT / "docs"
MAX_HAND_WRITTEN_WORDS = 12_000


def read_code_blocks(page):
    return re.findall(r"(?ms)^```(sh|python)\n(.*?)^```", (DOCS / page).read_text(encoding="utf-8"))


def test_tutorial_runs_with_a_tiny_model(shapes, tmp_path, monkeypatch, capsys):
    pytest.importorskip("onnxruntime")
    shutil.copytree(shapes, tmp_path / "promea-demo" / "shapes")
    monkeypatch.chdir(tmp_path)
    for language, code in read_code_blocks("tutorial.md"):
        if language == "python":
            exec(code, {})
            continue
        for program, *arguments in map(shlex.split, code.splitlines()):
            if program == "promea":
                tiny_options = to_cli_arguments(TINY_SETTINGS) if arguments[0] == "train" else []
                assert main([*arguments, *tiny_options]) == 0
            else:
                monkeypatch.setattr(sys, "argv", arguments)
                runpy.run_path(str(ROOT / arguments[0]), run_name="__main__")
    stdout = capsys.readouterr().out
    predicted, served = re.findall(r"star/0\.png[,\t](\w+)", stdout)
    assert predicted == served and "Balanced accuracy on the 30 labeled images" in stdout


def test_method_of_the_manual_trains(shapes, tmp_path):
    (_, code), _ = read_code_blocks("own-method.md")
    (method := tmp_path / "small_logits.py").write_text(code)
    model = promea.train(shapes, tmp_path / "run", **TINY_SETTINGS | {"method": method})
    assert model.classifier.config.method == "small_logits.py" and len(code.splitlines()) <= 10


def test_command_reference_has_every_command_and_setting():
    text = (DOCS / "reference" / "cli.md").read_text(encoding="utf-8")
    assert re.findall(r"(?m)^## promea (.*)", text) == list(COMMANDS)
    fields = (x for config in (TrainConfig, RuntimeConfig, SweepConfig) for x in dataclasses.fields(config))
    assert {x.name for x in fields if f"--{x.name.replace('_', '-')} " not in text} == {"options"}


def test_accuracy_page_matches_the_result_files():
    from bench import accuracy

    assert accuracy.render_page() in accuracy.PAGE.read_text(encoding="utf-8")


def test_hand_written_pages_are_short():
    text = " ".join(path.read_text(encoding="utf-8") for path in (ROOT / "README.md", *DOCS.rglob("*.md")))
    hand_written = re.sub("(?s)<!-- results:start -->.*?<!-- results:end -->", "", text)
    assert len(hand_written.split()) <= MAX_HAND_WRITTEN_WORDS


def test_site_builds_without_warnings(tmp_path):
    pytest.importorskip("zensical")
    shutil.copytree(DOCS, tmp_path / "docs")
    shutil.copy(ROOT / "zensical.toml", tmp_path)
    (tmp_path / "promea").symlink_to(ROOT / "promea")
    command = [sys.executable, "-m", "zensical", "build", "--strict"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    assert 'id="promea.train"' in (tmp_path / "site/reference/python/index.html").read_text(encoding="utf-8")
