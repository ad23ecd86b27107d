"""Writes a query's result as a table, CSV or JSON, with users' text kept as text."""

import csv
import re
from collections.abc import Iterator
from datetime import datetime, timedelta
from decimal import Decimal
from itertools import islice
from typing import Any, TextIO

import msgspec
from rich.cells import cell_len

from keelrack.cli.common.output import printable
from keelrack.workers.history.query import Result

# Spreadsheets skip leading blanks, and some take the full-width signs for the plain ones.
_FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NUMBERS = (int, float, Decimal)

_encoder = msgspec.json.Encoder(decimal_format="number", enc_hook=str)


def write_json(result: Result, out: TextIO) -> None:
    """A list of row objects. A JSON column is nested as it is, not quoted."""
    nested = [kind == "JSON" for kind in result.types]
    out.write("[")
    for number, row in enumerate(result.rows):
        fields = {
            name: _nest(value) if is_json and value is not None else _plain(value)
            for name, is_json, value in zip(result.columns, nested, row, strict=True)
        }
        out.write(("," if number else "") + _encoder.encode(fields).decode())
    out.write("]\n")


def write_csv(result: Result, out: TextIO, *, exact: bool = False) -> None:
    """Unless `exact`, text that a spreadsheet would run as a formula gets an apostrophe in front."""

    def cell(value: object) -> str:
        return f"'{value}" if not exact and isinstance(value, str) and _FORMULA.match(value) else _text(value)

    # The writer quotes only the line ends that it uses itself, so it is given both and one is cut off.
    writer = csv.writer(_Lines(out), lineterminator="\r\n")
    writer.writerow(map(cell, result.columns))
    writer.writerows(map(cell, row) for row in result.rows)


class _Lines:
    def __init__(self, out: TextIO) -> None:
        self._out = out

    def write(self, line: str) -> None:
        self._out.write(line.removesuffix("\r\n") + "\n")


def write_table(result: Result, out: TextIO, *, most_rows: int | None = None) -> None:
    """Aligned columns, never cut or wrapped. rich's tables do both, and take a second per thousand rows."""
    rows = list(islice(result.rows, most_rows))
    on_right = [any(type(row[index]) in _NUMBERS for row in rows) for index in range(len(result.columns))]
    header = [_shown(name) for name in result.columns]
    body = [[_shown(value) for value in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(header, *body, strict=True)]

    def padded(cells: list[str]) -> Iterator[str]:
        for text, width, right in zip(cells, widths, on_right, strict=True):
            blanks = " " * (width - cell_len(text))
            yield blanks + text if right else text + blanks

    for cells in (header, ["-" * width for width in widths], *body):
        out.write("  ".join(padded(cells)).rstrip() + "\n")
    if next(result.rows, None) is not None:
        out.write(f"(the first {len(rows):,} rows; for all, use --output or a pipe)\n")


def _shown(value: object) -> str:
    return printable(f"{value:.12g}" if isinstance(value, float) else _text(value))


def _text(value: object) -> str:
    match _plain(value):
        case None:
            return ""
        case str(text):
            return text
        case float(number):
            return repr(number)
        case other:
            encoded = _encoder.encode(other).decode()
            return encoded.strip('"')  # dates and bytes encode as strings


def _plain(value: object) -> Any:
    """Times as in the journal, and intervals as seconds."""
    match value:
        case datetime():
            text = value.isoformat(timespec="microseconds" if value.microsecond % 1000 else "milliseconds")
            return text.replace("+00:00", "Z")
        case timedelta():
            return value.total_seconds()
        case list() | tuple():
            return [_plain(each) for each in value]
        case dict():
            return {_text(key): _plain(each) for key, each in value.items()}
    return value


def _nest(text: str) -> object:
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):  # DuckDB's JSON allows NaN and trailing commas
        return text
