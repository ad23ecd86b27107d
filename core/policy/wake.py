"""What is worth looking at again in this step. This is an optimisation, and never changes a decision.

What must always be true is that a step which finishes leaves nothing that could be done. So whatever was
stuck after the last step is stuck still, unless this one has changed something that its answer rests on. The
books note each such change in the draft as they write it:

- `touched_jobs` and `touched_racks` were written at all. On `opened` racks something gave way: a job left or
  came of age, a node healed, a hold was lifted. What can bear on every rack, such as a setting, opens all.
- `changed_teams` use more or less than they did, or have other jobs at the heads of their lines.
- `woken` says that a time has come which the policy asked for. The queue's order moves only at a review.

Each test here asks whether any of that can matter to one job. It may err towards yes, which costs only time.
A wrong no leaves a job waiting beside room that it could have. So a new rule that *allows* more must have the
books open the racks where it comes to apply, while one that forbids more needs nothing.

With `ENABLED` off, everything is looked at in every step, and a property test holds that both decide the
same. `actions/agenda.py` does this for the jobs in the queue.
"""

from keelrack.core.bits import EVERYWHERE, NO_RACKS, RackMask, at_least, members, union
from keelrack.core.books.jobs import Job
from keelrack.core.books.state import Books, Draft
from keelrack.core.policy.plan import Request
from keelrack.core.policy.search import timeline
from keelrack.events.schema import Hold

ENABLED = True

_FEW_RACKS = 64  # beyond this many, looking at each opened rack costs more than it saves


def too_many(racks: RackMask) -> bool:
    return racks == EVERYWHERE or racks.bit_count() > _FEW_RACKS


def _has_news(draft: Draft, job: Job) -> bool:
    return draft.woken or job.name in draft.touched_jobs or bool(job.hold_racks & draft.touched_racks)


def troubled_job(draft: Draft, job: Job) -> bool:
    if _has_news(draft, job):
        return True
    if job.spec.max_disrupted and job.leave_by_ms is not None and job.leave_by_ms <= draft.now_ms:
        return True
    if job.lost or job.hold or job.trouble.stop_due or too_many(draft.opened):
        return bool(draft.opened)
    # It only drains, so it needs usable nodes, or a change on its own racks.
    return bool(draft.opened & (job.racks | at_least(draft.by_usable, 1)))


def claim(draft: Draft, job: Job) -> bool:
    assert job.hold is not None
    if _has_news(draft, job) or job.hold.moves:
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


def reviewed(draft: Draft) -> bool:
    return draft.review is not draft.previous.review


def queue(draft: Draft) -> bool:
    return bool(draft.opened or draft.touched_racks or draft.changed_teams or draft.elect)


def wants_victims(books: Books) -> bool:
    """Whether the end of a job's `min_run_s` could be of use to anybody."""
    return bool(books.heads or books.troubled or books.settings.keep_free_racks)


def reserved_nodes(draft: Draft, job: Job) -> bool:
    """Whether the jobs on its reserved nodes might stay for longer than they were to."""
    if (draft.opened | draft.touched_racks) & job.hold_racks or reviewed(draft):
        return True
    owners = (draft.by_victim_team.get(team, NO_RACKS) for team in draft.changed_teams)
    return job.spec.team in draft.changed_teams or bool(union(owners) & job.hold_racks)


def reservation(draft: Draft, requests: list[Request], hold: Hold, due_ms: int, by_limits: bool) -> bool:
    """Whether some racks might now be ready sooner than the job's reservation is."""
    request, changed = requests[0], draft.opened
    if len(requests) > 1 or reviewed(draft) or (draft.elect and (request.behind or draft.teams)):
        return True
    if hold.start_by_ms is None and draft.touched_racks & request.hold_racks:
        return True
    for team in draft.changed_teams if draft.teams else ():  # whose work it may now stop
        if team == request.demand.team or team in draft.borrowers:
            changed |= draft.by_victim_team.get(team, NO_RACKS)
    if too_many(changed):
        return True
    by_ms = due_ms if hold.start_by_ms is None else due_ms - 1
    racks = map(draft.racks.__getitem__, members(changed & request.racks))
    return any(timeline.has_a_slice_by(draft, request, rack, by_ms, by_limits) for rack in racks)
