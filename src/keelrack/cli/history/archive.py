"""`keelrack archive` and `keelrack restore`."""

import time
from datetime import datetime
from pathlib import Path

import click

from keelrack.cli.common.cluster import call, cluster_command
from keelrack.cli.common.options import FOLDER, replicas_option, simulated_option
from keelrack.cli.common.output import note, show, tell
from keelrack.cli.history.points import read_point
from keelrack.events.jetstream.streams import StreamOptions
from keelrack.events.words import count
from keelrack.workers.hosting.service import configure_logs
from keelrack.workers.transfer.archive import archive_journal
from keelrack.workers.transfer.restore import restore_journal

_KEEP = 100_000


@cluster_command()
@click.argument("directory", type=FOLDER)
@click.option(
    "--keep",
    type=click.IntRange(min=0),
    help=f"Leave at least this many records on the server.  [default: {_KEEP}, or 0 with --before]",
)
@click.option(
    "--before", metavar="POINT", help="Move only what is before this record, time or age (such as 30d)."
)
def archive(directory: Path, keep: int | None, before: str | None) -> None:
    """Move the old end of the journal to compressed files in DIRECTORY, while the cluster runs.

    `replay`, `sql --journal` and `restore` read that directory as one journal.
    """
    point = read_point("--before", before)
    kept = keep if keep is not None else 0 if point else _KEEP
    configure_logs("warning", "text")
    show(done := call(lambda client: archive_journal(client.connection, directory, keep=kept, before=point)))
    if done.records:
        tell(f"Moved {count(done.records, 'record')} to {count(len(done.files), 'file')} in {directory}.")
        tell(f"The server keeps {done.left:,}, from record {done.first_on_server} on.")
    else:
        tell(f"Nothing to move: the server has {count(done.left, 'record')}, and --keep is {kept:,}.")


@cluster_command()
@click.argument("file")
@click.option(
    "--replace",
    "replacing",
    metavar="ID",
    help="Throw away the cluster's journal, which has this identity, as after a start on a lost store.",
)
@simulated_option
@replicas_option
def restore(file: str, replacing: str | None, simulated: bool, replicas: int | None) -> None:
    """Bring an export, or a directory of archived segments, into a cluster that has no records yet.

    Schedulers may already be running there, and carry on from the file's last record.
    """
    configure_logs("warning", "text")
    options = StreamOptions(simulated, replicas)
    done = call(lambda client: restore_journal(client.connection, file, options, replacing=replacing))
    if datetime.fromisoformat(done.time).timestamp() > time.time() + 60:
        note(
            f"the file ends in the future, at {done.time}, and the cluster's time goes on from there. "
            "See KeelrackClockWrong in docs/operating/runbook.md."
        )
    show(done, f"Restored {count(done.records, 'record')}, up to record {done.last_seq} at {done.time}.")
    tell("A scheduler carries on from there. Work that began later runs on, and an alarm lists it.")
