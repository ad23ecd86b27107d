"""Writes a journal again: decided, cut to a stretch of records, or redacted."""

from itertools import chain

from keelrack.core import snapshot
from keelrack.events.textfile import FilePath
from keelrack.replay.changes import is_since
from keelrack.replay.files import Journal, write_journal
from keelrack.replay.rebuild import Until, applied, records_until
from keelrack.replay.redact import redact_record, redact_state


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
    start = snapshot.dump(redact_state(state) if redact else state) if after_seq else None
    written = 0
    with write_journal(path, after_seq=after_seq, snapshot=start) as writer:
        for record in records:
            writer.write(redact_record(record) if redact else record)
            written += 1
    return written
