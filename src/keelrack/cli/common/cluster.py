"""How a short-lived command reaches the cluster, and reports what became of its events.

A `cluster_command` leaves its endpoint and --json in click's context. `call`, `show` and `tell` find them
there, so no function in between has to pass them on.
"""

from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import anyio
import click

from keelrack.cli.common.connection import connection_options
from keelrack.cli.common.options import Function
from keelrack.cli.common.output import json_option, note, printable, show, tell
from keelrack.events.client import AsyncClient, Receipt
from keelrack.events.errors import Denied, KeelrackError, NoLeader
from keelrack.events.jetstream.cluster import connect
from keelrack.events.jetstream.endpoint import Endpoint
from keelrack.events.owners import login_name
from keelrack.events.schema import Event
from keelrack.events.schema.reports import Status

T = TypeVar("T")

_ANSWER_S = 8.0  # longer than a scheduler's take-over
_MOST_REJECTIONS = 20


def cluster_command(*, json: bool = True, **settings: Any) -> Callable[[Function], click.Command]:
    """`click.command`, with --json and the options of the connection after the command's own."""

    def make(function: Function) -> click.Command:
        @connection_options
        @click.pass_context
        def run(ctx: click.Context, /, endpoint: Endpoint, as_json: bool = False, **values: Any) -> None:
            ctx.obj = endpoint
            function(**values)

        command: click.Command = click.command(**settings)(function)
        command.params += click.command()(json_option(run) if json else run).params
        command.callback = run
        return command

    return make


def current_endpoint() -> Endpoint:
    endpoint: Endpoint = click.get_current_context().obj
    return endpoint


def call(work: Callable[[AsyncClient], Awaitable[T]], *, signed: bool = True) -> T:
    """Connect, do the work and hang up. A `signed` call names the login as its source and its jobs' owner."""
    login = login_name() if signed else None
    source = f"cli/{login or 'unknown'}" if signed else None

    async def run() -> T:
        async with (
            connect(current_endpoint()) as cluster,
            AsyncClient.over(cluster, source=source, answer_s=_ANSWER_S, login=login) as client,
        ):
            return await work(client)

    return anyio.run(run)


async def status_if_any(client: AsyncClient) -> Status | None:
    """None if no scheduler says. An order can be stored all the same, so its command goes on without."""
    with suppress(NoLeader, Denied):
        return await client.status(0)
    return None


def send_and_report(events: Sequence[Event], done: str) -> None:
    """For an operator's order, which has failed unless the scheduler took every event of it."""
    show(receipts := call(lambda client: client.send_all(events)))
    check_receipts(receipts)
    tell(done)


def check_receipts(receipts: Sequence[Receipt]) -> None:
    rejected = [receipt.reason or "" for receipt in receipts if receipt.outcome == "rejected"]
    if len(receipts) == len(rejected) == 1:
        raise KeelrackError(printable(rejected[0]))
    note_rejections(rejected)
    if rejected:
        raise KeelrackError(f"not everything was done: {tally(receipts)}")
    if any(receipt.outcome == "stored" for receipt in receipts):
        raise KeelrackError("no scheduler answered; this is stored, and takes effect when one runs")


def note_rejections(reasons: Sequence[str]) -> None:
    for reason in reasons[:_MOST_REJECTIONS]:
        note(reason)
    if len(reasons) > _MOST_REJECTIONS:
        note(f"and {len(reasons) - _MOST_REJECTIONS:,} more rejections; the journal has them all")


def tally(receipts: Sequence[Receipt]) -> str:
    return ", ".join(f"{n:,} {outcome}" for outcome, n in Counter(each.outcome for each in receipts).items())
