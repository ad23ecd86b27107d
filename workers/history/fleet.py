"""Follows racks and nodes in the core's books: their states, their faults and the cluster's totals."""

from collections.abc import Iterable
from operator import add, attrgetter, itemgetter, sub
from typing import NamedTuple

from msgspec.structs import replace

from keelrack.core import State
from keelrack.core.bits import NO_NODES, NodeMask, RackMask, bit, select
from keelrack.core.books.racks import Rack
from keelrack.core.books.windows import begun_on
from keelrack.core.queries import views
from keelrack.events.faults import kind_in_name
from keelrack.events.schema.reports import NodeState
from keelrack.workers.history.changes import Changes, OpenRows, Timeline
from keelrack.workers.history.rows import Capacity, Fault, NodeStretch, RackStretch

# In the order of the fields of RackStretch and Capacity.
_STATES: tuple[NodeState, ...] = ("down", "busy", "lent", "cordoned", "quarantined", "held", "spare", "free")
_FREE = _STATES.index("free")
_in_order = itemgetter(*_STATES)


class _Seen(NamedTuple):
    """A rack when it was last looked at: its nodes in each state, and its part of Capacity's sums."""

    nodes: tuple[str, ...] = ()
    gpus: int = 0
    masks: tuple[NodeMask, ...] = (NO_NODES,) * len(_STATES)
    share: tuple[int, ...] = (0,) * Capacity.__struct_fields__.index("slice_size")


_UNSEEN = _Seen()


def _is_there(state: State, rack: str) -> bool:
    return rack in state.rack_numbers and bool(state.rack_named(rack).nodes)


class Fleet:
    def __init__(self, changes: Changes, open_rows: OpenRows) -> None:
        self._nodes = Timeline(changes, open_rows, "node_history", NodeStretch, attrgetter("node"))
        self._racks = Timeline(changes, open_rows, "rack_history", RackStretch, attrgetter("rack"))
        self._faults = Timeline(changes, open_rows, "faults", Fault, attrgetter("node", "fault"))
        self._capacity = Timeline(changes, open_rows, "capacity_history", Capacity, lambda _: None)
        self._seen: dict[str, _Seen] = {}
        self._sums = _UNSEEN.share

    def follow_racks(self, state: State, names: Iterable[str]) -> None:
        for name in names:
            if _is_there(state, name):
                self._follow_rack(state, state.rack_named(name))
        capacity = (
            *self._sums,
            state.settings.slice_size,
            len(self._seen),
            state.empty_racks.bit_count(),
            state.placed_jobs,
            views.waiting_jobs(state),
        )
        self._capacity.set(Capacity(*capacity))

    def rename(self, was: str, rack: str) -> None:
        """An outage goes on under the new name, or it would count as two."""
        self._nodes.amend(
            lambda row: replace(row, rack=rack) if (row.rack, row.state) == (was, "down") else row
        )

    def forget_racks(self, state: State) -> None:
        """End the rows of racks that were emptied or renamed."""
        for name in [name for name in self._seen if not _is_there(state, name)]:
            seen = self._seen.pop(name)
            self._sums = tuple(map(sub, self._sums, seen.share))
            self._racks.end(name)
            for node in seen.nodes:
                if node not in state.nodes:
                    self._nodes.end(node)

    def _follow_rack(self, state: State, rack: Rack) -> None:
        seen = self._seen.get(rack.name, _UNSEEN)
        masks = _in_order(views.node_masks(state, rack))
        # Bits mean the same nodes only for as long as the rack has the same members.
        reshaped = seen.nodes != rack.nodes or seen.gpus != rack.gpus
        if reshaped:
            for node in seen.nodes:
                if node not in state.nodes:
                    self._nodes.end(node)
        if masks != (old_masks := (_UNSEEN if reshaped else seen).masks):
            for kind, mask, old in zip(_STATES, masks, old_masks, strict=True):
                if entered := mask & ~old:
                    for node in select(rack.nodes, entered):
                        self._nodes.set(NodeStretch(node, rack.name, kind, rack.gpus))

        counts = [*[mask.bit_count() for mask in masks], len(rack.nodes)]
        is_free, used = bool(state.empty_racks & bit(RackMask, rack.number)), rack.gpus_used()
        self._racks.set(RackStretch(rack.name, rack.labels, rack.gpus, is_free, used, *counts))
        slices = counts[_FREE] // state.settings.slice_size
        share = (*counts, *[count * rack.gpus for count in counts], used, slices)
        self._sums = tuple(map(add, self._sums, map(sub, share, seen.share)))
        self._seen[rack.name] = _Seen(rack.nodes, rack.gpus, masks, share)

    def follow_faults(
        self, before: State, after: State, nodes: Iterable[str], reason: str = "", kind: str | None = None
    ) -> None:
        for name in nodes:
            old, new = before.nodes.get(name), after.nodes.get(name)
            for fault in old.faults if old else ():
                if new is None or fault not in new.faults:
                    self._faults.end((name, fault))
            for fault in new.faults if new else ():
                if new and (name, fault) not in self._faults:
                    rack, planned = after.racks[new.rack].name, begun_on(after, name) is not None
                    self._faults.set(Fault(name, fault, rack, reason, kind or kind_in_name(fault), planned))
