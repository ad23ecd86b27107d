"""A plan while it takes shape. Each search makes its own, and hands out only the finished plan."""

from collections.abc import Hashable

from keelrack.core.bits import NO_NODES, NodeMask
from keelrack.core.books.jobs import Job
from keelrack.core.books.racks import Rack, Stay
from keelrack.core.books.state import Books
from keelrack.core.policy.budget import SEARCH_WORK
from keelrack.core.policy.plan import Refusal, Request, RoomPlan
from keelrack.core.policy.rules import holds, victims, windows
from keelrack.core.policy.rules.holds import Opening
from keelrack.events.schema import Move, Slice


class Sketch:
    __slots__ = ("books", "counts", "demand", "request", "safe_from", "taken", "victims", "work")

    def __init__(self, books: Books, request: Request) -> None:
        self.books, self.request, self.demand = books, request, request.demand
        self.counts = books.by_idle if request.takes_spares else books.by_free  # what racks could give now
        self.safe_from = victims.lowest_safe_priority(books, request)
        self.work = 1
        self.start_over()

    def start_over(self) -> None:
        self.taken = dict(self.request.barred)  # by rack
        self.victims: dict[str, Job] = {}

    @property
    def tired(self) -> bool:
        return self.work > SEARCH_WORK

    def take(self, rack: Rack, nodes: NodeMask) -> None:
        self.taken[rack.number] = self.taken.get(rack.number, NO_NODES) | nodes

    def opening(self, rack: Rack, despite_claims: bool = False) -> Opening:
        found = holds.opening(self.books, self.request, rack, despite_claims)
        taken = self.taken.get(rack.number)
        return Opening(found.nodes & ~taken, found.spares) if taken else found

    def vacancy(self, rack: Rack) -> tuple[NodeMask, int]:
        """The idle nodes open to the request, and how many of them it may take."""
        nodes, spares = self.opening(rack)
        idle = nodes & ~rack.occupied
        count = idle.bit_count()
        if spares and not self.request.takes_spares:
            if self.books.settings.lend_spares:
                spares -= (nodes & rack.loanable).bit_count()
            count -= max(0, spares)
        return idle, count

    def what_removes(self, rack: Rack, size: int) -> str | None:
        """The first of the filters of `vacancy` that leaves the rack too few nodes for such a slice."""
        (idle, takeable), wanted = self.vacancy(rack), rack.usable & ~self.taken.get(rack.number, NO_NODES)
        left = {
            "cordoned": 0 if rack.cordon else size,
            "too many nodes down or closed": rack.usable.bit_count(),
            "due for maintenance": (rack.usable & ~windows.closing(rack, self.request.until_ms)).bit_count(),
            "too many nodes excluded": wanted.bit_count(),
            "busy": rack.idle,
            "the idle nodes are excluded": (wanted & ~rack.occupied).bit_count(),
            "held for another job": idle.bit_count(),
            "kept as spares": takeable,
        }
        return next((name for name, nodes in left.items() if nodes < size), None)

    def so_far(self) -> dict[Hashable, int]:
        """What its victims have taken from their teams and groups."""
        stopped: dict[Hashable, int] = {}
        for job in self.victims.values():
            victims.count(stopped, job)
        return stopped

    def will_leave(self, stay: Stay) -> bool:
        return stay.job in self.victims or victims.is_leaving(self.books, self.request, stay)

    def finish(self, layout: tuple[Slice, ...] | None, moves: tuple[Move, ...] = ()) -> RoomPlan | Refusal:
        if layout is None:
            return Refusal(work=self.work)
        return RoomPlan(layout, tuple(self.victims), moves, work=self.work)
