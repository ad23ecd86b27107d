"""The rows that later records may change, and those that are yet to be written.

A row is a dict with the columns of tables.sql, in which times are milliseconds since 1970 and a missing
column is null. A row is open while it may change, and a table has at most one open row for each key. Open
rows are changed in place and written again, so the database replaces its open row of each key that a batch
has. A projection that starts again reads the open rows back, and needs nothing else but the core's state.
"""

from collections import defaultdict
from collections.abc import Hashable
from functools import cache
from operator import itemgetter
from typing import Any

from msgspec import json

from keelrack.workers.history.schema import columns

Row = dict[str, Any]
Stored = dict[str, list[Row]]  # by table: what a projection needs in order to go on from a database
Batch = dict[str, bytes]  # by table: the rows of one transaction, as JSON Lines

_as_lines = json.Encoder().encode_lines
_HOLDS = "to_seq IS NULL"
# Each table's key, and which of its rows are open. The rows of other tables never change.
REVISABLE: dict[str, tuple[tuple[str, ...], str]] = {
    "coverage": ((), "true"),
    "jobs": (("job",), "ended_at IS NULL"),
    "commands": (("generation",), "confirmed_at IS NULL"),
    "disruptions": (("job_id", "seq"), "ended_at IS NULL"),
    "maintenance": (("name",), "cancelled_at IS NULL AND ended_at IS NULL"),
    "job_history": (("job_id",), _HOLDS),
    "wait_history": (("job_id",), _HOLDS),
    "allocations": (("job_id", "node"), _HOLDS),
    "node_history": (("node",), _HOLDS),
    "rack_history": (("rack",), _HOLDS),
    "capacity_history": ((), _HOLDS),
    "team_history": (("team",), _HOLDS),
    "faults": (("node", "fault"), _HOLDS),
}


def row_of(table: str, source: object, **values: object) -> Row:
    """A row whose other columns are the source's fields of the same names, or else null."""
    kind: type = type(source)
    nulls, copied = _template(table, kind)
    row = nulls.copy()
    for name in copied:
        row[name] = getattr(source, name)
    row.update(values)
    return row


@cache
def _template(table: str, kind: type) -> tuple[Row, list[str]]:
    return dict.fromkeys(columns(table)), [name for name in columns(table) if hasattr(kind, name)]


class PendingRows:
    """The record that is being entered, and by table the rows to write. One that changes twice goes once."""

    def __init__(self, seq: int, now_ms: int, stored: Stored) -> None:
        self.seq, self.now_ms, self.stored = seq, now_ms, stored
        self.unwritten = defaultdict[str, dict[Hashable, object]](dict)  # by id(row), or by a struct's key

    def __len__(self) -> int:
        return sum(map(len, self.unwritten.values()))

    def take(self) -> Batch:
        batch = {table: _as_lines(rows.values()) for table, rows in self.unwritten.items() if rows}
        for rows in self.unwritten.values():
            rows.clear()
        return batch


class OpenRows:
    """One table's open rows, by key. `set` and `end` are for tables of stretches."""

    def __init__(self, pending: PendingRows, name: str) -> None:
        self._pending, self._unwritten = pending, pending.unwritten[name]
        self._key = itemgetter(*key) if (key := REVISABLE[name][0]) else lambda _: None
        self.open: dict[Any, Row] = {self._key(row): row for row in pending.stored.pop(name, ())}

    def add(self, row: Row) -> None:
        self.open[self._key(row)] = self._unwritten[id(row)] = row

    def update(self, row: Row, **values: object) -> None:
        if not values.items() <= row.items():
            row.update(values)
            self._unwritten[id(row)] = row

    def set(self, row: Row) -> None:
        """From this record on, `row` holds for its key. Saying so again changes nothing."""
        key, pending = self._key(row), self._pending
        if old := self.open.get(key):
            if row.items() <= old.items():
                return
            old["valid_to"], old["to_seq"] = pending.now_ms, pending.seq
            self._unwritten[id(old)] = old
        row["valid_from"], row["from_seq"] = pending.now_ms, pending.seq
        self.open[key] = self._unwritten[id(row)] = row

    def end(self, key: Hashable) -> None:
        if row := self.open.pop(key, None):
            row["valid_to"], row["to_seq"] = self._pending.now_ms, self._pending.seq
            self._unwritten[id(row)] = row

    def rename_rack(self, was: str, rack: str, **only: object) -> None:
        """The open rows take the new name, and go on unbroken."""
        for row in self.open.values():
            if row["rack"] == was and only.items() <= row.items():
                self.update(row, rack=rack)
