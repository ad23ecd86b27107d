"""What is worth looking at again in this step. This is an optimisation, and never changes a decision.

A step that finishes leaves nothing that could be done, so the next need only look at what the books have
noted as changed. With `ENABLED` off, everything is looked at in every step, and a property test holds that
both decide the same. `actions/agenda.py` does this for the jobs in the queue.
"""

from keelrack.core.bits import EVERYWHERE, NO_RACKS, at_least, members, union
from keelrack.core.books.jobs import Job
from keelrack.core.books.state import Books, Draft
from keelrack.core.books.tenancy import racks_under
from keelrack.core.policy.plan import Request
from keelrack.core.policy.search import timeline
from keelrack.events.schema import Hold

ENABLED = True

FEW_RACKS = 64  # beyond this many, looking at each opened rack costs more than it saves


def open_everything_if_off(draft: Draft) -> None:
    if not ENABLED:
        draft.open(EVERYWHERE)


def troubled_job(draft: Draft, job: Job) -> bool:
    if draft.woken or job.name in draft.touched_jobs or _hold_touched(draft, job):
        return True
    if job.spec.max_disrupted and job.leave_by_ms is not None and job.leave_by_ms <= draft.now_ms:
        return True
    if (
        job.lost
        or job.hold
        or job.trouble.stop_due
        or draft.opened.bit_count() > FEW_RACKS
        or draft.opened == EVERYWHERE
    ):
        return bool(draft.opened)
    # It only drains, so it needs usable nodes, or a change on its own racks.
    return bool(draft.opened & (racks_under(job) | at_least(draft.by_usable, 1)))


def claim(draft: Draft, job: Job) -> bool:
    assert job.hold is not None
    if draft.woken or job.name in draft.touched_jobs or job.hold.moves or _hold_touched(draft, job):
        return True
    if draft.windows:  # as time passes, the job may no longer end before its nodes close
        return True
    return job.spec.team in draft.changed_teams or draft.opened == EVERYWHERE or room_elsewhere(draft, job)


def room_elsewhere(draft: Draft, job: Job) -> bool:
    """Whether a job with a claim might now go to idle nodes.

    A rack need not have opened for that: it may have been idle, but one that small jobs were kept off.
    """
    assert job.hold is not None
    counts = draft.by_idle if job.spec.preemptible else draft.by_free
    gaps = at_least(draft.by_gap, 1) if job.spec.gpus else NO_RACKS
    opened = EVERYWHERE if draft.touched_racks or draft.changed_teams or reviewed(draft) else draft.opened
    return bool(opened & (gaps | at_least(counts, len(job.hold.slices[-1].nodes))))


def _hold_touched(draft: Draft, job: Job) -> bool:
    return bool(job.held) and bool(job.held_racks & draft.touched_racks)


def has_news(draft: Draft) -> bool:
    return bool(draft.touched_jobs) or queue(draft)


def reviewed(draft: Draft) -> bool:
    return draft.review is not draft.previous.review


def queue(draft: Draft) -> bool:
    return bool(draft.opened or draft.touched_racks or draft.changed_teams or draft.elect)


def wants_victims(books: Books) -> bool:
    """Whether the end of a job's `min_run_s` could be of use to anybody."""
    return bool(books.heads or books.troubled or books.settings.keep_free_racks)


def reserved_nodes(draft: Draft, job: Job) -> bool:
    """Whether the jobs on its reserved nodes might stay for longer than they were to."""
    if (draft.opened | draft.touched_racks) & job.held_racks or reviewed(draft):
        return True
    owners = (draft.by_victim_team.get(team, NO_RACKS) for team in draft.changed_teams)
    return job.spec.team in draft.changed_teams or bool(union(owners) & job.held_racks)


def reservation(draft: Draft, requests: list[Request], hold: Hold, due_ms: int, by_limits: bool) -> bool:
    """Whether some racks might now be ready sooner than the job's reservation is."""
    request, changed = requests[0], draft.opened
    if (
        changed == EVERYWHERE
        or len(requests) > 1
        or reviewed(draft)
        or (draft.elect and (request.behind or draft.teams))
    ):
        return True
    if hold.start_by_ms is None and draft.touched_racks & request.held_racks:
        return True
    for team in draft.changed_teams if draft.teams else ():  # whose work it may now stop
        if team == request.demand.team or team in draft.borrowers:
            changed |= draft.by_victim_team.get(team, NO_RACKS)
    if changed.bit_count() > FEW_RACKS:
        return True
    by_ms = due_ms if hold.start_by_ms is None else due_ms - 1
    racks = map(draft.racks.__getitem__, members(changed & request.racks))
    return any(timeline.has_a_slice_by(draft, request, rack, by_ms, by_limits) for rack in racks)
