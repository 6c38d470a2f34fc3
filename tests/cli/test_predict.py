import csv
import functools
import io
import json
import os
import random
import shutil
import sys

import pytest

import promea
from promea.cli import predict
from promea.cli.prediction_rows import format_rows
from promea.serving.model import Model
from promea.serving.prediction import Prediction
from tests.support import TINY_SETTINGS, start_python


@pytest.fixture
def run_predict(run_cli, tiny_run):
    return functools.partial(run_cli, "predict", tiny_run)


def parse_csv(text):
    return list(csv.DictReader(io.StringIO(text)))


def test_rows_follow_order_of_paths_patterns_lists_and_stdin(run_predict, shapes, tmp_path, monkeypatch):
    paths = [f"{shapes}/sketch/star/{number}.png" for number in range(5)]
    (tmp_path / "one.txt").write_text(f"{paths[2]}\ngone.png\n")
    (tmp_path / "two.csv").write_text(f"id,path\n1,{paths[3]}\n")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(paths[4].encode())))
    monkeypatch.setattr(predict, "MAX_PATH_BYTES_IN_MEMORY", 100)
    lists = ["--list", tmp_path / "one.txt", "--list", tmp_path / "two.csv"]
    status, output, errors = run_predict(paths[0], f"{shapes}/sk*/**/star/1.*", "-", *lists)
    rows = parse_csv(output)
    assert [row["path"] for row in rows] == [*paths[:3], "gone.png", *paths[3:]]
    assert (status, [row["path"] for row in rows if row["error"]]) == (1, ["gone.png"])
    assert "1 of 6" in errors
    assert run_predict(*lists, "--skip-bad-files")[0] == 0


def test_top_k_matches_between_csv_and_jsonl(run_predict, shapes, tmp_path):
    (tmp_path / "bad.png").write_bytes(b"no image")
    for name in ("rows.csv", "rows.jsonl"):
        paths = shapes / "sketch/star/0.png", tmp_path / "bad.png"
        assert run_predict(*paths, "--top-k", 9, "--out", tmp_path / name)[0] == 1
    header, valid_row, error_row = csv.reader((tmp_path / "rows.csv").read_text().splitlines())
    valid_object, error_object = map(json.loads, (tmp_path / "rows.jsonl").read_text().splitlines())
    assert header[:6] == ["path", "label", "confidence", "error", "label_2", "confidence_2"]
    assert len(header) == len(valid_row) == len(error_row) == 4 + 2 * 6
    assert (header[-2:], error_row[-2:]) == (["ood_score", "needs_review"], ["", ""])
    assert valid_object["ood_score"] == pytest.approx(float(valid_row[-2]), abs=1e-4)
    assert valid_object["needs_review"] is json.loads(valid_row[-1])
    assert [valid_row[1], *valid_row[4:-2:2]] == [entry["label"] for entry in valid_object["top"]]
    assert sum(entry["confidence"] for entry in valid_object["top"]) == pytest.approx(1, abs=1e-4)
    assert (valid_object["label"], valid_object["confidence"]) == (
        valid_row[1],
        pytest.approx(float(valid_row[2]), abs=1e-4),
    )
    assert error_object == {
        "path": error_row[0],
        "label": None,
        "confidence": None,
        "ood_score": None,
        "needs_review": None,
        "error": error_row[3],
        "top": [],
    }
    top_1_row = json.loads(run_predict(shapes / "sketch/star/0.png", "--format", "jsonl")[1])
    assert list(top_1_row) == header[:4] + header[-2:]


def test_interrupted_or_failed_job_preserves_previous_output(run_predict, shapes, tmp_path, monkeypatch):
    output_path, stream_batches = tmp_path / "rows.csv", Model.stream_batches
    assert [run_predict(shapes / "sketch" / name, "--out", output_path)[0] for name in ("tree", "star")] == [
        0,
        0,
    ]
    expected = output_path.read_text()
    assert expected.count("/star/") == 6
    assert run_predict(__file__, "--out", output_path)[0] == 1

    def interrupt_after_one_batch(*arguments, **options):
        yield next(stream_batches(*arguments, **options))
        raise KeyboardInterrupt

    monkeypatch.setattr(Model, "stream_batches", interrupt_after_one_batch)
    assert run_predict(shapes / "photo", "--out", output_path)[0] == 130
    assert [path.read_text() for path in tmp_path.iterdir()] == [expected]


