"""Compares two histories row by row, such as a live projector's and a fresh rebuild."""

from pathlib import Path

import duckdb

from keelrack.workers.history.query import OFFLINE, attach


def differences(first: Path, second: Path) -> list[str]:
    """A sentence for each way in which the tables differ: none if they hold the same rows, in any order."""
    found = []
    with duckdb.connect(config=OFFLINE) as connection:
        attach(connection, first, "a")
        attach(connection, second, "b")
        connection.execute("SET TimeZone = 'UTC'")
        shapes = {name: _tables(connection, name) for name in "ab"}
        for table in sorted(shapes["a"].keys() | shapes["b"].keys()):
            if shapes["a"].get(table) != shapes["b"].get(table):
                found.append(f"{table}: the table is missing from one file, or its columns differ")
                continue
            name = '"' + table.replace('"', '""') + '"'
            for path, here, there in ((first, "a", "b"), (second, "b", "a")):
                ((count, example),) = connection.execute(
                    "SELECT count(*), min(extra::VARCHAR) "
                    f"FROM (FROM {here}.{name} EXCEPT ALL FROM {there}.{name}) AS extra"
                ).fetchall()
                if count:
                    found.append(f"{table}: {count:,} of its rows only in {path}, such as {example[:1000]}")
    return found


def _tables(connection: duckdb.DuckDBPyConnection, database: str) -> dict[str, list[str]]:
    return dict(
        connection.execute(
            "SELECT table_name, list(column_name || ' ' || data_type ORDER BY column_index) "
            "FROM duckdb_columns() JOIN duckdb_tables() USING (database_name, schema_name, table_name) "
            "WHERE database_name = ? GROUP BY table_name",
            [database],
        ).fetchall()
    )
