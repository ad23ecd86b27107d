"""`keelrack sql`: queries on the capacity history of a live cluster, a DuckDB file or a journal."""

import shutil
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

import click

from keelrack.cli.common.calls import note
from keelrack.cli.common.connection import connection_options
from keelrack.cli.common.directory import directory_option
from keelrack.cli.common.output import json_option
from keelrack.cli.history.source import FILE, build, find_history, history_options, protect
from keelrack.events.errors import BadInput
from keelrack.events.jetstream.endpoint import Endpoint
from keelrack.events.textfile import read_text
from keelrack.workers.history.period import Period

if TYPE_CHECKING:
    from keelrack.workers.history.query import Limits

_FORMATS = ("table", "csv", "json", "parquet")
_ROWS_ON_A_TERMINAL = 1_000


@click.command()
@click.argument("query", required=False)
@click.option("-f", "--file", "query_file", metavar="FILE", help="Read the query from a file.")
@click.option("--tables", is_flag=True, help="List the tables, views and macros.")
@click.option("--columns", metavar="TABLE", help="List a table's columns, and what each means.")
@click.option(
    "--export",
    "folder",
    type=click.Path(file_okay=False, path_type=Path),
    help="Write every table and view into this directory, each as a Parquet file.",
)
@history_options
@click.option("--save", type=FILE, help="Keep the database that --journal builds, for --db next time.")
@click.option(
    "--format",
    "form",
    type=click.Choice(_FORMATS, case_sensitive=False),
    help="[default: by the name of --output, else table]",
)
@json_option
@click.option("-o", "--output", type=FILE, help="Write the result to a file.")
@click.option("--exact-csv", is_flag=True, help="CSV for programs: no apostrophe before text like a formula.")
@click.option("--timeout", type=click.IntRange(1, 86_400), default=60, show_default=True, metavar="SECONDS")
@click.option("--memory", type=click.IntRange(64, 2**24), default=4096, show_default=True, metavar="MIB")
@directory_option
@connection_options
def sql(
    query: str | None,
    query_file: str | None,
    tables: bool,
    columns: str | None,
    folder: Path | None,
    database: Path | None,
    journal: Path | None,
    period: Period,
    save: Path | None,
    form: str | None,
    as_json: bool,
    output: Path | None,
    exact_csv: bool,
    timeout: int,
    memory: int,
    directory: Path,
    endpoint: Endpoint,
) -> None:
    """Run QUERY, in DuckDB's SQL, on the capacity history. `-` reads it from standard input.

    Without --db or --journal, it asks about the live cluster. A query can read the history and
    nothing else. Times are in UTC, or in --time-zone.

    \b
      keelrack sql "SELECT state, sum(gpu_hours) FROM gpu_hours GROUP BY state"
      keelrack sql --journal incident.jsonl -f waits.sql -o waits.csv
      keelrack sql --month 2026-03 "FROM team_use"
      keelrack sql --export tables
    """
    from keelrack.workers.history.query import Limits, is_duckdb

    if save and not journal:
        raise click.UsageError("--save keeps what --journal builds, so it needs --journal")
    if str(journal) == "-" and "-" in (query, query_file):
        raise click.UsageError("standard input can bring the query or the journal, not both")
    output = None if str(output) == "-" else output
    form = _choose_format(form, as_json, exact_csv, output)
    protect([database, journal, Path(query_file) if query_file else None], [save, output, folder])
    if save and save.exists() and not is_duckdb(save):
        raise BadInput(f"{save} is not a DuckDB file, and would be overwritten; choose another name")
    text = _choose_query(query, query_file, tables, columns, optional=bool(save or folder))
    if folder and (text is not None or output or form not in ("table", "parquet")):
        raise click.UsageError("--export writes all tables as Parquet; for one query's result, use --output")

    with tempfile.TemporaryDirectory(prefix="keelrack-sql-") as scratch:
        if journal and save:
            database = build(journal, save)
        elif (tables or columns) and not (journal or database):  # these are the same everywhere
            database = _empty(Path(scratch, "history.duckdb"))
        else:
            database = find_history(database, journal, endpoint, directory, Path(scratch))
        if folder:
            _export(database, Limits(timeout, memory), period, folder)
        if text is not None:
            # The result is whole before any of it is handed over, so a failed query overwrites nothing.
            result = Path(scratch, "result")
            most_rows = _ROWS_ON_A_TERMINAL if output is None and sys.stdout.isatty() else None
            _run(database, text, Limits(timeout, memory), period, result, form, exact_csv, most_rows)
            with result.open("rb") as source, click.open_file(output or "-", "wb") as target:
                shutil.copyfileobj(source, target)
                target.flush()


def _choose_query(
    query: str | None, file: str | None, tables: bool, columns: str | None, *, optional: bool
) -> str | None:
    from keelrack.workers.history.schema import TABLES_QUERY, columns_query

    given = sum([query is not None, file is not None, tables, columns is not None])
    if given > 1 or not (given or optional):
        raise click.UsageError("give one of: a query in quotes, --file, --tables, --columns or --export")
    if query and query.lower().endswith(".sql") and Path(query).is_file():
        raise click.UsageError(f"to run the query in {query}, put --file before it")
    if file is not None or query == "-":
        return read_text("-" if file is None else file)
    return TABLES_QUERY if tables else query if columns is None else columns_query(columns)


def _choose_format(form: str | None, as_json: bool, exact_csv: bool, output: Path | None) -> str:
    asked = {each for each in (form, as_json and "json", exact_csv and "csv") if each}
    if len(asked) > 1:
        raise click.UsageError(f"the options ask for {' and '.join(sorted(asked))}; choose one")
    suffix = output.suffix.lower()[1:] if output else ""
    if not asked and suffix not in (*_FORMATS, "", "txt"):
        raise click.UsageError(
            f"--output: end the name in .csv, .json or .parquet, not .{suffix}, or give --format"
        )
    form = asked.pop() if asked else suffix if suffix in _FORMATS else "table"
    if form == "parquet" and output is None and sys.stdout.isatty():
        raise click.UsageError("Parquet is not for a terminal; give --output FILE")
    return form


def _empty(database: Path) -> Path:
    from keelrack.workers.history.store import open_store

    with open_store(database, create=True):
        return database


def _export(database: Path, limits: "Limits", period: Period, folder: Path) -> None:
    from keelrack.workers.history.parquet import write_folder

    note(f"wrote {write_folder(database, folder, limits, period)} Parquet files to {folder}")
    if period.first_day:
        note(f"only the views are cut to {period.name}; the tables have all their rows")


def _run(
    database: Path,
    text: str,
    limits: "Limits",
    period: Period,
    result: Path,
    form: str,
    exact_csv: bool,
    most_rows: int | None,
) -> None:
    from keelrack.cli.render.results import write_csv, write_json, write_table
    from keelrack.workers.history.query import Sandbox

    with Sandbox(database, limits, period=period, parquet=[result] * (form == "parquet")) as sandbox:
        if period.first_day and (tables := sandbox.uncut_tables(text)):
            note(
                f"only views are cut to {period.name}, and {', '.join(tables)} has all its rows; "
                "to cut a table, add WHERE in_period(a column of times)"
            )
        if form == "parquet":
            sandbox.write_parquet(text, result)
            return
        with result.open("w", encoding="utf-8", newline="") as out:
            if form == "json":
                write_json(sandbox.run(text), out)
            elif form == "csv":
                write_csv(sandbox.run(text), out, exact=exact_csv)
            else:
                write_table(sandbox.run(text), out, most_rows=most_rows)
