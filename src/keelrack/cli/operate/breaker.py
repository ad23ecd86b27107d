"""`keelrack breaker`: the health reports that are held, and an operator's ruling on them."""

from collections import defaultdict

import click

from keelrack.cli.common.cluster import call, check_receipts, cluster_command
from keelrack.cli.common.output import note, show, tell
from keelrack.events.client import AsyncClient
from keelrack.events.errors import KeelrackError
from keelrack.events.faults import kind_of_fault
from keelrack.events.hostlist import expand, natural_order
from keelrack.events.words import count, duration, instant, node_list
from keelrack.workers.intake.breaker import Breaker
from keelrack.workers.intake.ledger import WINDOW_S, HeldReport


@cluster_command()
@click.option("--confirm", is_flag=True, help="The reports are true: fail their nodes.")
@click.option("--drop", is_flag=True, help="The reports are false: forget them.")
@click.option("--cause", multiple=True, metavar="NAME", help="Only this cause, such as alert/GpuXid.")
@click.option("--node", multiple=True, metavar="NAMES", help="Only these nodes, such as n[01-18].")
@click.option(
    "--share",
    type=click.IntRange(0, 100),
    metavar="PERCENT",
    help="Set how much of the fleet one cause may fail, beside one rack. 100 holds nothing.",
)
def breaker(
    confirm: bool, drop: bool, cause: tuple[str, ...], node: tuple[str, ...], share: int | None
) -> None:
    """Show the health reports that are held because too many came at once, or confirm or drop them."""
    if confirm and drop:
        raise click.UsageError("give --confirm or --drop, not both")
    names = {*node, *(name for each in node for name in expand(each))}
    state = "confirmed" if confirm else "dropped" if drop else "held"

    async def work(client: AsyncClient) -> None:
        switch = Breaker(client.connection, note)
        percent = await switch.share(share)
        chosen = [each for each in await switch.held() if not cause or kind_of_fault(each.event) in cause]
        chosen = [each for each in chosen if not names or each.event.node in names]
        events = [each.event for each in chosen]
        if state != "held" and not chosen:
            raise KeelrackError("no such report is held; `keelrack breaker` lists them")
        rule = switch.confirm if confirm else switch.drop
        receipts = [] if state == "held" else await rule(events, client)
        show({"share_percent": percent, state: events})
        check_receipts(receipts)
        if state == "held":
            _list(chosen, percent)
        else:
            tell(f"{state.capitalize()} {count(len(chosen), 'report')}")

    call(work)


def _list(reports: list[HeldReport], percent: int) -> None:
    by_cause = defaultdict(list)
    for report in reports:
        by_cause[kind_of_fault(report.event)].append(report)
    for cause, group in by_cause.items():
        nodes = sorted({each.event.node for each in group}, key=natural_order)
        since = instant(min(each.since_s for each in group) * 1000)
        tell(f"{cause}: {count(len(nodes), 'node')} since {since}: {node_list(nodes)}")
        tell(f"  {group[0].event.reason}")
    rule = f"One cause may fail a rack and {percent}% of the fleet in {duration(WINDOW_S)}."
    tell(f"{count(len(reports), 'report')} held. {rule}")
