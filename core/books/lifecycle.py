"""A job's phases, the ways between them, and the timeouts that run in them.

The diagram in docs/developing/architecture.md is drawn from these tables, and the tests hold every step to
them.
"""

from typing import Literal

from keelrack.core.books.jobs import Job
from keelrack.core.books.racks import NEVER_MS
from keelrack.events.schema import Settings, StopReason
from keelrack.events.schema.reports import JobState

Phase = Literal[
    "blocked", "queued", "clearing", "starting", "running", "repairing", "failing", "stopping", "ended"
]

# Each phase, with the state that users see for it and what it means.
PHASES: dict[Phase, tuple[JobState, str]] = {
    "blocked": ("waiting", "It is held, waits for other jobs to end, or sits out a back-off."),
    "queued": ("waiting", "It waits for its turn and for room."),
    "clearing": ("waiting", "Room is being made for it."),
    "starting": ("starting", "It has nodes, and no worker has yet confirmed that it runs."),
    "running": ("running", "It runs. A move for a drain or for defrag happens within this phase."),
    "repairing": ("repairing", "It has lost a node that is not yet replaced."),
    "failing": ("stopping", "It reported failure, and waits briefly for word that a node was to blame."),
    "stopping": ("stopping", "It is to leave its nodes, and no worker has yet confirmed that it has."),
    "ended": ("ended", "It is over, and its name is free."),
}

# From each phase: the phases that can follow, and what brings that about. None stands for "not submitted".
TRANSITIONS: dict[Phase | None, dict[Phase, str]] = {
    None: {
        "queued": "submitted",
        "blocked": "submitted, held or after",
        "ended": "a dependency had failed",
    },
    "blocked": {"queued": "free to start", "ended": "cancelled, or a dependency failed"},
    "queued": {"starting": "place", "clearing": "claim", "blocked": "held", "ended": "cancelled"},
    "clearing": {"starting": "place", "queued": "claim released", "blocked": "held", "ended": "cancelled"},
    "starting": {"running": "confirmed", "repairing": "node lost", "failing": "crashed", "stopping": "stop"},
    "running": {"repairing": "node lost", "failing": "crashed", "stopping": "stop", "ended": "completed"},
    "repairing": {
        "running": "swap or relocate",
        "starting": "swap or relocate",
        "stopping": "stop",
        "ended": "completed",
    },
    "failing": {
        "repairing": "node lost",
        "running": "started again in place",
        "starting": "started again in place",
        "stopping": "stop",
        "ended": "completed",
    },
    "stopping": {
        "ended": "stop confirmed",
        "queued": "stop confirmed, requeued",
        "clearing": "requeued with room claimed",
        "blocked": "requeued with a back-off, or held",
        "running": "a failed command worked after all",
        "repairing": "a failed command worked after all",
        "failing": "a failed command worked after all",
    },
}


def phase_of(job: Job) -> Phase:
    if job.layout:
        trouble = job.trouble
        if trouble.stop_due is not None:
            return "stopping"
        if trouble.lost:
            return "repairing"
        if trouble.failing_ms is not None:
            return "failing"
        return "running" if job.placement.announced else "starting"
    if job.unconfirmed:
        return "stopping"
    if job.spec.held or job.wait.awaits or job.retry_ms is not None:
        return "blocked"
    return "queued" if job.claim is None else "clearing"


def command_timeout_s(job: Job, settings: Settings) -> int:
    """Any command but a place may have to wait for the job to save."""
    saves = job.generation != job.placement.placed_generation
    return settings.command_timeout_s + (job.grace_ms // 1000 if saves else 0)


def timeouts(job: Job, settings: Settings) -> list[tuple[int, StopReason]]:
    """When each running timeout of the job ends, and the reason for which it is then stopped."""
    due: list[tuple[int, StopReason]] = []
    trouble, asked_ms = job.trouble, job.orders.asked_ms
    if trouble.stop_due is not None:
        return due
    if asked_ms is not None and trouble.failing_ms is None:  # a requeue would forget the failure
        due.append((asked_ms + 1000 * command_timeout_s(job, settings), "command_failed"))
    if job.layout:
        if job.spec.time_limit_s is not None:
            due.append((job.limit_ms, "time_limit"))
        if trouble.failing_ms is not None:
            at_once = job.restarts_in_place or trouble.cause == "requeue"  # no node is to blame
            grace_s = 0 if at_once else settings.failure_grace_s
            due.append((trouble.failing_ms + 1000 * grace_s, "failed"))
        elif job.leave_by_ms not in (None, NEVER_MS):
            due.append((job.leave_by_ms or 0, "no_capacity"))
        if trouble.lost and job.hold is None:
            due.append((trouble.lost[0][1] + 1000 * settings.repair_wait_s, "no_capacity"))
    return due
