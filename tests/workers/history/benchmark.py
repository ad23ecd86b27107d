"""Measures the history on a synthetic year, for docs/reference/figures.md. It is no test.

    python -m tests.workers.history.benchmark WEEK.jsonl YEAR.duckdb

A simulated week's journal is projected, and its rows are laid end to end 52 times. An existing
database is only queried, so this also times the report and the cookbook on a real history.
"""

import shutil
import sys
import time
from functools import partial
from pathlib import Path
from statistics import median

import duckdb

from keelrack.cli.render.report_page import page
from keelrack.workers.history.build import build_database
from keelrack.workers.history.period import Period
from keelrack.workers.history.query import fetch
from keelrack.workers.history.report import gather
from tests.workers.history.cookbook import QUERIES

WEEK_US = 7 * 86_400 * 10**6
NUMBERED = ("seq", "from_seq", "to_seq", "job_id", "for_job_id", "generation")


def repeat_for_a_year(week, year):
    """The simulation ends when its last job does, so its times are scaled to fit seven days."""
    with duckdb.connect(shutil.copyfile(week, year)) as db:
        db.execute(f"ATTACH '{week}' AS week (READ_ONLY)")
        ((last, start, end),) = db.sql(
            "SELECT last_seq, epoch_us(starts_at), epoch_us(ends_at) FROM coverage"
        ).fetchall()
        for (table,) in db.sql(
            "SELECT table_name FROM duckdb_tables() WHERE database_name = 'week'"
        ).fetchall():
            if table == "coverage":
                continue
            values = []
            for name, kind, *_ in db.sql(f"DESCRIBE {table}").fetchall():
                value = f'"{name}"'
                # What is open at the end of a week is closed there, but for the last week.
                if name in ("valid_to", "to_seq"):
                    closing = last if name == "to_seq" else f"make_timestamptz({end})"
                    value = f"coalesce({value}, CASE WHEN $turn < 51 THEN {closing} END)"
                if name in NUMBERED:
                    value = f"{value} + $turn * {last}"
                elif kind.startswith("TIMESTAMP"):
                    offset = f"((epoch_us({value}) - {start}) / {end - start} + $turn) * {WEEK_US}"
                    value = f"make_timestamptz({start} + ({offset})::BIGINT // 1000 * 1000)"
                values.append(value)
            db.execute(f"DELETE FROM {table}")
            for turn in range(52):
                db.execute(
                    f"INSERT INTO {table} SELECT {', '.join(values)} FROM week.{table}", {"turn": turn}
                )
        db.execute(
            f"UPDATE coverage SET last_seq = {52 * last}, ends_at = make_timestamptz({start + 52 * WEEK_US})"
        )


def seconds_for(task):
    """From opening the file to the last row, by the clock and in processor time."""
    began, cpu = time.perf_counter(), time.process_time()
    task()
    return time.perf_counter() - began, time.process_time() - cpu


def main(journal, year):
    if not year.exists():
        began, week = time.process_time(), year.with_name("week.duckdb")
        records = build_database(journal, week)
        print(f"{records / (time.process_time() - began):>12,.0f} records projected a processor second")
        repeat_for_a_year(week, year)
    for table in ("events", "jobs", "allocations", "node_history", "capacity_history"):
        print(f"{fetch(year, f'SELECT count(*) AS n FROM {table}')[0]['n']:>12,} rows in {table}")
    print(f"{year.stat().st_size / 2**20:>12,.0f} MiB\n\nmedian of 3: clock, processor")
    tasks = {"The report on the whole year": lambda: page("a year", gather(year, Period("Europe/Berlin")))}
    for heading, task in (tasks | {name: partial(fetch, year, sql) for name, sql in QUERIES.items()}).items():
        clock, cpu = map(median, zip(*(seconds_for(task) for _ in range(3)), strict=True))
        print(f"{clock:6.2f} s {cpu:6.2f} s  {heading}")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
