"""Saves up the racks that will be ready soonest for a job that cannot start yet."""

import heapq
from collections import Counter
from itertools import islice

from keelrack.core.bits import at_least, descending, mask_of, members, select
from keelrack.core.books.jobs import Job
from keelrack.core.books.racks import FIRM, LEAVING, Rack, spares_wanted
from keelrack.core.books.state import Books, Draft
from keelrack.core.policy.demand import Sizes, domains, pool_of, sizes_of
from keelrack.core.policy.seeker import Seeker
from keelrack.events.schema import Hold, Slice

_NEVER = 2**62
_CHOICES = 40  # racks compared beyond the number of slices
_SOONEST_JOBS = 16  # whose racks are compared too, however full
_MOST_DOMAINS = 16
_REPLAN_MS = 60_000
_HORIZON = 4  # in units of `hold_s`: a start further off than this is as good as unknown
_REST = 4  # the pause after each `hold_s` is this many times shorter

# For one slice: when its nodes are free, how many of them are busy now, and the spares it would lack.
_Readiness = tuple[int, int, int]


def plan(seeker: Seeker) -> Hold | None:
    """The reservation that lets the job start soonest, or None if the usable nodes would not hold it."""
    books, spec = seeker.books, seeker.job.spec
    seeker.backfills = False
    sizes = sizes_of(books, spec, seeker.pool)
    plans = []
    for racks in domains(books, spec.same, seeker.pool)[:_MOST_DOMAINS]:
        if (found := _plan_within(seeker, sizes, racks)) is not None:
            plans.append(found)
    if not plans:
        return None
    (start_ms, *_), slices = min(plans, key=lambda each: each[0])
    start_by_ms = None if start_ms == _NEVER else start_ms
    return Hold(job=seeker.job.name, kind="reservation", slices=slices, start_by_ms=start_by_ms)


def spoilt(draft: Draft, job: Job) -> bool:
    """Whether this step took away some of the job's reserved nodes, or gave them to work that may stay."""
    assert job.hold is not None
    due_ms = job.hold.start_by_ms or _NEVER
    for held in job.held:
        if not draft.touched_racks >> held.rack & 1:
            continue
        rack = draft.racks[held.rack]
        if held.nodes & ~rack.usable or any(each.claim and each.nodes & held.nodes for each in rack.holds):
            return True
        for stay in rack.stays:
            if stay.kind == FIRM and stay.nodes & held.nodes and stay.job in draft.touched_jobs:
                if (draft.jobs[stay.job].limit_ms() or _NEVER) > due_ms:
                    return True
    return False


def improvable(draft: Draft, job: Job) -> bool:
    """Whether other racks are worth a look: once a minute, or when one has gained room for a slice."""
    if draft.now_ms // _REPLAN_MS != draft.previous.now_ms // _REPLAN_MS or not draft.touched_racks:
        return True
    size = sizes_of(draft, job.spec, pool_of(draft, job.spec))[0][0]
    gained = at_least(draft.by_room, size) & ~at_least(draft.previous.by_room, size)
    return bool(gained or len(draft.nodes) != len(draft.previous.nodes))


def rest(books: Books, job: Job, hold: Hold) -> tuple[bool, int | None]:
    """Whether the reservation should rest now, and when that changes.

    One with no start in sight could idle racks for ever, so it lets others through now and then.
    """
    hold_ms = 1000 * books.settings.hold_s
    if hold.start_by_ms is not None and hold.start_by_ms <= books.now_ms + _HORIZON * hold_ms:
        return False, None
    if not hold_ms:
        return True, None
    cycle_ms = hold_ms + hold_ms // _REST
    began_ms = books.now_ms - (books.now_ms - job.queued_ms) % cycle_ms
    resting = books.now_ms >= began_ms + hold_ms
    return resting, began_ms + (cycle_ms if resting else hold_ms)


