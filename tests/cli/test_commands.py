import csv
import io
import json
import os
import shutil

import pytest

import promea
from promea.cli import COMMANDS, main
from tests.support import TINY_SETTINGS, read_weights, start_python, to_cli_arguments


@pytest.fixture
def command(capsys):
    def run(*arguments):
        return main([str(argument) for argument in arguments]), *capsys.readouterr()

    return run


def rows_of(text):
    return list(csv.DictReader(io.StringIO(text)))


def test_help_imports_no_heavy_library():
    code = """
import contextlib, sys
from promea.cli import COMMANDS, main
for words in ["", *COMMANDS]:
    with contextlib.suppress(SystemExit):
        main([*words.split(), "--help"])
print(sorted({"torch", "numpy", "PIL"} & set(sys.modules)))
"""
    output, errors = start_python(code).communicate()
    assert output.splitlines()[-1] == "[]", errors
    assert all(f"usage: promea {name}" in output for name in COMMANDS)


def test_train_equals_the_python_api_and_flags_override_the_config(
    command, shapes, prepared_settings, tmp_path
):
    shutil.copy(prepared_settings["prepared_styles"], tmp_path / "near.safetensors")
    (tmp_path / "run.toml").write_bytes(
        b'\xef\xbb\xbfseed = 5\r\nlearning-rate = 0.01\r\nprepared_styles = "near.safetensors"\r\n'
        b"[options]\r\nalpha = 0.1\r\nbeta = 0.2\r\n"
    )
    extra = ["--config", tmp_path / "run.toml", "--seed=0", "--set", "beta=1", "mixing=cosine"]
    status, output, _ = command(
        "train", shapes, "--out", tmp_path / "cli", *to_cli_arguments(TINY_SETTINGS), *extra
    )
    assert (status, output) == (0, "")
    options = {"alpha": 0.1, "beta": 1, "mixing": "cosine"}
    promea.train(shapes, tmp_path / "api", **prepared_settings, learning_rate=0.01, options=options)
    assert read_weights(tmp_path / "cli") == read_weights(tmp_path / "api")


def test_evaluate_prints_one_json_object_or_a_table(command, shapes, tiny_run):
    status, output, _ = command("evaluate", tiny_run, shapes, "--json", "--alignment", "gate")
    result = json.loads(output)
    assert (status, result["source"], result["alignment"]) == (0, "photo", "gate")
    targets = [result["domains"][name]["accuracy"] for name in ("cartoon", "painting", "sketch")]
    assert result["target_mean"] == pytest.approx(sum(targets) / 3)
    last_line = command("evaluate", tiny_run, shapes, "--alignment", "gate")[1].splitlines()[-1]
    assert last_line.endswith(f"{result['target_mean']:.1f}")


def test_evaluate_fails_on_an_unreadable_image_unless_told_to_skip(command, writable_shapes, tiny_run):
    (writable_shapes / "sketch/star/0.png").write_bytes(b"")
    for extra, expected in (([], 1), (["--skip-bad-files"], 0)):
        status, _, errors = command("evaluate", tiny_run, writable_shapes, *extra)
        assert status == expected
        assert "sketch/star/0.png" in errors


def test_predict_gives_a_bad_file_an_error_row_and_goes_on(command, writable_shapes, tiny_run, tmp_path):
    bad = writable_shapes / "sketch/arrow/0.png"
    bad.write_bytes(b"not an image")
    out = tmp_path / "new" / "labels.csv"
    status, _, errors = command(
        "predict", tiny_run, writable_shapes / "sketch", writable_shapes / "photo/star/0.png", "--out", out
    )
    rows = rows_of(out.read_text())
    assert (status, len(rows), list(rows[0])) == (1, 37, ["path", "label", "confidence", "error"])
    assert [(row["path"], row["label"]) for row in rows if row["error"]] == [(str(bad), "")]
    assert str(bad) in errors
    assert command("predict", tiny_run, bad)[0] == 1


