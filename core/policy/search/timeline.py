"""When each rack's nodes come free, and so which racks are ready soonest.

A plan goes `by_limits`, under which a job with no time limit never ends, or else by estimates too.
"""

import heapq
from itertools import islice

from msgspec.structs import replace

from keelrack.core.bits import (
    NO_NODES,
    NodeMask,
    RackMask,
    at_least,
    descending,
    lowest,
    mask_of,
    members,
    select,
)
from keelrack.core.books.estimates import stays_until_ms
from keelrack.core.books.racks import LEAVING, NEVER_MS, PINNED, Rack, Stay, spares_wanted
from keelrack.core.books.state import Books
from keelrack.core.policy.plan import Request, Sizes
from keelrack.core.policy.rules import victims, windows
from keelrack.core.policy.rules.demand import domains
from keelrack.core.policy.search.sketch import Sketch
from keelrack.events.schema import Slice

_CHOICES = 24  # racks compared beyond the number of slices
_SOONEST_JOBS = 16  # whose racks are compared too, however full
_MOST_DOMAINS = 16
WORK = 15  # about what one plan takes, in the units of `budget`

# For one slice: when its nodes are free, how many of them are busy now, and the spares it would lack.
_Readiness = tuple[int, int, int]
_Found = tuple[_Readiness, tuple[Slice, ...]]


def soonest(
    books: Books, requests: list[Request], length_ms: int, by_limits: bool
) -> tuple[int, tuple[Slice, ...]] | None:
    """When and where a job of that length could start first; None if the usable nodes would not hold it."""
    plans = []
    for request in requests:
        request = replace(request, backfills=frozenset())
        for racks in domains(books, request.demand.same, request.racks)[:_MOST_DOMAINS]:
            found = _plan_within(Sketch(books, request), request.sizes, racks, by_limits)
            if (
                found is not None
                and books.windows
                and closes_too_soon(books, request, length_ms, found[0][0], found[1])
            ):
                found = _plan_within(
                    Sketch(books, replace(request, until_ms=NEVER_MS)), request.sizes, racks, by_limits
                )
            if found is not None:
                plans.append(found)
    best = min(plans, key=lambda each: each[0], default=None)
    return best and (best[0][0], best[1])


def closes_too_soon(
    books: Books, request: Request, length_ms: int, start_ms: int, slices: tuple[Slice, ...]
) -> bool:
    """From that start, the job may no longer end before some of the nodes close."""
    until_ms = request.until_ms if request.demand.preemptible else max(start_ms, books.now_ms) + length_ms
    return any(windows.closes_ms(books, part.nodes) < min(until_ms, NEVER_MS) for part in slices)


def free_ms(books: Books, request: Request, places: list[tuple[int, NodeMask]], by_limits: bool) -> int:
    """When the last job will be off these nodes of these racks."""
    racks = ((books.racks[number], nodes) for number, nodes in places)
    stays = ((rack, stay) for rack, nodes in racks for stay in rack.stays if stay.nodes & nodes)
    return max([_gone_ms(books, request, rack, stay, by_limits) for rack, stay in stays], default=0)


def _gone_ms(books: Books, request: Request, rack: Rack, stay: Stay, by_limits: bool) -> int:
    if stay.kind == LEAVING:
        return NEVER_MS if books.jobs[stay.job].orders.stop_failures else 0
    end_ms = stay.until_ms if by_limits else stays_until_ms(books, stay)
    if stay.kind == PINNED or (from_ms := victims.stoppable_ms(books, request, rack, stay, {})) is None:
        return end_ms
    return min(end_ms, from_ms)


def has_a_slice_by(books: Books, request: Request, rack: Rack, by_ms: int, by_limits: bool) -> bool:
    size = request.sizes[-1][0]
    if _at_best(books, request, rack, size, by_limits)[0] > by_ms:
        return False
    found = _Outlook(Sketch(books, replace(request, backfills=frozenset())), rack, by_limits).readiness(
        0, size
    )
    return found is not None and found[0] <= by_ms


def _plan_within(sketch: Sketch, sizes: Sizes, racks: RackMask, by_limits: bool) -> _Found | None:
    books, demand = sketch.books, sketch.demand
    candidates = [books.racks[number] for number in _candidates(sketch, sizes, racks)]
    outlooks: dict[int, _Outlook] = {}
    counts: dict[int, int] = {}
    start_ms = busy = 0
    for size, count in sizes:
        # A rack enters with a cheap bound, and gets its true readiness only if that comes to the top.
        offers = sorted(
            [
                (_at_best(books, sketch.request, rack, size, by_limits), rack.number, False)
                for rack in candidates
            ]
        )
        while count:
            if not offers:
                return None
            (at_ms, occupied, _), number, exact = heapq.heappop(offers)
            if exact:
                start_ms, busy, count = max(start_ms, at_ms), busy + occupied, count - 1
                counts[number] = counts.get(number, 0) + size
            elif number not in outlooks:
                outlooks[number] = _Outlook(sketch, books.racks[number], by_limits)
            given = counts.get(number, 0)
            if not (demand.spread and given) and (readiness := outlooks[number].readiness(given, size)):
                heapq.heappush(offers, (readiness, number, True))
    return (start_ms, busy, 0), tuple(outlooks[n].saved(counts[n], start_ms) for n in sorted(counts))


