"""The order of business, which is also the order of claim on a free node.

A *round* has these stages: repairs and the stops that are due, timeouts and caps, the claims that are being
cleared, the queue, and last the racks to keep free. One decision can open the way for another, so a step goes
round until a round decides nothing. What must always be true is that no job is served while one with a better
claim on the same nodes could be, and that each step does bounded work.

Those two meet when the budget runs out. The step then records a `Position`, which is a stage and a job in it,
and asks for an immediate tick. If it had made progress in order, the position is the top, and the order holds
across steps. If it had only read, starting over would read the same again for ever, so the next tick carries
on from that job. Until the work left over is done, other events see to their own news and keep the position.
"""

from collections.abc import Callable

from keelrack.core.bits import EVERYWHERE
from keelrack.core.books.jobs import Job, Seniority
from keelrack.core.books.queue_ledger import update_queue
from keelrack.core.books.state import Draft, Position
from keelrack.core.containers import Ordered
from keelrack.core.policy import budget, commit, orders, wake
from keelrack.core.policy.actions import free_racks, quarantine, queue, repair, start, stops
from keelrack.events import schema

CAPS, REPAIRS, CLAIMS = range(queue.OWNERS)  # the stages that come before the queue's
TOP: Position = (CAPS, -(2**31), 0)

_PROGRESS = schema.BaseCommand, schema.Unplaceable
_MOST_IDLE_ROUNDS = 16  # in which only holds change


def decide(draft: Draft, event: schema.Event) -> None:
    """Record every decision that the event, already entered in the draft, calls for."""
    if isinstance(event, schema.NodeFailed | schema.CommandFailed) and event.node is not None:
        quarantine.if_flapping(draft, event.node)
    if draft.settings.paused:
        return
    budget.begin(draft)
    if not wake.ENABLED:
        draft.open(EVERYWHERE)
    left_at = draft.unfinished
    stopped_at = _work(draft, event, TOP) if left_at is None else _carry_on(draft, event, left_at)
    if stopped_at is not None:
        orders.notify(draft, schema.Recheck(at_ms=draft.now_ms, resume_at=stopped_at))


def _carry_on(draft: Draft, event: schema.Event, left_at: Position) -> Position | None:
    if left_at == TOP and isinstance(event, schema.NodeFailed | schema.CommandSucceeded):
        _before_the_queue(draft, event, TOP)  # its commands wait for no work left over
        return TOP
    if left_at != TOP and not isinstance(event, schema.ClockTicked):
        return min(left_at, _work(draft, event, TOP) or left_at)
    has_news = left_at != TOP and (draft.touched_jobs or wake.queue(draft))
    if has_news and (stopped_at := _work(draft, event, TOP)) is not None:
        return min(left_at, stopped_at)
    # A tick with no news gives all of its budget to the work left over, so that this comes to an end.
    draft.open(EVERYWHERE)  # the notes of the step that stopped are gone
    return _work(draft, event, left_at)


def _work(draft: Draft, event: schema.Event, since: Position) -> Position | None:
    """Go round until nothing more is decided. Returns where the budget ran out, if it did."""
    began, idle_rounds = len(draft.decisions), 0
    while idle_rounds < _MOST_IDLE_ROUNDS:
        decided = len(draft.decisions)
        if (stopped_at := _round(draft, event, since)) is not None:
            # A pass that has already lost the order carries on, or it would read the queue for every start.
            progress = any(isinstance(each, _PROGRESS) for each in draft.decisions[began:])
            return TOP if progress and since[0] < queue.OWNERS else stopped_at
        wanting = draft.heads or draft.claimants or draft.troubled or draft.teams
        if not (wanting or draft.settings.keep_free_racks or isinstance(event, schema.ClockTicked)):
            return None
        news = [each for each in draft.decisions[decided:] if not isinstance(each, schema.Recheck)]
        if not news:
            return None
        since, idle_rounds = TOP, idle_rounds + all(not isinstance(each, schema.BaseCommand) for each in news)
    orders.recheck(draft, draft.now_ms + 10_000)
    return None


def _before_the_queue(draft: Draft, event: schema.Event, since: Position) -> Position | None:
    stopped_at = look_after_placed_jobs(draft, event, since)
    if stopped_at is None and draft.claimants:
        update_queue(draft)
        return _each(draft, CLAIMS, draft.claimants, since, _advance)
    return stopped_at


def _round(draft: Draft, event: schema.Event, since: Position) -> Position | None:
    if (stopped_at := _before_the_queue(draft, event, since)) is not None:
        return stopped_at
    queue.start_at_once(draft)
    update_queue(draft)
    if draft.heads and wake.queue(draft) and (stopped_at := queue.QueuePass(draft, since).run()) is not None:
        return stopped_at
    if draft.settings.keep_free_racks and wake.queue(draft):
        free_racks.prepare(draft)
    return None if budget.may_decide(draft) else TOP


def look_after_placed_jobs(draft: Draft, event: schema.Event, since: Position = TOP) -> Position | None:
    """Repairs, stops and timeouts. Returns where the budget ran out, if it did."""
    if draft.settings.paused:
        return None
    if draft.troubled:
        for name in sorted(draft.touched_jobs):  # whatever else is waiting, a new fault is seen to first
            if not budget.spent(draft) and (job := draft.jobs.get(name)) is not None and job.lost:
                _mend(draft, job)
        if (stopped_at := _each(draft, REPAIRS, draft.troubled, since, _mend)) is not None:
            return stopped_at
    if isinstance(event, schema.ClockTicked):
        stops.fire_timeouts(draft)
    if draft.teams and since[0] == CAPS:
        for team in sorted(draft.teams if draft.opened == EVERYWHERE else draft.changed_teams):
            commit.keep_under_cap(draft, team)
    return None if budget.may_decide(draft) else TOP


def _each(
    draft: Draft, stage: int, jobs: Ordered[Seniority], since: Position, act: Callable[[Draft, Job], None]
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
        stops.stop(draft, job, job.trouble.stop_due, job.trouble.detail)
    elif job.layout and (job.lost or job.draining or job.hold):
        draft.work += 1
        repair.mend(draft, job)


def _advance(draft: Draft, job: Job) -> None:
    if job.claim is not None and wake.claim(draft, job):
        draft.work += 3
        start.advance_claim(draft, job, look_elsewhere=wake.room_elsewhere(draft, job))
