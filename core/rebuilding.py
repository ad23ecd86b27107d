"""Follows a journal: the bookkeeping alone, with the recorded decisions in place of the policy."""

from collections.abc import Iterable

from msgspec import Struct

from keelrack.core.bits import members
from keelrack.core.books.decisions import enter_decision
from keelrack.core.books.facts import enter_event
from keelrack.core.books.job_ledger import catch_up
from keelrack.core.books.queue_ledger import finished, update_queue
from keelrack.core.books.state import Draft, State, draft_of
from keelrack.events import schema
from keelrack.events.errors import BadInput

_CONTRADICTIONS = (LookupError, ValueError, TypeError, AssertionError)


class Misfit(BadInput):
    """A record that contradicts the ones before it."""


class Touched(Struct, frozen=True):
    """The names of the racks and jobs that a record may have changed."""

    racks: tuple[str, ...] = ()
    jobs: tuple[str, ...] = ()


def apply(state: State, record: schema.Record) -> State:
    """The state after a recorded event and its recorded decisions, whatever today's policy would do."""
    if record.event is None or not record.accepted:
        return state
    return finished(_entered(draft_of(state, record.time_ms), record.event, record))


def apply_all(state: State, records: Iterable[schema.Record]) -> State:
    """`apply` for each record in turn, but faster: jobs are indexed only when something needs them to be."""
    draft = draft_of(state, state.now_ms)
    for record in records:
        if (event := record.event) is None or not record.accepted:
            continue
        # Entering an event about one job alone reads no index of jobs, and nor does entering a decision.
        if not hasattr(event, "job") or isinstance(event, schema.CommandFailed):
            _index(draft)
        elif draft.unindexed is None:
            draft.unindexed = {}
        draft.now_ms = max(draft.now_ms, record.time_ms)
        _entered(draft, event, record).decisions.clear()
    _index(draft)
    return finished(draft)


def trace(state: State, record: schema.Record) -> tuple[State, Touched]:
    """`apply`, for a projection that wants to look only at what changed."""
    if record.event is None or not record.accepted:
        return state, Touched()
    draft = _entered(draft_of(state, record.time_ms), record.event, record)
    racks = tuple([draft.racks[number].name for number in members(draft.touched_racks)])
    return finished(draft), Touched(racks, tuple(draft.touched_jobs))


def recorded_id(record: schema.Record) -> int:
    """The id that a submission's job was given. It is 0 for other records, and those of the first release."""
    if isinstance(record.event, schema.JobSubmitted):
        for each in record.decisions:
            if isinstance(each, schema.JobAccepted):
                return each.job_id
    return 0


def _entered(draft: Draft, event: schema.Event, record: schema.Record) -> Draft:
    draft.before_policy_3 = record.policy in (1, 2)
    if job_id := recorded_id(record):
        draft.submissions = job_id - 1
    try:
        notices = record.decisions if isinstance(event, schema.RackRegistered) else ()
        was = next((each.was for each in notices if isinstance(each, schema.RackRenamed)), None)
        enter_event(draft, event, was)
        for decision in record.decisions:
            enter_decision(draft, decision)
    except _CONTRADICTIONS as error:
        raise Misfit(f"record {record.seq} does not fit the records before it: {_cause(error)}") from error
    return draft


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
