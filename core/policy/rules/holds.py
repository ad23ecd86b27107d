"""Who may use what is kept for another job: the nodes of a hold, or a part of its team's quota.

Without saving up, small jobs would take each GPU as it came free, and a large one would never get enough.
What is being saved need not lie idle, though: a later job may have it if it will be gone in time.
"""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

from keelrack.core.bits import NO_NODES, NodeMask, union
from keelrack.core.books.jobs import Job
from keelrack.core.books.racks import NEVER_MS, HoldPart, Rack
from keelrack.core.books.state import Books
from keelrack.core.books.tickets import ticket_of
from keelrack.core.policy.plan import Request
from keelrack.core.policy.rules import windows
from keelrack.core.policy.rules.order import HOUR_MS, Turn, order_of

# Estimates can be wrong, so they get a job through only until the one that it passes has waited this long.
TRUST_DESPITE_LIMIT_MS = 24 * HOUR_MS
TRUST_MS = 7 * 24 * HOUR_MS
_MARGIN = 2  # a job that cannot be stopped must be expected to end in half the time that there is


class Saving(Struct, frozen=True, gc=False):
    """What is kept for the job whose `turn` it is, and when that job is to start."""

    turn: Turn
    sure_ms: int  # by time limits; NEVER_MS if they do not tell
    due_ms: int  # by estimates too
    spare_gpus: int = 0  # of a team's limit: what the job will not need
    within_quota: bool = False


class Precedence(NamedTuple):
    """Whose reservations come before a job, and which of those do not let it through."""

    behind: frozenset[str] = frozenset()
    kept_off: frozenset[str] = frozenset()


FIRST = Precedence()


class Opening(NamedTuple):
    """A rack's nodes that a request may have if they are free, and how many of them others want as spares."""

    nodes: NodeMask
    spares: int


def opening(books: Books, request: Request, rack: Rack, despite_claims: bool = False) -> Opening:
    nodes, spares = rack.usable, rack.spares
    if rack.closing:
        nodes &= ~windows.closing(rack, request.until_ms)
    others = claimed = NO_NODES
    for held in rack.holds:
        if held.job == request.name:
            claimed |= held.nodes if held.claim else NO_NODES
        elif not (despite_claims and held.claim) and _binds(books, request, held):
            others |= held.nodes
            spares += held.spares
    return Opening(nodes & (claimed | ~others), spares)


def own(request: Request, rack: Rack) -> NodeMask:
    """The nodes here that are held for the job."""
    return union([held.nodes for held in rack.holds if held.job == request.name])


def _binds(books: Books, request: Request, held: HoldPart) -> bool:
    if not held.claim:
        return held.job in request.kept_off and not request.overrides_holds
    holder = books.jobs[held.job]
    if holder.layout or holder.hold is None:
        return True
    if request.overrides_holds and not holder.interrupted:
        return False
    # What a team takes back within its quota goes to no job that could be stopped for a borrower again.
    guaranteed = books.has_quota(holder.spec.team) and bool(holder.hold.disturbs)
    stays = request.within_quota and not request.demand.preemptible
    return holder.spec.priority >= request.demand.priority or (guaranteed and not stays)


def lets_through(books: Books, saving: Saving, turn: Turn) -> bool:
    """Whether a job that comes later may have what is being saved."""
    ticket, first = turn.ticket, saving.turn.ticket
    if first.line.demand.interrupted:
        return False  # jobs mostly end well before their limits, so any that is let in costs it time
    if books.now_ms + ticket.length_ms <= saving.sure_ms < NEVER_MS:
        return True
    if ticket.urgency != first.urgency or books.settings.order == "fifo":
        return False
    if not saving.turn.ripe:
        return True
    waited_ms = books.review.at_ms - first.since_ms
    if waited_ms >= (TRUST_MS if ticket.limit_s is None else TRUST_DESPITE_LIMIT_MS):
        return False
    margin = 1 if ticket.line.size.preemptible and books.settings.short_jobs_first else _MARGIN
    return books.now_ms + min(margin * turn.estimate_ms, ticket.length_ms) <= saving.due_ms < NEVER_MS


def goes_by_limits(books: Books, turn: Turn) -> bool:
    """Whether estimates have no say in what is saved up for this job."""
    return books.settings.order == "fifo" or books.review.at_ms - turn.ticket.since_ms >= TRUST_MS


def place_in_queue(books: Books, leaders: Sequence[Saving], turn: Turn, within_quota: bool) -> Precedence:
    """`leaders` are those that came before the job in this pass."""
    behind, kept_off = [], []
    for saving in leaders:
        first = saving.turn.ticket
        if not within_quota or first.line.demand.team in books.teams:
            behind.append(first.name)
            if not (lets_through(books, saving, turn) or _gives_way(books, saving, turn, within_quota)):
                kept_off.append(first.name)
    return Precedence(frozenset(behind), frozenset(kept_off))


def _gives_way(books: Books, saving: Saving, turn: Turn, within_quota: bool) -> bool:
    """Whether the leader could stop the job when its time comes."""
    demand, first = turn.ticket.line.demand, saving.turn.ticket.line.demand
    if not demand.preemptible:
        return False
    if books.teams and demand.team != first.team:
        if saving.within_quota and not within_quota:
            return True
        if within_quota and (first.preemptible or not saving.within_quota):
            return False
    came_later = turn.number > saving.turn.number and demand.priority == first.priority
    return demand.priority < first.priority or (came_later and not first.preemptible)


def place_by_priority(books: Books, job: Job) -> Precedence:
    """For a job that is not taking its turn in the queue, such as one that needs a repair."""
    behind, kept_off = [], []
    for holder in books.jobs_in(each for each in books.reservers if each < job.seniority):
        assert holder.hold is not None
        behind.append(holder.name)
        in_time = windows.gone_by_ms(job, books.now_ms) <= (holder.hold.start_by_ms or 0)
        equal = job.spec.priority == holder.spec.priority
        yields = job.spec.preemptible and not (equal and holder.spec.preemptible)
        if not (in_time or yields or (equal and not order_of(books)[ticket_of(holder)].ripe)):
            kept_off.append(holder.name)
    return Precedence(frozenset(behind), frozenset(kept_off))


def strictly_kept(books: Books, request: Request, rack: Rack) -> NodeMask:
    """The nodes here that a strict reservation keeps from the request, wherever it stands in a pass."""
    kept, demand = NO_NODES, request.demand
    for held in () if books.teams and demand.preemptible else rack.holds:
        if not held.claim and held.job in request.kept_off:
            holder = books.jobs[held.job].spec
            strict = holder.priority > demand.priority or books.settings.order == "fifo"
            guaranteed = holder.team in books.teams and not holder.preemptible
            if strict and (guaranteed or not request.within_quota):
                kept |= held.nodes
    return kept


def jumped(job: Job, holder: Job, borrows: bool) -> bool:
    """Whether a preemptible job started while the holder waited, on the terms of `_gives_way`."""
    outranked = job.spec.priority < holder.spec.priority or not holder.spec.preemptible
    later = job.seniority > holder.seniority and outranked
    return (later or borrows) and job.placement.placed_generation > holder.wait.queued_generation