def _plan_within(seeker: Seeker, sizes: Sizes, racks: int) -> tuple[_Readiness, tuple[Slice, ...]] | None:
    books, spec = seeker.books, seeker.job.spec
    times = {n: _free_times(seeker, books.racks[n]) for n in _candidates(seeker, sizes, racks)}
    counts: Counter[int] = Counter()
    start_ms = busy = 0

    def readiness(number: int, size: int) -> tuple[_Readiness, int] | None:
        rack, (nodes, spares) = books.racks[number], times[number]
        total = counts[number] + size
        if total + spares > len(nodes) or (spec.spread and counts[number]):
            return None
        lacking = max(0, total + spares + spares_wanted(spec.spares, size, rack, books.settings) - len(nodes))
        occupied = sum([at_ms > books.now_ms for at_ms, _ in nodes[counts[number] : total]])
        return (nodes[total - 1][0], occupied, lacking), number

    for size, count in sizes:
        offers = sorted(filter(None, (readiness(number, size) for number in times)))
        for _ in range(count):
            if not offers:
                return None
            (at_ms, occupied, _), number = heapq.heappop(offers)
            start_ms, busy = max(start_ms, at_ms), busy + occupied
            counts[number] += size
            if (offer := readiness(number, size)) is not None:
                heapq.heappush(offers, offer)
    slices = [_saved(seeker, books.racks[n], times[n][0], counts[n], start_ms) for n in sorted(counts)]
    return (start_ms, busy, 0), tuple(slices)


def _candidates(seeker: Seeker, sizes: Sizes, racks: int) -> list[int]:
    """Its present racks, those of the jobs that end first, and the emptiest."""
    books = seeker.books
    racks &= at_least(books.by_size, sizes[-1][0])
    ending = (stay.rack for _, name in islice(books.timers, _SOONEST_JOBS) for stay in books.jobs[name].stays)
    likely = racks & (mask_of(ending) | seeker.job.held_racks())
    others = (n for n in descending(books.by_room, racks & ~likely) if books.racks[n].usable)
    return [*members(likely), *islice(others, _CHOICES + sum(count for _, count in sizes))]


def _free_times(seeker: Seeker, rack: Rack) -> tuple[list[tuple[int, int]], int]:
    """The rack's open nodes, each with when it is sure to be free, soonest first; and claims' spares.

    A slice's spares come free with it, so they count as busy until then.
    """
    books = seeker.books
    nodes, spares = seeker.open_nodes(rack)
    free_ms = dict.fromkeys(members(nodes), 0)
    spares_until: list[int] = []
    for stay in rack.stays:
        if stay.kind == LEAVING or not stay.nodes & nodes:
            continue
        end_ms = books.jobs[stay.job].limit_ms() or _NEVER
        if (stoppable_ms := seeker.stoppable_ms(rack, stay, Counter())) is not None:
            end_ms = min(end_ms, stoppable_ms)
        end_ms = end_ms if end_ms > books.now_ms else 0
        for position in members(stay.nodes & nodes):
            free_ms[position] = max(free_ms[position], end_ms)
        spares_until += [end_ms] * min(stay.spares, len(rack.nodes))
    times = sorted([(at_ms, position) for position, at_ms in free_ms.items()])
    if not seeker.borrows:
        for at, until_ms in enumerate(sorted(spares_until, reverse=True)[: len(times)]):
            times[at] = max(times[at][0], until_ms), times[at][1]
        times.sort()
    return times, 0 if seeker.borrows else spares - rack.spares


def _saved(seeker: Seeker, rack: Rack, times: list[tuple[int, int]], count: int, start_ms: int) -> Slice:
    """With a known start, busy nodes that are free by then are saved first, leaving idle ones to others."""
    count += spares_wanted(seeker.job.spec.spares, count, rack, seeker.books.settings)
    ready = [position for at_ms, position in times if at_ms <= start_ms]
    chosen = ready[:count] if start_ms == _NEVER else ready[-count:]
    return Slice(rack.name, select(rack.nodes, mask_of(chosen)))
