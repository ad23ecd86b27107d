"""`keelrack hold`, `release` and `update`."""

import asyncio
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from keelrack.cli.common.calls import call, check_receipts, note
from keelrack.cli.common.connection import connection_options
from keelrack.cli.common.output import json_option, print_json
from keelrack.cli.jobs.choosing import Choice, choice_options, choose
from keelrack.cli.render.terminal import printable
from keelrack.events.jetstream.endpoint import Endpoint
from keelrack.events.schema import JobCancelled, JobUpdated, limits
from keelrack.events.times import parse_time_limit

if TYPE_CHECKING:
    from keelrack.events.client import AsyncClient, Receipt

_JOB_HELP = "JOB is a name, an id or a pattern, as for `keelrack cancel`."


@click.command(epilog=_JOB_HELP)
@choice_options
@json_option
@connection_options
def hold(choice: Choice, as_json: bool, endpoint: Endpoint) -> None:
    """Keep jobs from starting until they are released. One that runs already runs on."""
    names = choose(endpoint, choice, "Hold", lambda job: job.state == "waiting" and not job.held)
    change_jobs(endpoint, [JobUpdated(job=name, held=True) for name in names], "Held", as_json)


@click.command(epilog=_JOB_HELP)
@choice_options
@json_option
@connection_options
def release(choice: Choice, as_json: bool, endpoint: Endpoint) -> None:
    """Let held jobs start."""
    names = choose(endpoint, choice, "Release", lambda job: job.held)
    change_jobs(endpoint, [JobUpdated(job=name, held=False) for name in names], "Released", as_json)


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
    limit_s = None if time_limit is None else parse_time_limit(time_limit)
    names = choose(endpoint, choice, "Update")
    events = [JobUpdated(job=name, priority=priority, time_limit_s=limit_s) for name in names]
    change_jobs(endpoint, events, "Updated", as_json)


def change_jobs(
    endpoint: Endpoint,
    events: Sequence[JobUpdated | JobCancelled],
    done: str,
    as_json: bool,
    *,
    wait: bool = False,
) -> None:
    """Send the events and say which took effect. With `wait`, do so once those jobs have ended."""

    async def work(client: "AsyncClient") -> "tuple[list[Receipt], list[str]]":
        receipts = await client.send_all(events)
        names = [
            event.job for event, each in zip(events, receipts, strict=True) if each.outcome == "accepted"
        ]
        if wait:
            await asyncio.gather(*map(client.wait, names))
        return receipts, names

    receipts, names = call(endpoint, work)
    if as_json:
        print_json(receipts)
    else:
        click.echo("".join(f"{done} {printable(name)}\n" for name in names), nl=False)
    check_receipts(receipts)
