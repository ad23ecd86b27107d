"""What workers' reports on commands mean for the books."""

from msgspec.structs import replace

from keelrack.core.books.endings import end
from keelrack.core.books.job_facts import quoted
from keelrack.core.books.job_ledger import change_job
from keelrack.core.books.jobs import NO_TROUBLE, Job
from keelrack.core.books.node_facts import open_fault
from keelrack.core.books.state import Draft, due
from keelrack.events.schema import CommandFailed, CommandSucceeded, JobStarted, Stop

_PROMPT_STOP_RETRIES = 10
_LONGEST_STOP_RETRY_S = 60


def confirm(draft: Draft, job: Job, event: CommandSucceeded) -> None:
    generation, placement, orders, trouble = event.generation, job.placement, job.orders, job.trouble
    if generation <= orders.confirmed:
        return
    if job.layout and generation >= placement.placed_generation:
        # Under the recovery "slice", one slice that ran on still has the job's work.
        whole = all(each > orders.confirmed for each in placement.slice_generations)
        if orders.confirmed < placement.restart_generation <= generation and whole:
            placement = replace(placement, working_ms=draft.now_ms)
        elif event.restarted and placement.announced:  # a swap that the job could not take in
            placement = replace(placement, working_ms=draft.now_ms, restarts=placement.restarts + 1)
        if not placement.announced:
            draft.tell(JobStarted, job)
            placement = replace(placement, announced=True)
    leaving = job.leaving and tuple(left for left in job.leaving if left.generation > generation)
    if generation < job.generation:
        orders = replace(orders, confirmed=generation)
    elif isinstance(orders.command, Stop):
        _confirm_stop(draft, job, orders.command)
        return
    else:
        warm_s = 0 if job.spec.max_disrupted is None else draft.settings.min_run_s
        warm_ms = draft.now_ms + 1000 * warm_s if warm_s else None
        orders = replace(orders, confirmed=generation, asked_ms=None, moving=0, failures=0, warm_ms=warm_ms)
        if warm_ms is not None:
            placement = replace(placement, confirmed_ms=draft.now_ms)
        if trouble.stop_due == "command_failed" and job.outcome is None:  # it worked after all
            trouble = replace(trouble, stop_due=None)
    change_job(draft, job, placement=placement, orders=orders, trouble=trouble, leaving=leaving)


def _confirm_stop(draft: Draft, job: Job, stop: Stop) -> None:
    if job.outcome is not None:
        overtaken = job.outcome == "cancelled" and stop.reason != "cancelled" and not draft.before_policy_3
        reason = "cancelled while it was being stopped" if overtaken else stop.detail or stop.reason
        end(draft, job, job.outcome, reason)
        return
    change_job(
        draft,
        job,
        wait=replace(job.wait, queued_ms=draft.now_ms, queued_generation=draft.generation),
        orders=replace(job.orders, confirmed=stop.generation, asked_ms=None, moving=0, stop_failures=0),
        trouble=NO_TROUBLE,
        leaving=(),
        retry_ms=draft.now_ms + 1000 * stop.backoff_s if stop.backoff_s else None,
    )


def progress(draft: Draft, job: Job, generation: int) -> None:
    """Work on an older command counts too, since the newer one may be waiting behind it."""
    if job.orders.asked_ms is not None and generation > job.orders.confirmed:
        change_job(draft, job, orders=replace(job.orders, asked_ms=draft.now_ms))


def fail(draft: Draft, event: CommandFailed) -> None:
    if event.node is not None:
        open_fault(draft, event.node, "command", "a command failed on it")
    job = draft.jobs[event.job]
    if event.generation < job.generation or job.orders.asked_ms is None or job.trouble.stop_due is not None:
        return
    orders = replace(job.orders, asked_ms=None)
    trouble, retry_ms, outcome = job.trouble, job.retry_ms, job.outcome
    if isinstance(orders.command, Stop):
        # Again at once at first; later more slowly, or a broken worker would make a busy loop.
        wait_s = min(_LONGEST_STOP_RETRY_S, 2 ** min(orders.stop_failures, 20) // 2**_PROMPT_STOP_RETRIES)
        retry_ms = draft.now_ms + 1000 * wait_s if wait_s else None
        trouble = replace(trouble, stop_due=orders.command.reason)
    elif event.node is None:
        trouble = replace(trouble, stop_due="command_failed", detail=quoted(event.reason))
        outcome = "failed" if event.final else outcome
    elif any(node == event.node for node, _ in job.lost):  # the repair's command will take its place
        orders = replace(orders, failures=orders.failures + 1)
        trouble = replace(trouble, detail=quoted(event.reason))
    else:  # a node that it was leaving, which now counts as left: the worker may yet succeed
        return
    change_job(draft, job, orders=orders, trouble=trouble, retry_ms=retry_ms, outcome=outcome)


def end_waits(draft: Draft) -> None:
    for job in draft.jobs_in(due(draft.warming, draft.now_ms)):
        change_job(draft, job, orders=replace(job.orders, warm_ms=None))
    for job in draft.jobs_in(due(draft.retries, draft.now_ms)):
        change_job(draft, job, retry_ms=None)


def restart_timeouts(draft: Draft) -> None:
    """After a pause or an outage nobody has had a fair chance to answer. Time limits run on."""
    now_ms = draft.now_ms
    for name in sorted({job.name for job in draft.jobs_in((*draft.timers, *draft.troubled))}):
        job = draft.jobs[name]
        orders, trouble = job.orders, job.trouble
        if orders.asked_ms is not None:
            orders = replace(orders, asked_ms=now_ms)
        if trouble.failing_ms is not None:
            trouble = replace(trouble, failing_ms=now_ms)
        if trouble.lost:
            trouble = replace(trouble, lost=tuple((node, now_ms) for node, _ in trouble.lost))
        if orders is not job.orders or trouble is not job.trouble:
            change_job(draft, job, orders=orders, trouble=trouble)
