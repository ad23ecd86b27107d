"""The DuckDB file: creating it, writing batches of rows, and reading back those that may still change."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import duckdb
import msgspec
from duckdb import DuckDBPyConnection

from keelrack.events.errors import BadInput, KeelrackError
from keelrack.workers.history.changes import Batch, OpenRows, Stretch
from keelrack.workers.history.query import OFFLINE, attach
from keelrack.workers.history.rows import Coverage
from keelrack.workers.history.schema import VERSION, create_schema, quoted, upgrade

_TIME = "TIMESTAMP WITH TIME ZONE"
_CONFIG = OFFLINE | {"storage_compatibility_version": "v1.0.0"}  # or DuckDB 1.x could not open the file

_DAMAGE = re.compile(r"corrupt|checksum|could not read|serializ", re.IGNORECASE)
_OF_LIVE_JOBS = "job_id IN (SELECT job_id FROM jobs WHERE ended_at IS NULL)"


class _Revisable(NamedTuple):
    """What tells a table's rows apart, and the column that is null for as long as a row may change."""

    key: str
    final: str


_REVISABLE = {
    "jobs": _Revisable("job_id", "ended_at"),
    "commands": _Revisable("generation", "confirmed_at"),
    "disruptions": _Revisable("job_id, seq", "ended_at"),
    "maintenance": _Revisable("name, seq", "cancelled_at"),
    "job_history": _Revisable("job_id, from_seq", "to_seq"),
    "wait_history": _Revisable("job_id, from_seq", "to_seq"),
    "allocations": _Revisable("job_id, node, from_seq", "to_seq"),
    "node_history": _Revisable("node, from_seq", "to_seq"),
    "rack_history": _Revisable("rack, from_seq", "to_seq"),
    "capacity_history": _Revisable("from_seq", "to_seq"),
    "team_history": _Revisable("team, from_seq", "to_seq"),
    "faults": _Revisable("node, fault, from_seq", "to_seq"),
}


class Unusable(KeelrackError):
    """The file is missing, damaged or of another version, so the history has to be built again."""


class Unwritable(KeelrackError):
    """The file may be sound, but the disk is full or the like."""


class Stored(NamedTuple):
    """Where a database stands: how far it goes, and the rows that later records may change."""

    coverage: Coverage
    open_rows: OpenRows


