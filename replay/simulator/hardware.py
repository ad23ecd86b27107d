"""Follows which nodes exist and which are down, and adds up their time."""

from collections import Counter
from math import inf

from keelrack.core import State
from keelrack.core.books.windows import begun_on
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


def _maintained_until(state: State, node: str, until_ms: float, now_ms: int) -> float:
    """Maintenance that was to last until `until_ms` may have been called off, or run into another."""
    windows = (state.windows[name] for name in (state.nodes[node].windows if node in state.nodes else ()))
    ends = (each.ends_ms or inf for each in windows if each.starts_ms <= min(until_ms, now_ms))
    return max(ends, default=min(until_ms, now_ms))


class Hardware:
    def __init__(self) -> None:
        self.racks: dict[str, RackRegistered] = {}
        self.nodes = Area()
        self.healthy_nodes = Area()
        self.healthy_gpus = Area()
        self._rack_of: dict[str, RackRegistered] = {}
        self._faults: dict[str, set[str]] = {}
        self._outages = 0
        self._excused: dict[str, float] = {}  # nodes that went down in maintenance, with the end of that
        self._windows: object = None
        self._now_ms = 0

    @property
    def outages(self) -> int:
        """The times that a healthy node went down, unless it was up again by the end of its maintenance."""
        return self._outages + sum(until_ms <= self._now_ms for until_ms in self._excused.values())

    def forget_outages(self) -> None:
        self._outages = 0
        self._excused.clear()

    def is_up(self, node: str) -> bool:
        return node in self._rack_of and node not in self._faults

    def gpus_of(self, node: str) -> int:
        return self._rack_of[node].gpus_per_node

    def usual_rack(self) -> RackRegistered | None:
        """The first rack of the commonest size and GPU count."""
        racks = [rack for rack in self.racks.values() if rack.nodes]
        shapes = Counter((len(rack.nodes), rack.gpus_per_node) for rack in racks)
        return max(racks, key=lambda rack: shapes[len(rack.nodes), rack.gpus_per_node], default=None)

    def observe(self, event: Event, now_ms: int, after: State) -> list[str]:
        """Take an accepted event and the state after it; return the nodes that went down, up or away."""
        self._now_ms = now_ms
        if after.windows is not self._windows:
            self._windows = after.windows
            for each, until_ms in self._excused.items():
                self._excused[each] = _maintained_until(after, each, until_ms, now_ms)
        match event:
            case RackRegistered():
                return self._register(event, now_ms)
            case NodeFailed(node=node, fault=fault):
                return self._fail(node, fault, now_ms, after)
            case CommandFailed(node=str(node)):
                return self._fail(node, "command", now_ms, after)
            case NodeRecovered(node=node, fault=fault) if node in self._faults:
                self._faults[node] -= set(self._faults[node]) if fault == "*" else {fault}
                if not self._faults[node]:
                    self._mend(node)
                    self._count_healthy(node, now_ms, +1)
                    return [node]
        return []

    def _fail(self, node: str, fault: str, now_ms: int, after: State) -> list[str]:
        if node not in self._rack_of:
            return []
        was_up = self.is_up(node)
        self._faults.setdefault(node, set()).add(fault)
        if not was_up:
            return []
        if begun_on(after, node) is None:
            self._outages += 1
        else:
            self._excused[node] = _maintained_until(after, node, now_ms, now_ms)
        self._count_healthy(node, now_ms, -1)
        return [node]

    def _mend(self, node: str) -> None:
        self._faults.pop(node, None)
        self._outages += self._excused.pop(node, inf) < self._now_ms

    def _register(self, rack: RackRegistered, now_ms: int) -> list[str]:
        before = self.racks[rack.rack].nodes if rack.rack in self.racks else ()
        own = (node for node in before if node in self._rack_of and self._rack_of[node].rack == rack.rack)
        gone = sorted(set(own) - set(rack.nodes))
        for node in gone:
            self._count(node, now_ms, -1)
            del self._rack_of[node]
            self._mend(node)
        for node in rack.nodes:
            if node in self._rack_of:
                self._count(node, now_ms, -1)
            self._rack_of[node] = rack
            self._count(node, now_ms, +1)
        self.racks[rack.rack] = rack
        return gone

    def _count(self, node: str, now_ms: int, sign: int) -> None:
        self.nodes.change(now_ms, sign)
        if self.is_up(node):
            self._count_healthy(node, now_ms, sign)

    def _count_healthy(self, node: str, now_ms: int, sign: int) -> None:
        self.healthy_nodes.change(now_ms, sign)
        self.healthy_gpus.change(now_ms, sign * self._rack_of[node].gpus_per_node)
