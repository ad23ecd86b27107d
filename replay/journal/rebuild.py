"""Rebuilds the state from a journal's recorded events and decisions. The policy is never asked."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from keelrack.core import State, apply
from keelrack.core.rebuilding import Misfit, apply_all
from keelrack.events.errors import BadInput
from keelrack.events.schema import Record, to_ms
from keelrack.events.times import iso_time
from keelrack.replay.journal.files import Journal


class Until(NamedTuple):
    """A point in a journal: after record `seq`, or after every record up to and at `time_ms`."""

    seq: int | None = None
    time_ms: int | None = None

    def compare(self, seq: int, time_ms: int) -> int:
        """Negative for a record or a moment before this point, and positive for one after it."""
        return seq - self.seq if self.seq is not None else time_ms - (self.time_ms or 0)


class Rebuilt(NamedTuple):
    """The state after record `seq`, and the time to look at it: that of `Until`, or of the record."""

    state: State
    seq: int
    time_ms: int
    records: int


def parse_until(text: str) -> Until:
    """Read a record's number, or an ISO 8601 date or time. One with no zone is UTC."""
    text = text.strip()
    if text.isascii() and text.isdigit() and len(text) < 20:
        return Until(seq=int(text))
    try:
        time = iso_time(text)
    except ValueError:
        raise BadInput(
            f"{text!r} is neither a record's number nor a time; write 1234 or 2026-03-01T12:00:00Z"
        ) from None
    return Until(time_ms=to_ms(time))


def check_stretch(since: Until | None, until: Until | None) -> None:
    """A record's number and a time cannot be compared without the journal, so such a pair passes."""
    for start, end in zip(since or Until(), until or Until(), strict=True):
        if start is not None and end is not None and start > end:
            raise BadInput("--since lies after --until")


def is_since(record: Record, since: Until | None) -> bool:
    """Whether a record is the one that `since` names or a later one."""
    return since is None or since.compare(record.seq, record.time_ms) >= 0


def records_until(journal: Journal, until: Until | None) -> Iterator[Record]:
    """The records up to `until`. With a record's number nothing beyond is read, not even damage."""
    seq, time_ms = until or Until()
    if journal.snapshot is not None and (
        (seq is not None and seq < journal.after_seq)
        or (time_ms is not None and time_ms < journal.start_state().now_ms)
    ):
        raise BadInput(
            f"{journal.name} starts from a snapshot after record {journal.after_seq}, and cannot show "
            "what came before; use the archive that holds the earlier records"
        )
    if seq == journal.after_seq:
        return
    for record in journal.records:
        if time_ms is not None and record.time_ms > time_ms:
            return
        yield record
        if record.seq == seq:
            return


def applied(journal: Journal, state: State, record: Record) -> State:
    """`apply`, with the file and line in its error."""
    try:
        return apply(state, record)
    except BadInput as error:
        raise BadInput(f"{journal.where}: {error}") from None


def states(
    journal: Journal, until: Until | None = None, since: Until | None = None
) -> Iterator[tuple[State, Record, State]]:
    """Each record of the stretch, between the state before it and the state after it."""
    after = journal.start_state()
    for record in records_until(journal, until):
        before, after = after, applied(journal, after, record)
        if is_since(record, since):
            yield before, record, after


def rebuild(
    journal: Journal, until: Until | None = None, each: Callable[[Record], None] | None = None
) -> Rebuilt:
    """The state at `until`, or at the journal's end if that comes first. `each` sees every record."""
    last: Record | None = None

    def records() -> Iterator[Record]:
        nonlocal last
        for last in records_until(journal, until):
            yield last
            if each:
                each(last)

    try:
        state = apply_all(journal.start_state(), records())
    except Misfit as error:
        raise BadInput(f"{journal.where}: {error}") from None
    seq, time_ms = (last.seq, last.time_ms) if last else (journal.after_seq, state.now_ms)
    if until and until.time_ms is not None:
        time_ms = until.time_ms
    return Rebuilt(state, seq, time_ms, seq - journal.after_seq)
