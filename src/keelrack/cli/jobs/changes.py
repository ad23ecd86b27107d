"""`keelrack hold`, `release` and `update`."""

import asyncio
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click
from msgspec.structs import replace

from keelrack.cli.common.calls import call, check_receipts, note
from keelrack.cli.common.connection import connection_options
from keelrack.cli.common.output import json_option, print_json
from keelrack.cli.jobs.choosing import Choice, Target, choice_options, choose
from keelrack.cli.render.terminal import printable
from keelrack.events.jetstream.endpoint import Endpoint
from keelrack.events.schema import JobCancelled, JobUpdated, limits
from keelrack.events.times import parse_time_limit

if TYPE_CHECKING:
    from keelrack.events.client import AsyncClient, Receipt

_JOB_HELP = "JOB is a name, a group, an id or a pattern, as for `keelrack cancel`."


@click.command(epilog=_JOB_HELP)
@choice_options
@json_option
@connection_options
def hold(choice: Choice, as_json: bool, endpoint: Endpoint) -> None:
    """Keep jobs from starting until they are released. One that runs already runs on."""
    targets = choose(endpoint, choice, "Hold", lambda job: job.state == "waiting" and not job.held)
    change_jobs(endpoint, targets, JobUpdated(job="", held=True), "Held", as_json)


@click.command(epilog=_JOB_HELP)
@choice_options
@json_option
@connection_options
def release(choice: Choice, as_json: bool, endpoint: Endpoint) -> None:
    """Let held jobs start."""
    targets = choose(endpoint, choice, "Release", lambda job: job.held)
    change_jobs(endpoint, targets, JobUpdated(job="", held=False), "Released", as_json)


@click.command(epilog=_JOB_HELP)
@choice_options
@click.option(
    "--priority",
    type=click.IntRange(-limits.PRIORITY, limits.PRIORITY),
    metavar="N",
    help="Higher goes first.",
)
@click.option(
    "--time-limit", metavar="DURATION", help="The whole limit, not an extension: 90m, 1d12h or 36:00:00."
)
@json_option
@connection_options
def update(
    choice: Choice, priority: int | None, time_limit: str | None, as_json: bool, endpoint: Endpoint
) -> None:
    """Give jobs a new priority or time limit."""
    if priority is None and time_limit is None:
        raise click.UsageError("give --priority or --time-limit")
    if time_limit and time_limit.strip().isdecimal():
        note(f"--time-limit {time_limit} is in seconds; for Slurm's minutes write {time_limit}m")
        time_limit += "s"
    limit_s = None if time_limit is None else parse_time_limit(time_limit)
    targets = choose(endpoint, choice, "Update")
    change = JobUpdated(job="", priority=priority, time_limit_s=limit_s)
    change_jobs(endpoint, targets, change, "Updated", as_json)


def change_jobs(
    endpoint: Endpoint,
    targets: Sequence[Target],
    change: JobUpdated | JobCancelled,
    done: str | None,
    as_json: bool,
    *,
    wait: bool = False,
) -> None:
    """Send the change to each job and say which took it. With `wait`, do so once those jobs have ended."""

    async def work(client: "AsyncClient") -> "tuple[list[Receipt], list[str]]":
        sent = await client.send_all(replace(change, job=each.job, job_id=each.job_id) for each in targets)
        late = await asyncio.gather(*(_too_late(client, *each) for each in zip(targets, sent, strict=True)))
        changed = [each for each, receipt in zip(targets, sent, strict=True) if receipt.outcome == "accepted"]
        if wait:
            await asyncio.gather(*(client.wait(each.job_id or each.job) for each in changed))
        receipts = [receipt for receipt, ended in zip(sent, late, strict=True) if not ended]
        return receipts, [each.job for each in changed]

    receipts, names = call(endpoint, work)
    if as_json:
        print_json(receipts)
    elif done:
        click.echo("".join(f"{done} {printable(name)}\n" for name in names), nl=False)
    check_receipts(receipts)


async def _too_late(client: "AsyncClient", target: Target, receipt: "Receipt") -> bool:
    """It is no failure if a job that a group or a pattern took has ended in the meantime."""
    if target.named or receipt.outcome != "rejected":
        return False
    return (await client.job(target.job_id or target.job)).state == "ended"
