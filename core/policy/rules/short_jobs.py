"""With `short_jobs_first`, a short job may stop a far longer one of its own priority that saves checkpoints.

Only a job that has never run has that right. So a job that was stopped cannot stop another in turn.
"""

from keelrack.core.books.jobs import Job
from keelrack.core.books.racks import is_large
from keelrack.core.books.state import Books
from keelrack.core.policy.plan import Request
from keelrack.core.policy.rules.costs import RESTART_MS

LEFT_ALONE_MS = 1_800_000
JUST_SAVED_MS = 600_000  # it is stopped only this soon after a checkpoint, so that little work is lost
_FAR_LONGER = 4


def enabled(books: Books) -> bool:
    return books.settings.short_jobs_first and books.settings.order == "fair"


def may_stop(books: Books, request: Request, other: Job) -> bool:
    return request.work_gpu_s is not None and request.work_gpu_s < worth_gpu_s(books, other)


def worth_gpu_s(books: Books, job: Job) -> int:
    """The most work for whose sake this job may be stopped, as of the latest review."""
    spec, placement, at_ms = job.spec, job.placement, books.review.at_ms
    if spec.checkpoint_interval_s is None and placement.checkpointed_ms is None:
        return 0
    if at_ms - placement.restarted_ms < LEFT_ALONE_MS or is_large(spec.nodes, books.largest_rack):
        return 0
    if not 0 <= job.unsaved_ms(at_ms, RESTART_MS * (placement.attempts > 1)) <= JUST_SAVED_MS:
        return 0
    ran_ms = at_ms - placement.placed_ms
    left_ms = max(ran_ms, 1000 * (placement.estimate_s or 0) - ran_ms)
    if spec.time_limit_s is not None:
        left_ms = min(left_ms, 1000 * spec.time_limit_s - ran_ms)
    return job.gpus * (left_ms // _FAR_LONGER - JUST_SAVED_MS - RESTART_MS) // 1000
