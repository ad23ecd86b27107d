"""Stops that facts and timeouts call for, and how often a failing job is tried again."""

from keelrack.core.books.decisions import OUTCOMES
from keelrack.core.books.jobs import Job
from keelrack.core.books.lifecycle import command_timeout_s, timeouts
from keelrack.core.books.state import Draft
from keelrack.core.policy import budget, orders
from keelrack.core.policy.actions import quarantine
from keelrack.core.policy.rules import windows
from keelrack.events.schema import Stop, StopCause, StopReason

MOST_FAILED_STARTS = 5
_FIRST_BACKOFF_S = 10
_LONGEST_RETRY_BACKOFF_S = 600


def fire_timeouts(draft: Draft) -> None:
    settings = draft.settings
    while (first := draft.timers.first()) and first[0] <= draft.now_ms and budget.may_decide(draft):
        job = draft.jobs[first[1]]
        due = [reason for at_ms, reason in timeouts(job, settings) if at_ms <= draft.now_ms]
        reason = next((each for each in due if each in OUTCOMES), due[0])  # an end goes before a requeue
        if reason == "time_limit":
            detail = f"it reached its time limit of {job.spec.time_limit_s} s"
        elif reason == "failed":
            code = "" if job.exit_code is None else f" with exit code {job.exit_code}"
            grace_s = settings.failure_grace_s
            detail = f"it reported failure{code}, and none of its nodes failed within {grace_s} s"
            detail += job.trouble.detail and f"; {job.trouble.detail}"
        elif reason == "no_capacity" and not job.lost:
            detail = "its nodes had to be vacated by now, and there was no room to move it to"
        elif reason == "no_capacity":
            detail = f"it lost {job.lost[0][0]}, and no repair was found within {settings.repair_wait_s} s"
        else:
            detail = f"no worker answered within {command_timeout_s(job, settings)} s"
        stop(draft, job, reason, detail)


def stop(draft: Draft, job: Job, reason: StopReason, detail: str) -> None:
    """Or restart it in place, if it may. A stop that has failed is given again as it was."""
    if not job.layout:
        assert isinstance(job.orders.command, Stop)
        last = job.orders.command
        reason = "cancelled" if job.outcome == "cancelled" else last.reason
        terms = {"for_job": last.for_job, "backoff_s": last.backoff_s, "cause": last.cause}
        orders.stop(draft, job, reason, last.detail, last.requeued, **terms)
    elif reason == "failed" and job.trouble.cause == "requeue":
        orders.stop(draft, job, reason, "it asked to be requeued", backoff_s=1, retry=True, cause="requeue")
    elif reason == "failed" and job.restarts_in_place:
        orders.restart_in_place(draft, job)
    elif reason == "failed":
        cause: StopCause = "hang" if job.trouble.cause == "hang" else "crash"
        retry = job.retries_used < job.spec.retries
        backoff_s = min(_LONGEST_RETRY_BACKOFF_S, _FIRST_BACKOFF_S * 3**job.retries_used) if retry else 0
        orders.stop(draft, job, reason, detail, backoff_s=backoff_s, retry=retry, cause=cause)
        quarantine.if_to_blame(draft, job.nodes)
    elif reason == "no_capacity":
        orders.stop(draft, job, reason, detail, cause=windows.why_leaving(draft, job))
    elif reason != "command_failed":
        orders.stop(draft, job, reason, detail)
    elif job.outcome == "failed":  # its start can never work
        orders.stop(draft, job, "failed", detail)
    elif job.orders.failures + 1 < MOST_FAILED_STARTS:
        orders.stop(draft, job, reason, detail, backoff_s=_FIRST_BACKOFF_S * 3**job.orders.failures)
    else:
        give_up(draft, job, detail)


def give_up(draft: Draft, job: Job, detail: str) -> None:
    orders.stop(draft, job, "failed", f"its commands kept failing; the last: {detail or 'no reason given'}")
