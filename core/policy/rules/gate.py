"""The one gate through which every voluntary stop or move of a running job passes.

Whoever wants to disturb a job says why. The table gives what protects a job against each cause. A stop that
nobody chose, for a time limit, a cancellation, a failure or a deadline that has come, does not ask.
"""

from typing import Literal, NamedTuple

from keelrack.core.books.jobs import Job
from keelrack.core.books.state import Books
from keelrack.core.containers import NOTHING, Ordered

Stopping = Literal["priority", "quota", "cap", "fault", "short_job", "drain", "maintenance"]
Cause = Literal[Stopping, "defrag", "closing"]  # the last is for the sake of the job's own nodes


class Protection(NamedTuple):
    needs: Literal["preemptible", "movable"] | None
    min_run_s: bool
    max_disrupted: bool


# fmt: off
PROTECTIONS: dict[Cause, Protection] = {
    "priority":    Protection("preemptible", min_run_s=True,  max_disrupted=False),
    "quota":       Protection("preemptible", min_run_s=True,  max_disrupted=False),
    "cap":         Protection("preemptible", min_run_s=False, max_disrupted=False),
    "fault":       Protection("preemptible", min_run_s=True,  max_disrupted=False),
    "short_job":   Protection("preemptible", min_run_s=True,  max_disrupted=True),
    "drain":       Protection("preemptible", min_run_s=True,  max_disrupted=True),
    "maintenance": Protection("preemptible", min_run_s=True,  max_disrupted=True),
    "defrag":      Protection("movable",     min_run_s=True,  max_disrupted=True),
    "closing":     Protection(None,          min_run_s=False, max_disrupted=True),
}
# fmt: on


def may_disturb(books: Books, job: Job, cause: Cause, so_far: int = 0, at_once: bool = False) -> bool:
    """`so_far` jobs of its group are to go with it. With `at_once`, the asker overrides its `min_run_s`."""
    needs, min_run_s, max_disrupted = PROTECTIONS[cause]
    spec, most_down = job.spec, job.spec.max_disrupted
    if needs and not (spec.preemptible if needs == "preemptible" else job.movable(books.settings)):
        return False
    if min_run_s and job.young_until_ms is not None and not at_once:
        return False
    if max_disrupted and most_down is not None and len(down(books, job)) + so_far >= most_down:
        return cause == "closing" and job.leave_by_ms is not None and job.leave_by_ms <= books.now_ms
    return True


def down(books: Books, job: Job) -> Ordered[str]:
    """The jobs of its group that are down."""
    return books.group_down.get(group, NOTHING) if (group := job.group) else NOTHING


def worth_waiting_for(books: Books, job: Job, cause: Cause) -> bool:
    """Whether the job may be disturbed now, or once others of its group have finished coming up."""
    if may_disturb(books, job, cause, at_once=True):
        return True
    coming = sum(other.running and not other.lost for other in map(books.jobs.__getitem__, down(books, job)))
    return may_disturb(books, job, cause, -coming, at_once=True)
