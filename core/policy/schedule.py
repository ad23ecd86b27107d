"""The order in which the policy works, which is the order of claim on a free node."""

from keelrack.core.books.state import Draft
from keelrack.core.policy import claims, free_racks, quarantine, queue, repair, stops
from keelrack.events.schema import (
    ClockTicked,
    CommandFailed,
    CommandSucceeded,
    Event,
    JobCancelled,
    JobCompleted,
    JobSubmitted,
    NodeFailed,
)

# One decision can open the way for another, as when a job starts and gives up its reservation.
_MOST_ROUNDS = 4
# After the everyday events the costly planners run only if they have something to gain, or at a review.
_ROUTINE = (JobSubmitted, CommandSucceeded, JobCompleted, JobCancelled)
_REVIEW_MS = 600_000


def decide(draft: Draft, event: Event) -> None:
    """Record every decision that the event, already entered in the draft, calls for."""
    if isinstance(event, NodeFailed | CommandFailed) and event.node is not None:
        quarantine.consider(draft, event.node)
    if draft.settings.paused:
        return
    if draft.recheck_ms is not None and draft.recheck_ms <= draft.now_ms:
        draft.loosened = True  # a delay has ended and its tick is yet to come; nobody may jump the queue
    if draft.troubled:
        _mend(draft)
    if isinstance(event, ClockTicked):
        stops.fire_timeouts(draft)
    if draft.newcomers and not draft.loosened:
        queue.serve_newcomers(draft)
    routine = (
        isinstance(event, _ROUTINE) and draft.now_ms // _REVIEW_MS == draft.previous.now_ms // _REVIEW_MS
    )
    for _ in range(_MOST_ROUNDS):
        if not (draft.loosened or claims.disturbed(draft)):
            break
        draft.loosened = False
        claims.advance_all(draft)
        queue.serve(draft, routine)
        if draft.troubled and draft.loosened:
            _mend(draft)
    if draft.settings.keep_free_racks:
        free_racks.prepare(draft)


def _mend(draft: Draft) -> None:
    """Unless room has appeared, only the jobs that this step touched can have a new answer."""
    touched = set(draft.touched_jobs)
    for _, _, name, _ in draft.troubled:
        job = draft.jobs[name]
        if not (draft.loosened or name in touched or claims.touched(draft, job)):
            continue
        if job.stop_due is not None:
            stops.issue_due(draft, job)
        elif job.layout:
            repair.mend(draft, job)
