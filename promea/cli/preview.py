"""promea preview"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import tyro

from promea.cli.parsing import RunArgument, parse_command
from promea.cli.process_setup import prepare_process
from promea.config.settings import DEFAULT_METHOD
from promea.errors import require
from promea.export.image_grid import resolve_grid_format, save_image_grid
from promea.utils.progress import log


@dataclass(frozen=True)
class PreviewCommand:
    run: RunArgument
    image: Annotated[Path, tyro.conf.Positional, tyro.conf.arg(metavar="IMAGE")]
    """The image to restyle."""
    out: Annotated[Path, tyro.conf.arg(metavar="FILE.png")]
    """The image grid to write: a .png file, or an .svg file whose captions stay text."""


def main(arguments: Sequence[str]) -> None:
    command = parse_command(PreviewCommand, "preview", arguments)
    image, out = command.image, command.out
    require(image.is_file(), f"there is no image file {str(image)!r}")
    is_input = out.exists() and out.samefile(image)
    require(not is_input, f"--out {str(out)!r} is the input, so it is not overwritten")
    resolve_grid_format(out)

    prepare_process()
    from promea.data.loading.image_decoding import load_resized_image
    from promea.export.preview import render_instrument_tiles, render_preview_tiles
    from promea.models.serialization import load_aligner, load_model_config

    config, aligner = load_model_config(command.run), load_aligner(command.run)
    pixels = load_resized_image(image, config.image_size, config.bit_depth, config.resize)
    if aligner is None and config.method == DEFAULT_METHOD:
        save_image_grid(render_instrument_tiles(pixels), out)
        log.info(f"Wrote {out}: the model has no styles, so it shows the available instrument effects.")
        return
    tiles = render_preview_tiles(aligner, pixels)
    save_image_grid(tiles, out)
    log.info(f"Wrote {out}: {len(tiles) - 2} styles; {tiles[1].subcaption} ({tiles[0].subcaption}).")
