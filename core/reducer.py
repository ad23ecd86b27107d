"""The reducer. A step is bookkeeping plus policy; a rebuild is the bookkeeping alone."""

from contextlib import suppress

from msgspec import Struct

from keelrack.core.bits import members
from keelrack.core.books.admission import objection
from keelrack.core.books.decisions import enter_decision
from keelrack.core.books.facts import enter_event, identity
from keelrack.core.books.state import Draft, State, draft_of, finished
from keelrack.core.policy.schedule import decide, look_after_placed_jobs, next_chance_ms
from keelrack.events.errors import BadInput
from keelrack.events.schema import Alarm, Decision, Duplicate, Event, Record, Reject, limits


class Touched(Struct, frozen=True):
    """The names of the racks and jobs that a record may have changed."""

    racks: tuple[str, ...] = ()
    jobs: tuple[str, ...] = ()


def step(state: State, event: Event, now_ms: int) -> tuple[State, tuple[Decision, ...]]:
    """Take in one event and decide on it. The old state stays usable, and nothing is raised."""
    if (key := identity(event)) is not None and key in state.seen:
        return state, (Duplicate(),)
    if (reason := objection(state, event)) is not None:
        return state, (Reject(reason=reason),)
    draft = draft_of(state, now_ms)
    try:
        enter_event(draft, event)
        decide(draft, event)
    except Exception as error:  # a fault of ours must not wedge the cluster on one event
        return _keep_facts(state, event, now_ms, error)
    return finished(draft), tuple(draft.decisions)


def _keep_facts(
    state: State, event: Event, now_ms: int, error: Exception
) -> tuple[State, tuple[Decision, ...]]:
    """Try again with repairs and stops alone, since most faults lie in the searches; then with no policy."""
    alarm = Alarm(reason=f"{type(error).__name__}: {error}"[: limits.REASON_CHARS])
    for with_repairs in (True, False):
        draft = draft_of(state, now_ms)
        with suppress(Exception):
            enter_event(draft, event)
            if with_repairs:
                look_after_placed_jobs(draft, event)
            enter_decision(draft, alarm)
            return finished(draft), (*draft.decisions, alarm)
    return state, (Reject(reason=f"the event could not be entered: {alarm.reason}"), alarm)


def next_deadline_ms(state: State) -> int | None:
    """When the state wants a `clock.ticked`, which may be now or earlier; None if time changes nothing."""
    if state.settings.paused:
        return None
    due = [first[0] for each in (state.timers, state.retries, state.quarantines) if (first := each.first())]
    if state.recheck_ms is not None:
        due.append(state.recheck_ms)
    if state.young and (at_ms := next_chance_ms(state)) is not None:
        due.append(at_ms)
    return max(min(due), state.rest_until_ms) if due else None


def apply(state: State, record: Record) -> State:
    """The state after a recorded event and its recorded decisions, whatever today's policy would do."""
    draft = _entered(state, record)
    return state if draft is None else finished(draft)


def trace(state: State, record: Record) -> tuple[State, Touched]:
    """`apply`, for a projection that wants to look only at what changed."""
    draft = _entered(state, record)
    if draft is None:
        return state, Touched()
    racks = tuple([draft.racks[number].name for number in members(draft.touched_racks)])
    return finished(draft), Touched(racks, tuple(dict.fromkeys(draft.touched_jobs)))


def _entered(state: State, record: Record) -> Draft | None:
    decisions = record.decisions
    if record.event is None or (decisions and isinstance(decisions[0], Reject | Duplicate)):
        return None
    try:
        draft = draft_of(state, record.time_ms)
        enter_event(draft, record.event)
        for decision in decisions:
            enter_decision(draft, decision)
    except (LookupError, ValueError, TypeError, AssertionError) as error:
        cause = f"it names {error}, which is unknown" if isinstance(error, KeyError) else error
        raise BadInput(f"record {record.seq} does not fit the records before it: {cause}") from error
    return draft
