"""Reads a delimited table as people save it: any delimiter, title rows, and their dates and numbers."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property, lru_cache
from math import isfinite

from keelrack.events.errors import BadInput
from keelrack.events.schema import to_ms
from keelrack.events.textfile import FilePath, file_name, read_lines

DATED = re.compile(r"\d{1,4}[/.-]\d\d?[/.-]\d{1,4}[T ]\d\d?:\d\d.*|1\d{9}")

_TITLE_ROWS = 50
_MOST_COLUMNS = 1_000
_EARLIEST_EPOCH_S = 10**8  # 1973. A smaller number in a column of dates is something else.
_LATEST_EPOCH_S = 10**10
_NO_VALUE = ("", "none", "unknown", "nan", "nat", "null", "n/a")
_TOTALS = ("total", "totals", "grandtotal")
_DELIMITER = re.compile(r"\|[^\w\s\"|]*|[,;\t]")
_GROUPED = re.compile(r"[1-9]\d{0,2}([.,])\d{3}(\1\d{3})*")
_DAY_AND_MONTH = re.compile(r"(?<![^,;\t|#\" ])(\d{1,2})([/.-])(\d{1,2})\2\d{2,4}\b")  # at a cell's start


@lru_cache(maxsize=1024)
def key(title: str) -> str:
    """`Job ID`, `job_id` and `JobID` name one column."""
    return re.sub(r"[\W_]", "", title).lower()


@dataclass
class Row:
    table: "TextTable"
    line: int
    cells: dict[str, str]
    disputed: Collection[str] = ()  # columns that are given twice, and differently

    def error(self, message: str) -> BadInput:
        return self.table.error(self.line, message)

    def cell(self, column: str) -> str:
        if key(column) in self.disputed:
            raise self.error(f"the header has `{column}` twice, and the two cells differ; remove one column")
        return self.cells.get(key(column), "").strip()

    def text(self, column: str) -> str | None:
        """None if the table has no such column, or the cell no value."""
        value = self.cell(column)
        return None if value.lower() in _NO_VALUE else value

    def number(self, column: str) -> float | None:
        if (text := self.text(column)) is None:
            return None
        digits = re.sub(r"[\s'\u2019]", "", text)
        if grouped := _GROUPED.fullmatch(digits):
            # Semicolons part the cells where a comma marks decimals, and tabs say nothing either way.
            doubtful = self.table.delimiter == ";" or (self.table.delimiter, grouped[1]) == ("\t", ",")
            if doubtful and not grouped[2]:
                raise self.error(f"`{column}` {text!r} can be read two ways; write it without grouping")
            if grouped[1] == "," or grouped[2]:
                digits = digits.replace(grouped[1], "")
        elif "," in digits and "." in digits:
            digits = digits.replace(min(",.", key=digits.rfind), "")
        try:
            value = float(digits.replace(",", "."))
        except ValueError:
            raise self.error(f"`{column}` is not a number: {text[:60]!r}") from None
        if not isfinite(value):
            raise self.error(f"`{column}` is not a finite number: {text[:60]!r}")
        return value

    def amount(self, column: str) -> float:
        """A number that must be there, and not be negative."""
        if (value := self.number(column)) is None:
            raise self.error(f"`{column}` is empty")
        if value < 0:
            raise self.error(f"`{column}` is negative: {value:g}")
        return value

    def count(self, column: str) -> int:
        return self._integer(column, self.amount(column))

    def whole(self, column: str) -> int | None:
        """For a column that its maker writes with digits alone, where 1.000 may be a thousand or one."""
        if (value := self.number(column)) is None:
            return None
        grouped = _GROUPED.fullmatch(text := self.cell(column).lstrip("+-"))
        if grouped and grouped[1] == "." and not grouped[2]:
            raise self.error(f"`{column}` {text!r} can be read two ways; write it without grouping")
        return self._integer(column, value)

    def _integer(self, column: str, value: float) -> int:
        if value != int(value):
            raise self.error(f"`{column}` is not a whole number: {value:g}")
        return int(value)

    def time_ms(self, column: str) -> int | None:
        """A date and time, in UTC unless it has a zone, or seconds since 1970."""
        if (text := self.text(column)) is None:
            return None
        try:
            if re.fullmatch(r"[\d.]+", text) and text.count(".") < 2:
                time_ms = round(float(text) * 1000)
            else:
                time = self._parse_time(column, text)
                time_ms = to_ms(time.replace(tzinfo=time.tzinfo or UTC))
        except BadInput:
            raise
        except (ValueError, OverflowError):
            time_ms = 0
        if not _EARLIEST_EPOCH_S <= time_ms / 1000 < _LATEST_EPOCH_S:
            raise self.error(f"`{column}` is not a time: {text[:60]!r}; write 2026-03-01T12:00:00")
        return time_ms

    def span_ms(self, start: str, end: str) -> int | None:
        start_ms, end_ms = self.time_ms(start), self.time_ms(end)
        if start_ms is None or end_ms is None:
            return None
        if end_ms < start_ms:
            raise self.error(f"`{end}` is before `{start}`")
        return end_ms - start_ms

    def _parse_time(self, column: str, text: str) -> datetime:
        try:
            return datetime.fromisoformat(text)
        except ValueError:
            from dateutil import parser

        day_first = False
        if date := _DAY_AND_MONTH.match(text):
            if date[2] != "." and self.table.day_first is None and int(date[1]) != int(date[3]):
                raise self.error(
                    f"`{column}` {text!r} could have the day or the month first; write 2026-03-01T12:00:00"
                )
            day_first = date[2] == "." or bool(self.table.day_first)
        # The default is out of range, so a time with no year is refused instead of being dated today.
        return parser.parse(text, dayfirst=day_first, default=datetime(1900, 1, 1), tzinfos=_zone)


def _zone(name: str | None, offset_s: int | None) -> int | None:
    if name and offset_s is None:
        raise ValueError(name)  # such as CST, which is three zones
    return offset_s


@dataclass
class TextTable:
    """`lines` are those after the header, unsplit; `columns` are keys."""

    name: str
    header_line: int
    delimiter: str
    quoted: bool
    columns: list[str]
    lines: list[tuple[int, str]]
    totals: int = 0  # how many rows of totals have been skipped

    def error(self, line: int, message: str) -> BadInput:
        return BadInput(f"{self.name}, line {line}: {message}")

    def has(self, column: str) -> bool:
        return key(column) in self.columns

    def require(self, kind: str, *needs: tuple[str, ...], advice: str = "") -> None:
        """Each need is met by any one of its columns."""
        if missing := [" or ".join(need) for need in needs if not any(map(self.has, need))]:
            lacks = f"this looks like {kind}, but these columns are missing: {'; '.join(missing)}"
            raise self.error(self.header_line, lacks + advice)

    @cached_property
    def day_first(self) -> bool | None:
        """Which way round dates such as 01/02/2026 are, if some date in the file shows it."""
        dates = [date for _, line in self.lines for date in _DAY_AND_MONTH.finditer(line)]
        first, second = (any(int(date[part]) > 12 for date in dates) for part in (1, 3))
        return first if first != second else None

    def rows(self) -> Iterator[Row]:
        """As CSV, quotes and all. Blank rows, comments, totals and repeats of the header are skipped."""
        lines = (line for _, line in self.lines)
        reader = csv.reader(lines, delimiter=self.delimiter[0], skipinitialspace=True)
        try:
            for cells in reader:
                number = self.header_line + reader.line_num
                if self.is_filler(number, cells) or (cells[0][:1] == "#" and len(cells) < len(self.columns)):
                    continue
                row = self.row(number, cells)
                if "".join(cells[len(self.columns) :]).strip():
                    raise row.error(f"{len(cells)} cells under a header of {len(self.columns)}")
                yield row
        except csv.Error as error:
            raise self.error(self.header_line + reader.line_num, str(error)) from None

    def row(self, line: int, cells: Sequence[str]) -> Row:
        named = dict(zip(self.columns, cells, strict=False))
        if len(named) == len(cells):
            return Row(self, line, named)
        pairs = zip(self.columns, cells, strict=False)
        return Row(self, line, named, {name for name, cell in pairs if cell.strip() != named[name].strip()})

    def is_filler(self, line: int, cells: list[str]) -> bool:
        if not "".join(cells).strip().strip("`"):  # a pasted table may end with its Markdown fence
            return True
        if (first := key(cells[0][:100])) in _TOTALS and self._is_total(line, cells):
            self.totals += 1
            return True
        return first == self.columns[0] and [key(cell) for cell in cells] == self.columns

    def _is_total(self, line: int, cells: list[str]) -> bool:
        """A job, a user or a team can be called `total` too. Its row has a date, or is full and not last."""
        if any(DATED.fullmatch(cell.strip()) for cell in cells):
            return False
        filled = sum(bool(cell.strip()) for cell in cells)
        return line == self._last_line or filled < sum(map(bool, self.columns))

    @cached_property
    def _last_line(self) -> int:
        return next((number for number, line in reversed(self.lines) if re.search(r"\w", line)), 0)


def read_table(path: FilePath, known: Collection[str], expected: str) -> TextTable:
    """The header is the first line that has two of the `known` columns. `expected` is for the error."""
    name = file_name(path)
    lines = list(read_lines(path, strict=True, whole=True))
    keys = {key(column) for column in known}
    for index, (number, line) in enumerate(lines[:_TITLE_ROWS]):
        for delimiter, _ in Counter(_DELIMITER.findall(line)).most_common(1):
            if line.count(delimiter) >= _MOST_COLUMNS:
                raise BadInput(f"{name}, line {number}: a trace has at most {_MOST_COLUMNS:,} columns")
            columns = [key(cell) for cell in line.split(delimiter)]
            if len(keys.intersection(columns)) < 2:
                continue
            return TextTable(name, number, delimiter, line.startswith('"'), columns, lines[index + 1 :])
    if not any(line.strip() for _, line in lines):
        raise BadInput(f"{name}: the file is empty; expected {expected}")
    raise BadInput(f"{name}, line 1: found no header row; expected {expected}")
