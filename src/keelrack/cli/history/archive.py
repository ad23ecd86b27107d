"""`keelrack archive` and `keelrack restore`."""

import time
from datetime import datetime
from pathlib import Path

import click

from keelrack.cli.common.connection import connection_options
from keelrack.cli.common.output import json_option, print_json
from keelrack.cli.common.stream_options import replicas_option, simulated_option
from keelrack.cli.history.points import read_point
from keelrack.events.jetstream.endpoint import Endpoint
from keelrack.events.words import count

_KEEP = 100_000


@click.command()
@click.argument("directory", type=click.Path(file_okay=False, path_type=Path))
@click.option(
    "--keep",
    type=click.IntRange(min=0),
    help=f"Leave at least this many records on the server.  [default: {_KEEP}, or 0 with --before]",
)
@click.option(
    "--before", metavar="POINT", help="Move only what is before this record, time or age (such as 30d)."
)
@json_option
@connection_options
def archive(directory: Path, keep: int | None, before: str | None, as_json: bool, endpoint: Endpoint) -> None:
    """Move the old end of the journal to compressed files in DIRECTORY, while the cluster runs.

    `replay`, `sql --journal` and `restore` read that directory as one journal.
    """
    import anyio

    from keelrack.events.jetstream.cluster import connect
    from keelrack.workers.hosting.service import configure_logs
    from keelrack.workers.transfer.archive import Archived, archive_journal

    point = read_point("--before", before)
    kept = keep if keep is not None else 0 if point else _KEEP
    configure_logs("warning", "text")

    async def main() -> Archived:
        async with connect(endpoint) as cluster:
            return await archive_journal(cluster, directory, keep=kept, before=point)

    done = anyio.run(main)
    if as_json:
        print_json(done)
    elif done.records:
        click.echo(
            f"Moved {count(done.records, 'record')} to {count(len(done.files), 'file')} in {directory}."
        )
        click.echo(f"The server keeps {done.left:,}, from record {done.first_on_server} on.")
    else:
        click.echo(f"Nothing to move: the server has {count(done.left, 'record')}, and --keep is {kept:,}.")


@click.command()
@click.argument("file")
@click.option(
    "--replace",
    "replacing",
    metavar="ID",
    help="Throw away the cluster's journal, which has this identity, as after a start on a lost store.",
)
@simulated_option
@replicas_option
@json_option
@connection_options
def restore(
    file: str, replacing: str | None, simulated: bool, replicas: int | None, as_json: bool, endpoint: Endpoint
) -> None:
    """Bring an export, or a directory of archived segments, into a cluster that has no records yet.

    Schedulers may already be running there, and carry on from the file's last record.
    """
    import anyio

    from keelrack.events.jetstream.cluster import connect
    from keelrack.events.jetstream.streams import StreamOptions
    from keelrack.workers.hosting.service import configure_logs
    from keelrack.workers.transfer.restore import Restored, restore_journal

    configure_logs("warning", "text")

    async def main() -> Restored:
        async with connect(endpoint) as cluster:
            return await restore_journal(
                cluster, file, StreamOptions(simulated, replicas), replacing=replacing
            )

    done = anyio.run(main)
    if datetime.fromisoformat(done.time).timestamp() > time.time() + 60:
        click.echo(
            f"keelrack: the file ends in the future, at {done.time}, and the cluster's time goes on from "
            "there. See KeelrackClockWrong in docs/runbook.md.",
            err=True,
        )
    if as_json:
        print_json(done)
    else:
        click.echo(f"Restored {count(done.records, 'record')}, up to record {done.last_seq} at {done.time}.")
        click.echo("A scheduler carries on from there. Work that began later runs on, and an alarm lists it.")
