"""On what grounds a request may stop or move a job, and whose nodes are coming free anyway.

Having a ground is not enough: `gate.py` has the last word.
"""

from collections.abc import Hashable, Mapping

from keelrack.core.bits import NO_GPUS, NO_RACKS, GpuMask, NodeMask, RackMask, first, mask_of, members, union
from keelrack.core.books.jobs import Job
from keelrack.core.books.racks import LEAVING, NEVER_MS, NO_SLICE, PREEMPTIBLE, Rack, Stay
from keelrack.core.books.state import Books
from keelrack.core.books.tickets import Size, Ticket
from keelrack.core.policy.plan import Request
from keelrack.core.policy.rules import holds, short_jobs, teams, windows
from keelrack.core.policy.rules.gate import Cause, Stopping, may_disturb


def is_leaving(books: Books, request: Request, stay: Stay) -> bool:
    """Whether those nodes come free for the request with nothing more to do."""
    if stay.kind != LEAVING or not request.counts_leaving:
        return False
    other = books.jobs[stay.job]
    if other.orders.stop_failures or other.trouble.stop_due is not None:
        return False  # a stop that has failed once may take for ever
    if other.name == request.name:
        return True
    comes_back = not other.layout and other.outcome is None and not other.spec.preemptible
    return not (comes_back and other.spec.priority >= request.demand.priority) or request.placed


def count(stopped: dict[Hashable, int], victim: Job) -> None:
    """Victims so far are counted in GPUs by team, and in jobs by group."""
    stopped[victim.spec.team] = stopped.get(victim.spec.team, 0) + victim.gpus
    if victim.spec.group is not None:
        stopped[victim.group] = stopped.get(victim.group, 0) + 1


def stoppable_ms(
    books: Books, request: Request, rack: Rack, stay: Stay, stopped: Mapping[Hashable, int]
) -> int | None:
    """From when the request may stop that job: 0 is now, and None is never."""
    if stay.kind != PREEMPTIBLE or stay.job == request.name or not request.purpose.stops:
        return None
    other, purpose, priority = books.jobs[stay.job], request.purpose, request.demand.priority
    cause: Cause = "priority" if stay.priority < priority or purpose.need == "start" else purpose.need
    at_once = purpose.urgent and other.spec.nodes < request.demand.nodes  # a larger job is being kept down
    if purpose.need == "drain" and other.group and other.group == books.jobs[request.name].group:
        return None  # with that one down, this one might no longer be free to move
    if request.recalls and _is_lent(books, rack, stay):
        at_once = True
    elif other.trouble.failing_ms is not None:  # it is about to end, and a preemption would run it again
        return other.trouble.failing_ms + 1000 * books.settings.failure_grace_s
    else:
        if (right := teams.right_to_stop(books, request, other, rack.gpus, stopped)) == "none":
            return None
        reserved = request.hold_racks and not request.placed and stay.nodes & holds.own(request, rack)
        if reserved and holds.jumped(other, books.jobs[request.name], right == "any priority"):
            at_once = True  # it was let onto this job's nodes on these terms
        elif right == "if outranked" and stay.priority >= priority + purpose.outranks_equals:
            if stay.priority > priority or not short_jobs.may_stop(books, request, other):
                return None
            cause = "short_job"
    so_far = stopped.get(other.group, 0) if other.spec.max_disrupted else 0
    if may_disturb(books, other, cause, so_far, at_once):
        return 0
    return other.young_until_ms if stay.young and may_disturb(books, other, cause, so_far, True) else None


def cause_of(books: Books, job: Job, victim: Job) -> Stopping:
    """The word for a stop that `stoppable_ms` has allowed."""
    priority, team = job.spec.priority, job.spec.team
    if job.layout:
        outranked = victim.spec.priority < priority and victim.spec.max_disrupted and not job.lost
        return "priority" if outranked else windows.why_leaving(books, job)
    if victim.spec.priority < priority:
        return "priority"
    beyond = not job.spec.preemptible if victim.spec.team == team else victim.spec.team in books.borrowers
    if beyond and books.has_quota(team):
        return "quota"
    return "short_job" if short_jobs.enabled(books) and not holds.jumped(victim, job, False) else "priority"


