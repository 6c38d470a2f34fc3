"""Temporary files for outputs in progress, removed after an exception, a signal or a killed process."""

import fcntl
import glob
import os
import signal
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

# In characters. Four bytes each and the affixes still fit the 255 bytes of a file name.
_MAX_NAME_LENGTH = 50

_interrupt_count = 0
_active_paths: set[Path] = set()
os.register_at_fork(after_in_child=_active_paths.clear)


@contextmanager
def create_partial_file(destination: Path, mode: int = 0o666) -> Iterator[Path]:
    """Yield an empty hidden file beside `destination`, and delete it afterwards unless it was renamed."""
    prefix = f".{destination.name[:_MAX_NAME_LENGTH]}."
    for other_path in destination.parent.glob(f"{glob.escape(prefix)}{'[0-9a-f]' * 12}.partial"):
        _remove_if_unlocked(other_path)
    path = destination.with_name(f"{prefix}{uuid.uuid4().hex[:12]}.partial")
    with _clean_up_on_termination():
        try:
            _active_paths.add(path)
            with os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, mode), "rb+") as file:
                with suppress(OSError):  # without locks, `_remove_if_unlocked` removes nothing
                    fcntl.flock(file, fcntl.LOCK_EX)
                yield path
        finally:
            path.unlink(missing_ok=True)
            _active_paths.discard(path)


@contextmanager
def preserve_interrupts() -> Iterator[None]:
    """After SIGINT, raise `KeyboardInterrupt` even if the block swallowed it or raised another exception."""
    previous_handler = signal.getsignal(signal.SIGINT)
    if not _is_main_thread() or previous_handler not in (signal.default_int_handler, _raise_interrupt):
        yield
        return
    initial_count = _interrupt_count
    try:
        signal.signal(signal.SIGINT, _raise_interrupt)
        yield
    except Exception:
        if _interrupt_count == initial_count:
            raise
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    if _interrupt_count != initial_count:
        raise KeyboardInterrupt


@contextmanager
def _clean_up_on_termination() -> Iterator[None]:
    """Handlers that the host program installed, and ignored signals, are left unchanged."""
    candidates = (signal.SIGTERM, signal.SIGHUP) if _is_main_thread() else ()
    signal_numbers = [number for number in candidates if signal.getsignal(number) is signal.SIG_DFL]
    for number in signal_numbers:
        signal.signal(number, _terminate)
    try:
        yield
    finally:
        for number in signal_numbers:
            signal.signal(number, signal.SIG_DFL)


def _raise_interrupt(signal_number: int, frame: object) -> None:
    global _interrupt_count
    _interrupt_count += 1
    raise KeyboardInterrupt


def _terminate(signal_number: int, frame: object) -> None:
    for path in list(_active_paths):
        with suppress(OSError):
            path.unlink()
    signal.signal(signal_number, signal.SIG_DFL)
    signal.raise_signal(signal_number)
    os._exit(128 + signal_number)  # the kernel ignores default signals to PID 1 of a container


def _remove_if_unlocked(path: Path) -> None:
    """The kernel releases the lock of a process that was killed."""
    with suppress(OSError), path.open("rb+") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        path.unlink()


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
