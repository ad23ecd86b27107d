"""Takes out of a journal what its owner may not want to share, in such a way that it still verifies.

The policy never reads `run` or `metadata`: it only copies `run` into commands. So dropping them from
events, commands and snapshots alike leaves every decision as it was.
"""

from typing import TypeVar

from msgspec.structs import replace

from keelrack.core import State
from keelrack.events.schema import Decision, Event, Record, Reject

UNREADABLE = "the input did not decode (redacted)"

_Message = TypeVar("_Message", bound=Event | Decision)


def redact_record(record: Record) -> Record:
    """The record without `run`, `metadata`, or any quotation of input that did not decode."""
    if record.event is None:
        # The reason may quote the input, just as the excerpt does.
        return replace(record, excerpt=None, decisions=(Reject(reason=UNREADABLE),))
    event = replace(_without_run(record.event), metadata=None)
    return replace(record, event=event, decisions=tuple(map(_without_run, record.decisions)))


def redact_state(state: State) -> State:
    """The state that the redacted records would have led to, for a journal that starts from a snapshot."""
    jobs = {
        name: replace(job, spec=_without_run(job.spec), command=job.command and _without_run(job.command))
        for name, job in state.jobs.items()
    }
    return replace(state, jobs=state.jobs.update(jobs))


def _without_run(message: _Message) -> _Message:
    return message if getattr(message, "run", None) is None else replace(message, run=None)
