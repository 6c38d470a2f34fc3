"""Tables as plain text, so that no name is taken for markup or cut to the terminal's width."""

from collections.abc import Container, Iterator, Sequence


def format_table(
    header: Sequence[str], rows: Sequence[Sequence[object]], left_columns: Container[int] | None = None
) -> Iterator[str]:
    """`left` holds the columns to align to the left: by default those that are not numbers."""
    if not rows:
        return
    cells = [header, *([_format_cell(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    if left_columns is None:
        left_columns = [at for at, cell in enumerate(rows[0]) if not isinstance(cell, int | float)]
    aligners = [str.ljust if at in left_columns else str.rjust for at in range(len(header))]
    for row in cells:
        padded = (align(cell, width) for cell, width, align in zip(row, widths, aligners, strict=True))
        yield "  ".join(padded).rstrip()


def _format_cell(cell: object) -> str:
    if isinstance(cell, float):
        return f"{cell:.1f}"
    return f"{cell:,}" if isinstance(cell, int) else str(cell)
