"""Nodes for the page: those that are out of service and why, and the maintenance that is planned."""

from functools import cache, partial
from typing import Literal, NamedTuple, get_args

from msgspec import Struct

from keelrack.core import State
from keelrack.core.books.racks import Node, Rack
from keelrack.core.queries import views
from keelrack.events.schema.reports import NodeState, NodeStatus, RackStatus
from keelrack.workers.dashboard.search import Page, Search, page_of

Condition = Literal["down", "draining", "cordoned", "quarantined", "maintenance"]
_WORST_FIRST = get_args(Condition)


class Cause(NamedTuple):
    """`until_ms` is a drain's deadline, or the end of a quarantine or of maintenance."""

    condition: Condition
    reason: str
    until_ms: int | None = None


class NodeRow(Struct, frozen=True, kw_only=True):
    """`causes` are worst first, and none for a node in service. `since_ms` is its latest change."""

    node: str
    rack: str
    state: NodeState
    gpus: int
    gpus_used: int
    jobs: tuple[str, ...]
    causes: list[Cause]
    since_ms: int | None


class WindowRow(Struct, frozen=True, kw_only=True):
    """Planned maintenance. `jobs` are on its nodes now."""

    name: str
    node: str | None
    rack: str | None
    nodes: int
    starts_ms: int
    ends_ms: int | None
    jobs: list[str]


class Found(NamedTuple):
    rack: Rack
    at: int
    causes: list[Cause]


def closed_nodes(state: State, rack: Rack) -> dict[int, list[Cause]]:
    """The rack's nodes that are out of service or are being emptied, by their places in it."""
    if not rack.draining and rack.usable.bit_count() == len(rack.nodes):
        return {}
    return {at: causes for at in range(len(rack.nodes)) if (causes := _causes(state, rack, at))}


def find_nodes(state: State, search: Search) -> list[Found]:
    """With nothing to search for, the nodes that are out of service. Either way, the worst come first."""
    found = []
    for rack in map(state.rack_named, views.rack_names(state)):
        closed = closed_nodes(state, rack)
        for at in range(len(rack.nodes)) if search else closed:
            causes = closed.get(at, [])
            words = " ".join(f"{cause.condition} {cause.reason}" for cause in causes) if causes else ""
            if search.finds(f"{rack.nodes[at]} {rack.name} {words}"):
                found.append(Found(rack, at, causes))
    return sorted(found, key=lambda each: _rank(each.causes[0]) if each.causes else len(_WORST_FIRST))


def node_page(state: State, found: list[Found], only: str, number: int) -> Page[NodeRow]:
    chosen = [each for each in found if only == "all" or any(c.condition == only for c in each.causes)]
    rows_of = cache(partial(rack_facts, state))
    return page_of(chosen, number, lambda each: rows_of(each.rack.name)[each.at])


def node_facts(state: State, name: str) -> list[NodeRow]:
    """The node's row, or none if there is no such node."""
    return [row for row in rack_facts(state, views.rack_of(state, name) or "") if row.node == name]


def rack_facts(state: State, name: str) -> list[NodeRow]:
    if (status := views.rack_status(state, name)) is None:
        return []
    closed = closed_nodes(state, state.rack_named(name))
    return [_row(status, node, closed.get(at, [])) for at, node in enumerate(status.nodes)]


def maintenance(state: State, search: Search, on: list[str] | None = None) -> list[WindowRow]:
    """The soonest first. With `on`, only what touches one of those nodes."""
    names = state.windows if on is None else {name for node in on for name in state.nodes[node].windows}
    rows = []
    for name in names:
        window = state.windows[name]
        nodes = [node for node in window.nodes if node in state.nodes]
        racks = [state.racks[number] for number in sorted({state.nodes[node].rack for node in nodes})]
        if not search.finds(" ".join(("maintenance", name, *(rack.name for rack in racks), *nodes))):
            continue
        jobs = set()
        for rack in racks:
            mask = rack.mask(tuple(node for node in nodes if node in rack.bits))
            jobs.update([stay.job for stay in rack.stays if stay.nodes & mask])
        rows.append(
            WindowRow(
                name=name,
                node=window.node,
                rack=window.rack,
                nodes=len(nodes),
                starts_ms=window.starts_ms,
                ends_ms=window.ends_ms,
                jobs=sorted(jobs),
            )
        )
    return sorted(rows, key=lambda row: (row.starts_ms, row.name))


def _causes(state: State, rack: Rack, at: int) -> list[Cause]:
    node = state.nodes[rack.nodes[at]]
    occupied = rack.occupied & rack.bits[rack.nodes[at]]
    causes = []
    if node.faults:
        named = ", ".join(fault for fault in node.faults if fault != "default")
        causes.append(Cause("down", ": ".join(filter(None, (named and f"fault {named}", node.fault_reason)))))
    cordons: dict[str, Node | Rack] = {"": node, "the whole rack": rack}
    for whose, closed in cordons.items():
        if closed.cordon:
            reason = ": ".join(filter(None, (whose, closed.cordon_reason)))
            draining = closed.cordon == "drain" and occupied  # once it is empty, a drain is a cordon
            causes.append(
                Cause("draining", reason, closed.drain_by_ms) if draining else Cause("cordoned", reason)
            )
    causes += [Cause("cordoned", f"the breaker holds a report of {each.fault}") for each in node.suspicions]
    if node.quarantined_until_ms is not None:
        causes.append(Cause("quarantined", "it fails too often", node.quarantined_until_ms))
    for name in node.windows:
        window = state.windows[name]
        if window.stage == "begun":
            causes.append(Cause("maintenance", name, window.ends_ms))
        elif window.stage == "near" and occupied:
            causes.append(Cause("draining", f"maintenance {name} is near", window.starts_ms))
    return sorted(causes, key=_rank)


def _rank(cause: Cause) -> int:
    return _WORST_FIRST.index(cause.condition)


def _row(rack: RackStatus, node: NodeStatus, causes: list[Cause]) -> NodeRow:
    # The books do not say when a rack was closed, nor when a drain for maintenance began.
    dated = node.faults or node.cordoned or node.quarantined or node.cordon_reason
    return NodeRow(
        node=node.node,
        rack=rack.rack,
        state=node.state,
        gpus=rack.gpus_per_node,
        gpus_used=node.gpus_used,
        jobs=node.jobs,
        causes=causes,
        since_ms=node.since_ms if dated else None,
    )