def test_class_names_stay_text_in_the_csv(command, shapes, tmp_path):
    for own, name in (("heart", "=1+1"), ("star", '@a,"b"')):
        shutil.copytree(shapes / "photo" / own, tmp_path / "photo" / name)
    promea.train(tmp_path / "photo", tmp_path / "run", **TINY_SETTINGS, method="erm")
    labels = {row["label"] for row in rows_of(command("predict", tmp_path / "run", shapes / "sketch")[1])}
    assert labels
    assert labels <= {"'=1+1", '\'@a,"b"'}


def test_names_in_any_script_or_encoding_survive(shapes, clip_settings, tmp_path):
    names = ["心臓", os.fsdecode(b"\xe9toile")]
    for own, name in zip(("heart", "star"), names, strict=True):
        shutil.copytree(shapes / "photo" / own, tmp_path / "photo" / name)
    assert set(promea.train(tmp_path / "photo", tmp_path / "run", **clip_settings).classes) == set(names)
    code = "import sys, promea.cli; sys.exit(promea.cli.main())"
    strict = os.environ | {"PYTHONIOENCODING": "utf-8:strict"}
    process = start_python(
        code, "predict", tmp_path / "run", tmp_path / "photo", env=strict, errors="surrogateescape"
    )
    assert {row["path"].split("/")[-2] for row in rows_of(process.communicate()[0])} == set(names)


def test_predict_does_not_overwrite_a_picture(command, writable_shapes, tiny_run):
    picture = writable_shapes / "sketch/star/0.png"
    content = picture.read_bytes()
    assert command("predict", tiny_run, writable_shapes, "--out", picture)[0] == 1
    assert picture.read_bytes() == content


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("train {tmp}/nowhere --out {tmp}/run", "nowhere"),
        ("train {data} --source moon --out {tmp}/run", "moon"),
        ("train {data} --out {tmp}/run", "--source"),
        ("train {data} --out {tmp}/run --config {tmp}/no.toml", "no.toml"),
        ("train {data} --out {tmp}/run --set alpha", "NAME=VALUE"),
        ("train {data} --out {tmp}/run --source photo --class-map {tmp}/no.csv", "no.csv"),
        ("train {data} --out {tmp}/run --source photo --prepared-styles {tmp}/no.styles", "no.styles"),
        ("evaluate {tmp}/no-run {data}", "no-run"),
        ("evaluate {run} {tmp}/nowhere", "nowhere"),
        ("predict {run} {tmp}/no.png", "no.png"),
        ("predict {run} {tmp}", "no image"),
        ("data check {tmp}/nowhere", "nowhere"),
        ("fly", "fly"),
    ],
)
def test_a_mistake_gives_one_message_that_names_it(command, shapes, tiny_run, tmp_path, arguments, named):
    status, output, errors = command(
        *(w.format(tmp=tmp_path, data=shapes, run=tiny_run) for w in arguments.split())
    )
    assert (status, output, errors.count("\n")) == (1, "", 1)
    assert named in errors


def test_data_check_counts(command, shapes):
    status, output, _ = command("data", "check", shapes, "--json")
    assert (status, json.loads(output)["domains"]["sketch"]["images"]) == (0, 36)


def test_doctor_names_the_back_ends(command):
    status, output, _ = command("doctor", "--device", "cpu")
    assert status == 0
    assert "in use" in output
    assert "Pillow" in output


@pytest.mark.models
def test_demo_trains_both_methods_with_the_real_models(command, tmp_path, monkeypatch):
    from promea.config import recipes
    from promea.prompts import jacobian

    monkeypatch.setitem(recipes.RECIPES, "quick", lambda images: recipes.Recipe(image_size=64, views=640))
    for name, value in (("IMAGES", 6), ("FEWEST_IMAGES", 6)):
        monkeypatch.setattr(jacobian, name, value)
    status, output, _ = command("demo", "--out", tmp_path)
    scores = {line.split()[0]: [*map(float, line.split()[1:])] for line in output.splitlines()[-2:]}
    assert (status, list(scores)) == (0, ["erm", "promea"])
    assert scores["promea"][-1] == pytest.approx(
        promea.evaluate(tmp_path / "promea", tmp_path / "shapes").target_mean, abs=0.06
    )
    assert min(scores["erm"][0], scores["promea"][0]) > 100 / 6
