"""The rows that are yet to be written, and the timelines that open and close stretches among them."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any, Generic, NamedTuple, TypeVar

from msgspec.structs import asdict

from keelrack.workers.history.rows import Coverage, Row

Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value", bound=Row)
OpenRows = dict[str, list[dict[str, Any]]]  # by table: the stored rows that later records may change


class Batch(NamedTuple):
    """What one transaction writes. The caller owes that no record is added until it has been written."""

    coverage: Coverage
    tables: dict[str, list[object]]


class Changes:
    """New rows, and new versions of stored ones, by table. A row that changes twice is written once."""

    def __init__(self) -> None:
        self.tables: defaultdict[str, dict[Hashable, object]] = defaultdict(dict)
        self.seq = 0
        self.now_ms = 0

    def __len__(self) -> int:
        return sum(map(len, self.tables.values()))

    def take(self, coverage: Coverage) -> Batch:
        tables, self.tables = self.tables, defaultdict(dict)
        return Batch(coverage, {table: list(rows.values()) for table, rows in tables.items()})


class Timeline(Generic[Key, Value]):
    """One table of stretches: what holds now for each key, and since when."""

    def __init__(
        self,
        changes: Changes,
        open_rows: OpenRows,
        table: str,
        kind: type[Value],
        key: Callable[[Value], Key],
    ) -> None:
        self._changes = changes
        self._table = table
        self._key = key
        self._open: dict[Key, tuple[Value, dict[str, Any]]] = {}
        for row in open_rows.get(table, ()):
            value = kind(*[row[name] for name in kind.__struct_fields__])
            self._open[key(value)] = value, row

    def get(self, key: Key) -> Value | None:
        entry = self._open.get(key)
        return None if entry is None else entry[0]

    def set(self, value: Value) -> None:
        """From this record on, `value` holds for its key. Saying so again changes nothing."""
        key = self._key(value)
        if (entry := self._open.get(key)) is not None:
            if entry[0] == value:
                return
            self.end(key)
        changes, row = self._changes, asdict(value)
        row["valid_from"], row["from_seq"] = changes.now_ms, changes.seq
        self._open[key] = value, row
        changes.tables[self._table][id(row)] = row

    def end(self, key: Key) -> None:
        if (entry := self._open.pop(key, None)) is not None:
            changes, row = self._changes, entry[1]
            row["valid_to"], row["to_seq"] = changes.now_ms, changes.seq
            changes.tables[self._table][id(row)] = row
