"""`keelrack logs`: a job's output."""

import re
from contextlib import suppress

import anyio
import click

from keelrack.cli.common.cluster import call, cluster_command
from keelrack.cli.common.completion import complete_jobs
from keelrack.cli.common.output import note, print_json, printable, wants_json
from keelrack.cli.jobs.naming import look_up
from keelrack.events.client import AsyncClient
from keelrack.events.errors import Denied, KeelrackError, NoLeader
from keelrack.events.schema.reports import JobStatus
from keelrack.events.validation import check_name
from keelrack.events.words import count
from keelrack.workers.runtime.logs import Selection, read_lines

_MOST_AT_ONCE = 32  # each reader asks every agent, twice a second while it follows
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


@cluster_command()
@click.argument("job", shell_complete=complete_jobs)
@click.option("--rank", type=click.IntRange(min=0), help="Only this rank, with no prefix.")
@click.option("-f", "--follow", is_flag=True, help="Go on until the job has ended.")
@click.option(
    "-n", "--tail", type=click.IntRange(min=0), metavar="LINES", help="Only the end of each rank's output."
)
@click.option("--all", "earlier", is_flag=True, help="Also the runs before the job last started or moved.")
def logs(job: str, rank: int | None, follow: bool, tail: int | None, earlier: bool) -> None:
    """Show the output of a job, from its agents or its pods. JOB is a name, a group or an id.

    With --json, each line is one object.
    """
    as_json = wants_json()

    async def show(client: AsyncClient, name: str, job_id: int | None, labelled: bool) -> None:
        selection = Selection(rank, earlier, tail, follow, job_id)
        async for log, text in read_lines(client.connection, name, selection, note):
            if as_json:
                line = {"rank": log.rank, "node": log.node, "start": log.start, "text": text}
                print_json({"job": name} | line if labelled else line)
            else:
                label = [name] * labelled + [str(log.rank), log.node] * (rank is None and log.ranks > 1)
                click.echo((f"[{printable(' '.join(label))}] " if label else "") + _plain(text))

    async def show_group(client: AsyncClient, runs: list[JobStatus]) -> None:
        places, unread = anyio.Semaphore(_MOST_AT_ONCE), []

        async def show_member(run: JobStatus) -> None:
            try:
                await show(client, run.job, run.job_id, labelled=True)
            except KeelrackError as error:
                unread.append(run)
                note(str(error))
            finally:
                places.release()

        if not (runs := [run for run in runs if run.generation or (follow and run.state != "ended")]):
            raise KeelrackError(f"no job of the group {job!r} has started, so it has no output")
        if follow and sum(run.state != "ended" for run in runs) > _MOST_AT_ONCE:
            note(f"{_MOST_AT_ONCE} jobs are followed at a time, and the others as those end")
        async with anyio.create_task_group() as tasks:
            for run in runs:
                await places.acquire()
                tasks.start_soon(show_member, run)
        if unread:
            raise KeelrackError(f"the output of {count(len(unread), 'job')} could not be read")

    async def main(client: AsyncClient) -> None:
        runs: list[JobStatus] = []
        with suppress(NoLeader, Denied):  # agents still answer, and they go by names
            runs, group = await look_up(client, job)
        if runs and group:
            await show_group(client, runs)
        elif runs and runs[0].job != job:
            await show(client, runs[0].job, runs[0].job_id, labelled=False)
        else:
            await show(client, job, None, labelled=False)

    check_name("JOB", job)
    call(main)


def _plain(line: str) -> str:
    """Of a line that redraws itself, as a progress bar does, only the last drawing is shown."""
    last = _COLOUR.sub("", line).rstrip("\r").rpartition("\r")[2]
    return "\t".join(map(printable, last.split("\t")))
