"""Follows racks and nodes in the core's books: their states, their faults and the cluster's totals."""

from collections.abc import Iterable
from operator import add, itemgetter, sub
from typing import NamedTuple

from keelrack.core import State
from keelrack.core.bits import NO_NODES, NodeMask, RackMask, bit, select
from keelrack.core.books.racks import Rack
from keelrack.core.books.windows import begun_on
from keelrack.core.queries import views
from keelrack.events.faults import kind_in_name
from keelrack.workers.history.rows import OpenRows, PendingRows, Row

_STATES = views.NODE_STATES
_FREE = _STATES.index("free")
_NODES = (*(f"{state}_nodes" for state in _STATES), "nodes")
# The columns of `capacity_history` that are sums over the racks.
_SUMS = (*_NODES, *(f"{state}_gpus" for state in _STATES), "gpus", "gpus_used", "slices_fit")
_TOTALS = (*_SUMS, "racks", "free_racks", "slice_size", "placed_jobs", "waiting_jobs")
_in_order = itemgetter(*_STATES)


class _Seen(NamedTuple):
    """A rack when it was last looked at: its nodes in each state, and its part of the sums."""

    nodes: tuple[str, ...] = ()
    gpus: int = 0
    masks: tuple[NodeMask, ...] = (NO_NODES,) * len(_STATES)
    rest: tuple[object, ...] = ()  # all else that its rows depend on
    share: tuple[int, ...] = (0,) * len(_SUMS)


_UNSEEN = _Seen()


def _is_there(state: State, rack: str) -> bool:
    return rack in state.rack_numbers and bool(state.rack_named(rack).nodes)


class RackRows:
    def __init__(self, pending: PendingRows) -> None:
        self.nodes, self._racks = OpenRows(pending, "node_history"), OpenRows(pending, "rack_history")
        self._faults, self._capacity = OpenRows(pending, "faults"), OpenRows(pending, "capacity_history")
        self._seen: dict[str, _Seen] = {}
        self._sums = self._totals = _UNSEEN.share

    def follow_racks(self, state: State, names: Iterable[str]) -> None:
        for name in names:
            if _is_there(state, name):
                self._follow_rack(state, state.rack_named(name))
        racks = len(self._seen), state.empty_racks.bit_count()
        totals = (
            *self._sums,
            *racks,
            state.settings.slice_size,
            state.placed_jobs,
            views.waiting_jobs(state),
        )
        if totals != self._totals:  # most records change none, and a row takes longer to make
            self._totals = totals
            self._capacity.set(dict(zip(_TOTALS, totals, strict=True)))

    def forget_racks(self, state: State) -> None:
        """End the rows of racks that were emptied or renamed."""
        for name in [name for name in self._seen if not _is_there(state, name)]:
            seen = self._seen.pop(name)
            self._sums = tuple(map(sub, self._sums, seen.share))
            self._racks.end(name)
            self._forget_nodes(state, seen)

    def _forget_nodes(self, state: State, seen: _Seen) -> None:
        for node in seen.nodes:
            if node not in state.nodes:
                self.nodes.end(node)

    def _follow_rack(self, state: State, rack: Rack) -> None:
        seen = self._seen.get(rack.name, _UNSEEN)
        masks = _in_order(views.node_masks(state, rack))
        is_free, used = bool(state.empty_racks & bit(RackMask, rack.number)), rack.gpus_used()
        rest = is_free, used, rack.labels, state.settings.slice_size
        if (rack.nodes, rack.gpus, masks, rest) == seen[:4]:  # as when a job is only confirmed
            return
        # Bits mean the same nodes only for as long as the rack has the same members.
        old_masks = seen.masks
        if seen.nodes != rack.nodes or seen.gpus != rack.gpus:
            self._forget_nodes(state, seen)
            old_masks = _UNSEEN.masks
        for kind, mask, old in zip(_STATES, masks, old_masks, strict=True):
            if entered := mask & ~old:
                for node in select(rack.nodes, entered):
                    self.nodes.set({"node": node, "rack": rack.name, "state": kind, "gpus": rack.gpus})

        counts = [*[mask.bit_count() for mask in masks], len(rack.nodes)]
        row: Row = dict(zip(_NODES, counts, strict=True), gpus_per_node=rack.gpus, gpus_used=used)
        row["rack"], row["labels"], row["is_free"] = rack.name, rack.labels, is_free
        self._racks.set(row)
        slices = counts[_FREE] // state.settings.slice_size
        share = (*counts, *[count * rack.gpus for count in counts], used, slices)
        self._sums = tuple(map(add, self._sums, map(sub, share, seen.share)))
        self._seen[rack.name] = _Seen(rack.nodes, rack.gpus, masks, rest, share)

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
