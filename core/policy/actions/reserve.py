"""Saves up racks for a job that leads the queue and cannot start, and keeps owners from delaying it."""

from collections.abc import Iterator
from typing import NamedTuple

from keelrack.core.bits import NodeMask, union
from keelrack.core.books.jobs import Job
from keelrack.core.books.racks import NEVER_MS, PINNED, Stay
from keelrack.core.books.state import Books, Draft
from keelrack.core.books.tenancy import locate
from keelrack.core.policy import orders, wake
from keelrack.core.policy.plan import Request
from keelrack.core.policy.rules import teams
from keelrack.core.policy.rules.holds import Saving, goes_by_limits
from keelrack.core.policy.rules.order import Turn
from keelrack.core.policy.search import timeline
from keelrack.events.schema import Event, Hold, JobUpdated, Slice


class _Merit(NamedTuple):
    """Of a reservation. The fields are the rules, in order, and lower is better."""

    due_ms: int
    unsure: bool  # time limits do not vouch for it
    pinned_nodes: int  # with no start in sight, it should wait for as few as it can


def keep_up(draft: Draft, turn: Turn, requests: list[Request]) -> Saving | None:
    """Make or renew the job's reservation. None if the usable nodes would not hold it even when empty.

    A reservation moves only to racks that are ready sooner. One that time limits vouch for moves only to
    another such, so its start never gets later unless something spoils it.
    """
    job = draft.jobs[turn.ticket.name]
    best = _present(draft, turn, job, requests)
    by_limits = goes_by_limits(draft, turn) or (best is not None and best[0].start_by_ms is not None)
    if best is None or wake.reservation(draft, requests, *best, by_limits):
        draft.work += timeline.WORK
        if (found := timeline.soonest(draft, requests, turn.ticket.length_ms, by_limits)) is not None:
            other = _reservation(draft, job, requests, *found), found[0]
            if best is None or _merit(draft, *other) < _merit(draft, *best):
                best = other
    orders.hold(draft, job.name, best and best[0])
    if best is None:
        return None
    sure_ms = NEVER_MS if best[0].start_by_ms is None else best[0].start_by_ms
    return Saving(turn, sure_ms, best[1], within_quota=requests[0].within_quota)


def _present(books: Draft, turn: Turn, job: Job, requests: list[Request]) -> tuple[Hold, int] | None:
    """Its reservation and when that is due, unless its nodes were taken away or may stay busy too long."""
    request = next((each for each in requests if not job.hold_racks & ~each.racks), None)
    if (hold := job.hold) is None or request is None:
        return None
    for held, part in zip(job.hold_parts, hold.slices, strict=True):
        rack = books.racks[held.rack]
        ahead = union([each.nodes for each in rack.holds if each.job in request.behind and not each.claim])
        if (held.nodes & rack.usable & ~ahead).bit_count() < len(part.nodes):
            return None
    places = [(held.rack, held.nodes) for held in job.hold_parts]
    if (due_ms := hold.start_by_ms) is None:
        due_ms = NEVER_MS if goes_by_limits(books, turn) else timeline.free_ms(books, request, places, False)
    elif wake.reserved_nodes(books, job):
        free_ms = timeline.free_ms(books, request, places, True)
        if free_ms > max(due_ms, books.review.at_ms):
            return None
    closes = timeline.closes_too_soon(books, request, turn.ticket.length_ms, due_ms, hold.slices)
    return None if closes else (hold, due_ms)


def _reservation(
    books: Books, job: Job, requests: list[Request], due_ms: int, slices: tuple[Slice, ...]
) -> Hold:
    request = next(each for each in requests if each.racks & books.racks_of(slices))
    sure_ms = max(due_ms, timeline.free_ms(books, request, _places(books, slices), True))
    start_by_ms = None if sure_ms == NEVER_MS else sure_ms
    return Hold(job=job.name, kind="reservation", slices=slices, start_by_ms=start_by_ms)


def _places(books: Books, slices: tuple[Slice, ...]) -> list[tuple[int, NodeMask]]:
    return [place for part in slices for place in locate(books, part)]


def _merit(books: Books, hold: Hold, due_ms: int) -> _Merit:
    places = _places(books, hold.slices) if due_ms == NEVER_MS else []
    pinned = sum((nodes & books.racks[number].pinned).bit_count() for number, nodes in places)
    return _Merit(due_ms, hold.start_by_ms is None, pinned)


def objection(books: Books, event: Event) -> str | None:
    """Why an owner may not change a job so: others are counting on the terms on which it started."""
    if not isinstance(event, JobUpdated) or event.user is None:
        return None
    job = books.jobs[event.job]
    return _of_priority(books, job, event.priority) or _of_limit(books, job, event.time_limit_s)


def _of_priority(books: Books, job: Job, priority: int | None) -> str | None:
    if priority is None or priority <= job.spec.priority or not (job.layout and job.spec.preemptible):
        return None
    for stay, nodes, holder in _reservations_beside(books, job):
        if nodes & stay.nodes and job.spec.priority <= holder.spec.priority <= priority:
            return f"that priority for {job.name!r} would delay the reservation of {holder.name!r}"
    return None


def _reservations_beside(books: Books, job: Job) -> Iterator[tuple[Stay, NodeMask, Job]]:
    """Each of the job's stays, with the nodes that are reserved on its rack, and for whom."""
    for stay in job.stays:
        parts = books.racks[stay.rack].holds
        yield from ((stay, part.nodes, books.jobs[part.job]) for part in parts if not part.claim)


def _of_limit(books: Books, job: Job, limit_s: int | None) -> str | None:
    if limit_s is None:
        return None
    if job.wait.went_first and job.spec.time_limit_s is not None and limit_s > job.spec.time_limit_s:
        return f"longer jobs were stopped for {job.name!r}, so its short limit cannot be raised"
    until_ms = job.placement.placed_ms + 1000 * limit_s
    if not job.layout or until_ms <= job.limit_ms:
        return None
    waiting: list[tuple[str, int]] = []
    for stay, nodes, holder in _reservations_beside(books, job):
        in_the_way = nodes & stay.nodes or (stay.spares and not holder.spec.preemptible)
        yields = stay.kind != PINNED and stay.priority < holder.spec.priority and not books.teams
        if holder.hold and in_the_way and not yields:
            waiting.append((holder.name, holder.hold.start_by_ms or NEVER_MS))
    if (team := teams.allowance(books, job.spec.team)) is not None:
        savings = filter(None, map(team.saving, teams.LIMITS[job.spec.preemptible :]))
        waiting += [(each.turn.ticket.name, each.sure_ms) for each in savings if job.limit_ms <= each.sure_ms]
    for name, by_ms in waiting:
        if by_ms == NEVER_MS or until_ms > by_ms:
            return f"a longer limit for {job.name!r} would delay {name!r}, for which room is being saved up"
    return None
