"""Draw captioned images in a grid, as PNG or SVG."""

import math
import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from promea.errors import PromeaError, format_names
from promea.utils.outputs import check_output, resolve_output_format, write_output
from promea.utils.progress import log
from promea.utils.text import format_single_line

if TYPE_CHECKING:
    from promea.export.preview import PreviewTile

GridFormat = Literal["png", "svg"]

CREATOR_TAG = "promea preview"
# In pixels, at 72 to the inch so that a point is a pixel.
TILE_SIZE, TILE_GAP, CAPTION_HEIGHT, DPI = 224, 8, 48, 72
MAX_TEXT_WIDTH = 200  # under a tile's, because small letters round up to whole pixels
MAX_CAPTION_LENGTH = 50
DEFAULT_FONT = "DejaVu Sans"  # it comes with matplotlib


def resolve_grid_format(out: Path) -> GridFormat:
    """The format that the suffix names. Raise `PromeaError` if `out` may not be written."""
    suffixes: dict[str, GridFormat] = {".png": "png", ".svg": "svg"}
    format = resolve_output_format(out, None, suffixes)
    if format is None:
        raise PromeaError(f"{str(out)!r} must end in .png or .svg")
    check_output(out, CREATOR_TAG)
    return format


def save_image_grid(views: Sequence["PreviewTile"], out: Path) -> None:
    from matplotlib import style
    from matplotlib.figure import Figure

    format = resolve_grid_format(out)
    captions = [format_single_line(view.caption, MAX_CAPTION_LENGTH) for view in views]
    fonts, missing = _select_fonts("".join(captions))
    if missing and format == "png":
        boxed = format_names(caption for caption in captions if missing & set(caption))
        log.warning(f"No font here can write {boxed}. Install one, such as Noto, or write an .svg file.")
    rows = math.ceil(len(views) / max(5, math.isqrt(len(views))))
    columns = math.ceil(len(views) / rows)
    width, height = (
        TILE_GAP + columns * (TILE_SIZE + TILE_GAP),
        TILE_GAP + rows * (TILE_SIZE + CAPTION_HEIGHT),
    )

    # Dollar signs are not mathematics, and an SVG file keeps its captions as text.
    settings = {"font.family": fonts, "text.parse_math": False, "svg.fonttype": "none"}
    with style.context(["default", settings]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure = Figure((width / DPI, height / DPI), dpi=DPI)
        for number, (view, caption) in enumerate(zip(views, captions, strict=True)):
            row, column = divmod(number, columns)
            left, bottom = (
                TILE_GAP + column * (TILE_SIZE + TILE_GAP),
                height - TILE_GAP - TILE_SIZE - row * (TILE_SIZE + CAPTION_HEIGHT),
            )
            axes = figure.add_axes((left / width, bottom / height, TILE_SIZE / width, TILE_SIZE / height))
            axes.imshow(view.pixels)
            axes.set_axis_off()
            for words, below, size, colour in (
                (caption, 20, 17, "black"),
                (view.subcaption, 37, 12, "dimgrey"),
            ):
                text = axes.text(0.5, -below / TILE_SIZE, words, size=size, color=colour, ha="center")
                text.set_transform(axes.transAxes)
                text.set_fontsize(size * MAX_TEXT_WIDTH / max(MAX_TEXT_WIDTH, text.get_window_extent().width))
        with write_output(out, CREATOR_TAG) as temporary:
            metadata = (
                {"Software": CREATOR_TAG} if format == "png" else {"Creator": CREATOR_TAG, "Date": None}
            )
            figure.savefig(temporary, format=format, metadata=metadata)


def _select_fonts(text: str) -> tuple[list[str], set[str]]:
    """Font families that together have the characters of `text`, and the characters that none has."""
    from matplotlib import font_manager
    from matplotlib.ft2font import FT2Font

    def lacking(font: FT2Font, characters: set[str]) -> set[str]:
        return {character for character in characters if not font.get_char_index(ord(character))}

    families = [DEFAULT_FONT]
    missing = lacking(FT2Font(font_manager.findfont(DEFAULT_FONT)), set(text))
    # Not matplotlib's own list, which is cached and would lack a font that was installed since.
    for path in sorted(font_manager.findSystemFonts()) if missing else ():
        with suppress(OSError, RuntimeError):  # a damaged font, or one of bitmaps
            font = FT2Font(path)
            if (remaining := lacking(font, missing)) != missing:
                font_manager.fontManager.addfont(path)
                families.append(font.family_name)
                missing = remaining
    return families, missing
