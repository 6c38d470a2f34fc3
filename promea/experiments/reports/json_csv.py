"""A report for other programs: JSON records, and CSV files of them."""

import csv
import io
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from promea.experiments.reports import tables
from promea.experiments.reports.comparisons import Comparison
from promea.experiments.reports.rows import Row, detect_collapse
from promea.experiments.sweeps.results import RunResult, format_changes
from promea.experiments.sweeps.studies import BASELINE_METHOD
from promea.methods.registry import format_method_label, is_approximation
from promea.utils.text import escape_spreadsheet_cell

type Record = dict[str, Any]


def build_json_report(results: Mapping[Path, RunResult], comparisons: Sequence[Comparison]) -> Record:
    runs, failed = [], []
    for directory, result in results.items():
        record = _build_run_record(directory, result)
        if result.error is not None:
            failed.append(record | {"error": result.error})
            continue
        scores = {
            "target_mean": result.compute_target_mean(),
            "validation_accuracy": result.get_validation_accuracy(),
            "alignment": result.mode,
            "domains": msgspec.to_builtins(result.modes[result.mode]),
            "excluded_duplicates": result.count_excluded_duplicates(),
            "target_mean_by_alignment": {mode: result.compute_target_mean(mode) for mode in result.modes},
            "views": result.training.views if result.training else 0,
            "seconds": result.training.seconds if result.training else 0,
            "cpu_seconds": result.training.cpu_seconds if result.training else None,
            "collapsed": detect_collapse(result) is not None,
        }
        runs.append(record | scores)
    return {"runs": runs, "failed": failed} | _summarize_comparisons(comparisons)


def render_csv_files(results: Mapping[Path, RunResult], comparisons: Sequence[Comparison]) -> dict[str, str]:
    runs, classes = [], []
    for directory, result in results.items():
        run = _build_run_record(directory, result)
        for mode, domains in result.modes.items():
            for domain, scores in domains.items():
                key = run | {"alignment": mode, "default": mode == result.default_mode, "domain": domain}
                columns = ("images", "accuracy", "class_mean", "excluded_duplicates")
                runs.append(key | {name: getattr(scores, name) for name in columns})
                if mode == result.mode:
                    classes += [key | {"class": name, "accuracy": x} for name, x in scores.classes.items()]
    files = _summarize_comparisons(comparisons) | {"runs": runs, "classes": classes}
    return {f"{name}.csv": _render_csv(records) for name, records in files.items() if records}


def _build_run_record(directory: Path, result: RunResult) -> Record:
    run_fields = {"source": result.source, "seed": result.seed, "folder": directory.name}
    return _describe_variant(result) | run_fields


def _describe_variant(result: RunResult) -> Record:
    return {
        "data": result.data.name,
        "recipe": result.recipe or None,
        "target_images": result.target_images,
        "method": result.method,
        "approximation": is_approximation(result.method, result.recipe),
        "changes": result.changes,
        "revision": result.revision,
        "precision": result.precision,
    }


def _summarize_comparisons(comparisons: Sequence[Comparison]) -> dict[str, list[Record]]:
    """`summary` has every grid point, and `selected` one record for each grid."""
    summary, selected = [], []
    for comparison in comparisons:
        summary += [_summarize_row(comparison, row) for row in comparison.rows]
        selected_on = "target" if comparison.options.is_oracle else "source"
        selected += [
            _summarize_row(comparison, row) | {"selected_on": selected_on}
            for row in comparison.selected_rows
            if row.candidates
        ]
    return {"summary": summary, "selected": selected}


def _summarize_row(comparison: Comparison, row: Row) -> Record:
    sources = comparison.sources
    accuracy, gain = row.average_over_sources(sources), row.compute_gain(comparison.find_baseline(row))
    low, high = gain.confidence_interval or (None, None)
    counts = [run.count_excluded_duplicates() for run in row.finished_runs.values()]
    return _describe_variant(row.representative) | {
        "changes": row.changes,
        "label": row.label,
        "by_source": {source: row.average_over_sources([source]).mean for source in sources},
        "mean": accuracy.mean,
        "spread": accuracy.std,
        "seeds": len(accuracy.values),
        "gain_over_erm": row.compute_gain(comparison.find_baseline(row, BASELINE_METHOD)).mean,
        "gain_low": low,
        "gain_high": high,
        "pairs": len(gain.values),
        "views": tables.summarize_cost(row, "views", sources).mean,
        "seconds": tables.summarize_cost(row, "seconds", sources).mean,
        "published": [round(mean, 2) for mean in tables.list_published_means(row, sources)],
        "notes": tables.list_row_notes(row, sources),
        "alignment": row.alignment if row.finished_runs else None,
        "excluded_duplicates": max((count for count in counts if count is not None), default=None),
        "protocol": comparison.protocol,
        "baseline": comparison.options.baseline,
        "gain": gain.mean,
    }


def _render_csv(records: Sequence[Record]) -> str:
    rows = [{name: _format_cell(value) for name, value in _flatten_record(record)} for record in records]
    writer = csv.DictWriter(text := io.StringIO(), list(dict.fromkeys(name for row in rows for name in row)))
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def _flatten_record(record: Record) -> Iterator[tuple[str, object]]:
    for name, value in record.items():
        if name == "by_source":
            yield from ((f"source {source}", mean) for source, mean in value.items())
        elif name != "approximation":
            yield name, format_method_label(value, record["recipe"]) if name == "method" else value


def _format_cell(value: object) -> object:
    if isinstance(value, dict):
        value = format_changes(value)
    elif isinstance(value, list):
        value = "; ".join(map(str, value))
    if isinstance(value, float):
        return round(value, 3)
    return escape_spreadsheet_cell(value) if isinstance(value, str) else value
