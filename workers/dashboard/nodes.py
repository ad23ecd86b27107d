"""Nodes for the page: those that are out of service and why, and the maintenance that is planned."""

from functools import cache, partial
from typing import NamedTuple

from msgspec.structs import asdict

from keelrack.core import State
from keelrack.core.books.racks import Rack
from keelrack.core.queries import views
from keelrack.events.schema.reports import Closure
from keelrack.workers.dashboard.search import Row, Search, page_of


class FoundNode(NamedTuple):
    rack: str
    at: int
    closures: tuple[Closure, ...]


def closed_nodes(state: State, rack: Rack) -> dict[int, tuple[Closure, ...]]:
    """The rack's nodes that are out of service or are being emptied, by their places in it."""
    if not rack.draining and rack.usable.bit_count() == len(rack.nodes):
        return {}
    return {at: why for at, name in enumerate(rack.nodes) if (why := views.closures(state, rack, name))}


def find_nodes(state: State, search: Search) -> list[FoundNode]:
    """With nothing to search for, the nodes that are out of service. Either way, the worst come first."""
    found = []
    for rack in map(state.rack_named, views.rack_names(state)):
        closed = closed_nodes(state, rack)
        for at in range(len(rack.nodes)) if search else closed:
            words = " ".join([f"{each.condition} {each.reason}" for each in closed.get(at, ())])
            if search.finds(f"{rack.nodes[at]} {rack.name} {words}"):
                found.append(FoundNode(rack.name, at, closed.get(at, ())))
    rank = views.CONDITIONS.index
    return sorted(
        found, key=lambda node: (not node.closures, [rank(each.condition) for each in node.closures[:1]])
    )


def node_page(state: State, found: list[FoundNode], only: str, number: int) -> Row:
    chosen = [node for node in found if only in ("all", *(each.condition for each in node.closures))]
    rows_of = cache(partial(rack_facts, state))
    return page_of(chosen, number, lambda node: rows_of(node.rack)[node.at])


def node_facts(state: State, name: str) -> list[Row]:
    """The node's row, or none if there is no such node."""
    return [row for row in rack_facts(state, views.rack_of(state, name) or "") if row["node"] == name]


def rack_facts(state: State, name: str) -> list[Row]:
    if (rack := views.rack_status(state, name)) is None:
        return []
    rows = []
    for node in rack.nodes:
        # The books do not say when a rack was closed, nor when a drain for maintenance began.
        dated = node.faults or node.cordoned or node.quarantined or node.cordon_reason
        rows.append(
            asdict(node)
            | {"rack": name, "gpus": rack.gpus_per_node, "since_ms": node.since_ms if dated else None}
        )
    return rows


def maintenance(state: State, search: Search, on: list[str] | None = None) -> list[Row]:
    """The soonest first, each with the jobs that are on its nodes now. With `on`, only for those nodes."""
    names = state.windows if on is None else {name for node in on for name in state.nodes[node].windows}
    rows = []
    for name in sorted(names, key=lambda name: (state.windows[name].starts_ms, name)):
        window = state.windows[name]
        nodes = [node for node in window.nodes if node in state.nodes]
        racks = [state.racks[number] for number in sorted({state.nodes[node].rack for node in nodes})]
        if search.finds(" ".join(("maintenance", name, *(rack.name for rack in racks), *nodes))):
            masks = [(rack, rack.mask(tuple(node for node in nodes if node in rack.bits))) for rack in racks]
            jobs = {stay.job for rack, mask in masks for stay in rack.stays if stay.nodes & mask}
            rows.append(asdict(window) | {"name": name, "nodes": len(nodes), "jobs": sorted(jobs)})
    return rows
