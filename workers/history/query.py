"""Runs other people's SQL on a history: read-only, with no files or network, in bounded memory and time."""

import re
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import date
from pathlib import Path
from typing import Any, NamedTuple

import duckdb
from duckdb import DuckDBPyConnection

from keelrack.events.errors import BadInput, KeelrackError
from keelrack.workers.history.period import Period
from keelrack.workers.history.schema import names, quoted

# json, parquet and icu are built in; nothing else may be fetched or loaded.
OFFLINE: dict[str, Any] = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}

_ROWS_AT_ONCE = 10_000
_OF_THE_PERIOD = {"in_period", "period_start", "period_end", "period", "in_scope", "scope"}
_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")
_MAGIC = b"DUCK"  # bytes 8 to 11 of every DuckDB file


class Limits(NamedTuple):
    seconds: float = 60
    memory_mb: int = 4_096


class Result(NamedTuple):
    """`rows` streams, so it can be read once, and only while its sandbox is open."""

    columns: Sequence[str]
    types: Sequence[str]
    rows: Iterator[tuple[Any, ...]]


def is_duckdb(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(12)[8:] == _MAGIC
    except OSError as error:
        raise BadInput(f"{path}: cannot be read: {error.strerror}") from None


def attach(connection: DuckDBPyConnection, database: Path, name: str) -> None:
    """Open a file read-only. `duckdb.connect` would hand out an older copy that the process has open."""
    if not is_duckdb(database):
        raise BadInput(f"{database}: not a DuckDB file; for a journal or an event file, use --journal")
    try:
        connection.execute(f"ATTACH {quoted(database.absolute())} AS {name} (READ_ONLY)")
    except duckdb.Error as error:
        if "lock" in str(error):
            raise KeelrackError(
                f"{database}: another program has it open for writing; open it read-only there ({error})"
            ) from None
        raise BadInput(
            f"{database}: the file is damaged; build it again from the journal ({error})"
        ) from None


class Sandbox:
    """One look at a database. The files in `parquet` may be written, by `write_parquet` alone."""

    def __init__(self, database: Path, limits: Limits, period: Period, parquet: Sequence[Path] = ()) -> None:
        self._limits = limits
        self._seconds_left = limits.seconds
        self._parquet = parquet
        memory = {"memory_limit": f"{self._limits.memory_mb}MiB", "temp_directory": ""}
        self._connection = duckdb.connect(config=OFFLINE | memory)
        attach(self._connection, database, "history")
        settings = [
            f"TimeZone = {quoted(period.time_zone)}",
            "enable_progress_bar = false",
            "python_enable_replacements = false",
            f"allowed_paths = [{', '.join(map(quoted, parquet))}]",
            "enable_external_access = false",
        ]
        for name in ("first_day", "last_day", "price", "group_by"):
            if (value := getattr(period, name)) is not None:
                kind = "DATE" if isinstance(value, date) else "VARCHAR"
                settings.append(f"VARIABLE {name} = {quoted(value)}::{kind}")
        # That still lets COPY write the database's log file. So either all files are shut off, or
        # the only statement that runs is a query.
        if not parquet:
            settings.append("disabled_filesystems = 'LocalFileSystem'")
        self._connection.execute("USE history")
        for setting in (*settings, "lock_configuration = true"):
            self._connection.execute(f"SET {setting}")
        if period.first_day:
            # The stored `scope` reads no variables, which DuckDB 1.0 lacks. A temporary view goes before it.
            self._connection.execute(
                "CREATE TEMP VIEW scope (since, until) AS SELECT period_start(), period_end()"
            )

    def __enter__(self) -> "Sandbox":
        return self

    def __exit__(self, *raised: object) -> None:
        self._connection.close()

    def run(self, sql: str) -> Result:
        """The result of the last statement."""
        with self._guard():
            self._check(sql)
            description = self._connection.execute(sql).description or []
        columns = _distinct([column[0] for column in description])
        return Result(columns, [str(column[1]) for column in description], self._rows())

    def fetch(self, sql: str) -> list[dict[str, Any]]:
        """A small result, as row objects."""
        result = self.run(sql)
        return [dict(zip(result.columns, row, strict=True)) for row in result.rows]

    def uncut_tables(self, sql: str) -> list[str]:
        """The tables that a query names without heeding the period. Only views heed it by themselves."""
        with self._guard():
            ((tree,),) = self._connection.execute("SELECT json_serialize_sql(?::VARCHAR)", [sql]).fetchall()
        named = set(re.findall(r'"(?:table|function)_name":"(\w+)"', tree.lower()))
        return [] if named & _OF_THE_PERIOD else [name for name in names(("TABLE",)) if name in named]

    def write_parquet(self, sql: str, file: Path) -> None:
        with self._guard():
            self._check(sql)
            self._connection.sql(sql).write_parquet(str(file), use_tmp_file=False)

    def _check(self, sql: str) -> None:
        sql.encode()  # DuckDB would answer bytes that were not UTF-8 with a TypeError
        kinds = [statement.type for statement in self._connection.extract_statements(sql)]
        if not kinds:
            raise BadInput("the query is empty; `keelrack sql --tables` lists what there is to ask about")
        if self._parquet and kinds != [duckdb.StatementType.SELECT]:
            raise BadInput("Parquet is written from one SELECT statement; use CSV or JSON for anything else")

    def _rows(self) -> Iterator[tuple[Any, ...]]:
        while True:
            with self._guard():
                rows = self._connection.fetchmany(_ROWS_AT_ONCE)
            if not rows:
                return
            yield from rows

    @contextmanager
    def _guard(self) -> Iterator[None]:
        """Only time spent in DuckDB counts against the limit, so a slow reader does not use it up."""
        timer = threading.Timer(max(self._seconds_left, 0), self._connection.interrupt)
        began = time.monotonic()
        timer.start()
        try:
            if self._seconds_left <= 0:
                raise duckdb.InterruptException
            yield
        except duckdb.Error as error:
            raise self._explain(error) from None
        except (OverflowError, UnicodeError) as error:
            raise BadInput(f"the query or its result has a value that cannot be handled: {error}") from None
        except RuntimeError as error:  # how DuckDB passes on a Ctrl-C
            raise KeyboardInterrupt if "interrupted" in str(error) else error from None
        finally:
            timer.cancel()
            self._seconds_left -= time.monotonic() - began

    def _explain(self, error: duckdb.Error) -> KeelrackError:
        match error:
            case duckdb.InterruptException():
                return KeelrackError(f"the query ran for over {self._limits.seconds:g} s; raise --timeout")
            case duckdb.OutOfMemoryException():
                return KeelrackError(f"the query needs over {self._limits.memory_mb:,} MiB; raise --memory")
            case duckdb.PermissionException():
                return BadInput(
                    "a query may read the history and nothing else: no files, network or extensions. "
                    f"Save a result with --output, or open the file in DuckDB itself ({error})"
                )
            case duckdb.CatalogException():
                return BadInput(f"{error}\n`keelrack sql --tables` lists the tables and views")
        return BadInput(_CONTROL.sub("?", str(error)))  # it may quote a value, and is bound for a terminal


def _distinct(names: list[str]) -> list[str]:
    """A join's result often has one name twice, and a JSON object would lose one of the values."""
    taken: dict[str, None] = {}
    for name in names:
        candidate, number = name, 0
        while candidate in taken or (number and candidate in names):
            number += 1
            candidate = f"{name}_{number}"
        taken[candidate] = None
    return list(taken)


def fetch(database: Path, sql: str) -> list[dict[str, Any]]:
    with Sandbox(database, Limits(), Period()) as sandbox:
        return sandbox.fetch(sql)
