"""How commands print: JSON for programs, and lines and columns in which users' text stays text."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import click
import msgspec
from rich.cells import cell_len
from rich.console import Console
from rich.segment import Segment, Segments
from rich.text import Text

T = TypeVar("T")

# Control characters could move the cursor, and the bidirectional marks could reorder a line.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")

json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")


def wants_json() -> bool:
    """Whether the command that is running was given --json."""
    return bool(click.get_current_context().params.get("as_json"))


def print_json(result: object) -> None:
    click.echo(msgspec.json.encode(result))


def show(result: T, printer: Callable[[Console, T], None] | str | None = None) -> None:
    """Print a command's result: as JSON under --json, and otherwise with a printer or as a line of text."""
    if wants_json():
        print_json(result)
    elif isinstance(printer, str):
        say(console(), printer)
    elif printer:
        printer(console(), result)


def tell(text: str) -> None:
    """Print a line for a person, and nothing under --json."""
    if not wants_json():
        say(console(), text)


def note(message: str) -> None:
    """A remark goes to standard error, so that the result can be piped."""
    click.echo(f"keelrack: {printable(message)}", err=True)


def console(*, stderr: bool = False) -> Console:
    """Markup and emoji codes are off, because a job may well be called `[red]` or `:fire:`."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def printable(text: str) -> str:
    """Users' text with whatever a terminal would obey spelled out instead."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text)


def say(console: Console, text: str = "", style: str = "") -> None:
    """Print one line whole, so that a name is never broken in two."""
    console.print(Text(printable(text), style), soft_wrap=True)


def print_columns(console: Console, header: Sequence[str], rows: Iterable[Sequence[str | Text]]) -> None:
    """A table that never wraps or cuts a cell, so that grep and awk can read it too."""
    table: list[Sequence[str | Text]] = [[Text(title, "bold") for title in header], *rows]
    texts = [[cell.plain if isinstance(cell, Text) else printable(cell) for cell in row] for row in table]
    sizes = [[len(text) if text.isascii() else cell_len(text) for text in row] for row in texts]
    widths = [max(column) + 2 for column in zip(*sizes, strict=True)]
    segments = []
    for row, words, lengths in zip(table, texts, sizes, strict=True):
        padded = [
            text + " " * (width - size) for text, size, width in zip(words, lengths, widths, strict=True)
        ]
        line = "".join(padded).rstrip()
        if all(isinstance(cell, str) for cell in row):  # a Text for each row is too slow for a long list
            segments.append(Segment(f"{line}\n"))
            continue
        styled = Text()
        for cell, text, length in zip(row, words, map(len, padded), strict=True):
            styled.append(cell if isinstance(cell, Text) else text).append(" " * (length - len(text)))
        styled.rstrip()
        segments += styled.render(console, end="\n")
    console.print(Segments(segments), soft_wrap=True)
