"""Defer SIGINT and SIGTERM until the end of a step, where a checkpoint is consistent."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

# A scheduler follows SIGTERM with one of these, whose handler (submitit's, for one) requeues and exits.
REQUEUE_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)


@contextmanager
def defer_signals() -> Iterator[list[int]]:
    """Yield the list that received SIGINTs and SIGTERMs are appended to. A second SIGINT raises at once.

    After the first of them, the host's handlers of `REQUEUE_SIGNALS` run only when the block has ended, so
    that they do not interrupt the checkpoint.
    """
    received: list[int] = []
    postponed: list[int] = []
    previous_handlers: dict[int, Any] = {}

    def record_stop_signal(signal_number: int, frame: object) -> None:
        if signal_number == signal.SIGINT and signal_number in received:
            raise KeyboardInterrupt
        received.append(signal_number)
        for requeue_signal in REQUEUE_SIGNALS:
            if requeue_signal not in previous_handlers and callable(signal.getsignal(requeue_signal)):
                previous_handlers[requeue_signal] = signal.signal(requeue_signal, postpone_signal)

    def postpone_signal(signal_number: int, frame: object) -> None:
        postponed.append(signal_number)

    if threading.current_thread() is threading.main_thread():
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            previous_handlers[signal_number] = signal.signal(signal_number, record_stop_signal)
    try:
        yield received
    finally:
        # Stop signals come first, since their handler may add entries.
        while previous_handlers:
            restored_signal = next(iter(previous_handlers))
            signal.signal(restored_signal, previous_handlers.pop(restored_signal))
        for postponed_signal in postponed:
            signal.raise_signal(postponed_signal)
