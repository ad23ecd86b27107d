"""`keelrack cancel`, `hold`, `release` and `update`."""

import asyncio
from collections.abc import Sequence

import click
from msgspec.structs import replace

from keelrack.cli.common.cluster import call, check_receipts, cluster_command
from keelrack.cli.common.output import note, printable, show, wants_json
from keelrack.cli.jobs.choosing import Choice, Target, choice_options, choose
from keelrack.events.client import AsyncClient, Receipt
from keelrack.events.schema import JobCancelled, JobUpdated, limits
from keelrack.events.times import parse_time_limit

_JOB_HELP = "JOB is a name, a group, an id or a pattern, as for `keelrack cancel`."
_PRIORITY = click.IntRange(-limits.PRIORITY, limits.PRIORITY)


@cluster_command()
@choice_options
@click.option("--wait", is_flag=True, help="Return only when the jobs have left their nodes.")
def cancel(choice: Choice, wait: bool) -> None:
    """Cancel jobs. A waiting one ends at once, and a placed one is stopped.

    JOB is a job's or a group's name, an id, or a quoted pattern such as 'sweep-*'. Groups, patterns and
    filters take only your own jobs, and the last two ask first.
    """
    # Newest first, so that no job starts in the room of another, or is cancelled because of another.
    send_change(choose(choice, "Cancel")[::-1], JobCancelled(job=""), "Cancelled", wait=wait)


@cluster_command(epilog=_JOB_HELP)
@choice_options
def hold(choice: Choice) -> None:
    """Keep jobs from starting until they are released. One that runs already runs on."""
    targets = choose(choice, "Hold", lambda job: job.state == "waiting" and not job.held)
    send_change(targets, JobUpdated(job="", held=True), "Held")


@cluster_command(epilog=_JOB_HELP)
@choice_options
def release(choice: Choice) -> None:
    """Let held jobs start."""
    send_change(choose(choice, "Release", lambda job: job.held), JobUpdated(job="", held=False), "Released")


@cluster_command(epilog=_JOB_HELP)
@choice_options
@click.option("--priority", type=_PRIORITY, metavar="N", help="The new priority. Higher goes first.")
@click.option("--time-limit", metavar="DURATION", help="The whole limit, not an extension: 90m or 36:00:00.")
def update(choice: Choice, priority: int | None, time_limit: str | None) -> None:
    """Give jobs a new priority or time limit. What is not given stays as it is."""
    if priority is None and time_limit is None:
        raise click.UsageError("give --priority or --time-limit")
    if time_limit and time_limit.strip().isdecimal():
        note(f"--time-limit {time_limit} is in seconds; for Slurm's minutes write {time_limit}m")
        time_limit += "s"
    limit_s = None if time_limit is None else parse_time_limit(time_limit)
    send_change(
        choose(choice, "Update"), JobUpdated(job="", priority=priority, time_limit_s=limit_s), "Updated"
    )


def send_change(
    targets: Sequence[Target], change: JobUpdated | JobCancelled, done: str = "", *, wait: bool = False
) -> None:
    """Send the change to each job and say which took it. With `wait`, do so once those jobs have ended."""

    async def work(client: AsyncClient) -> list[Receipt]:
        sent = await client.send_all(replace(change, job=each.job, job_id=each.job_id) for each in targets)
        late = await asyncio.gather(*(_too_late(client, *each) for each in zip(targets, sent, strict=True)))
        changed = [each for each, receipt in zip(targets, sent, strict=True) if receipt.outcome == "accepted"]
        if wait:
            await asyncio.gather(*(client.wait(each.job_id or each.job) for each in changed))
        if done and not wants_json():
            click.echo("".join(f"{done} {printable(each.job)}\n" for each in changed), nl=False)
        return [receipt for receipt, ended in zip(sent, late, strict=True) if not ended]

    show(receipts := call(work))
    check_receipts(receipts)


async def _too_late(client: AsyncClient, target: Target, receipt: Receipt) -> bool:
    """It is no failure if a job that a group or a pattern took has ended in the meantime."""
    if target.named or receipt.outcome != "rejected":
        return False
    return (await client.job(target.job_id or target.job)).state == "ended"