def may_move(books: Books, request: Request, stay: Stay) -> bool:
    if not stay.movable or stay.slice == NO_SLICE or stay.job == request.name:
        return False
    other = books.jobs[stay.job]
    at_once = request.purpose.urgent and other.spec.nodes < request.demand.nodes
    affordable = stay.nodes.bit_count() <= books.settings.defrag_max_nodes
    return affordable and other.settled and may_disturb(books, other, "defrag", at_once=at_once)


def _is_lent(books: Books, rack: Rack, stay: Stay) -> bool:
    return bool(rack.spares and stay.nodes & rack.loanable) and (books.settings.lend_spares or not rack.room)


# The rest are quick tests. They err only towards yes, so a rule that forbids more need not change them.


def racks_to_clear(books: Books, request: Request) -> RackMask:
    """The racks that may have nodes for the request which are neither idle nor in need of a move."""
    leaving = books.vacating_racks if request.counts_leaving else NO_RACKS
    if not request.purpose.stops:
        return leaving
    if request.swaps or request.purpose.urgent:
        return first(RackMask, len(books.racks))
    demand = request.demand
    equals = request.purpose.outranks_equals or request.work_gpu_s is not None
    racks = outranked = _with_victims_below(books, demand.priority + equals)
    if books.teams and books.by_victim_team:
        own = books.by_victim_team.get(demand.team, NO_RACKS)
        borrowing = union([books.by_victim_team.get(team, NO_RACKS) for team in books.borrowers])
        if not request.within_quota:
            racks = outranked & (borrowing | own)
        else:
            racks = borrowing | (outranked & own if demand.preemptible else outranked | own)
    held = [number for number in members(request.hold_racks) if books.racks[number].preemptible]
    return leaving | racks | mask_of(RackMask, held)


def may_stop_own(books: Books, ticket: Ticket) -> bool:
    """Whether the job might stop work of its team that a job of another team could not."""
    size, racks = ticket.line.size, books.by_victim_team.get(ticket.team, NO_RACKS)
    if not (racks and size.preemptible):  # a regular job has first call on the quota
        return bool(racks) and books.borrowed_gpus(ticket.team) + size.nodes * books.largest_node > 0
    return bool(racks & _with_victims_below(books, short_jobs.enabled(books) - ticket.urgency))


def _with_victims_below(books: Books, priority: int) -> RackMask:
    return union([racks for lowest, racks in books.by_lowest_priority.items() if lowest < priority])


def lowest_safe_priority(books: Books, request: Request) -> int:
    """The request can never stop a job of this priority or a higher one."""
    if books.teams or request.swaps:
        return NEVER_MS
    equals = bool(request.hold_racks) or request.work_gpu_s is not None or request.placed
    return request.demand.priority + equals


def at_most(books: Books, rack: Rack, size: Size, priority: int, team: str | None, kept: NodeMask) -> int:
    """The nodes, or the GPUs of one node, that the rack could give to a start, but for those that are `kept`.

    The job has that `team`, or else one that has no work on the rack.
    """
    stuck, spares, freed = rack.fixed, rack.spares, dict[NodeMask, GpuMask]()
    equals = short_jobs.enabled(books)
    for stay in rack.stays if rack.victim_teams else ():
        if stay.kind == PREEMPTIBLE and not stay.young:
            borrowed, own, regular = stay.team in books.borrowers, stay.team == team, not size.preemptible
            outranked = stay.priority < priority + equals and (borrowed or own or regular)
            if outranked or (borrowed and books.teams) or (own and regular):
                spares -= stay.spares
                if stay.gpus:
                    freed[stay.nodes] = freed.get(stay.nodes, NO_GPUS) | stay.gpus
            else:
                stuck |= stay.nodes
    nodes = (rack.usable & ~stuck & ~kept).bit_count()
    if not size.preemptible:
        nodes -= max(0, spares - (stuck & rack.loanable).bit_count())
    if size.gpus is None:
        return nodes
    if nodes > 0 or rack.vacating:
        return rack.gpus
    shared = (used & ~freed.get(node, NO_GPUS) for node, used in rack.shared if node & rack.usable & ~kept)
    return max([rack.unused(used).bit_count() for used in shared], default=0)
