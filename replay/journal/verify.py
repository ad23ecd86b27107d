"""Runs the policy again over a journal, and finds the first record that it would decide differently."""

from msgspec import Struct
from msgspec.structs import replace

from keelrack.core import POLICY_VERSION, step
from keelrack.core.rebuilding import recorded_id
from keelrack.events.schema import Decision, Event, JobNotice, Reject
from keelrack.replay.journal.files import Journal
from keelrack.replay.journal.rebuild import Until, applied, records_until


class Difference(Struct, frozen=True):
    """`where` is the file and the line."""

    seq: int
    time: str
    where: str
    event: Event | None
    recorded: tuple[Decision, ...]
    replayed: tuple[Decision, ...]


class Verification(Struct, frozen=True):
    """`skipped` records were decided by the policy versions in `other_policies`: applied, not checked."""

    passed: int
    skipped: int
    policy: int
    other_policies: tuple[int, ...]
    difference: Difference | None


def verify(journal: Journal, until: Until | None = None) -> Verification:
    """Stop at the first difference, since every later record would rest on it."""
    state = journal.start_state()
    passed = skipped = 0
    others: set[int] = set()
    difference = None
    for record in records_until(journal, until):
        if record.policy is not None and record.policy != POLICY_VERSION:
            state = applied(journal, state, record)
            others.add(record.policy)
            skipped += 1
            continue
        if record.event is None:
            # Only an excerpt of the input is kept, so all that can be checked is that it was refused.
            refusals = tuple(each for each in record.decisions if isinstance(each, Reject))
            replayed: tuple[Decision, ...] = refusals or (Reject(reason="the input did not decode"),)
        else:
            state, replayed = step(state, record.event, record.time_ms, seq=recorded_id(record))
        if replayed != record.decisions and _comparable(replayed) != _comparable(record.decisions):
            event, recorded = record.event, record.decisions
            difference = Difference(record.seq, record.time, journal.where, event, recorded, replayed)
            break
        passed += 1
    return Verification(passed, skipped, POLICY_VERSION, tuple(sorted(others)), difference)


def _comparable(decisions: tuple[Decision, ...]) -> list[Decision]:
    """Without the `metadata` that job notices repeat, which a snapshot of the first release does not hold."""
    return [replace(each, metadata=None) if isinstance(each, JobNotice) else each for each in decisions]
