"""`keelrack breaker`: the health reports that are held, and an operator's ruling on them."""

from collections import defaultdict
from typing import TYPE_CHECKING

import click

from keelrack.cli.common.calls import call, check_receipts, note
from keelrack.cli.common.connection import connection_options
from keelrack.cli.common.output import console, json_option, print_json
from keelrack.cli.render.terminal import say
from keelrack.events.errors import KeelrackError
from keelrack.events.faults import kind_of_fault
from keelrack.events.hostlist import expand, natural_order
from keelrack.events.jetstream.endpoint import Endpoint
from keelrack.events.words import count, duration, instant, node_list
from keelrack.workers.intake.ledger import WINDOW_S, Ledger, Report

if TYPE_CHECKING:
    from keelrack.events.client import AsyncClient, Receipt


@click.command()
@click.option("--confirm", is_flag=True, help="The reports are true: fail their nodes.")
@click.option("--drop", is_flag=True, help="The reports are false: forget them.")
@click.option(
    "--cause", "causes", multiple=True, metavar="NAME", help="Only this cause, such as alert/GpuXid."
)
@click.option("--node", "nodes", multiple=True, metavar="NAMES", help="Only these nodes, such as n[01-18].")
@click.option(
    "--share",
    type=click.IntRange(0, 100),
    metavar="PERCENT",
    help="Set how much of the fleet one cause may fail, beside one rack. 100 holds nothing.",
)
@json_option
@connection_options
def breaker(
    confirm: bool,
    drop: bool,
    causes: tuple[str, ...],
    nodes: tuple[str, ...],
    share: int | None,
    as_json: bool,
    endpoint: Endpoint,
) -> None:
    """Show the health reports that are held because too many came at once, or confirm or drop them."""
    from keelrack.workers.intake.breaker import Breaker

    if confirm and drop:
        raise click.UsageError("give --confirm or --drop, not both")
    names = {*nodes, *(name for each in nodes for name in expand(each))}

    async def work(client: "AsyncClient") -> "tuple[Ledger, list[Report], list[Receipt]]":
        switch = Breaker(client.connection, note)
        if share is not None:
            await switch.set_share(share)
        ledger = await switch.ledger()
        chosen = [each for each in await switch.held() if not causes or kind_of_fault(each.event) in causes]
        chosen = [each for each in chosen if not names or each.event.node in names]
        if (confirm or drop) and not chosen:
            raise KeelrackError("no such report is held; `keelrack breaker` lists them")
        rule = switch.confirm if confirm else switch.drop
        return ledger, chosen, await rule([each.event for each in chosen], client) if confirm or drop else []

    ledger, chosen, receipts = call(endpoint, work)
    if as_json:
        done = "confirmed" if confirm else "dropped" if drop else "held"
        print_json({"share_percent": ledger.share_percent, done: [each.event for each in chosen]})
    check_receipts(receipts)
    if as_json:
        return
    if confirm or drop:
        say(console(), f"{'Confirmed' if confirm else 'Dropped'} {count(len(chosen), 'report')}")
    else:
        _show(ledger, chosen)


def _show(ledger: Ledger, reports: list[Report]) -> None:
    by_cause = defaultdict(list)
    for report in reports:
        by_cause[kind_of_fault(report.event)].append(report)
    for cause, group in by_cause.items():
        nodes = sorted({each.event.node for each in group}, key=natural_order)
        since = instant(min(each.since_s for each in group) * 1000)
        say(console(), f"{cause}: {count(len(nodes), 'node')} since {since}: {node_list(nodes)}")
        say(console(), f"  {group[0].event.reason}")
    rule = f"One cause may fail a rack and {ledger.share_percent}% of the fleet in {duration(WINDOW_S)}."
    say(console(), f"{count(len(reports), 'report')} held. {rule}")
