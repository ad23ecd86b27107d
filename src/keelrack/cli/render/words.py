"""Numbers, durations, names and columns as a person likes to read them."""

import re
from collections.abc import Iterable, Sequence

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from keelrack.events.importers.hostlist import compress
from keelrack.events.schema import Slice, format_time
from keelrack.events.schema.reports import JobStatus

# Control characters could move the cursor, and the bidirectional marks could reorder a line.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_UNITS = (("d", 86_400), ("h", 3_600), ("m", 60), ("s", 1))
_MOST_NAMES = 12


def printable(text: str) -> str:
    """Users' text with whatever a terminal would obey spelled out instead."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text)


def say(console: Console, text: str = "", style: str = "") -> None:
    """Print one line whole, so that a name is never broken in two."""
    console.print(Text(printable(text), style), soft_wrap=True)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def duration(seconds: float) -> str:
    """The two largest units: 45s, 5m, 3h20m, 2d1h."""
    rest = max(0, round(seconds))
    parts: list[str] = []
    for unit, size in _UNITS:
        amount, rest = divmod(rest, size)
        if amount or parts:
            parts.append(f"{amount}{unit}" if amount else "")
    return "".join(parts[:2]) or "0s"


def instant(time_ms: int) -> str:
    return f"{format_time(time_ms)[:19]}Z"


def listing(items: Sequence[str], most: int = _MOST_NAMES) -> str:
    more = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(items[:most]) + more


def node_list(nodes: Iterable[str]) -> str:
    return listing(compress(nodes))


def job_size(job: JobStatus) -> str:
    return count(job.gpus, "GPU") if job.gpus else count(job.nodes, "node")


def slice_words(part: Slice) -> str:
    gpus = f", GPUs {','.join(map(str, part.gpus))}" if part.gpus else ""
    return f"{part.rack}: {node_list(part.nodes)}{gpus}"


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
