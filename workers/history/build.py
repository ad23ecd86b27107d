"""Builds a history from a journal file, with no server."""

import tempfile
from collections.abc import Callable
from pathlib import Path

from keelrack.events.errors import BadInput
from keelrack.replay.journal.files import Journal, read_journal
from keelrack.workers.history.projection import Projection
from keelrack.workers.history.query import is_duckdb
from keelrack.workers.history.store import HistoryStore, open_store

BATCH_ROWS = 200_000  # bounds memory

_RECORDS_BETWEEN_LOOKS = 256


def build_database(journal: Path, database: Path, progress: Callable[[int], None] | None = None) -> int:
    """Read a journal file, an event file or an archive, and return its last seq.

    The database takes its name only once it is whole, so a failure leaves an older one intact.
    """
    if journal.is_file() and is_duckdb(journal):
        raise BadInput(f"{journal}: a DuckDB file, not a journal; use --db")
    with tempfile.TemporaryDirectory(dir=database.parent, prefix=f".{database.name}-") as scratch:
        partial = Path(scratch, "partial.duckdb")
        with open_store(partial, create=True) as store:
            seq = _project(read_journal(journal), store, progress)
        partial.replace(database)
    return seq


def _project(journal: Journal, store: HistoryStore, progress: Callable[[int], None] | None) -> int:
    projection = Projection(journal.start_state(), journal.after_seq, journal=journal.id)
    for record in journal.records:
        try:
            projection.add(record)
        except BadInput as error:
            raise BadInput(f"{journal.where}: {error}") from None
        if record.seq % _RECORDS_BETWEEN_LOOKS == 0:
            if progress:
                progress(record.seq)
            if projection.pending_rows >= BATCH_ROWS:
                store.write(projection.take())
    store.write(projection.take())
    return projection.seq
