"""Takes out of a journal what its owner may not want to share, in such a way that it still verifies.

The policy reads nothing of `run` but its `stop_grace_s`, and never `metadata` or the reason that a worker
gives for a failed command or a job's end, which may quote the `run`. At most it copies them into decisions.
So cutting them from events, decisions and snapshots alike changes nothing else.
"""

from typing import TypeVar

from msgspec.structs import replace

from keelrack.core import State
from keelrack.core.books.job_facts import WORKER_SAID
from keelrack.events.schema import (
    CommandFailed,
    Decision,
    Event,
    JobCompleted,
    JobEnded,
    JobRequeued,
    Record,
    Reject,
    Run,
    Stop,
)

REDACTED = "(redacted)"
UNREADABLE = f"the input did not decode {REDACTED}"

_Message = TypeVar("_Message", bound=Event | Decision)


def redact_record(record: Record) -> Record:
    """The record without `run`, `metadata`, workers' words, or any quotation of input that did not decode."""
    if record.event is None:
        # The reason may quote the input, just as the excerpt does.
        return replace(record, excerpt=None, decisions=(Reject(reason=UNREADABLE),))
    return replace(record, event=_redacted(record.event), decisions=tuple(map(_redacted, record.decisions)))


def redact_state(state: State) -> State:
    """The state that the redacted records would have led to, for a journal that starts from a snapshot."""
    jobs = state.jobs
    for job in state.jobs.values():
        orders = replace(job.orders, command=job.orders.command and _redacted(job.orders.command))
        trouble = replace(job.trouble, detail=_unquoted(job.trouble.detail))
        jobs = jobs.set(job.name, replace(job, spec=_redacted(job.spec), orders=orders, trouble=trouble))
    ended = type(state.ended)(state.ended.capacity)
    for name, past in state.ended.items():
        ended = ended.add(name, replace(past, spec=_redacted(past.spec), reason=_unquoted(past.reason)))
    return replace(state, jobs=jobs, ended=ended)


def redact_run(run: Run) -> Run | None:
    """All that the policy reads of it."""
    return None if run.stop_grace_s is None else Run(stop_grace_s=run.stop_grace_s)


def _redacted(message: _Message) -> _Message:
    changes: dict[str, object] = {"metadata": None} if getattr(message, "metadata", None) is not None else {}
    if (run := getattr(message, "run", None)) is not None:
        changes["run"] = redact_run(run)
    if isinstance(message, CommandFailed | JobCompleted) and message.reason:
        changes["reason"] = REDACTED
    elif isinstance(message, Stop | JobRequeued):
        changes["detail"] = _unquoted(message.detail)
    elif isinstance(message, JobEnded):
        changes["reason"] = _unquoted(message.reason)
    return replace(message, **changes) if changes else message


def _unquoted(text: str) -> str:
    ours, said, _ = text.partition(WORKER_SAID)
    return f"{ours}{said}{REDACTED}" if said else text
