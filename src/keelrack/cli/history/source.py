"""What `sql` and `report` share: the options that choose a history and a period, and finding that history."""

import gc
import sys
import time
from collections.abc import Callable
from datetime import date
from functools import reduce, wraps
from pathlib import Path
from typing import Any

import click

from keelrack.cli.common.calls import note
from keelrack.cli.common.numbers import Number
from keelrack.cli.common.output import console
from keelrack.events.errors import BadInput
from keelrack.events.jetstream.endpoint import Endpoint
from keelrack.events.words import count, duration
from keelrack.workers.history.period import Period, days_of_month, zone_named

FILE = click.Path(dir_okay=False, path_type=Path)
_STALE_S = 30


def history_options(command: Callable[..., None]) -> Callable[..., None]:
    """They arrive as `database`, `journal` and `period`."""
    options = [
        click.option(
            "--db", "database", type=FILE, help="A DuckDB file from the projector, the demo or --save."
        ),
        click.option(
            "--journal", type=click.Path(path_type=Path), help="A journal file, an event file or an archive."
        ),
        click.option("--month", metavar="YYYY-MM", help="The month that the views cover."),
        click.option(
            "--year", type=click.IntRange(1970, 9998), metavar="YYYY", help="The year that they cover."
        ),
        click.option(
            "--time-zone",
            default="UTC",
            envvar="KEELRACK_TIME_ZONE",
            show_default=True,
            show_envvar=True,
            metavar="NAME",
            help="The zone of days and months, such as Europe/Berlin.",
        ),
        click.option(
            "--price", type=Number(0, 1e9), help="The price of a GPU-hour, for the columns of cost."
        ),
        click.option("--group-by", metavar="KEY", help="Add up use by this key of jobs' metadata, too."),
    ]

    @wraps(command)
    def with_period(
        *,
        month: str | None,
        year: int | None,
        time_zone: str,
        price: float | None,
        group_by: str | None,
        **rest: Any,
    ) -> None:
        if rest["database"] and rest["journal"]:
            raise click.UsageError("give --db or --journal, not both")
        if group_by is not None and not group_by.isprintable():
            raise click.UsageError("--group-by takes a key of jobs' metadata, such as cost_centre")
        command(period=_period(month, year, time_zone)._replace(price=price, group_by=group_by), **rest)

    return reduce(lambda inner, option: option(inner), reversed(options), with_period)


def _period(month: str | None, year: int | None, time_zone: str) -> Period:
    if month is not None and year is not None:
        raise click.UsageError("give --month or --year, not both")
    zone = "UTC" if time_zone == "UTC" else zone_named(time_zone)
    if year is not None:
        return Period(zone, date(year, 1, 1), date(year, 12, 31))
    return Period(zone) if month is None else Period(zone, *days_of_month(month))


def find_history(
    database: Path | None, journal: Path | None, endpoint: Endpoint, directory: Path, scratch: Path
) -> Path:
    """A database with this release's views. It may lie in `scratch`."""
    from keelrack.workers.history.query import fetch
    from keelrack.workers.history.status import read_status
    from keelrack.workers.history.store import up_to_date

    if journal:
        return build(journal, scratch / "history.duckdb")
    if database:
        _say_how_fresh(database)
    found = up_to_date(database or _live(endpoint, directory, scratch), scratch / "upgraded.duckdb")
    if database is None or read_status(database):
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
    from keelrack.workers.history.build import build_database

    gc.set_threshold(100_000)  # rows pile up and hold no cycles, so looking for cycles is wasted
    if not sys.stderr.isatty():
        build_database(journal, database)
        return database
    with console(stderr=True).status("Reading the journal") as status:
        build_database(journal, database, lambda seq: status.update(f"Reading the journal: record {seq:,}"))
    return database


def _live(endpoint: Endpoint, directory: Path, scratch: Path) -> Path:
    import anyio

    from keelrack.events.jetstream.errors import Unavailable
    from keelrack.workers.history.live import find_copy

    journal = scratch / "journal.jsonl"
    try:
        copy = anyio.run(find_copy, endpoint, directory, journal)
    except Unavailable as error:
        raise Unavailable(f"{error} With --db FILE or --journal FILE, no server is needed.") from None
    if copy is not None:
        _say_how_fresh(copy.database, copy.end)
        return copy.database
    note("no projector's copy is here, so the server's journal is read; --db is quicker")
    return build(journal, scratch / "history.duckdb")


def _say_how_fresh(database: Path, end: int | None = None) -> None:
    from keelrack.workers.history.status import read_status

    if (status := read_status(database)) is None or not database.exists():
        return
    age_s = max(0.0, time.time() - status.as_of_ms / 1000)
    message = f"the copy goes up to record {status.last_seq:,} and is "
    message += f"{age_s:.1f} s behind" if age_s < _STALE_S else f"{duration(age_s)} behind at most"
    if end is not None and end > status.last_seq:
        message += f"; it lacks {count(end - status.last_seq, 'record')}"
    note(message if age_s < _STALE_S else f"{message}; its projector may have stopped")
