"""The tables that commands print."""

from collections.abc import Iterable, Sequence

import typer


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print plain columns. They are never cut to the terminal's width, so names can be copied."""
    lines = [["-" if cell is None else str(cell) for cell in row] for row in (headings, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        typer.echo("  ".join(map(str.ljust, line, widths)).rstrip())
