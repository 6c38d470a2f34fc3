import csv
import shutil

import pytest

import promea
from promea.cli import main
from promea.errors import PromeaError


def test_rows_and_page_agree_with_the_scores_and_with_predict(tiny_run, writable_shapes, tmp_path):
    domain = (writable_shapes / "sketch").rename(writable_shapes / "=<b>sketch")
    (domain / "star" / "0.png").write_bytes(b"corrupt")
    table, page = tmp_path / "rows.csv", tmp_path / "errors.html"
    result = promea.evaluate(tiny_run, writable_shapes, predictions=table, errors=page, precision="fp32")
    rows = list(csv.DictReader(table.read_text().splitlines()))
    assert len(rows) == sum(scores.images for scores in result.domains.values())
    assert page.read_text().count("<img") == sum(row["label"] != row["true_label"] for row in rows) > 0
    assert "<b>" not in page.read_text() and "=&lt;b&gt;sketch" in page.read_text()

    rows = [row for row in rows if row["domain"] == "'=<b>sketch"]
    predictions = promea.load(tiny_run, precision="fp32").predict([row["path"] for row in rows])
    assert len(rows) == result.domains[domain.name].images
    for row, prediction in zip(rows, predictions, strict=True):
        assert (row["true_label"], row["label"]) == (row["path"].split("/")[-2], prediction.label)
        assert float(row["confidence"]) == pytest.approx(prediction.confidence, abs=1e-3)


def test_command_replaces_only_its_own_output(tiny_run, shapes, tmp_path):
    page = tmp_path / "errors.html"
    assert [main(["evaluate", str(tiny_run), str(shapes), "--errors", str(page)]) for _ in range(2)] == [0, 0]
    shutil.copy(__file__, page)
    with pytest.raises(PromeaError, match="not overwritten"):
        promea.evaluate(tiny_run, shapes, errors=page)
    with pytest.raises(PromeaError, match="the same file"):
        promea.evaluate(tiny_run, shapes, errors=tmp_path / "out", predictions=tmp_path / "out")
