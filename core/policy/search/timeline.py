"""When each rack's nodes come free, and so which racks are ready soonest.

A plan goes `by_limits`, under which a job with no time limit never ends, or else by estimates too.
"""

import heapq
from itertools import islice
from typing import NamedTuple

from msgspec.structs import replace

from keelrack.core.bits import (
    NO_NODES,
    NodeMask,
    RackMask,
    at_least,
    descending,
    lowest,
    members,
    select,
    union,
)
from keelrack.core.books.estimates import stays_until_ms
from keelrack.core.books.racks import LEAVING, NEVER_MS, PINNED, Rack, Stay, spares_wanted
from keelrack.core.books.state import Books
from keelrack.core.policy.plan import Request
from keelrack.core.policy.rules import victims, windows
from keelrack.core.policy.rules.demand import domains
from keelrack.core.policy.search.sketch import Sketch
from keelrack.events.schema import Slice

_CHOICES = 24  # racks compared beyond the number of slices
_SOONEST_JOBS = 16  # whose racks are compared too, however full
_MOST_DOMAINS = 16
WORK = 15  # about what one plan takes, in the units of `budget`


class _Readiness(NamedTuple):
    """Of a rack for one slice. The fields are the rules, in order, and lower is better."""

    free_ms: int
    busy_nodes: int
    missing_spares: int = 0


_Found = tuple[_Readiness, tuple[Slice, ...]]


def soonest(
    books: Books, requests: list[Request], length_ms: int, by_limits: bool
) -> tuple[int, tuple[Slice, ...]] | None:
    """When and where a job of that length could start first; None if the usable nodes would not hold it."""
    plans = []
    for request in (each.for_good for each in requests):
        for racks in domains(books, request.demand.same, request.racks)[:_MOST_DOMAINS]:
            found = _plan_within(books, request, racks, by_limits)
            if found and closes_too_soon(books, request, length_ms, found[0].free_ms, found[1]):
                found = _plan_within(books, replace(request, until_ms=NEVER_MS), racks, by_limits)
            plans += [found] if found else []
    best = min(plans, key=lambda each: each[0], default=None)
    return best and (best[0].free_ms, best[1])


def closes_too_soon(
    books: Books, request: Request, length_ms: int, start_ms: int, slices: tuple[Slice, ...]
) -> bool:
    """From that start, the job may no longer end before some of the nodes close."""
    if not books.windows:
        return False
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
    sketch, size = Sketch(books, request.for_good), request.sizes[-1][0]
    if _at_best(sketch, rack, size, by_limits).free_ms > by_ms:
        return False
    found = _Outlook(sketch, rack, by_limits).readiness(0, size)
    return found is not None and found.free_ms <= by_ms


def _plan_within(books: Books, request: Request, racks: RackMask, by_limits: bool) -> _Found | None:
    sketch, candidates = Sketch(books, request), _candidates(books, request, racks)
    outlooks: dict[int, _Outlook] = {}
    counts: dict[int, int] = {}
    start_ms = busy = 0
    for size, count in request.sizes:
        # A rack enters with a cheap bound, and gets its true readiness only if that comes to the top.
        offers = sorted([(_at_best(sketch, r, size, by_limits), r.number, False) for r in candidates])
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
            readiness = None if request.demand.spread and given else outlooks[number].readiness(given, size)
            if readiness is not None:
                heapq.heappush(offers, (readiness, number, True))
    return _Readiness(start_ms, busy), tuple(outlooks[n].saved(counts[n], start_ms) for n in sorted(counts))


def _at_best(sketch: Sketch, rack: Rack, size: int, by_limits: bool) -> _Readiness:
    """As if only jobs that are sure to stay counted, and no spares."""
    books, free, at_ms = sketch.books, rack.usable, 0
    staying = [
        (s.until_ms if by_limits or s.until_ms != NEVER_MS else stays_until_ms(books, s), s.nodes)
        for s in rack.stays
        if s.kind == PINNED or (s.kind != LEAVING and s.priority >= sketch.safe_from)
    ]
    for until_ms, nodes in sorted(staying, reverse=True):
        if until_ms <= books.review.at_ms:
            break
        free &= ~nodes
        if not at_ms and free.bit_count() < size:
            at_ms = until_ms
    return _Readiness(at_ms, max(0, size - free.bit_count()))


def _candidates(books: Books, request: Request, racks: RackMask) -> list[Rack]:
    """Its present racks, those of the jobs that end first, and the emptiest."""
    racks &= at_least(books.by_size, request.sizes[-1][0])
    ending = union([job.racks for job in books.jobs_in(islice(books.timers, _SOONEST_JOBS))])
    likely = racks & (ending | request.hold_racks)
    others = (rack for n in descending(books.by_room, racks & ~likely) if (rack := books.racks[n]).usable)
    most = _CHOICES + sum(count for _, count in request.sizes)
    return [*map(books.racks.__getitem__, members(likely)), *islice(others, most)]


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
                lacking = max(0, total + self._spares_for(size) - self.nodes.bit_count())
                return _Readiness(at_ms, busy, lacking)
        return None

    def saved(self, count: int, start_ms: int) -> Slice:
        """With a known start, busy nodes that are free by then come first, leaving idle ones to others."""
        count += self._spares_for(count)
        now = self.steps[-1][1]
        later = next(free for at_ms, free, _ in self.steps if at_ms <= start_ms) & ~now
        first, second = (now, later) if start_ms == NEVER_MS else (later, now)
        nodes = lowest(first, count)
        nodes |= lowest(second, count - nodes.bit_count())
        return Slice(self.rack.name, select(self.rack.nodes, nodes))
