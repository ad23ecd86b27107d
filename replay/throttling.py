"""Time behind a group's `max_running` is no wait. SQL and the simulator tell its ends with this code."""

from keelrack.core import State
from keelrack.core.books.jobs import Job
from keelrack.core.books.lifecycle import phase_of
from keelrack.core.queries.reasons import why_waiting


def is_throttled(state: State, job: Job) -> bool:
    if not job.spec.max_running or phase_of(job) != "queued":
        return False
    return why_waiting(state, job).cause == "group"


def may_change_throttles(before: State, after: State) -> bool:
    return any(
        getattr(before, part) is not getattr(after, part)
        for part in ("group_placed", "reservers", "settings")
    )


def throttle_changed(before: State, after: State, job: Job) -> bool:
    """Whether a record may have changed `is_throttled` for the jobs with this one's group and limit."""
    return _throttle(before, job) != _throttle(after, job)


def _throttle(state: State, job: Job) -> object:
    if state.settings.paused or job.group is None:
        return None
    room = (job.spec.max_running or 0) - state.group_placed.get(job.group, 0)
    reserved = [rank for rank in state.reservers if state.jobs[rank[2]].group == job.group]
    return room <= 0 or (room <= len(reserved) and (room, reserved))
