"""Keep users' text as text wherever another program would act on it."""

import re

_NUMBER = re.compile(r"[+-]\d+(\.\d+)?")
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def escape_spreadsheet_cell(cell: str | None) -> str:
    """A spreadsheet would run `=1+1`; a leading apostrophe keeps it text."""
    return f"'{cell}" if cell and cell[0] in "=+-@\t\r" and not _NUMBER.fullmatch(cell) else cell or ""


def format_single_line(text: str, limit: int) -> str:
    """At most `limit` characters, none of them a control or a byte that is not Unicode."""
    text = _UNPRINTABLE.sub("\N{REPLACEMENT CHARACTER}", " ".join(text.split()))
    return text if len(text) <= limit else text[: limit - 1] + "\N{HORIZONTAL ELLIPSIS}"
