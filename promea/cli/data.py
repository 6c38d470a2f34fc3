"""promea data check, and promea data download"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import tyro

from promea.cli.parsing import DataArgument, parse_command
from promea.cli.process_setup import prepare_process
from promea.config.settings import TableConfig
from promea.data.download import BenchmarkName, download_benchmark
from promea.utils.progress import log


@dataclass(frozen=True)
class CheckCommand:
    data: DataArgument
    table: TableConfig
    class_map: Path | None = None
    """A CSV or JSON file that renames classes."""
    split_seed: int = 0
    """The seed of the 90/10 split of data that has no validation split."""
    audit: bool = False
    """Also list the images whose label is probably wrong. This runs two pretrained models on every image."""
    json: bool = False
    """Print one JSON object, with every finding."""


@dataclass(frozen=True)
class DownloadCommand:
    name: Annotated[BenchmarkName, tyro.conf.Positional]
    """The dataset. It is for research; its credit and terms are printed, and written beside it."""
    directory: Annotated[Path, tyro.conf.Positional, tyro.conf.arg(metavar="DIR")]
    """A new or empty directory, or one with an incomplete download by this command."""
    repository: str | None = None
    """Another Hugging Face dataset, or a local directory of Parquet files, with the same columns."""


def run_download(arguments: Sequence[str]) -> None:
    command = parse_command(DownloadCommand, "data download", arguments)
    download_benchmark(command.name, command.directory, command.repository)
    log.info("The images are in %s", command.directory)


def run_check(arguments: Sequence[str]) -> int:
    command = parse_command(CheckCommand, "data check", arguments)
    from promea.cli.data_report import print_report
    from promea.data.check import check_data
    from promea.data.class_names import read_class_map
    from promea.data.loading.pixel_limits import raise_pillow_limit

    raise_pillow_limit()
    class_map = read_class_map(command.class_map) if command.class_map else None
    report = check_data(command.data, class_map, command.split_seed, command.table)
    if command.audit and not any(domain.error for domain in report.domains.values()):
        from promea.api import audit_labels

        prepare_process()
        report.label_issues = audit_labels(command.data, class_map=command.class_map, **vars(command.table))
    print_report(report, command.json)
    return 0 if report.ok else 1
