"""What events about jobs and their commands mean for the books."""

from msgspec.structs import replace

from keelrack.core.books.job_ledger import drop_job, put_job
from keelrack.core.books.jobs import Ended, Job
from keelrack.core.books.node_facts import open_fault
from keelrack.core.books.state import EVERYWHERE, Draft
from keelrack.events.schema import (
    CommandFailed,
    JobCompleted,
    JobEnded,
    JobStarted,
    JobSubmitted,
    JobUpdated,
    Outcome,
    Stop,
    limits,
)

# Marks a worker's own words, which may quote the job's `run`. Redaction cuts what follows, so they come last.
WORKER_SAID = "the worker said: "

_PROMPT_STOP_RETRIES = 10
_LONGEST_STOP_RETRY_S = 60


def submit(draft: Draft, spec: JobSubmitted) -> None:
    if spec.metadata is not None or spec.id is not None or spec.time is not None:
        spec = replace(spec, metadata=None, id=None, time=None)  # the journal keeps them; memory need not
    draft.submissions += 1
    put_job(draft, None, Job(spec.job, draft.submissions, spec, draft.now_ms, draft.now_ms, draft.generation))


def update(draft: Draft, job: Job, event: JobUpdated) -> None:
    priority = job.spec.priority if event.priority is None else event.priority
    spec = replace(job.spec, priority=priority, time_limit_s=event.time_limit_s or job.spec.time_limit_s)
    put_job(draft, job, replace(job, spec=spec))
    draft.opened = EVERYWHERE


def cancel(draft: Draft, job: Job) -> None:
    if job.outcome is not None:
        return
    if job.layout:
        put_job(draft, job, replace(job, outcome="cancelled", stop_due="cancelled", detail=""))
    elif job.unconfirmed:  # it is being stopped already, and now will not be requeued
        put_job(draft, job, replace(job, outcome="cancelled"))
    else:
        _end(draft, job, "cancelled", "cancelled while it waited")


def complete(draft: Draft, job: Job, event: JobCompleted) -> None:
    if event.outcome == "failed":
        if not job.lost and job.failing_ms is None:
            put_job(draft, job, replace(job, failing_ms=draft.now_ms))
    elif job.unconfirmed:
        put_job(draft, job, replace(job, outcome="succeeded", stop_due="completed", detail=""))
    else:
        _end(draft, job, "succeeded", "it completed")


def confirm(draft: Draft, job: Job, generation: int) -> None:
    if generation <= job.confirmed:
        return
    leaving = job.leaving and tuple(left for left in job.leaving if left.generation > generation)
    new = replace(job, confirmed=generation, leaving=leaving)
    if job.layout and generation >= job.placed_generation and not job.announced:
        draft.decisions.append(JobStarted(job=job.name))
        new = replace(new, announced=True)
    if job.layout and job.confirmed < job.restart_generation <= generation:
        new = replace(new, working_ms=draft.now_ms)
    if generation < job.generation:
        put_job(draft, job, new)
    elif isinstance(job.command, Stop):
        _confirm_stop(draft, job, new, job.command)
    else:
        stop_due = None if job.stop_due == "command_failed" else job.stop_due  # it worked after all
        put_job(draft, job, replace(new, asked_ms=None, moving=0, failures=0, stop_due=stop_due))


def _confirm_stop(draft: Draft, old: Job, new: Job, stop: Stop) -> None:
    if old.outcome is not None:
        _end(draft, old, old.outcome, stop.detail or stop.reason)
        return
    requeued = replace(
        new,
        queued_ms=draft.now_ms,
        queued_generation=draft.generation,
        asked_ms=None,
        moving=0,
        stop_failures=0,
        stop_due=None,
        retry_ms=draft.now_ms + 1000 * stop.backoff_s if stop.backoff_s else None,
    )
    put_job(draft, old, requeued)


def progress(draft: Draft, job: Job, generation: int) -> None:
    """Work on an older command counts too, since the newer one may be waiting behind it."""
    if job.asked_ms is not None and generation > job.confirmed:
        put_job(draft, job, replace(job, asked_ms=draft.now_ms))


def fail_command(draft: Draft, event: CommandFailed) -> None:
    if event.node is not None:
        open_fault(draft, event.node, "command")
    job = draft.jobs[event.job]
    if event.generation < job.generation or job.asked_ms is None or job.stop_due is not None:
        return
    detail = event.reason and WORKER_SAID + event.reason[: limits.REASON_CHARS]
    if isinstance(job.command, Stop):
        # Again at once at first; later more slowly, or a broken worker would make a busy loop.
        wait_s = min(_LONGEST_STOP_RETRY_S, 2 ** min(job.stop_failures, 20) // 2**_PROMPT_STOP_RETRIES)
        retry_ms = draft.now_ms + 1000 * wait_s if wait_s else None
        new = replace(job, asked_ms=None, stop_due=job.command.reason, retry_ms=retry_ms)
    elif event.node is None:
        new = replace(job, asked_ms=None, stop_due="command_failed", detail=detail)
    elif any(node == event.node for node, _ in job.lost):  # the repair's command will take its place
        new = replace(job, asked_ms=None, failures=job.failures + 1, detail=detail)
    else:  # a node that it was leaving, which now counts as left: the worker may yet succeed
        return
    put_job(draft, job, new)


def end_retry_waits(draft: Draft) -> None:
    while (first := draft.retries.first()) is not None and first[0] <= draft.now_ms:
        job = draft.jobs[first[1]]
        put_job(draft, job, replace(job, retry_ms=None))


def restart_timeouts(draft: Draft) -> None:
    """After a pause or an outage nobody has had a fair chance to answer. Time limits run on."""
    now_ms = draft.now_ms
    for name in sorted({name for _, name in draft.timers} | {rank[2] for rank in draft.troubled}):
        job = draft.jobs[name]
        if job.asked_ms is not None or job.failing_ms is not None or job.lost:
            fresh = replace(
                job,
                asked_ms=None if job.asked_ms is None else now_ms,
                failing_ms=None if job.failing_ms is None else now_ms,
                lost=tuple((node, now_ms) for node, _ in job.lost),
            )
            put_job(draft, job, fresh)


def _end(draft: Draft, job: Job, outcome: Outcome, reason: str) -> None:
    drop_job(draft, job)
    spec = job.spec if job.spec.run is None else replace(job.spec, run=None)
    placed_ms = job.placed_ms if job.issued else None
    draft.ended = draft.ended.add(
        job.name, Ended(spec, outcome, reason, job.submitted_ms, placed_ms, job.generation)
    )
    draft.decisions.append(JobEnded(job=job.name, outcome=outcome))
