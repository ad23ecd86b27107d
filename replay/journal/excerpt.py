"""Writes a journal again: decided, cut to a stretch of records, or redacted."""

from contextlib import AbstractContextManager
from itertools import chain

from keelrack.core import State, snapshot
from keelrack.events.textfile import FilePath
from keelrack.replay.journal.files import Journal, JournalWriter, write_journal
from keelrack.replay.journal.rebuild import Until, applied, is_since, records_until
from keelrack.replay.journal.redact import redact_record, redact_state


def open_excerpt(
    path: FilePath, state: State | None, after_seq: int, *, redact: bool = False, journal_id: str = ""
) -> AbstractContextManager[JournalWriter]:
    """A file for the records that follow `state`. With `redact`, the caller owes redacted records."""
    start = snapshot.dump(redact_state(state) if redact else state) if state and after_seq else None
    return write_journal(path, after_seq=after_seq, snapshot=start, journal_id=journal_id)


def write_excerpt(
    journal: Journal, path: FilePath, *, since: Until | None, until: Until | None, redact: bool
) -> int:
    """Returns the number of records written. A snapshot stands in for those before `since`."""
    state, after_seq = journal.start_state(), journal.after_seq
    records = records_until(journal, until)
    for record in records:
        if is_since(record, since):
            records = chain([record], records)
            break
        state, after_seq = applied(journal, state, record), record.seq
    written = 0
    with open_excerpt(path, state, after_seq, redact=redact, journal_id=journal.id) as writer:
        for record in records:
            writer.write(redact_record(record) if redact else record)
            written += 1
    return written
