"""Measures a fleet's shape and how often its nodes fail, from a journal."""

from msgspec import Struct

from keelrack.core.queries import views
from keelrack.events.errors import BadInput
from keelrack.replay.journal.files import Journal
from keelrack.replay.journal.rebuild import states
from keelrack.replay.simulator.hardware import Hardware, usual_racks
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
    hardware, end_ms = Hardware(state), state.now_ms
    for before, record, state in states(journal):
        end_ms = record.time_ms
        if record.event is not None and record.accepted:
            hardware.observe(before, record.event, state)
    node_ms, healthy_ms = (area.between(0, end_ms) for area in (hardware.nodes, hardware.healthy_nodes))
    if not (usual := usual_racks(state)):
        raise BadInput(f"{journal.name}: it registers no rack, so there is nothing to measure")
    if not node_ms:
        raise BadInput(f"{journal.name}: no time passes in it, so it shows no failure rate")
    return Measured(
        racks=len(views.rack_names(state)),
        rack_size=len(usual[0].nodes),
        gpus_per_node=usual[0].gpus,
        node_days=round(node_ms / DAY_MS, 4),
        faults=hardware.outages,
        unavailable=round(1 - healthy_ms / node_ms, 6),
        node_mtbi_days=healthy_ms / DAY_MS / hardware.outages if hardware.outages else None,
    )
