"""Splits the output of `sacct -P` into rows and cells.

sacct quotes nothing, so a job's name, paths or command can hold the delimiter and line ends. The other
columns have known shapes, and those tell where each cell belongs.
"""

import re
from collections import Counter
from collections.abc import Iterator

from keelrack.events.errors import BadInput
from keelrack.replay.workloads.traces.table import DATED, Row, TextTable

_FREE_TEXT = {
    *("jobname", "comment", "admincomment", "systemcomment", "constraints", "extra", "submitline"),
    *("workdir", "stdin", "stdout", "stderr", "container", "wckey", "licenses"),
    *("reservation", "reqreservation"),
}
_ID = re.compile(r"\d+(?:[_+.]\S*)?")
# The columns that are read. Two ways to split a row differ only if they differ in these.
_READ = {
    column: re.compile(shape, re.IGNORECASE)
    for columns, shape in {
        ("jobid", "jobidraw"): _ID.pattern,
        ("submit", "start", "end"): r"\d[\d:/.T+ -]{8,}Z?|unknown|none|",
        ("elapsed", "timelimit"): r"[\d:.-]*|unlimited|partition_limit|invalid",
        ("elapsedraw", "timelimitraw", "priority"): r"[\d.,]*|unlimited|partition_limit|invalid",
        ("nnodes", "allocnodes", "segmentsize"): r"[\d.]*[KM]?",
        ("alloctres", "reqtres"): r"(?:[\w/:.-]++=[\w.]++,?)*+",
        ("user", "account"): r"[\w.@$\\ -]*",
    }.items()
    for column in columns
}
# Of a free-text column, this is the shape of what stands before its first delimiter.
_SHAPES = {
    **_READ,
    "workdir": re.compile(r"/.*|"),
    "state": re.compile(r"[A-Z_]*+(?: by \d+)?\+?"),
    "": re.compile(""),
}
_MOST_BREAKS = 2_000
_MOST_DELIMITERS = 500
_ADVICE = "export without the free-text columns, or with --delimiter='|#'"

_NumberedLine = tuple[int, str]


def split_rows(table: TextTable, remarks: Counter[str]) -> Iterator[Row]:
    """No line is dropped: one that is neither a row nor part of one raises BadInput."""
    has_free_text = not _FREE_TEXT.isdisjoint(table.columns)
    loose: list[_NumberedLine] = []  # the lines since the last whole row
    any_row = False
    for number, line in table.lines:
        cells = (text := line.rstrip("\n")).split(table.delimiter)
        if not loose and table.is_filler(number, cells):
            continue
        exact = len(cells) == len(table.columns)
        row = table.row(number, cells) if exact and not loose else _aligned(table, number, text)
        if row is None and len(cells) > 1:
            row = _joined(table, loose, text)
            remarks["rows joined that ran over several lines"] += row is not None
        if row is None and exact and all(_is_tail(table, each) for _, each in loose):
            row = table.row(number, cells)
        if row is None:
            loose.append((number, text))
            if not has_free_text or len(loose) > _MOST_BREAKS:
                raise _misfit(table, loose)
            continue
        _check_tail(table, [each for each in loose if each[0] < row.line], any_row, remarks)
        loose, any_row = [], True
        yield row
    _check_tail(table, loose, any_row, remarks)


def _joined(table: TextTable, loose: list[_NumberedLine], text: str) -> Row | None:
    """The row that ends with `text`. It starts at the first loose line that is no tail."""
    start = next((at for at, (_, each) in enumerate(loose) if not _is_tail(table, each)), None)
    if start is None:  # its first line may hold too little to look like a row
        start = next((at for at, (_, each) in enumerate(loose) if table.delimiter in each), None)
    if start is None:
        return None
    return _aligned(table, loose[start][0], " ".join([*(each for _, each in loose[start:]), text]))


def _is_tail(table: TextTable, text: str) -> bool:
    """Whether a line can be the rest of the last cell above it, or the start of the first cell below."""
    row = text if table.columns[-1] else text.removesuffix(table.delimiter)  # as `sacct -p` ends its rows
    cells = [cell.strip() for cell in row.split(table.delimiter)]
    if not any(cells):
        return True
    ids = [cell for column, cell in zip(table.columns, cells, strict=False) if column.startswith("jobid")]
    like_a_row = any(map(_ID.fullmatch, ids)) or any(map(DATED.fullmatch, cells))
    last = table.columns[-1] or table.columns[-2]
    return not _FREE_TEXT.isdisjoint((table.columns[0], last)) and not (like_a_row and len(cells) > 1)


def _check_tail(table: TextTable, loose: list[_NumberedLine], any_row: bool, remarks: Counter[str]) -> None:
    loose = [each for each in loose if not table.is_filler(each[0], each[1].split(table.delimiter))]
    for at, (_, text) in enumerate(loose):
        if not _is_tail(table, text) or not (any_row or table.columns[0] in _FREE_TEXT):
            raise _misfit(table, loose[at:])
    remarks["lines taken as part of a free-text cell"] += len(loose)


def _aligned(table: TextTable, number: int, text: str) -> Row | None:
    """Shares the surplus cells among the free-text columns so that every other cell has its shape."""
    cells = text.split(table.delimiter)
    if (surplus := len(cells) - len(table.columns)) < 0:
        return None
    if surplus > _MOST_DELIMITERS:
        raise table.error(number, f"the row has more than {_MOST_DELIMITERS} cells too many; {_ADVICE}")
    # By the surplus used so far, the ways to have read the columns so far. Two are enough to show doubt.
    ways: dict[int, list[tuple[str, ...]]] = {0: [()]}
    for index, column in enumerate(table.columns):
        shape = _SHAPES.get(column)
        ways = {
            used: [(*way, cells[index + used] if column in _READ else "") for way in found]
            for used, found in ways.items()
            if shape is None or shape.fullmatch(cells[index + used].strip())
        }
        if column in _FREE_TEXT:
            so_far: list[tuple[str, ...]] = []
            for used in range(surplus + 1):
                if so_far := list(dict.fromkeys([*so_far, *ways.get(used, ())]))[:2]:
                    ways[used] = so_far
    if len(found := ways.get(surplus, [])) > 1:
        column = next(name for name, a, b in zip(table.columns, *found, strict=True) if a != b)
        raise table.error(
            number, f"a cell holds `{table.delimiter}`, so that `{column}` can be read two ways; {_ADVICE}"
        )
    return table.row(number, found[0]) if found else None


def _misfit(table: TextTable, loose: list[_NumberedLine]) -> BadInput:
    number, text = loose[0]
    cells = text.count(table.delimiter) + 1
    misfit = f"{cells} cells under a header of {len(table.columns)}"
    return table.error(number, f"{misfit}; if a cell holds `{table.delimiter}` or a line break, {_ADVICE}")
