"""Follows racks and nodes in the core's books: their states, their faults and the cluster's totals.

A record touches few racks, so the totals are never added up afresh. They are the sum of the racks as each was
last seen, and change by the difference whenever one is seen again.
"""

from collections.abc import Iterable

from msgspec import Struct

from keelrack.core import State
from keelrack.core.bits import NO_NODES, NodeMask, RackMask, bit, select
from keelrack.core.books.racks import Rack
from keelrack.core.books.windows import begun_on
from keelrack.core.queries import views
from keelrack.events.faults import kind_in_name
from keelrack.events.schema.reports import NodeState
from keelrack.workers.history.rows import OpenRows, PendingRows, Row

# The columns that count the nodes in each state, and their GPUs.
_NODES = {state: f"{state}_nodes" for state in views.NODE_STATES}
_GPUS = {state: f"{state}_gpus" for state in views.NODE_STATES}


class _Seen(Struct, frozen=True, gc=False):
    """All that the rows of a rack depend on, and its part of the totals."""

    nodes: tuple[str, ...]
    gpus: int
    masks: dict[NodeState, NodeMask]
    gpus_used: int = 0
    slices_fit: int = 0
    is_free: bool = False
    labels: dict[str, str] = {}


_UNSEEN = _Seen((), 0, dict.fromkeys(views.NODE_STATES, NO_NODES))


def _is_there(state: State, rack: str) -> bool:
    return rack in state.rack_numbers and bool(state.rack_named(rack).nodes)


class RackRows:
    def __init__(self, pending: PendingRows) -> None:
        self.nodes, self._racks = OpenRows(pending, "node_history"), OpenRows(pending, "rack_history")
        self._faults, self._capacity = OpenRows(pending, "faults"), OpenRows(pending, "capacity_history")
        self._seen: dict[str, _Seen] = {}
        sums = (*_NODES.values(), *_GPUS.values(), "nodes", "gpus", "gpus_used", "slices_fit")
        self._totals: Row = dict.fromkeys(sums, 0)
        self._last_totals: Row = {}

    def follow_racks(self, state: State, names: Iterable[str]) -> None:
        for name in names:
            if _is_there(state, name):
                self._follow_rack(state, state.rack_named(name))
        totals = self._totals
        totals["racks"], totals["free_racks"] = len(self._seen), state.empty_racks.bit_count()
        totals["placed_jobs"], totals["waiting_jobs"] = state.placed_jobs, views.waiting_jobs(state)
        totals["slice_size"] = state.settings.slice_size
        if totals != self._last_totals:  # most records change none, and `set` takes longer to see that
            self._last_totals = totals.copy()
            self._capacity.set(totals.copy())

    def forget_racks(self, state: State) -> None:
        """End the rows of racks that were emptied or renamed."""
        for name in [name for name in self._seen if not _is_there(state, name)]:
            self._forget(state, name)
            self._racks.end(name)

    def _forget(self, state: State, name: str) -> None:
        seen = self._seen.pop(name, _UNSEEN)
        self._exchange(name, seen, _UNSEEN)
        for node in seen.nodes:
            if node not in state.nodes:
                self.nodes.end(node)

    def _follow_rack(self, state: State, rack: Rack) -> None:
        masks, used = views.node_masks(state, rack), rack.gpus_used()
        slices = masks["free"].bit_count() // state.settings.slice_size
        is_free = bool(state.empty_racks & bit(RackMask, rack.number))
        new = _Seen(rack.nodes, rack.gpus, masks, used, slices, is_free, rack.labels)
        if new == (old := self._seen.get(rack.name, _UNSEEN)):  # as when a job is only confirmed
            return
        # Bits mean the same nodes only for as long as the rack has the same members.
        if old.nodes != new.nodes or old.gpus != new.gpus:
            self._forget(state, rack.name)
            old = _UNSEEN
        self._exchange(rack.name, old, new)
        self._seen[rack.name] = new
        row: Row = {
            "rack": rack.name,
            "gpus_used": used,
            "is_free": is_free,
            "nodes": len(rack.nodes),
            "gpus_per_node": rack.gpus,
            "labels": rack.labels,
        }
        for kind, mask in masks.items():
            row[_NODES[kind]] = mask.bit_count()
        self._racks.set(row)

    def _exchange(self, rack: str, old: _Seen, new: _Seen) -> None:
        """Change the totals, and the rows of the nodes that are in a new state."""
        totals = self._totals
        totals["nodes"] += len(new.nodes) - len(old.nodes)
        totals["gpus"] += len(new.nodes) * new.gpus - len(old.nodes) * old.gpus
        totals["gpus_used"] += new.gpus_used - old.gpus_used
        totals["slices_fit"] += new.slices_fit - old.slices_fit
        for kind, mask in new.masks.items():
            if mask != (was := old.masks[kind]):
                totals[_NODES[kind]] += mask.bit_count() - was.bit_count()
                totals[_GPUS[kind]] += mask.bit_count() * new.gpus - was.bit_count() * old.gpus
                if entered := mask & ~was:
                    for node in select(new.nodes, entered):
                        self.nodes.set({"node": node, "rack": rack, "state": kind, "gpus": new.gpus})

    def follow_faults(
        self, before: State, after: State, nodes: Iterable[str], reason: str = "", kind: str | None = None
    ) -> None:
        for name in nodes:
            old, new = before.nodes.get(name), after.nodes.get(name)
            for fault in old.faults if old else ():
                if new is None or fault not in new.faults:
                    self._faults.end((name, fault))
            for fault in new.faults if new else ():
                if new and (name, fault) not in self._faults.open:
                    place = {"node": name, "rack": after.racks[new.rack].name}
                    report = {"fault": fault, "reason": reason, "kind": kind or kind_in_name(fault)}
                    self._faults.set({**place, **report, "in_maintenance": begun_on(after, name) is not None})
