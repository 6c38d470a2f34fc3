"""promea predict"""

import io
import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import batched, chain
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import Annotated, TextIO

import tyro

from promea.cli.parsing import RunArgument, parse_command
from promea.cli.prediction_rows import SUFFIXES, RowFormat, format_header, format_rows
from promea.cli.process_setup import prepare_process
from promea.config.settings import Alignment, RuntimeConfig
from promea.data.layouts.file_search import find_images
from promea.errors import PromeaError, format_names, require
from promea.utils.outputs import check_output, open_output, resolve_output_format
from promea.utils.progress import create_progress_bar, log

PRODUCER = "promea predict"
STANDARD_INPUT = "-"
# Beyond this many bytes, the collected paths are spooled to a temporary file.
MAX_PATH_BYTES_IN_MEMORY = 8 << 20
PATHS_PER_LINE = 1024


@dataclass(frozen=True)
class PredictCommand:
    run: RunArgument
    runtime: RuntimeConfig
    paths: Annotated[tuple[str, ...], tyro.conf.Positional, tyro.conf.arg(metavar="PATH...")] = ()
    """Image files, directories to search, and quoted patterns such as 'photos/**/*.jpg'."""
    lists: Annotated[
        tyro.conf.UseAppendAction[tuple[str, ...]], tyro.conf.arg(name="list", metavar="FILE")
    ] = ()
    """A file of paths: one per line, or a CSV with a path column. - reads lines from standard input."""
    alignment: Alignment | None = None
    """By default the mode that is saved with the model."""
    top_k: Annotated[int, tyro.conf.arg(metavar="K")] = 1
    """The number of labels for each image."""
    out: Annotated[Path | None, tyro.conf.arg(metavar="FILE")] = None
    """Write the rows here instead of to standard output."""
    format: RowFormat | None = None
    """By default jsonl for a file that ends in .jsonl or .ndjson, and otherwise csv."""
    skip_bad_files: bool = False
    """Exit with success even if some images cannot be read. They get an error row either way."""


def main(arguments: Sequence[str]) -> None:
    command = parse_command(PredictCommand, "predict", arguments)
    require(bool(command.paths or command.lists), "expected a PATH or --list FILE, but got neither")
    require(command.top_k >= 1, f"--top-k must be at least 1, but got {command.top_k}")
    format = _resolve_row_format(command)
    # Collect all paths before loading the model, so that a bad path fails early and the total is known.
    with SpooledTemporaryFile(MAX_PATH_BYTES_IN_MEMORY) as spool:
        total = 0
        for chunk in batched(_find_image_paths(command), PATHS_PER_LINE):
            spool.write(f"{json.dumps(chunk)}\n".encode())
            total += len(chunk)
        require(total > 0, f"there is no image in {format_names(command.paths + command.lists)}")
        spool.seek(0)
        paths = chain.from_iterable(map(json.loads, spool))
        failure_count, first_error = _write_predictions(command, format, paths, total)

    if failure_count == total:
        raise PromeaError(_describe_total_failure(command, total, first_error))
    if failure_count:
        message = f"{failure_count:,} of {total:,} images cannot be read: see the error column. {first_error}"
        require(command.skip_bad_files, f"{message} Repair or remove them, or pass --skip-bad-files.")
        log.warning(message)


def _resolve_row_format(command: PredictCommand) -> RowFormat:
    if (out := command.out) is None:
        return command.format or "csv"
    format = resolve_output_format(out, command.format, SUFFIXES)
    if format is None and out.suffix.lower() == ".json":
        raise PromeaError(f"--out {str(out)!r} would not be one JSON value: use .jsonl, or pass --format")
    input_paths = map(Path, command.paths + command.lists)
    if out.is_file() and any(path.is_file() and path.samefile(out) for path in input_paths):
        raise PromeaError(f"--out {str(out)!r} is an input, so it is not overwritten")
    check_output(out, PRODUCER)
    return format or "csv"


def _find_image_paths(command: PredictCommand) -> Iterator[str]:
    from promea.data.layouts.prediction_lists import read_path_list, read_path_stream

    yield from find_images(path for path in command.paths if path != STANDARD_INPUT)
    for name in command.lists:
        yield from () if name == STANDARD_INPUT else read_path_list(Path(name))
    if STANDARD_INPUT in command.paths + command.lists:
        yield from read_path_stream(sys.stdin.buffer, "standard input")


def _write_predictions(
    command: PredictCommand, format: RowFormat, paths: Iterator[str], total: int
) -> tuple[int, str]:
    """Write the rows. Return the number of error rows, and the first error message."""
    prepare_process()
    from promea.serving.model import Model

    model = Model.load(command.run, command.runtime)
    top_k = min(command.top_k, len(model.classes))
    batches = model.stream_batches(paths, command.alignment, total, top_k=top_k)
    has_previous_rows = command.out is not None and command.out.is_file() and command.out.stat().st_size > 0
    failure_count, first_error = 0, ""
    with _open_rows(command.out) as output, closing(batches), create_progress_bar("Predicting", total) as bar:
        output.write(format_header(format, top_k))
        for predictions in batches:
            output.write(format_rows(predictions, format, top_k))
            output.flush()  # the reader of a pipe receives each batch immediately
            errors = [error for _, _, _, error in predictions if error]
            failure_count, first_error = failure_count + len(errors), first_error or next(iter(errors), "")
            bar.update(len(predictions))
        if failure_count == total and has_previous_rows:  # the exception preserves the previous file
            raise PromeaError(_describe_total_failure(command, total, first_error))
    return failure_count, first_error


@contextmanager
def _open_rows(path: Path | None) -> Iterator[TextIO]:
    """Rows are UTF-8 in any locale, and a file name that is not valid Unicode keeps its bytes."""
    if path is None:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
        yield sys.stdout
        return
    with open_output(path, PRODUCER) as file, io.TextIOWrapper(file, "utf-8", "surrogateescape", "") as text:
        yield text


def _describe_total_failure(command: PredictCommand, total: int, first_error: str) -> str:
    is_list = any(path.lower().endswith((".txt", ".csv", ".tsv")) for path in command.paths)
    prefix = "" if total == 1 else f"none of the {total:,} images can be read. "
    return prefix + first_error + " Pass a list of images with --list." * is_list
