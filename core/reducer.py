"""The reducer. A step is bookkeeping plus policy."""

from contextlib import suppress

from msgspec.structs import replace

from keelrack.core.books.admission import objection
from keelrack.core.books.decisions import enter_decision
from keelrack.core.books.facts import enter_event
from keelrack.core.books.node_facts import former_name
from keelrack.core.books.queue_ledger import finished
from keelrack.core.books.repeats import answer_to_repeat
from keelrack.core.books.state import Draft, State, draft_of
from keelrack.core.policy import wake
from keelrack.core.policy.actions import reserve
from keelrack.core.policy.schedule import decide, look_after_placed_jobs
from keelrack.events import schema
from keelrack.events.schema import Decision, Event, limits


def step(state: State, event: Event, now_ms: int, *, seq: int = 0) -> tuple[State, tuple[Decision, ...]]:
    """Take in one event and decide on it. The old state stays usable, and nothing is raised.

    `seq` is the number of the event's record, which a submitted job takes as its id. Without it, a job
    gets the id after the last one.
    """
    return step_with_error(state, event, now_ms, seq)[:2]


def step_with_error(
    state: State, event: Event, now_ms: int, seq: int
) -> tuple[State, tuple[Decision, ...], Exception | None]:
    """`step`, with the error behind an `alarm`, for a caller that can log its traceback."""
    if (answer := answer_to_repeat(state, event)) is not None:
        return state, (answer,), None
    if (reason := objection(state, event, now_ms) or reserve.objection(state, event)) is not None:
        return state, (schema.Reject(reason=reason),), None
    if isinstance(event, schema.JobSubmitted) and seq > state.submissions:
        state = replace(state, submissions=seq - 1)
    draft = draft_of(state, now_ms)
    try:
        _enter(draft, event)
        decide(draft, event)
        return finished(draft), _decided(draft, event), None
    except Exception as error:  # a fault of ours must not wedge the cluster on one event
        return *_keep_facts(state, event, now_ms, error), error


def _enter(draft: Draft, event: Event) -> None:
    # A renaming is recorded, because the first release took the same event to mean that the nodes had moved.
    was = former_name(draft, event) if isinstance(event, schema.RackRegistered) else None
    enter_event(draft, event, was)
    if isinstance(event, schema.RackRegistered) and was is not None:
        draft.decisions.append(schema.RackRenamed(rack=event.rack, was=was))


def _decided(draft: Draft, event: Event) -> tuple[Decision, ...]:
    """In the order in which they were made, but a new job's `job_accepted` follows its `place`."""
    made = draft.decisions
    if isinstance(event, schema.JobSubmitted) and made[1:] and not isinstance(made[1], schema.JobNotice):
        return made[1], made[0], *made[2:]
    return tuple(made)


def _keep_facts(
    state: State, event: Event, now_ms: int, error: Exception
) -> tuple[State, tuple[Decision, ...]]:
    """Try again with repairs and stops alone, since most faults lie in the searches; then with no policy."""
    alarm = schema.Alarm(reason=f"{type(error).__name__}: {error}"[: limits.REASON_CHARS])
    for with_repairs in (True, False):
        draft = draft_of(state, now_ms)
        with suppress(Exception):
            _enter(draft, event)
            if with_repairs:
                look_after_placed_jobs(draft, event)
            enter_decision(draft, alarm)
            return finished(draft), (*_decided(draft, event), alarm)
    return state, (schema.Reject(reason=f"the event could not be entered: {alarm.reason}"), alarm)


def next_deadline_ms(state: State) -> int | None:
    """When the state wants a `clock.ticked`, which may be now or earlier; None if time changes nothing."""
    if state.settings.paused:
        return None
    timers = state.timers, state.retries, state.warming, state.quarantines, state.window_times
    due = [first[0] for each in timers if (first := each.first())]
    if state.untold or state.resume_at is not None:
        due.append(state.now_ms)
    if state.recheck_ms is not None:
        due.append(state.recheck_ms)
    if (young := state.young.first()) and wake.wants_victims(state):
        due.append(young[0])
    return max(min(due), state.rest_until_ms) if due else None
