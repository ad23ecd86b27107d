"""The one place where a plan becomes decisions.

A plan whose nodes are free is carried out at once. Any other becomes a claim: its nodes are held, the jobs in
the way are stopped or moved, and later steps carry it on until the nodes are free.
"""

from msgspec.structs import replace

from keelrack.core.bits import GpuMask, mask_of
from keelrack.core.books.jobs import Job
from keelrack.core.books.racks import LEAVING, Stay, kind_of
from keelrack.core.books.safety import misfit
from keelrack.core.books.state import Books, Draft
from keelrack.core.books.tenancy import gpus_in, locate
from keelrack.core.policy import budget, orders
from keelrack.core.policy.plan import RoomPlan
from keelrack.core.policy.rules import gate, teams
from keelrack.core.policy.rules.victims import cause_of
from keelrack.events.schema import Hold, Move, Slice


def start(draft: Draft, job: Job, plan: RoomPlan, reason: str) -> None:
    """For a waiting job."""
    if not is_ready(draft, plan):
        claim(draft, job, plan)
    elif keep_under_cap(draft, job.spec.team, gpus_in(draft, plan.slices) if draft.teams else 0, job.name):
        if draft.claimants:
            _take_over(draft, job, plan.slices)
        orders.place(draft, job, plan.slices, reason)


def claim(draft: Draft, job: Job, plan: RoomPlan, disturbed: tuple[str, ...] = ()) -> None:
    """`disturbed` names the jobs of an earlier claim that this one takes over."""
    disturbed += _take_over(draft, job, plan.slices)
    hold = Hold(
        job=job.name,
        kind="claim",
        slices=plan.slices,
        moves=plan.moves,
        disturbs=tuple(dict.fromkeys((*disturbed, *plan.disturbs))),
        not_before_ms=plan.not_before_ms,
    )
    if hold != job.hold:
        orders.hold(draft, job.name, hold)
        pursue(draft, draft.jobs[job.name])


def _take_over(draft: Draft, job: Job, slices: tuple[Slice, ...]) -> tuple[str, ...]:
    """Waiting jobs that had claimed these nodes go back to the queue. Returns whom they had disturbed."""
    places = [locate(draft, part)[0] for part in slices]
    held = (each for rack, nodes in places for each in draft.racks[rack].holds if each.nodes & nodes)
    disturbed: tuple[str, ...] = ()
    for loser in map(draft.jobs.__getitem__, dict.fromkeys([each.job for each in held if each.claim])):
        if loser.name != job.name and loser.hold and not loser.layout:
            disturbed += tuple(
                name for name in loser.hold.disturbs if name not in draft.jobs or not draft.jobs[name].layout
            )
            orders.hold(draft, loser.name, None)
    return disturbed


def keep_under_cap(draft: Draft, team: str, more_gpus: int = 0, for_job: str | None = None) -> bool:
    """Stop the team's own preemptible jobs as far as its cap requires. False if the step ran out first."""
    for victim in teams.over_cap(draft, team, more_gpus):
        if not budget.may_decide(draft):
            return False
        detail = "stopped to keep its team under its cap"
        orders.stop(draft, victim, "preempted", detail, for_job=for_job, cause="cap")
    return True


def pursue(draft: Draft, job: Job) -> None:
    """Order whatever of the job's claim can be ordered now, or give it up if it can no longer come true."""
    hold = job.hold
    assert hold is not None
    in_the_way = {(stay.job, stay.slice) for part in hold.slices for stay in tenants(draft, part)}
    hold = replace(hold, moves=tuple(move for move in hold.moves if (move.job, move.index) in in_the_way))
    if (victims := yet_to_stop(draft, hold)) is None:
        orders.hold(draft, job.name, None)
    elif hold.not_before_ms is not None and draft.now_ms < hold.not_before_ms:
        orders.recheck(draft, hold.not_before_ms)
        orders.hold(draft, job.name, hold)
    else:
        purpose = f"to repair {job.name}" if job.layout else f"to make room for {job.name}"
        for victim in map(draft.jobs.__getitem__, victims):
            cause = cause_of(draft, job, victim)
            if budget.may_decide(draft) and gate.may_disturb(draft, victim, cause, at_once=True):
                orders.stop(draft, victim, "preempted", f"stopped {purpose}", for_job=job.name, cause=cause)
        moves = tuple(move for move in hold.moves if move.job not in victims)
        orders.hold(draft, job.name, replace(hold, moves=move(draft, moves, job.name)))


