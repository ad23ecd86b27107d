"""Serves waiting jobs in order of priority, then age. The first that cannot start gets room saved up."""

import heapq
from itertools import islice

from keelrack.core.bits import at_least
from keelrack.core.books.decisions import gpus_in
from keelrack.core.books.job_ledger import line_of
from keelrack.core.books.jobs import Job, Rank
from keelrack.core.books.state import Draft
from keelrack.core.policy import claims, defrag, orders, quotas, reservation
from keelrack.core.policy.demand import least_gpus, never_fits, pool_of, sizes_of
from keelrack.core.policy.planning import claim_for, idle_layout
from keelrack.core.policy.seeker import Seeker
from keelrack.events.schema import Unplaceable

_MOST_RESERVATIONS = 4  # each for racks that no earlier one's job may use
_BACKFILL_DEPTH = 64  # jobs of one shape looked through for one that is short enough


def serve_newcomers(draft: Draft) -> None:
    """Nothing has come free, so only the jobs that just joined the queue can start."""
    for name in draft.newcomers[:]:
        job = draft.jobs[name]
        if draft.loosened or orders.spent(draft):
            draft.loosened = True
        elif not _start(draft, Seeker(draft, job), may_move=False):
            draft.loosened |= not _flag_if_unplaceable(draft, job) and line_of(draft, job).first() == job.rank


def serve(draft: Draft, routine: bool) -> None:
    candidates = list(draft.heads)  # sorted, so already a heap
    leaders: list[str] = []
    spoken_for, everything = 0, (1 << len(draft.racks)) - 1
    while candidates and not orders.spent(draft):
        job = draft.jobs[heapq.heappop(candidates)[2]]
        may_lead = spoken_for != everything and len(leaders) < _MOST_RESERVATIONS
        if not may_lead and _hopeless(draft, job):
            continue
        seeker = Seeker(draft, job)
        may_lead = may_lead and seeker.pool & ~spoken_for != 0 and _may_lead(seeker)
        searched = routine and job.hold is not None and not defrag.has_more_to_gain(seeker, draft.previous)
        if _start(draft, seeker, may_move=may_lead and not searched):
            following = line_of(draft, job).first()
        elif may_lead and _reserve(draft, job, routine):
            leaders.append(job.name)
            spoken_for |= seeker.pool
            following = None
        else:
            following = None if _flag_line(draft, job) else _short_enough(draft, job)
        if following is not None:
            heapq.heappush(candidates, following)
    if not orders.spent(draft):
        for _, _, name, _ in draft.reservers:
            if name not in leaders:
                orders.hold(draft, name, None)


def _hopeless(draft: Draft, job: Job) -> bool:
    """A quick test, so that a long queue of shapes that cannot fit costs little."""
    spec = job.spec
    if spec.gpus is not None or job.name in draft.newcomers[-1:]:
        return False
    if not draft.by_lowest_priority:
        return spec.nodes > draft.idle_nodes
    return spec.nodes > draft.room_nodes and not spec.preemptible


def _may_lead(seeker: Seeker) -> bool:
    """Jobs are not moved, nor racks saved up, for one that its team's limits hold back or that borrows."""
    books, job = seeker.books, seeker.job
    team = books.teams.get(job.spec.team)
    if team is None or seeker.guaranteed:
        return True
    return team.quota_gpus is None and not quotas.obstacle(
        books, job, least_gpus(books, job.spec, seeker.pool)
    )


def _start(draft: Draft, seeker: Seeker, may_move: bool) -> bool:
    """Place the job, or begin to make room for it."""
    job = seeker.job
    if job.spec.team in draft.teams and quotas.obstacle(draft, job, least_gpus(draft, job.spec, seeker.pool)):
        return False
    layout = idle_layout(seeker)
    claim = claim_for(seeker, may_move) if layout is None else None
    if claim is not None:
        layout = claim.slices
    if layout is None:
        orders.recheck(draft, seeker.retry_ms)
        return False
    if seeker.guaranteed:
        for own in quotas.over_cap(draft, job, gpus_in(draft, layout), tuple(seeker.doomed)):
            orders.stop(draft, own, "preempted", "stopped to keep its team under its cap", job.name)
    if claim is None:
        orders.place(draft, job, layout, "it fits on idle nodes")
    else:
        orders.hold(draft, job.name, claim)
        claims.advance(draft, draft.jobs[job.name])
    return True


def _reserve(draft: Draft, job: Job, routine: bool) -> bool:
    """Keep the job's reservation up to date. False if the usable nodes would not hold it even empty."""
    if job.spec.gpus == 1 or (job.spec.nodes == 1 and not job.spec.gpus and _no_shared_nodes(draft)):
        return not never_fits(draft, job.spec)  # it takes the first GPU or node to come free anyway
    hold = job.hold
    size = sizes_of(draft, job.spec, pool_of(draft, job.spec))[0][0]
    if (
        hold is None
        or not routine
        or reservation.spoilt(draft, job)
        or reservation.improvable(draft, job, size)
    ):
        hold = reservation.plan(Seeker(draft, job))
    if hold is None:
        return False
    resting, changes_ms = reservation.rest(draft, job, hold)
    orders.hold(draft, job.name, None if resting else hold)
    if len(draft.heads) > 1:
        orders.recheck(draft, changes_ms)
    return True


def _no_shared_nodes(draft: Draft) -> bool:
    return not at_least(draft.by_gap, 1) and not any(draft.jobs[rank[2]].spec.gpus for rank in draft.heads)


def _short_enough(draft: Draft, job: Job) -> Rank | None:
    """A later job of this shape that would end before a reservation falls due, where this one would not."""
    holds = (draft.jobs[rank[2]].hold for rank in draft.reservers)
    window_ms = max((hold.start_by_ms or 0 for hold in holds if hold), default=0) - draft.now_ms
    limit_s = job.spec.time_limit_s
    if job.spec.preemptible or window_ms <= 0 or (limit_s is not None and 1000 * limit_s <= window_ms):
        return None
    line = islice(line_of(draft, job), _BACKFILL_DEPTH)
    return next((rank for rank in line if rank[3] is not None and 1000 * rank[3] <= window_ms), None)


def _flag_line(draft: Draft, job: Job) -> bool:
    """Tell the jobs of this shape if they can never fit, as when racks were taken away."""
    if job.unplaceable:
        return never_fits(draft, job.spec) is not None
    if not _flag_if_unplaceable(draft, job):
        return False
    for _, _, name, _ in line_of(draft, job):
        if len(draft.decisions) < orders.MOST_DECISIONS and not draft.jobs[name].unplaceable:
            _flag_if_unplaceable(draft, draft.jobs[name])
    return True


def _flag_if_unplaceable(draft: Draft, job: Job) -> bool:
    reason = never_fits(draft, job.spec)
    if reason is not None and not job.unplaceable:
        orders.notify(draft, Unplaceable(job=job.name, reason=reason))
    return reason is not None
