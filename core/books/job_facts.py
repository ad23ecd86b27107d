"""What events about jobs mean for the books."""

from msgspec.structs import replace

from keelrack.core.books import endings, runs
from keelrack.core.books.job_ledger import change_job, count_job, put_job
from keelrack.core.books.jobs import Imposed, Job, Wait
from keelrack.core.books.state import Draft
from keelrack.events.schema import JobAccepted, JobCompleted, JobSubmitted, JobUpdated, limits

# Marks a worker's own words, which may quote the job's `run`. Redaction cuts what follows, so they come last.
WORKER_SAID = "the worker said: "


def quoted(words: str) -> str:
    return words and WORKER_SAID + words[: limits.REASON_CHARS]


def submit(draft: Draft, spec: JobSubmitted) -> None:
    if spec.id is not None or spec.time is not None:
        spec = replace(spec, id=None, time=None)  # the journal keeps them; memory need not
    if spec.run is not None:
        spec = replace(spec, run=runs.shared(spec.run))
    if spec.time_limit_s is None and (roster := draft.rosters.get(spec.team)) and roster.max_time_limit_s:
        spec = replace(spec, time_limit_s=roster.max_time_limit_s)
    now_ms, draft.submissions = draft.now_ms, draft.submissions + 1
    job = Job(spec.job, draft.submissions, spec, now_ms, Wait(now_ms, now_ms, draft.generation))
    draft.tell(JobAccepted, job)
    count_job(draft, job, 1)
    if spec.after or spec.after_any:
        endings.submit_dependent(draft, job)
    else:
        put_job(draft, None, job)


def update(draft: Draft, job: Job, event: JobUpdated) -> None:
    """Holding a placed job keeps it from starting again, should it be requeued."""
    spec = replace(
        job.spec,
        priority=job.spec.priority if event.priority is None else event.priority,
        time_limit_s=event.time_limit_s or job.spec.time_limit_s,
        held=job.spec.held if event.held is None else event.held,
    )
    imposed = job.imposed
    if event.user is None and not draft.before_policy_3:  # back then, the owner had the last word
        imposed = Imposed(
            imposed.held if event.held is None else event.held,
            imposed.priority if event.priority is None else event.priority,
            event.time_limit_s or imposed.time_limit_s,
        )
    new = replace(job, spec=spec, imposed=imposed)
    if not job.layout and spec.held != job.spec.held:
        new = replace(new, hold=None, wait=endings.joining(draft, job))
    put_job(draft, job, new)
    if job.leaving:
        draft.open(job.racks)


def cancel(draft: Draft, job: Job) -> None:
    if job.outcome is not None:
        return
    if job.layout:
        trouble = replace(job.trouble, stop_due="cancelled", detail="")
        change_job(draft, job, outcome="cancelled", trouble=trouble)
    elif job.unconfirmed:  # it is being stopped already, and now will not be requeued
        change_job(draft, job, outcome="cancelled")
    else:
        endings.end(draft, job, "cancelled", "cancelled while it waited")


def complete(draft: Draft, job: Job, event: JobCompleted) -> None:
    if event.outcome == "failed":
        if not job.lost and not job.failing:
            detail = quoted(event.reason) or job.trouble.detail
            trouble = replace(
                job.trouble, failing_ms=draft.now_ms, detail=detail, rank=event.rank, cause=event.cause
            )
            change_job(draft, job, trouble=trouble, exit_code=event.exit_code)
    elif job.unconfirmed:
        trouble = replace(job.trouble, stop_due="completed", detail="")
        change_job(draft, job, outcome="succeeded", trouble=trouble, exit_code=event.exit_code)
    else:
        endings.end(draft, replace(job, exit_code=event.exit_code), "succeeded", "it completed")


def checkpoint(draft: Draft, job: Job) -> None:
    change_job(draft, job, placement=replace(job.placement, checkpointed_ms=draft.now_ms))


def progress(draft: Draft, job: Job, ago_s: int) -> None:
    at_ms = max(draft.now_ms - 1000 * ago_s, job.placement.progress_ms or job.placement.placed_ms)
    orders = replace(job.orders, warm_ms=None) if at_ms >= job.placement.confirmed_ms else job.orders
    change_job(draft, job, placement=replace(job.placement, progress_ms=at_ms), orders=orders)