class Store:
    """An open database. While it is open, no other process can read the file."""

    def __init__(self, connection: DuckDBPyConnection, path: Path) -> None:
        self._connection = connection
        self._path = path

    def coverage(self) -> Coverage:
        with suppress(duckdb.CatalogException):
            match self._select("coverage", "true"):
                case [{"version": version} as row] if version == VERSION:
                    return msgspec.convert(row, Coverage)
                case [{"version": version} as row] if 0 < version < VERSION:
                    self._connection.begin()
                    upgrade(self._connection, version)
                    self._connection.commit()
                    return msgspec.convert(row, Coverage)
        raise Unusable(f"{self._path} was written by another version of Keelrack")

    def stored(self) -> Stored:
        coverage = self.coverage()
        open_rows = {table: self._select(table, f"{how.final} IS NULL") for table, how in _REVISABLE.items()}
        open_rows["events"] = self._select("events", f"seq = {coverage.last_seq}")
        # A job's earlier stalls bear on how much work its next restart loses.
        open_rows["disruptions"] = self._select("disruptions", _OF_LIVE_JOBS)
        return Stored(coverage, open_rows)

    def write(self, batch: Batch) -> None:
        """The rows and the position that they bring the database to: both or neither."""
        self._connection.begin()
        # Loading a file of JSON is some 400 times quicker than `executemany`.
        file = self._path.with_name(f"{self._path.name}.rows")
        for table, lines in batch.tables.items():
            file.write_bytes(lines)
            self._merge(table, file)
        file.unlink(missing_ok=True)
        self._connection.execute(
            "UPDATE coverage SET first_seq = ?, last_seq = ?, "
            "starts_at = make_timestamptz(? * 1000::BIGINT), ends_at = make_timestamptz(? * 1000::BIGINT), "
            "journal = ?",
            msgspec.structs.astuple(batch.coverage),
        )
        self._connection.commit()

    def _merge(self, table: str, file: Path) -> None:
        columns = self._columns(table)
        fields = {name: "BIGINT" if kind == _TIME else kind for name, kind in columns.items()}
        selected = "*"
        if "from_seq" in fields:  # a Stretch, which has the other columns in its `row`
            own = [
                f'"{name}" {fields.pop(name)}' for name in columns if name not in Stretch.__struct_fields__
            ]
            fields["row"], selected = f"STRUCT({', '.join(own)})", 'unnest("row"), * EXCLUDE ("row")'
        source = (
            f"(SELECT {selected} FROM read_json({_literal_path(file)}, format = 'nd', columns = {fields}))"
        )
        if how := _REVISABLE.get(table):
            self._connection.execute(
                f"DELETE FROM {table} WHERE {how.final} IS NULL "
                f"AND ({how.key}) IN (SELECT {how.key} FROM {source})"
            )
        values = ", ".join(
            f'make_timestamptz("{name}" * 1000)' if kind == _TIME else f'"{name}"'
            for name, kind in columns.items()
        )
        self._connection.execute(f"INSERT INTO {table} SELECT {values} FROM {source}")

    def _columns(self, table: str) -> dict[str, str]:
        relation = self._connection.table(table)
        return dict(zip(relation.columns, map(str, relation.types), strict=True))

    def _select(self, table: str, condition: str) -> list[dict[str, Any]]:
        fields = ", ".join(
            f"'{name}': " + (f'epoch_ms("{name}")' if kind == _TIME else f'"{name}"')
            for name, kind in self._columns(table).items()
        )
        found = self._connection.execute(f"SELECT to_json({{{fields}}}) FROM {table} WHERE {condition}")
        return [msgspec.json.decode(text) for (text,) in found.fetchall()]


def _literal_path(file: Path) -> str:
    """DuckDB reads a path as a pattern, and a directory may well be called `run [2]`."""
    return quoted("".join(f"[{each}]" if each in "[*?" else each for each in str(file.absolute())))


@contextmanager
def open_store(path: Path, *, create: bool = False) -> Iterator[Store]:
    """With `create`, the caller owes that there is no such file. Closing leaves all in the one file."""
    if "?" in str(path.absolute()):  # DuckDB takes the rest for a URL's query, and misplaces its log
        raise BadInput(
            f"{path.absolute()}: DuckDB cannot write to a path with a question mark; choose another"
        )
    if not create and not path.exists():
        raise Unusable(f"{path} is missing")
    try:
        connection = duckdb.connect(path.absolute(), config=_CONFIG)
    except duckdb.Error as error:
        raise Unusable(f"{path} cannot be opened: {error}") from None
    try:
        with connection:
            if create:
                connection.begin()
                create_schema(connection)
                connection.commit()
            yield Store(connection, path)
            connection.execute("CHECKPOINT")  # closing does it too, but would hide a full disk
    except duckdb.Error as error:
        kind = Unusable if _DAMAGE.search(str(error)) else Unwritable
        raise kind(f"{path} cannot be used: {error}") from error


def up_to_date(database: Path, copy: Path) -> Path:
    """The file itself, or an upgraded copy if an earlier release wrote it. The file is left as it is."""
    with duckdb.connect(config=OFFLINE) as connection, suppress(duckdb.Error):
        attach(connection, database, "history")
        connection.execute("SELECT version FROM history.coverage")
        if any(0 < version < VERSION for (version,) in connection.fetchall()):
            with open_store(shutil.copyfile(database, copy)) as store:
                store.coverage()
            return copy
    return database
