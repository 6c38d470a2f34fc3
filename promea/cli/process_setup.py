"""Process-wide settings that the command line may make, but that a library must leave to its host."""

import gc
import io
import os
import sys
import threading
from contextlib import suppress

from promea.utils.storage import get_cache_dir


def prepare_process() -> None:
    """Call before torch is imported."""
    from tqdm import tqdm

    from promea.data.loading.pixel_limits import raise_pillow_limit

    # Its default lock is a named semaphore, and Python warns of a leak when a signal ends the process.
    tqdm.set_lock(threading.RLock())
    # The libraries make a million long-lived objects, which the collector would walk again and again.
    gc.set_threshold(100_000)
    raise_pillow_limit()
    # File names need not be valid Unicode, and are printed as the bytes that they are.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="surrogateescape")
    # torch's default is in the temporary folder, which many machines empty between jobs.
    with suppress(OSError):
        if os.access(folder := get_cache_dir("compiled"), os.W_OK):
            os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(folder))
