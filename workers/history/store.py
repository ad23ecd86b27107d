"""The DuckDB file: creating it, writing batches of rows, and reading back those that may still change."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import duckdb
import msgspec
from duckdb import DuckDBPyConnection

from keelrack.events.errors import BadInput, KeelrackError
from keelrack.workers.history.query import OFFLINE, attach
from keelrack.workers.history.rows import REVISABLE, Batch, Row, Stored
from keelrack.workers.history.schema import VERSION, create_schema, quoted, upgrade
from keelrack.workers.history.status import beside

_TIME = "TIMESTAMP WITH TIME ZONE"
_CONFIG = OFFLINE | {"storage_compatibility_version": "v1.0.0"}  # or DuckDB 1.x could not open the file

_DAMAGE = re.compile(r"corrupt|checksum|could not read|serializ", re.IGNORECASE)
_OF_LIVE_JOBS = "job_id IN (SELECT job_id FROM jobs WHERE ended_at IS NULL)"


class Unusable(KeelrackError):
    """The file is missing, damaged or of another version, so the history has to be built again."""


class Unwritable(KeelrackError):
    """The file may be sound, but the disk is full or the like."""


class HistoryStore:
    """An open database. While it is open, no other process can read the file."""

    def __init__(self, connection: DuckDBPyConnection, path: Path) -> None:
        self._connection = connection
        self._path = path

    def coverage(self) -> Row:
        """How far the database goes. One of an earlier version is upgraded first."""
        with suppress(duckdb.CatalogException):
            match self._select("coverage", "true"):
                case [{"version": version} as row] if 0 < version <= VERSION:
                    if version < VERSION:
                        upgrade(self._connection, version)
                    return row
        raise Unusable(f"{self._path} was written by another version of Keelrack")

    def stored(self) -> Stored:
        wanted = {table: is_open for table, (_, is_open) in REVISABLE.items()}
        wanted["events"] = f"seq = {self.coverage()['last_seq']}"
        wanted["disruptions"] = _OF_LIVE_JOBS  # earlier stalls bear on how much work a restart loses
        return {table: self._select(table, condition) for table, condition in wanted.items()}

    def write(self, batch: Batch) -> None:
        """The rows and the position that they bring the database to: both or neither."""
        self._connection.begin()
        # Loading a file of JSON is some 400 times quicker than `executemany`.
        file = beside(self._path, "rows")
        for table, lines in batch.items():
            file.write_bytes(lines)
            self._merge(table, file)
        file.unlink()
        self._connection.commit()

    def _merge(self, table: str, file: Path) -> None:
        columns = self._columns(table)
        fields = {name: "BIGINT" if kind == _TIME else kind for name, kind in columns.items()}
        source = f"read_json({_literal_path(file)}, format = 'nd', columns = {fields})"
        if table in REVISABLE:
            key, is_open = ", ".join(REVISABLE[table][0]) or "true", REVISABLE[table][1]
            self._connection.execute(
                f"DELETE FROM {table} WHERE {is_open} AND ({key}) IN (SELECT {key} FROM {source})"
            )
        values = ", ".join(
            f'make_timestamptz("{name}" * 1000)' if kind == _TIME else f'"{name}"'
            for name, kind in columns.items()
        )
        self._connection.execute(f"INSERT INTO {table} SELECT {values} FROM {source}")

    def _columns(self, table: str) -> dict[str, str]:
        relation = self._connection.table(table)
        return dict(zip(relation.columns, map(str, relation.types), strict=True))

    def _select(self, table: str, condition: str) -> list[Row]:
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
def open_store(path: Path, *, create: bool = False) -> Iterator[HistoryStore]:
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
                create_schema(connection)
            yield HistoryStore(connection, path)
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