def move(draft: Draft, moves: tuple[Move, ...], for_job: str | None) -> tuple[Move, ...]:
    """Order the moves whose destinations are free, as far as `defrag_max_nodes` goes; return the others."""
    by_job: dict[str, dict[int, Slice]] = {}
    for each in moves:
        by_job.setdefault(each.job, {})[each.index] = each.to
    for name, changes in list(by_job.items()):
        nodes = sum(len(part.nodes) for part in changes.values())
        affordable = draft.moving_nodes + nodes <= draft.settings.defrag_max_nodes
        ready = affordable and all(vacant(draft, part) for part in changes.values())
        allowed = gate.may_disturb(draft, draft.jobs[name], "defrag", at_once=True)
        if ready and allowed and budget.may_decide(draft):
            orders.defrag(draft, draft.jobs[name], changes, for_job)
            del by_job[name]
    return tuple(each for each in moves if each.job in by_job)


def yet_to_stop(books: Books, hold: Hold) -> list[str] | None:
    """The victims of a claim that still run, or None if something else now stands in its way."""
    parts = (*hold.slices, *(each.to for each in hold.moves))
    if not all(_usable(books, part) for part in parts):
        return None
    if not all(_can_move(books, hold, each) for each in hold.moves):
        return None
    moving = {(each.job, each.index) for each in hold.moves}
    found: dict[str, None] = {}
    for stay in (stay for part in parts for stay in tenants(books, part)):
        if stay.kind == LEAVING:
            if books.jobs[stay.job].orders.stop_failures:
                return None
        elif (stay.job, stay.slice) not in moving:
            victim = books.jobs[stay.job]
            cause = cause_of(books, books.jobs[hold.job], victim)
            if stay.job not in hold.disturbs or not gate.worth_waiting_for(books, victim, cause):
                return None
            found[stay.job] = None
    return list(found)


def _can_move(books: Books, hold: Hold, one: Move) -> bool:
    mover, settings = books.jobs.get(one.job), books.settings
    if not (mover and settings.defrag and mover.settled and gate.worth_waiting_for(books, mover, "defrag")):
        return False
    changes = {each.index: each.to for each in hold.moves if each.job == one.job}
    part = mover.layout[one.index]
    return (
        len(one.to.nodes) == len(part.nodes)
        and kind_of(books.rack_named(one.to.rack)) == kind_of(books.rack_named(part.rack))
        and sum(len(to.nodes) for to in changes.values()) <= settings.defrag_max_nodes
        and not misfit(books, mover.spec, orders.with_slices(mover.layout, changes))
    )


def is_ready(books: Books, plan: RoomPlan) -> bool:
    """Whether nothing stands on the plan's nodes."""
    return not (plan.stops or plan.moves or any(tenants(books, part) for part in plan.slices))


def tenants(books: Books, part: Slice) -> list[Stay]:
    """The stays on the slice's nodes, or on its GPUs."""
    rack = books.rack_named(part.rack)
    nodes = locate(books, part)[0][1]
    if not nodes & rack.occupied:
        return []
    gpus = mask_of(GpuMask, part.gpus or ())
    return [s for s in rack.stays if s.nodes & nodes and (not gpus or not s.gpus or s.gpus & gpus)]


def vacant(books: Books, part: Slice) -> bool:
    return _usable(books, part) and not tenants(books, part)


def _usable(books: Books, part: Slice) -> bool:
    rack = books.rack_named(part.rack)
    return all(node in rack.bits and rack.bits[node] & rack.usable for node in part.nodes)
