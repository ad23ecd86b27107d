"""Who may use nodes that are held for another job."""

from collections.abc import Sequence
from typing import NamedTuple

from keelrack.core.bits import NO_NODES, NodeMask, union
from keelrack.core.books.jobs import Job
from keelrack.core.books.racks import Held, Rack
from keelrack.core.books.state import Books
from keelrack.core.books.tickets import ticket_of
from keelrack.core.policy.plan import Request
from keelrack.core.policy.rules import windows
from keelrack.core.policy.rules.order import Turn, order_of
from keelrack.core.policy.rules.saving import Saving, lets_through

Place = tuple[frozenset[str], frozenset[str]]
"""A job's place among reservations: whose come before it, and which of those let it through."""

FIRST: Place = frozenset(), frozenset()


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


def _binds(books: Books, request: Request, held: Held) -> bool:
    if not held.claim:
        return (
            held.job in request.behind and held.job not in request.backfills and not request.overrides_holds
        )
    holder = books.jobs[held.job]
    if holder.layout or holder.hold is None:
        return True
    if request.overrides_holds and not holder.interrupted:
        return False
    # What a team takes back within its quota goes to no job that could be stopped for a borrower again.
    team = books.teams.get(holder.spec.team)
    guaranteed = team is not None and team.quota_gpus is not None and bool(holder.hold.disturbs)
    stays = request.within_quota and not request.demand.preemptible
    return holder.spec.priority >= request.demand.priority or (guaranteed and not stays)


def place_in_queue(books: Books, leaders: Sequence[Saving], turn: Turn, within_quota: bool) -> Place:
    """`leaders` are those that came before the job in this pass."""
    behind, backfills = [], []
    for saving in leaders:
        first = saving.turn.ticket
        if not within_quota or first.line.demand.team in books.teams:
            behind.append(first.name)
            if lets_through(books, saving, turn) or _gives_way(books, saving, turn, within_quota):
                backfills.append(first.name)
    return frozenset(behind), frozenset(backfills)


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


def place_by_priority(books: Books, job: Job) -> Place:
    """For a job that is not taking its turn in the queue, such as one that needs a repair."""
    behind, backfills = [], []
    for holder in (books.jobs[rank[2]] for rank in books.reservers if rank < job.rank):
        assert holder.hold is not None
        behind.append(holder.name)
        in_time = windows.gone_by_ms(job, books.now_ms) <= (holder.hold.start_by_ms or 0)
        equal = job.spec.priority == holder.spec.priority
        yields = job.spec.preemptible and not (equal and holder.spec.preemptible)
        if in_time or yields or (equal and not order_of(books)[ticket_of(holder)].ripe):
            backfills.append(holder.name)
    return frozenset(behind), frozenset(backfills)


def strictly_kept(books: Books, request: Request, rack: Rack) -> NodeMask:
    """The nodes here that a strict reservation keeps from the request, wherever it stands in a pass."""
    kept, demand = NO_NODES, request.demand
    for held in rack.holds:
        if not held.claim and held.job in request.behind and held.job not in request.backfills:
            holder = books.jobs[held.job].spec
            strict = holder.priority > demand.priority or books.settings.order == "fifo"
            guaranteed = holder.team in books.teams and not holder.preemptible
            if (
                strict
                and (guaranteed or not request.within_quota)
                and not (books.teams and demand.preemptible)
            ):
                kept |= held.nodes
    return kept


def jumped(job: Job, holder: Job, borrows: bool) -> bool:
    """Whether a preemptible job started while the holder waited, on the terms of `_gives_way`."""
    later = job.rank > holder.rank and (
        job.spec.priority < holder.spec.priority or not holder.spec.preemptible
    )
    return (later or borrows) and job.stint.placed_generation > holder.wait.queued_generation
