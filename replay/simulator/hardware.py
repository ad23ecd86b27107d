"""Adds up the time of nodes and GPUs, and counts outages. What each rack has is read from the books."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from math import inf

from keelrack.core import State
from keelrack.core.books.racks import Rack
from keelrack.core.books.windows import begun_on
from keelrack.core.queries import views
from keelrack.events.schema import CommandFailed, Event, NodeFailed, NodeRecovered, RackRegistered


class Area:
    """An amount, such as GPUs, summed over time. The window is chosen afterwards."""

    def __init__(self) -> None:
        self._changes: list[tuple[int, float]] = []

    def change(self, at_ms: int, amount: float) -> None:
        if amount:
            self._changes.append((at_ms, amount))

    def add(self, start_ms: int, end_ms: int, amount: float) -> None:
        self.change(start_ms, amount)
        self.change(end_ms, -amount)

    def between(self, start_ms: int, end_ms: int) -> float:
        return sum(amount * (end_ms - max(at, start_ms)) for at, amount in self._changes if at < end_ms)


def is_up(state: State, node: str) -> bool:
    return node in state.nodes and not state.nodes[node].faults


def usual_racks(state: State) -> list[Rack]:
    """The racks of the commonest size and GPU count, in the order of their registration."""
    alike = defaultdict(list)
    for rack in map(state.rack_named, views.rack_names(state)):
        alike[len(rack.nodes), rack.gpus].append(rack)
    return max(alike.values(), key=len, default=[])


class Hardware:
    """`held_gpus` are the healthy ones that jobs have, until a worker confirms that they are off them."""

    def __init__(self, start: State) -> None:
        self._areas = Area(), Area(), Area(), Area()
        self.nodes, self.healthy_nodes, self.healthy_gpus, self.held_gpus = self._areas
        self._counted: dict[int, tuple[int, ...]] = {}  # what each rack now adds to those
        self._outages = 0
        self._excused: dict[str, float] = {}  # nodes that went down in maintenance, with the end of that
        self._now_ms = start.now_ms
        for rack in start.racks.values():
            self._recount(rack)

    @property
    def outages(self) -> int:
        """The times that a healthy node went down, unless it was up again by the end of its maintenance."""
        return self._outages + sum(until_ms <= self._now_ms for until_ms in self._excused.values())

    def observe(self, before: State, event: Event, after: State, jobs: Iterable[str] = ()) -> None:
        """Take an accepted event. `jobs` are those that may have gained or lost nodes with it."""
        now_ms = self._now_ms = after.now_ms
        if after.windows is not before.windows:
            for node, until_ms in self._excused.items():
                self._excused[node] = _maintained_until(after, node, until_ms)
        racks: set[int] = set()
        for node in _nodes_named(before, event):
            racks.update(state.nodes[node].rack for state in (before, after) if node in state.nodes)
            if is_up(after, node) or node not in after.nodes:
                self._outages += self._excused.pop(node, inf) < now_ms
            elif is_up(before, node) and begun_on(after, node) is None:
                self._outages += 1
            elif is_up(before, node):
                self._excused[node] = _maintained_until(after, node, now_ms)
        for name in jobs:
            old, new = before.jobs.get(name), after.jobs.get(name)
            if (old and old.stays) != (new and new.stays):
                racks.update(stay.rack for job in (old, new) if job for stay in job.stays)
        for number in racks:
            self._recount(after.racks[number])

    def _recount(self, rack: Rack) -> None:
        healthy, held = len(rack.nodes) - rack.down.bit_count(), rack.occupied & ~rack.down
        unused = sum(max(0, rack.gpus - used.bit_count()) for node, used in rack.shared if node & held)
        amounts = len(rack.nodes), healthy, healthy * rack.gpus, held.bit_count() * rack.gpus - unused
        counted = self._counted.get(rack.number, (0, 0, 0, 0))
        for area, new, old in zip(self._areas, amounts, counted, strict=True):
            area.change(self._now_ms, new - old)
        self._counted[rack.number] = amounts


def _nodes_named(before: State, event: Event) -> Sequence[str]:
    match event:
        case NodeFailed(node=node) | NodeRecovered(node=node) | CommandFailed(node=str(node)):
            return (node,)
        case RackRegistered(rack=rack, nodes=nodes):
            return (*nodes, *before.rack_named(rack).nodes) if rack in before.rack_numbers else nodes
    return ()


def _maintained_until(state: State, node: str, until_ms: float) -> float:
    """Maintenance that was to last until `until_ms` may have been called off, or run into another."""
    windows = (state.windows[name] for name in (state.nodes[node].windows if node in state.nodes else ()))
    so_far_ms = min(until_ms, state.now_ms)
    return max((each.ends_ms or inf for each in windows if each.starts_ms <= so_far_ms), default=so_far_ms)
