"""promea export"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import tyro

from promea.cli.parsing import RunArgument, parse_command
from promea.cli.process_setup import prepare_process
from promea.config.settings import Alignment
from promea.export.exporter import export_model
from promea.export.file_formats import FormatName
from promea.utils.progress import log


@dataclass(frozen=True)
class ExportCommand:
    run: RunArgument
    out: Annotated[Path, tyro.conf.arg(metavar="FILE")]
    """The file to write. It maps uint8 images (N, H, W, 3) to class probabilities."""
    format: FormatName | None = None
    """By default inferred from the file's suffix."""
    alignment: Alignment | None = None
    """The mode to build into the file. By default the one that is saved with the model."""
    int8: Annotated[Path | None, tyro.conf.arg(metavar="IMAGES")] = None
    """Typical images in a directory, to quantize ONNX: a quarter of the size, but a few labels change."""


def main(arguments: Sequence[str]) -> None:
    command = parse_command(ExportCommand, "export", arguments)
    prepare_process()
    result = export_model(command.run, command.out, command.format, command.alignment, int8=command.int8)
    gate_note = "" if result.aligned_count is None else f", of which the gate aligns {result.aligned_count}"
    size_note = f"{result.path.stat().st_size / 1e6:.1f} MB, " if result.path.is_file() else ""
    log.info(
        f"Wrote {result.path} ({size_note}alignment {result.alignment}). "
        f"In float32 it is within {result.max_difference:.1g} of the model "
        f"on {result.image_count} synthetic images{gate_note}."
    )
    if result.int8_agreement is not None:
        log.info(f"In int8, {result.int8_agreement:.1%} of the checked images keep their label.")
