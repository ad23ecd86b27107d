"""How a short-lived command reaches the cluster, and reports what became of its events."""

from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, TypeVar

import click

from keelrack.cli.common.output import console, print_json
from keelrack.cli.render.terminal import printable, say
from keelrack.events.errors import KeelrackError
from keelrack.events.jetstream.endpoint import Endpoint
from keelrack.events.owners import login_name
from keelrack.events.schema import Event

if TYPE_CHECKING:
    from keelrack.events.client import AsyncClient, Receipt
    from keelrack.events.schema.reports import Status

T = TypeVar("T")

_ANSWER_S = 8.0  # longer than a scheduler's take-over
_MOST_REJECTIONS = 20


def call(endpoint: Endpoint, work: "Callable[[AsyncClient], Awaitable[T]]", *, signed: bool = True) -> T:
    """Connect, do the work and hang up. A `signed` call names the login as its source and its jobs' owner."""
    import anyio

    from keelrack.events.client import AsyncClient
    from keelrack.events.jetstream.cluster import connect

    async def run() -> T:
        login = login_name() if signed else None
        source = f"cli/{login or 'unknown'}" if signed else None
        async with (
            connect(endpoint) as cluster,
            AsyncClient.over(cluster, source=source, answer_s=_ANSWER_S, login=login) as client,
        ):
            return await work(client)

    return anyio.run(run)


async def status_if_any(client: "AsyncClient") -> "Status | None":
    """None if no scheduler says. An order can be stored all the same, so its command goes on without."""
    from keelrack.events.jetstream.errors import Denied, NoLeader

    with suppress(NoLeader, Denied):
        return await client.status(0)
    return None


def note(message: str) -> None:
    """A remark goes to standard error, so that the result can be piped."""
    click.echo(f"keelrack: {printable(message)}", err=True)


def send_and_report(endpoint: Endpoint, events: Sequence[Event], done: str, as_json: bool) -> None:
    """For an operator's order, which has failed unless the scheduler took every event of it."""
    receipts = call(endpoint, lambda client: client.send_all(events))
    if as_json:
        print_json(receipts)
    check_receipts(receipts)
    if not as_json:
        say(console(), done)


def check_receipts(receipts: "Sequence[Receipt]") -> None:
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


def tally(receipts: "Sequence[Receipt]") -> str:
    return ", ".join(f"{n:,} {outcome}" for outcome, n in Counter(each.outcome for each in receipts).items())
