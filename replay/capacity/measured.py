"""Measures a fleet's shape and how often its nodes fail, from a journal."""

from msgspec import Struct

from keelrack.events.errors import BadInput
from keelrack.replay.journal.decide import is_accepted
from keelrack.replay.journal.files import Journal
from keelrack.replay.journal.rebuild import states
from keelrack.replay.simulator.ledger import ledger_from
from keelrack.replay.workloads.scenario import DAY_MS


class Measured(Struct, frozen=True, kw_only=True):
    """A node is unavailable while it has an open fault. `node_mtbi_days` is None if none failed."""

    racks: int
    rack_size: int
    gpus_per_node: int
    node_days: float
    faults: int
    unavailable: float
    node_mtbi_days: float | None


def measure_fleet(journal: Journal) -> Measured:
    state = journal.start_state()
    hardware, end_ms = ledger_from(state).hardware, state.now_ms
    for _, record, after in states(journal):
        end_ms = record.time_ms
        if record.event is not None and is_accepted(record):
            hardware.observe(record.event, end_ms, after)
    node_ms, healthy_ms = (area.between(0, end_ms) for area in (hardware.nodes, hardware.healthy_nodes))
    if (usual := hardware.usual_rack()) is None:
        raise BadInput(f"{journal.name}: it registers no rack, so there is nothing to measure")
    if not node_ms:
        raise BadInput(f"{journal.name}: no time passes in it, so it shows no failure rate")
    return Measured(
        racks=sum(bool(rack.nodes) for rack in hardware.racks.values()),
        rack_size=len(usual.nodes),
        gpus_per_node=usual.gpus_per_node,
        node_days=round(node_ms / DAY_MS, 4),
        faults=hardware.outages,
        unavailable=round(1 - healthy_ms / node_ms, 6),
        node_mtbi_days=healthy_ms / DAY_MS / hardware.outages if hardware.outages else None,
    )
