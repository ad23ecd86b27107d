"""Follows a journal: the bookkeeping alone, with the recorded decisions in place of the policy."""

from collections.abc import Iterable

from msgspec import Struct

from keelrack.core.bits import members
from keelrack.core.books.decisions import enter_decision
from keelrack.core.books.facts import enter_event
from keelrack.core.books.job_ledger import catch_up
from keelrack.core.books.queue_ledger import finished, update_queue
from keelrack.core.books.state import Draft, State, draft_of
from keelrack.events.errors import BadInput
from keelrack.events.schema import (
    CommandProgressed,
    CommandSucceeded,
    Duplicate,
    Event,
    JobAccepted,
    JobCancelled,
    JobCheckpointed,
    JobCompleted,
    JobProgressed,
    JobSubmitted,
    JobUpdated,
    RackRegistered,
    RackRenamed,
    Record,
    Reject,
)

# Entering one of these reads no index of jobs, and nor does entering a decision.
_OF_ONE_JOB = (
    JobSubmitted,
    CommandSucceeded,
    JobCompleted,
    JobCheckpointed,
    JobCancelled,
    JobUpdated,
    CommandProgressed,
    JobProgressed,
)
_CONTRADICTIONS = (LookupError, ValueError, TypeError, AssertionError)


class Misfit(BadInput):
    """A record that contradicts the ones before it."""


class Touched(Struct, frozen=True):
    """The names of the racks and jobs that a record may have changed."""

    racks: tuple[str, ...] = ()
    jobs: tuple[str, ...] = ()


def apply(state: State, record: Record) -> State:
    """The state after a recorded event and its recorded decisions, whatever today's policy would do."""
    if (event := _accepted(record)) is None:
        return state
    draft = draft_of(state, record.time_ms)
    _enter(draft, event, record)
    return finished(draft)


def apply_all(state: State, records: Iterable[Record]) -> State:
    """`apply` for each record in turn, but faster: jobs are indexed only when something needs them to be."""
    draft = draft_of(state, state.now_ms)
    for record in records:
        if (event := _accepted(record)) is None:
            continue
        if not isinstance(event, _OF_ONE_JOB):
            _index(draft)
        elif draft.unindexed is None:
            draft.unindexed = {}
        draft.now_ms = max(draft.now_ms, record.time_ms)
        _enter(draft, event, record)
        draft.decisions.clear()
    _index(draft)
    return finished(draft)


def trace(state: State, record: Record) -> tuple[State, Touched]:
    """`apply`, for a projection that wants to look only at what changed."""
    if (event := _accepted(record)) is None:
        return state, Touched()
    draft = draft_of(state, record.time_ms)
    _enter(draft, event, record)
    racks = tuple([draft.racks[number].name for number in members(draft.touched_racks)])
    return finished(draft), Touched(racks, tuple(draft.touched_jobs))


def recorded_id(record: Record) -> int:
    """The id that a submission's job was given. It is 0 for other records, and those of the first release."""
    if isinstance(record.event, JobSubmitted):
        for each in record.decisions:
            if isinstance(each, JobAccepted):
                return each.job_id
    return 0


def _accepted(record: Record) -> Event | None:
    refused = record.decisions and isinstance(record.decisions[0], (Reject, Duplicate))
    return None if refused else record.event


def _enter(draft: Draft, event: Event, record: Record) -> None:
    draft.before_policy_3 = record.policy in (1, 2)
    if job_id := recorded_id(record):
        draft.submissions = job_id - 1
    try:
        notices = record.decisions if isinstance(event, RackRegistered) else ()
        enter_event(draft, event, next((each.was for each in notices if isinstance(each, RackRenamed)), None))
        for decision in record.decisions:
            enter_decision(draft, decision)
    except _CONTRADICTIONS as error:
        raise Misfit(f"record {record.seq} does not fit the records before it: {_cause(error)}") from error


def _index(draft: Draft) -> None:
    try:
        catch_up(draft)
    except _CONTRADICTIONS as error:
        raise Misfit(f"an earlier record does not fit the ones before it: {_cause(error)}") from error
    update_queue(draft)
    draft.touched_jobs.clear()
    draft.newcomers.clear()


def _cause(error: Exception) -> str:
    return f"it names {error}, which is unknown" if isinstance(error, KeyError) else str(error)
