"""`keelrack sql`: queries on the capacity history of a live cluster, a DuckDB file or a journal."""

import shutil
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import click

from keelrack.cli.common.options import FILE, FOLDER, passed_as
from keelrack.cli.common.output import json_option, note
from keelrack.cli.history.source import Source, build, find_history, period_options, protect, source_options
from keelrack.cli.render.results import write_csv, write_json, write_table
from keelrack.events.errors import BadInput
from keelrack.events.textfile import read_text
from keelrack.workers.history.parquet import write_folder
from keelrack.workers.history.period import Period
from keelrack.workers.history.query import Limits, Sandbox, is_duckdb
from keelrack.workers.history.schema import TABLES_QUERY, columns_query
from keelrack.workers.history.store import open_store

_FORMATS = ("table", "csv", "json", "parquet")
_ROWS_ON_A_TERMINAL = 1_000


class _Output(NamedTuple):
    """With no `file`, it is standard output."""

    file: Path | None
    form: str
    exact_csv: bool


@passed_as("output")
@click.option("-o", "--output", type=FILE, help="Write the result to this file.  [default: standard output]")
@click.option(
    "--format",
    "form",
    type=click.Choice(_FORMATS, False),
    help="How the result is written.  [default: by the name of --output, else table]",
)
@json_option
@click.option("--exact-csv", is_flag=True, help="CSV for programs: no apostrophe before text like a formula.")
def _output_options(output: Path | None, form: str | None, as_json: bool, exact_csv: bool) -> _Output:
    output = None if str(output) == "-" else output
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
    return _Output(output, form, exact_csv)


@passed_as("limits")
@click.option(
    "--timeout", type=click.IntRange(1, 86_400), default=60, help="Seconds for a query.", show_default=True
)
@click.option(
    "--memory", type=click.IntRange(64, 2**24), default=4096, help="MiB for a query.", show_default=True
)
def _limit_options(timeout: int, memory: int) -> Limits:
    return Limits(timeout, memory)


@click.command()
@click.argument("query", required=False)
@click.option("-f", "--file", "query_file", metavar="FILE", help="Read the query from a file.")
@click.option("--tables", is_flag=True, help="List the tables, views and macros.")
@click.option("--columns", metavar="TABLE", help="List a table's columns, and what each means.")
@click.option("--export", "folder", type=FOLDER, help="Write every table and view there, as Parquet files.")
@click.option("--save", type=FILE, help="Keep the database that --journal builds, for --db next time.")
@period_options
@_output_options
@_limit_options
@source_options
def sql(
    query: str | None,
    query_file: str | None,
    tables: bool,
    columns: str | None,
    folder: Path | None,
    save: Path | None,
    period: Period,
    output: _Output,
    limits: Limits,
    source: Source,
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
    database, journal = source.database, source.journal
    if save and not journal:
        raise click.UsageError("--save keeps what --journal builds, so it needs --journal")
    if str(journal) == "-" and "-" in (query, query_file):
        raise click.UsageError("standard input can bring the query or the journal, not both")
    protect([database, journal, Path(query_file) if query_file else None], [save, output.file, folder])
    if save and save.exists() and not is_duckdb(save):
        raise BadInput(f"{save} is not a DuckDB file, and would be overwritten; choose another name")
    text = _choose_query(query, query_file, tables, columns, optional=bool(save or folder))
    if folder and (text is not None or output.file or output.form not in ("table", "parquet")):
        raise click.UsageError("--export writes all tables as Parquet; for one query's result, use --output")

    with tempfile.TemporaryDirectory(prefix="keelrack-sql-") as scratch:
        if journal and save:
            database = build(journal, save)
        elif (tables or columns) and not (journal or database):  # these are the same everywhere
            with open_store(database := Path(scratch, "empty.duckdb"), create=True):
                pass
        else:
            database = find_history(source, Path(scratch))
        if folder:
            note(f"wrote {write_folder(database, folder, limits, period)} Parquet files to {folder}")
            if period.first_day:
                note(f"only the views are cut to {period.spelled()}; the tables have all their rows")
        if text is not None:
            # The result is whole before any of it is handed over, so a failed query overwrites nothing.
            result = Path(scratch, "result")
            with Sandbox(database, limits, period, [result] * (output.form == "parquet")) as sandbox:
                if period.first_day and (uncut := sandbox.uncut_tables(text)):
                    note(
                        f"only views are cut to {period.spelled()}, and {', '.join(uncut)} has all its rows; "
                        "to cut a table, add WHERE in_period(a column of times)"
                    )
                _write(sandbox, text, result, output)
            with result.open("rb") as whole, click.open_file(output.file or "-", "wb") as target:
                shutil.copyfileobj(whole, target)
                target.flush()


def _choose_query(
    query: str | None, file: str | None, tables: bool, columns: str | None, *, optional: bool
) -> str | None:
    given = sum([query is not None, file is not None, tables, columns is not None])
    if given > 1 or not (given or optional):
        raise click.UsageError("give one of: a query in quotes, --file, --tables, --columns or --export")
    if query and query.lower().endswith(".sql") and Path(query).is_file():
        raise click.UsageError(f"to run the query in {query}, put --file before it")
    if file is not None or query == "-":
        return read_text("-" if file is None else file)
    return TABLES_QUERY if tables else query if columns is None else columns_query(columns)


def _write(sandbox: Sandbox, query: str, result: Path, output: _Output) -> None:
    if output.form == "parquet":
        sandbox.write_parquet(query, result)
        return
    with result.open("w", encoding="utf-8", newline="") as out:
        if output.form == "json":
            write_json(sandbox.run(query), out)
        elif output.form == "csv":
            write_csv(sandbox.run(query), out, exact=output.exact_csv)
        else:
            on_a_terminal = output.file is None and sys.stdout.isatty()
            write_table(sandbox.run(query), out, most_rows=_ROWS_ON_A_TERMINAL if on_a_terminal else None)
