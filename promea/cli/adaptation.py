"""promea assess, promea adapt and promea calibrate"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import tyro

from promea import api
from promea.cli.parsing import (
    DataArgument,
    NameValuePairs,
    RunArgument,
    SourceOption,
    parse_command,
    parse_pairs,
)
from promea.cli.process_setup import prepare_process
from promea.cli.text_tables import format_table
from promea.config.settings import RuntimeConfig, TableConfig
from promea.errors import format_names, format_unreadable_report, require
from promea.utils.progress import log

ImagesArgument = Annotated[
    tuple[str, ...],
    tyro.conf.Positional,
    tyro.conf.arg(metavar="IMAGES...", help="Image files, directories to search, and quoted patterns."),
]
NewRunOption = Annotated[Path, tyro.conf.arg(metavar="NEW_RUN", help="The directory of the new model.")]


@dataclass(frozen=True)
class AssessCommand:
    run: RunArgument
    images: ImagesArgument
    runtime: RuntimeConfig
    out: Annotated[Path, tyro.conf.arg(metavar="DIRECTORY")] = Path("assessment")
    """Receives the page assessment.html, and labels.csv with the images to label."""
    skip_bad_files: bool = False
    """Exit with success even if some images cannot be read. They are listed either way."""
    json: bool = False
    """Print one JSON object."""


@dataclass(frozen=True)
class AdaptCommand:
    run: RunArgument
    images: ImagesArgument
    out: NewRunOption
    runtime: RuntimeConfig
    labels: Annotated[Path | None, tyro.conf.arg(metavar="CSV")] = None
    """A table with the columns path and label. A label may be empty, or name a new class."""
    class_frequencies: NameValuePairs = ()
    """The true frequency of each class among IMAGES, such as good=90 defective=10, or the word equal."""
    skip_bad_files: bool = False
    """Report unreadable images and continue without them."""
    json: bool = False
    """Print one JSON object."""


@dataclass(frozen=True)
class CalibrateCommand:
    run: RunArgument
    data: DataArgument
    out: NewRunOption
    runtime: RuntimeConfig
    table: TableConfig
    source: SourceOption = ()
    class_map: Path | None = None
    """A CSV or JSON file that renames the data's classes to the model's."""
    skip_bad_files: bool = False
    """Report unreadable images and continue without them."""


def run_assess(arguments: Sequence[str]) -> None:
    command = parse_command(AssessCommand, "assess", arguments)
    prepare_process()
    from promea.adaptation.assessment import LABELS_FILE, PAGE_FILE

    result = api.assess(command.run, command.images, command.out, **vars(command.runtime))
    if command.json:
        print(json.dumps(result.to_dict(), indent=2))
    else:
        header, *rows = result.format_frequency_table()
        print(*format_table(header, rows), "", *result.format_summary(), sep="\n")
    log.info(
        f"The images are shown in {command.out / PAGE_FILE}. To correct the model, fill in "
        f"{command.out / LABELS_FILE} and pass it to `promea adapt RUN IMAGES --out NEW_RUN --labels`"
    )
    if result.unreadable:
        report = f"{format_unreadable_report(result.unreadable)}\nThe assessment excludes them."
        require(command.skip_bad_files, f"{report} Repair or remove them, or pass --skip-bad-files.")
        log.warning(report)


def run_adapt(arguments: Sequence[str]) -> None:
    command = parse_command(AdaptCommand, "adapt", arguments)
    pairs = command.class_frequencies
    prepare_process()
    result = api.adapt(
        command.run,
        command.images,
        command.out,
        labels=command.labels,
        class_frequencies="equal" if pairs == ("equal",) else parse_pairs(pairs) or None,
        skip_bad_files=command.skip_bad_files,
        **vars(command.runtime),
    )
    lines = (
        [f"Changed nothing, because {result.reason}."]
        if result.reason
        else [f"Corrections: {'; '.join(result.corrections)}."]
    )
    lines += [f"New classes: {format_names(result.new_classes)}."] if result.new_classes else []
    if result.accuracy is not None:
        lines.append(
            f"Balanced accuracy on the {result.labels:,} labeled images: {result.accuracy_before:.1f}% "
            f"before, and {result.accuracy:.1f}% after, by cross-validation."
        )
    print(json.dumps(result.to_dict(), indent=2) if command.json else "\n".join(lines))
    log.info("The adapted model is in %s", command.out)


def run_calibrate(arguments: Sequence[str]) -> None:
    command = parse_command(CalibrateCommand, "calibrate", arguments)
    prepare_process()
    api.calibrate(
        command.run,
        command.data,
        command.out,
        source=command.source,
        class_map=command.class_map,
        skip_bad_files=command.skip_bad_files,
        **vars(command.table) | vars(command.runtime),
    )
    log.info("The calibrated model is in %s", command.out)