def _at_best(books: Books, request: Request, rack: Rack, size: int, by_limits: bool) -> _Readiness:
    """As if only jobs that are sure to stay counted, and no spares."""
    free, at_ms, lowest_safe = rack.usable, 0, victims.lowest_safe_priority(books, request)
    staying = [
        (s.until_ms if by_limits or s.until_ms != NEVER_MS else stays_until_ms(books, s), s.nodes)
        for s in rack.stays
        if s.kind == PINNED or (s.kind != LEAVING and s.priority >= lowest_safe)
    ]
    for until_ms, nodes in sorted(staying, reverse=True):
        if until_ms <= books.review.at_ms:
            break
        free &= ~nodes
        if not at_ms and free.bit_count() < size:
            at_ms = until_ms
    return at_ms, max(0, size - free.bit_count()), 0


def _candidates(sketch: Sketch, sizes: Sizes, racks: RackMask) -> list[int]:
    """Its present racks, those of the jobs that end first, and the emptiest."""
    books = sketch.books
    racks &= at_least(books.by_size, sizes[-1][0])
    ending = (stay.rack for _, name in islice(books.timers, _SOONEST_JOBS) for stay in books.jobs[name].stays)
    likely = racks & (mask_of(RackMask, ending) | sketch.request.held_racks)
    others = (n for n in descending(books.by_room, racks & ~likely) if books.racks[n].usable)
    return [*members(likely), *islice(others, _CHOICES + sum(count for _, count in sizes))]


class _Outlook:
    """When the nodes of one rack will be free for the sketch."""

    def __init__(self, sketch: Sketch, rack: Rack, by_limits: bool) -> None:
        self.sketch, self.rack = sketch, rack
        books, (unclaimed, spares) = sketch.books, sketch.opening(rack)
        self.nodes = sketch.opening(rack, despite_claims=True).nodes if rack.holds else unclaimed
        ends: dict[int, tuple[NodeMask, int]] = {}  # by time: the nodes in use until then, and spares
        if claimed := self.nodes & ~unclaimed:  # how long they stay in use is known once that job has started
            ends[NEVER_MS] = claimed, spares - rack.spares
        for stay in rack.stays:
            if (end_ms := _gone_ms(books, sketch.request, rack, stay, by_limits)) > books.review.at_ms:
                nodes, spares = ends.get(end_ms, (NO_NODES, 0))
                ends[end_ms] = nodes | stay.nodes, spares + stay.spares
        # Latest first: each time, with the nodes that are free from then and the spares still wanted.
        self.steps: list[tuple[int, NodeMask, int]] = []
        free, wanted = self.nodes, 0
        for end_ms in sorted(ends, reverse=True):
            self.steps.append((end_ms, free, wanted))
            free, wanted = free & ~ends[end_ms][0], wanted + ends[end_ms][1]
        self.steps.append((0, free, wanted))

    def _spares_for(self, size: int) -> int:
        return spares_wanted(self.sketch.demand.spares, size, self.rack, self.sketch.books.settings)

    def readiness(self, given: int, size: int) -> _Readiness | None:
        """For one more slice, where the job has `given` nodes of this rack already."""
        total = given + size
        for at_ms, free, wanted in reversed(self.steps):
            if free.bit_count() - (0 if self.sketch.request.takes_spares else wanted) >= total:
                busy = min(size, max(0, total - self.steps[-1][1].bit_count()))
                return at_ms, busy, max(0, total + self._spares_for(size) - self.nodes.bit_count())
        return None

    def saved(self, count: int, start_ms: int) -> Slice:
        """With a known start, busy nodes that are free by then come first, leaving idle ones to others."""
        count += self._spares_for(count)
        now = self.steps[-1][1]
        later = next(free for at_ms, free, _ in self.steps if at_ms <= start_ms) & ~now
        first, second = (now, later) if start_ms == NEVER_MS else (later, now)
        nodes = lowest(first, count)
        return Slice(
            self.rack.name, select(self.rack.nodes, nodes | lowest(second, count - nodes.bit_count()))
        )
