"""Predictions as rows of CSV or JSON Lines. One call formats a batch, to avoid per-row call overhead."""

import csv
import io
import json
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING, Literal

from promea.utils.text import escape_spreadsheet_cell

if TYPE_CHECKING:
    from promea.serving.prediction import Prediction

RowFormat = Literal["csv", "jsonl"]

SUFFIXES: dict[str, RowFormat] = {".csv": "csv", ".jsonl": "jsonl", ".ndjson": "jsonl"}
COLUMNS = ("path", "label", "confidence", "error")
REVIEW_COLUMNS = ("ood_score", "needs_review")

_escape_label = cache(escape_spreadsheet_cell)
_encode_json = json.JSONEncoder().encode


def format_header(format: RowFormat, top_k: int) -> str:
    ranked_columns = (f"{name}_{rank}" for rank in range(2, top_k + 1) for name in COLUMNS[1:3])
    return ",".join([*COLUMNS, *ranked_columns, *REVIEW_COLUMNS]) + "\n" if format == "csv" else ""


def format_rows(predictions: Sequence["Prediction"], format: RowFormat, top_k: int) -> str:
    return (_format_csv if format == "csv" else _format_json_lines)(predictions, top_k)


def _format_csv(predictions: Sequence["Prediction"], top_k: int) -> str:
    rows = [
        [escape_spreadsheet_cell(path), "", "", escape_spreadsheet_cell(error)]
        if label is None
        else [escape_spreadsheet_cell(path), _escape_label(label), f"{confidence:.4f}", ""]
        for path, label, confidence, error in predictions
    ]
    if top_k > 1:
        for row, prediction in zip(rows, predictions, strict=True):
            for label, confidence in prediction.top[1:]:
                row += _escape_label(label), f"{confidence:.4f}"
            row += [""] * (2 + 2 * top_k - len(row))
    for row, prediction in zip(rows, predictions, strict=True):
        score = prediction.ood_score
        row += ("", "") if score is None else (f"{score:.4f}", "true" if prediction.needs_review else "false")
    buffer = io.StringIO(newline="")
    csv.writer(buffer, lineterminator="\n").writerows(rows)
    return buffer.getvalue()


def _format_json_lines(predictions: Sequence["Prediction"], top_k: int) -> str:
    lines = []
    for prediction in predictions:
        path, label, confidence, error = prediction
        confidence = confidence and round(confidence, 6)
        row: dict[str, object] = {"path": path, "label": label, "confidence": confidence, "error": error}
        if top_k > 1:
            row["top"] = [{"label": name, "confidence": round(value, 6)} for name, value in prediction.top]
        row["ood_score"] = prediction.ood_score and round(prediction.ood_score, 6)
        row["needs_review"] = prediction.needs_review
        lines.append(_encode_json(row) + "\n")
    return "".join(lines)
