"""Sends what health reports found, for `keelrack health` and the gateway's webhooks."""

from msgspec import Struct

from keelrack.events.client.asynchronous import AsyncClient
from keelrack.events.client.results import Receipt
from keelrack.events.jetstream.errors import Unavailable
from keelrack.events.jetstream.queries import ask_rack
from keelrack.events.schema import NodeFailed, NodeRecovered
from keelrack.workers.intake.breaker import Breaker
from keelrack.workers.intake.findings import Findings, node_events


class HealthChange(Struct, frozen=True):
    event: NodeFailed | NodeRecovered
    receipt: Receipt


class Sent(Struct, frozen=True):
    """`held` are the faults that the breaker keeps for an operator."""

    changes: list[HealthChange]
    held: list[NodeFailed]


async def send_findings(client: AsyncClient, breaker: Breaker, findings: Findings) -> Sent:
    """An all-clear names no fault, so the scheduler is asked which ones its node has.

    Copies of a report that an operator has dropped are added to what `findings` ignores.
    """
    cleared = dict.fromkeys(each.node for each in findings.found if each.all_below and each.reason is None)
    open_faults: dict[str, list[str]] = {}
    try:
        for name in cleared:
            if rack := await ask_rack(client.connection, node=name):
                node = next(node for node in rack.nodes if node.node == name)
                open_faults[name] = [*node.faults, *(each.fault for each in node.suspicions)]
    except Unavailable:
        # The report must be sent again for its all-clears, but the rest should not wait for that.
        await client.send_all(
            (await breaker.sift(node_events(findings.found, open_faults))).passed, wait=False
        )
        raise
    sifted = await breaker.sift(node_events(findings.found, open_faults))
    if sifted.dropped:
        findings.ignore("an operator has dropped this report", times=len(sifted.dropped))
    return Sent(list(map(HealthChange, sifted.passed, await client.send_all(sifted.passed))), sifted.held)
