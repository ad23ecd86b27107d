"""Lines and columns on a terminal, where users' text must stay text."""

import re
from collections.abc import Iterable, Sequence

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

# Control characters could move the cursor, and the bidirectional marks could reorder a line.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Users' text with whatever a terminal would obey spelled out instead."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text)


def say(console: Console, text: str = "", style: str = "") -> None:
    """Print one line whole, so that a name is never broken in two."""
    console.print(Text(printable(text), style), soft_wrap=True)


def print_columns(console: Console, header: Sequence[str], rows: Iterable[Sequence[str | Text]]) -> None:
    """A table that never wraps or cuts a cell, so that grep and awk can read it too."""
    table = [[Text(title, "bold") for title in header]]
    table += [[cell if isinstance(cell, Text) else Text(printable(cell)) for cell in row] for row in rows]
    widths = [max(cell_len(cell.plain) for cell in column) for column in zip(*table, strict=True)]
    lines = []
    for row in table:
        line = Text()
        for cell, width in zip(row, widths, strict=True):
            line.append_text(cell).append(" " * (width - cell_len(cell.plain) + 2))
        line.rstrip()
        lines.append(line)
    console.print(Text("\n").join(lines), soft_wrap=True)
