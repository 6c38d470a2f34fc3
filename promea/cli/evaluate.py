"""promea evaluate"""

import heapq
import json
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from promea.api import evaluate
from promea.cli.parsing import DataArgument, RunArgument, parse_command
from promea.cli.process_setup import prepare_process
from promea.cli.text_tables import format_table
from promea.config.settings import Alignment, RuntimeConfig, TableConfig
from promea.errors import format_names, format_unreadable_report, require
from promea.methods.registry import format_method_label
from promea.utils.progress import log

if TYPE_CHECKING:
    from promea.evaluation.results import Evaluation

# With more classes than this, the text lists only the least accurate. The JSON always has all of them.
MAX_LISTED_CLASSES = 20
MAX_LISTED_ERRORS = 10
LINE_WIDTH = 100
# The majority baseline is printed if it is at least this multiple of chance accuracy.
IMBALANCE_FACTOR = 1.3


@dataclass(frozen=True)
class EvaluateCommand:
    run: RunArgument
    data: DataArgument
    runtime: RuntimeConfig
    table: TableConfig
    alignment: Alignment | None = None
    """By default the mode that is saved with the model."""
    class_map: Path | None = None
    """A CSV or JSON file that renames the data's classes to the model's."""
    shared_classes: bool = False
    """Score only the classes that the model knows, and count the images that are excluded."""
    skip_bad_files: bool = False
    """Exit with success even if some images cannot be read. They are listed either way."""
    predictions: Path | None = None
    """Write each scored image's true label and prediction to this CSV file."""
    errors: Path | None = None
    """Write each domain's most confident errors to this HTML file."""
    json: bool = False
    """Print one JSON object, with every class and every cell of the confusion matrices."""


def main(arguments: Sequence[str]) -> None:
    command = parse_command(EvaluateCommand, "evaluate", arguments)
    prepare_process()
    result = evaluate(
        command.run,
        command.data,
        alignment=command.alignment,
        class_map=command.class_map,
        shared_classes=command.shared_classes,
        predictions=command.predictions,
        errors=command.errors,
        **vars(command.table) | vars(command.runtime),
    )
    print(json.dumps(result.to_dict(), indent=2) if command.json else _format_evaluation(result))
    if result.unreadable:
        report = f"{format_unreadable_report(result.unreadable)}\nThe scores exclude them."
        require(command.skip_bad_files, f"{report} Repair or remove them, or pass --skip-bad-files.")
        log.warning(report)


def _format_evaluation(result: "Evaluation") -> str:
    """The summary is last, so that it stays visible in a terminal."""
    matrices = [_format_confusion_matrix(name, scores.confusion) for name, scores in result.domains.items()]
    sections = [*matrices, _format_class_accuracies(result)] if matrices else []
    sections += [_format_notes(result), _format_summary(result)]
    return "\n\n".join(filter(None, ("\n".join(lines) for lines in sections)))


def _format_notes(result: "Evaluation") -> Iterator[str]:
    for name, scores in result.domains.items():
        if scores.majority_baseline >= IMBALANCE_FACTOR * 100 / len(scores.classes):
            yield f"{name}: always predicting its most frequent class scores {scores.majority_baseline:.1f}"
        if scores.excluded_duplicates:
            kind = "source or labeled" if result.adapted else "source"
            yield f"{name}: {scores.excluded_duplicates:,} duplicates of {kind} images are excluded"
        if scores.excluded_unknown_classes:
            yield f"{name}: {scores.excluded_unknown_classes:,} images of unknown classes are excluded"
    for name, classes in result.unscored_classes.items():
        yield f"{name}: no image of {format_names(classes, 5)} is scored"


def _format_summary(result: "Evaluation") -> Iterator[str]:
    header = ["domain", "images", "accuracy", "balanced accuracy"]
    if result.alignment != "off":
        header.append("% aligned" if result.alignment == "gate" else "% the gate would align")
    rows: list[list[object]] = []
    for name, scores in result.domains.items():
        title = f"{name} (source, held out)" if name in result.sources else name
        rows.append([title, scores.images, scores.accuracy, scores.class_mean, scores.gate_aligned])
    if result.target_mean is not None:
        rows.append(
            [f"mean of {'other' if result.adapted else 'unseen'} domains", "", result.target_mean, "", ""]
        )
    sources = " + ".join(result.sources)
    adapted = ", then adapted to a target: this is not domain generalization" * result.adapted
    method = format_method_label(result.method)
    yield f"{method} trained on {sources}, alignment {result.alignment}{adapted}\n"
    yield from format_table(header, [row[: len(header)] for row in rows])


def _format_class_accuracies(result: "Evaluation") -> Iterator[str]:
    domains = {name: scores.classes for name, scores in result.domains.items()}
    classes = sorted({name for accuracies in domains.values() for name in accuracies})

    def compute_mean_accuracy(name: str) -> float:
        return statistics.fmean(accuracies[name] for accuracies in domains.values() if name in accuracies)

    if len(classes) > MAX_LISTED_CLASSES:
        yield f"The {MAX_LISTED_CLASSES} least accurate of {len(classes):,} classes\n"
        classes = heapq.nsmallest(MAX_LISTED_CLASSES, classes, key=compute_mean_accuracy)
    else:
        yield "Accuracy by class\n"
    rows = [[name, *(accuracies.get(name, "-") for accuracies in domains.values())] for name in classes]
    yield from format_table(["class", *domains], rows)


def _format_confusion_matrix(domain: str, counts: dict[str, dict[str, int]]) -> Iterator[str]:
    classes = sorted({*counts, *(predicted for row in counts.values() for predicted in row)})
    if len(classes) > MAX_LISTED_CLASSES:
        yield from _format_frequent_errors(domain, counts)
        return
    headings, titles = classes, classes
    if sum(len(name) + 2 for name in classes) + max(map(len, classes)) > LINE_WIDTH:
        headings = [str(number) for number in range(1, len(classes) + 1)]
        titles = [f"{number:>2} {name}" for number, name in zip(headings, classes, strict=True)]
    rows = [
        [title, *(counts.get(label, {}).get(predicted, 0) for predicted in classes)]
        for title, label in zip(titles, classes, strict=True)
    ]
    yield f"Confusion in {domain}: rows are true classes, and columns are predicted classes\n"
    yield from format_table(["", *headings], rows)


def _format_frequent_errors(domain: str, counts: dict[str, dict[str, int]]) -> Iterator[str]:
    cells = ((label, predicted, count) for label, row in counts.items() for predicted, count in row.items())
    errors = heapq.nlargest(MAX_LISTED_ERRORS, (c for c in cells if c[0] != c[1]), key=lambda cell: cell[2])
    yield f"Most frequent errors in {domain}\n" if errors else f"No errors in {domain}"
    yield from format_table(["class", "predicted as", "images"], errors)
