"""The nodes as the models of other schedulers see them: who is where, and what is idle."""

from collections.abc import Iterable

from keelrack.events.schema import RackRegistered, Slice


class Pool:
    """A job stays a node's tenant until it is confirmed off it, as under Keelrack."""

    def __init__(self) -> None:
        self.racks: dict[str, RackRegistered] = {}
        self.rack_of: dict[str, str] = {}
        self.tenants: dict[str, dict[str, tuple[int, ...]]] = {}
        self.idle: dict[str, set[str]] = {}  # by rack: open, and with no tenant
        self.partly_used: dict[str, list[int]] = {}  # open nodes with tenants and these GPUs free
        self._faults: dict[str, set[str]] = {}
        self._claimed: set[str] = set()

    def register(self, rack: RackRegistered) -> None:
        self.racks[rack.rack] = rack
        self.idle[rack.rack] = set(rack.nodes)
        for node in rack.nodes:
            self.rack_of[node], self.tenants[node], self._faults[node] = rack.rack, {}, set()

    def is_open(self, node: str) -> bool:
        return not self._faults[node] and node not in self._claimed

    def set_fault(self, node: str, fault: str, *, is_open: bool) -> None:
        (self._faults[node].add if is_open else self._faults[node].discard)(fault)
        self._index(node)

    def set_claim(self, nodes: Iterable[str], *, claimed: bool) -> None:
        """Claimed nodes are being cleared for a job, and go to no other."""
        for node in nodes:
            (self._claimed.add if claimed else self._claimed.discard)(node)
            self._index(node)

    def take(self, job: str, nodes: Iterable[str], gpus: int | None) -> None:
        for node in nodes:
            self.tenants[node][job] = tuple(self._free_gpus(node)[:gpus])
            self._index(node)

    def leave(self, job: str, nodes: Iterable[str]) -> None:
        for node in nodes:
            self.tenants[node].pop(job, None)
            self._index(node)

    def slices(self, job: str, nodes: Iterable[str], sizes: list[int], shares: bool) -> tuple[Slice, ...]:
        """Nodes in rank order as a layout. A slice that crosses racks is cut where it does."""
        ranks = iter(nodes)
        layout = []
        for size in sizes:
            by_rack: dict[str, list[str]] = {}
            for _, node in zip(range(size), ranks, strict=False):
                by_rack.setdefault(self.rack_of[node], []).append(node)
            for rack, members in by_rack.items():
                layout.append(Slice(rack, tuple(members), self.tenants[members[0]][job] if shares else None))
        return tuple(layout)

    def _free_gpus(self, node: str) -> list[int]:
        used = {gpu for gpus in self.tenants[node].values() for gpu in gpus}
        return [gpu for gpu in range(self.racks[self.rack_of[node]].gpus_per_node) if gpu not in used]

    def _index(self, node: str) -> None:
        self.idle[self.rack_of[node]].discard(node)
        self.partly_used.pop(node, None)
        if not self.is_open(node):
            return
        if not self.tenants[node]:
            self.idle[self.rack_of[node]].add(node)
        elif free := self._free_gpus(node):
            self.partly_used[node] = free
