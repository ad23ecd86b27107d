"""The order of business, which is also the order of claim on a free node."""

from collections.abc import Callable

from keelrack.core.bits import EVERYWHERE
from keelrack.core.books.jobs import Job, Rank
from keelrack.core.books.queue_ledger import update_queue
from keelrack.core.books.state import Draft, Position
from keelrack.core.containers import Ordered
from keelrack.core.policy import budget, commit, orders, wake
from keelrack.core.policy.actions import free_racks, quarantine, queue, repair, start, stops
from keelrack.events.schema import (
    BaseCommand,
    ClockTicked,
    CommandFailed,
    CommandSucceeded,
    Event,
    NodeFailed,
    Recheck,
    Unplaceable,
)

# The stages of a step. One that runs out of budget is resumed at its stage and at a job's rank.
CAPS, REPAIRS, CLAIMS = range(queue.OWNERS)
_FIRST = -(2**31)
TOP: Position = (CAPS, _FIRST, 0)

_MOST_IDLE_ROUNDS = 16  # in which only holds change


def decide(draft: Draft, event: Event) -> None:
    """Record every decision that the event, already entered in the draft, calls for."""
    if isinstance(event, NodeFailed | CommandFailed) and event.node is not None:
        quarantine.if_flapping(draft, event.node)
    if draft.settings.paused:
        return
    budget.begin(draft)
    wake.open_everything_if_off(draft)
    resume_at = draft.unfinished
    urgent = isinstance(event, NodeFailed | CommandSucceeded)  # its commands wait for no work left over
    if resume_at is None:
        orders.resume(draft, _work(draft, event, TOP))
    elif resume_at == TOP and urgent:
        _before_the_queue(draft, event, TOP)
        orders.resume(draft, TOP)
    elif resume_at == TOP:
        draft.open(EVERYWHERE)
        orders.resume(draft, _work(draft, event, TOP))
    elif not isinstance(event, ClockTicked):
        orders.resume(draft, min(resume_at, _work(draft, event, TOP) or resume_at))
    elif wake.has_news(draft) and (stopped_at := _work(draft, event, TOP)) is not None:
        orders.resume(draft, min(resume_at, stopped_at))
    else:  # a tick with no news gives all of its budget to the work left over, so that this comes to an end
        draft.open(EVERYWHERE)
        orders.resume(draft, _work(draft, event, resume_at))


def _work(draft: Draft, event: Event, since: Position) -> Position | None:
    """Go round until nothing more is decided, since one decision can open the way for another."""
    began = len(draft.decisions)
    for _ in range(_MOST_IDLE_ROUNDS):
        while True:
            decided = len(draft.decisions)
            stopped_at = _round(draft, event, since)
            news = draft.decisions[decided:]
            if stopped_at is not None:
                # Starting over keeps the order, but could go on for ever without real progress. A pass that
                # has already lost the order carries on, or it would read the queue again for every start.
                progress = any(isinstance(d, BaseCommand | Unplaceable) for d in draft.decisions[began:])
                return TOP if progress and since[0] < queue.OWNERS else stopped_at
            idle = not (
                draft.heads
                or draft.claimants
                or draft.troubled
                or draft.teams
                or draft.settings.keep_free_racks
            )
            if (idle and not isinstance(event, ClockTicked)) or all(
                isinstance(each, Recheck) for each in news
            ):
                return None
            since = TOP
            if not any(isinstance(each, BaseCommand) for each in news):
                break
    orders.recheck(draft, draft.now_ms + 10_000)
    return None


def _before_the_queue(draft: Draft, event: Event, since: Position) -> Position | None:
    stopped_at = look_after_placed_jobs(draft, event, since)
    if stopped_at is None and draft.claimants:
        update_queue(draft)
        return _each(draft, CLAIMS, draft.claimants, since, _advance)
    return stopped_at


def _round(draft: Draft, event: Event, since: Position) -> Position | None:
    if (stopped_at := _before_the_queue(draft, event, since)) is not None:
        return stopped_at
    queue.start_at_once(draft)
    update_queue(draft)
    if draft.heads and wake.queue(draft) and (stopped_at := queue.Pass(draft, since).run()) is not None:
        return stopped_at
    if draft.settings.keep_free_racks and wake.queue(draft):
        free_racks.prepare(draft)
    return None if budget.may_decide(draft) else TOP


def look_after_placed_jobs(draft: Draft, event: Event, since: Position = TOP) -> Position | None:
    """Repairs, stops and timeouts. Returns where the budget ran out, if it did."""
    if draft.settings.paused:
        return None
    if draft.troubled:
        for name in sorted(draft.touched_jobs):  # whatever else is waiting, a new fault is seen to first
            if not budget.spent(draft) and (job := draft.jobs.get(name)) is not None and job.lost:
                _mend(draft, job)
        if (stopped_at := _each(draft, REPAIRS, draft.troubled, since, _mend)) is not None:
            return stopped_at
    if isinstance(event, ClockTicked):
        stops.fire_timeouts(draft)
    if draft.teams and since[0] == CAPS:
        for team in sorted(draft.teams if draft.opened == EVERYWHERE else draft.changed_teams):
            commit.keep_under_cap(draft, team)
    return None if budget.may_decide(draft) else TOP


def _each(
    draft: Draft, stage: int, jobs: Ordered[Rank], since: Position, act: Callable[[Draft, Job], None]
) -> Position | None:
    if since[0] > stage:
        return None
    for urgency, number, name in jobs.since(since[1:]) if since[0] == stage else jobs:
        if budget.spent(draft):
            return stage, urgency, number
        act(draft, draft.jobs[name])
    return None


def _mend(draft: Draft, job: Job) -> None:
    if not wake.troubled_job(draft, job) or draft.mended.get(job.name) == len(draft.decisions):
        return
    draft.mended[job.name] = len(draft.decisions)
    if job.trouble.stop_due is not None:
        stops.issue_due(draft, job)
    elif job.layout and (job.lost or job.draining or job.hold):
        draft.work += 1
        repair.mend(draft, job)


def _advance(draft: Draft, job: Job) -> None:
    if job.claim is not None and wake.claim(draft, job):
        draft.work += 3
        start.advance_claim(draft, job, look_elsewhere=wake.room_elsewhere(draft, job))
