"""`keelrack export`: the journal as a file."""

import os
import stat
import sys
from contextlib import suppress

import click

from keelrack.cli.common.cluster import call, cluster_command
from keelrack.cli.common.output import show
from keelrack.cli.history.points import read_point
from keelrack.events.client import AsyncClient
from keelrack.events.jetstream.notes import note_backup
from keelrack.events.words import count
from keelrack.workers.hosting.service import configure_logs
from keelrack.workers.transfer.export import export_journal


@cluster_command()
@click.option("--since", metavar="POINT", help="Start here, with a snapshot of all that came before.")
@click.option("--until", metavar="POINT", help="End here.")
@click.option("--redact", is_flag=True, help="Leave out jobs' commands, environments and metadata.")
@click.option(
    "--backup", is_flag=True, help="Tell the cluster that this file is its backup, which resets an alert."
)
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, allow_dash=True),
    default="-",
    help="Write this file, gzipped if it ends in .gz, instead of standard output.",
)
def export(since: str | None, until: str | None, redact: bool, backup: bool, output: str) -> None:
    """Write the journal as a file that `replay`, `sql` and `restore` read.

    A POINT is a record's number, a time such as 2026-03-01T12:00:00Z, or an age such as 90m or 7d.
    """
    if backup and (until or redact):
        raise click.UsageError("a --backup must restore the cluster as it is, so no --until and no --redact")
    start, end = read_point("--since", since), read_point("--until", until)
    configure_logs("warning", "text")
    if output == "-":
        with suppress(OSError):  # after `> FILE`, the shell has made a file that anyone may read
            if stat.S_ISREG(os.fstat(descriptor := sys.stdout.fileno()).st_mode):
                os.fchmod(descriptor, 0o600)

    async def write(client: AsyncClient) -> int:
        written = await export_journal(client.connection, output, since=start, until=end, redact=redact)
        if backup:
            await note_backup(client.connection)
        return written

    records = call(write)
    if output != "-":
        show({"file": output, "records": records}, f"Wrote {count(records, 'record')} to {output}.")
