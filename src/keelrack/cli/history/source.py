"""What `sql` and `report` share: the options that choose a history and a period, and finding that history."""

import time
from datetime import date
from pathlib import Path
from typing import Any, NamedTuple

import anyio
import click

from keelrack.cli.common.connection import connection_options
from keelrack.cli.common.options import FILE, directory_option, passed_as
from keelrack.cli.common.output import console, note
from keelrack.cli.common.values import Number
from keelrack.events.errors import BadInput, Unavailable
from keelrack.events.jetstream.endpoint import Endpoint
from keelrack.events.words import count, duration
from keelrack.workers.history.build import build_database
from keelrack.workers.history.period import Period, days_of_month, zone_named
from keelrack.workers.history.query import fetch
from keelrack.workers.history.status import read_status
from keelrack.workers.history.store import up_to_date

_STALE_S = 30


@passed_as("period")
@click.option("--month", metavar="YYYY-MM", help="The month that the views cover.  [default: all time]")
@click.option("--year", type=click.IntRange(1970, 9998), metavar="YYYY", help="The year that they cover.")
@click.option(
    "--time-zone",
    default="UTC",
    envvar="KEELRACK_TIME_ZONE",
    show_default=True,
    show_envvar=True,
    metavar="NAME",
    help="The zone of days and months, such as Europe/Berlin.",
)
@click.option("--price", type=Number(0, 1e9), help="The price of a GPU-hour. Without it, no costs are given.")
@click.option("--group-by", metavar="KEY", help="Add up use by this key of jobs' metadata, too.")
def period_options(
    month: str | None, year: int | None, time_zone: str, price: float | None, group_by: str | None
) -> Period:
    if group_by is not None and not group_by.isprintable():
        raise click.UsageError("--group-by takes a key of jobs' metadata, such as cost_centre")
    if month is not None and year is not None:
        raise click.UsageError("give --month or --year, not both")
    first, last = (date(year, 1, 1), date(year, 12, 31)) if year else (None, None)
    if month is not None:
        first, last = days_of_month(month)
    zone = "UTC" if time_zone == "UTC" else zone_named(time_zone)
    return Period(zone, first, last, price, group_by)


class Source(NamedTuple):
    """With neither a database nor a journal, it is the live cluster."""

    database: Path | None
    journal: Path | None
    directory: Path
    endpoint: Endpoint


@passed_as("source")
@click.option("--db", "database", type=FILE, help="A DuckDB file from the projector, the demo or --save.")
@click.option("--journal", type=click.Path(path_type=Path), help="A journal, an event file or an archive.")
@directory_option
@connection_options
def source_options(**given: Any) -> Source:
    if given["database"] and given["journal"]:
        raise click.UsageError("give --db or --journal, not both")
    return Source(**given)


def find_history(source: Source, scratch: Path) -> Path:
    """A database with this release's views. It may lie in `scratch`."""
    if source.journal:
        return build(source.journal, scratch / "history.duckdb")
    if source.database:
        _say_how_fresh(source.database)
    found = up_to_date(source.database or _live(source, scratch), scratch / "upgraded.duckdb")
    if source.database is None or read_status(source.database):
        for covered in fetch(found, "FROM coverage WHERE first_seq > 1"):
            note(
                f"this history lacks the {count(covered['first_seq'] - 1, 'record')} up to "
                f"{covered['starts_at']:%Y-%m-%d %H:%M} UTC, which left the server; for those, give "
                "--journal the archive's directory, or start the projector with --archive"
            )
    return found


def protect(inputs: list[Path | None], outputs: list[Path | None]) -> None:
    taken = [path.resolve() for path in inputs if path]
    for path in filter(None, outputs):
        if path.resolve() in taken:
            raise BadInput(f"{path} is used twice, and would be overwritten; choose another name")
        if not path.parent.is_dir():
            raise BadInput(f"{path}: cannot be written: there is no directory {path.parent}")
        taken.append(path.resolve())


def build(journal: Path, database: Path) -> Path:
    with console(stderr=True).status("Reading the journal") as status:
        build_database(journal, database, lambda seq: status.update(f"Reading the journal: record {seq:,}"))
    return database


def _live(source: Source, scratch: Path) -> Path:
    from keelrack.workers.history.live import find_copy  # the NATS client is slow to import

    journal = scratch / "journal.jsonl"
    try:
        copy = anyio.run(find_copy, source.endpoint, source.directory, journal)
    except Unavailable as error:
        raise Unavailable(f"{error} With --db FILE or --journal FILE, no server is needed.") from None
    if copy is not None:
        _say_how_fresh(*copy)
        return copy[0]
    note("no projector's copy is here, so the server's journal is read; --db is quicker")
    return build(journal, scratch / "history.duckdb")


def _say_how_fresh(database: Path, end: int | None = None) -> None:
    if (status := read_status(database)) is None or not database.exists():
        return
    age_s = max(0.0, time.time() - status.as_of_ms / 1000)
    message = f"the copy goes up to record {status.last_seq:,} and is "
    message += f"{age_s:.1f} s behind" if age_s < _STALE_S else f"{duration(age_s)} behind at most"
    if end is not None and end > status.last_seq:
        message += f"; it lacks {count(end - status.last_seq, 'record')}"
    note(message if age_s < _STALE_S else f"{message}; its projector may have stopped")
