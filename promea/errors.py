"""The exceptions for users, and helpers for their messages."""

from collections.abc import Iterable, Sequence


class PromeaError(Exception):
    """Bad input or a missing resource. The command line prints the message without a traceback."""


class Interrupted(KeyboardInterrupt):
    """Training stopped for a signal, after saving a checkpoint."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number = signal_number


def require(condition: bool, message: str) -> None:
    """Raise `PromeaError(message)` unless `condition` holds."""
    if not condition:
        raise PromeaError(message)


def format_names(names: Iterable[object], limit: int = 20) -> str:
    """Quote and join the first `limit` names, and count the others."""
    quoted = [repr(str(name)) for name in names]
    suffix = f" and {len(quoted) - limit} more" if len(quoted) > limit else ""
    return ", ".join(quoted[:limit]) + suffix


def get_first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def format_unreadable_report(messages: Sequence[str]) -> str:
    count = "1 image" if len(messages) == 1 else f"{len(messages)} images"
    return "\n  ".join([f"{count} cannot be read:", *messages])