def test_arbitrary_text_round_trips_through_rows():
    generator = random.Random(0)
    for _ in range(300):
        text = "".join(generator.choices(['"', ",", "\r", "\n", "=", "é", "\udce9", "\u2028", "a"], k=4))
        prediction, outputs = Prediction(text, text, 0.5, None), {}
        prediction.top = ((text, 0.5), (text, 0.25))
        for format in ("csv", "jsonl"):
            outputs[format] = format_rows([prediction], format, 2)
        (line,) = outputs["jsonl"].splitlines()
        assert json.loads(line)["top"][1]["label"] == text
        (row,) = csv.reader(io.StringIO(outputs["csv"], newline=""))
        assert {row[0], row[1], row[4]} == {"'" * (text[0] in "=\r") + text}


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("", "PATH"),
        ("{data}/*.gif", "no image matches"),
        ("--list {tmp}/no.txt", "no.txt"),
        ("{tmp}/list.csv", "--list"),
        ("--list {tmp}/list.csv --out {tmp}/list.csv", "is an input"),
        ("{data} --top-k 0", "--top-k"),
        ("{data} --out {tmp}/rows.json", ".jsonl"),
        ("{data} --out {tmp}/list.csv --format jsonl", "suffix of csv"),
        ("{data} --out {tmp}", "directory"),
        ("{data} --out {tmp}/list.csv", "not overwritten"),
        ("{data} --out {tmp}/a.csv --out {tmp}/b.csv", "--out takes one value"),
    ],
)
def test_invalid_input_prints_one_error_and_modifies_no_file(
    run_predict, shapes, tmp_path, arguments, expected
):
    (tmp_path / "list.csv").write_text(f"{shapes}\n")
    status, _, errors = run_predict(*(word.format(tmp=tmp_path, data=shapes) for word in arguments.split()))
    assert (status, expected in errors, errors.count("\n")) == (1, True, 1)
    assert [path.read_text() for path in tmp_path.iterdir()] == [f"{shapes}\n"]


def test_unreadable_file_gets_error_row_and_prediction_continues(
    run_cli, writable_shapes, tiny_run, tmp_path
):
    unreadable_path = writable_shapes / "sketch/arrow/0.png"
    unreadable_path.write_bytes(b"not an image")
    output_path = tmp_path / "new" / "labels.csv"
    status, _, errors = run_cli(
        "predict",
        tiny_run,
        writable_shapes / "sketch",
        writable_shapes / "photo/star/0.png",
        "--out",
        output_path,
    )
    rows = parse_csv(output_path.read_text())
    assert (status, len(rows), list(rows[0])) == (
        1,
        37,
        ["path", "label", "confidence", "error", "ood_score", "needs_review"],
    )
    assert [(row["path"], row["label"]) for row in rows if row["error"]] == [(str(unreadable_path), "")]
    assert str(unreadable_path) in errors
    assert run_cli("predict", tiny_run, unreadable_path)[0] == 1


def test_csv_escapes_formulas_in_class_names(run_cli, shapes, tmp_path):
    for class_name, name in (("heart", "=1+1"), ("star", '@a,"b"')):
        shutil.copytree(shapes / "photo" / class_name, tmp_path / "photo" / name)
    promea.train(tmp_path / "photo", tmp_path / "run", **TINY_SETTINGS, method="erm")
    labels = {row["label"] for row in parse_csv(run_cli("predict", tmp_path / "run", shapes / "sketch")[1])}
    assert labels
    assert labels <= {"'=1+1", '\'@a,"b"'}


def test_non_ascii_and_undecodable_class_names_round_trip(shapes, clip_settings, tmp_path):
    names = ["心臓", os.fsdecode(b"\xe9toile")]
    for class_name, name in zip(("heart", "star"), names, strict=True):
        shutil.copytree(shapes / "photo" / class_name, tmp_path / "photo" / name)
    assert set(promea.train(tmp_path / "photo", tmp_path / "run", **clip_settings).classes) == set(names)
    code = "import sys, promea.cli; sys.exit(promea.cli.main())"
    environment = os.environ | {"PYTHONIOENCODING": "utf-8:strict"}
    process = start_python(
        code, "predict", tmp_path / "run", tmp_path / "photo", env=environment, errors="surrogateescape"
    )
    assert {row["path"].split("/")[-2] for row in parse_csv(process.communicate()[0])} == set(names)


def test_output_does_not_overwrite_image(run_cli, writable_shapes, tiny_run):
    image_path = writable_shapes / "sketch/star/0.png"
    content = image_path.read_bytes()
    assert run_cli("predict", tiny_run, writable_shapes, "--out", image_path)[0] == 1
    assert image_path.read_bytes() == content
