"""Progress with time left, on standard error."""

import logging
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tqdm import tqdm

log = logging.getLogger("promea")


def create_progress_bar(description: str, total: int | None, unit: str = "images", done: int = 0) -> "tqdm":
    """A bar to use as a context manager. Phases that end within two seconds print nothing."""
    from tqdm import tqdm  # not at the top: the operators log through this module, and need only torch

    return tqdm(
        desc=description,
        total=total,
        initial=done,
        unit=f" {unit}",
        delay=2,
        smoothing=0.05,
        # A log file keeps every redraw, so draw seldom there.
        mininterval=0.2 if sys.stderr.isatty() else 10,
        dynamic_ncols=True,
    )
