"""Truncate class names to a token limit without merging two classes."""

from collections import Counter
from collections.abc import Callable, Sequence

from promea.errors import PromeaError, format_names
from promea.utils.progress import log

_HINT = "Shorten them with --class-map FILE."


def tokenize_names(
    names: Sequence[str], tokenize: Callable[[str], list[int]], max_length: int, preferred_length: int = 0
) -> list[list[int]]:
    """Return at most `preferred_length` tokens per name, or `max_length` if it is 0 or two names would merge.

    Truncated names are logged. Raises `PromeaError` if truncation to `max_length` makes two names equal.
    """
    tokens = [tokenize(name) for name in names]
    length = min(preferred_length or max_length, max_length)
    if length < max_length and (merge := _describe_merged_names(names, tokens, length)):
        log.warning(f"{merge}, so prompts use the full names, which is slower.")
        length = max_length
    if merge := _describe_merged_names(names, tokens, length):
        raise PromeaError(f"{merge}, the most that fit a prompt. {_HINT}")
    if truncated := [name for name, ids in zip(names, tokens, strict=True) if len(ids) > length]:
        log.warning(f"Prompts use only the first {length} tokens of {format_names(truncated)}. {_HINT}")
    return [ids[:length] for ids in tokens]


def _describe_merged_names(names: Sequence[str], tokens: list[list[int]], length: int) -> str:
    """Return a message about the names that truncation to `length` makes equal, or "" if there are none."""
    counts = Counter(ids[:length] for ids in set(map(tuple, tokens)))
    merged = [name for name, ids in zip(names, tokens, strict=True) if counts[tuple(ids[:length])] > 1]
    return f"The class names {format_names(merged)} have the same first {length} tokens" if merged else ""
