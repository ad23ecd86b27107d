"""The projector's files: the one that it writes, and the copy that everyone else opens.

DuckDB lets nobody read a file while it is being written, and a reader would shut the writer out.
"""

import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from keelrack.events.errors import BadInput, KeelrackError
from keelrack.workers.history.query import is_duckdb
from keelrack.workers.history.rows import Batch, Stored
from keelrack.workers.history.status import beside
from keelrack.workers.history.store import Unusable, open_store
from keelrack.workers.hosting.disk import try_lock


class HistoryFiles:
    """Every method blocks, so the projector calls them in a thread."""

    def __init__(self, public: Path) -> None:
        self.public = public
        self.private = beside(public, "work")
        self._seq = 0

    def load(self) -> Stored:
        with open_store(self.private) as store:
            stored = store.stored()
        self._seq = stored["coverage"][0]["last_seq"]
        return stored

    def discard(self) -> None:
        for path in (beside(self.private, "wal"), self.private):
            path.unlink(missing_ok=True)

    def create(self) -> None:
        self.discard()
        with open_store(self.private, create=True):
            self._seq = 0

    def write(self, batch: Batch, seq: int) -> None:
        with open_store(self.private) as store:
            if store.coverage()["last_seq"] != self._seq:
                raise Unusable(f"{self.private} was replaced")
            store.write(batch)
        self._seq = seq

    def publish(self) -> None:
        """Readers keep the copy that they have open, and the next to come gets the new one."""
        partial = beside(self.public, "partial")
        try:
            shutil.copyfile(self.private, partial)
        except FileNotFoundError:
            raise Unusable(f"{self.private} is missing") from None
        # A reader who wrote to the old copy has left a log, which DuckDB would apply to the new one.
        beside(self.public, "wal").unlink(missing_ok=True)
        partial.replace(self.public)

    def set_aside(self) -> Path | None:
        """Keep the copy under another name, since it may be the last trace of records that are gone."""
        if not self.public.exists():
            return None
        stamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(self.public.stat().st_mtime))
        return shutil.copyfile(self.public, self.public.with_stem(f"{self.public.stem}-until-{stamp}"))


@contextmanager
def own_copies(public: Path) -> Iterator[HistoryFiles]:
    """Hold the files against a second projector. The lock goes with the process, however that ends."""
    public.parent.mkdir(parents=True, exist_ok=True)
    if public.exists() and not beside(public, "lock").exists() and not is_duckdb(public):
        raise BadInput(f"{public} is not a DuckDB file, and would be overwritten; choose another name")
    if (lock := try_lock(beside(public, "lock"))) is None:
        raise KeelrackError(f"another projector keeps {public}; stop it, or choose another file")
    try:
        yield HistoryFiles(public)
    finally:
        os.close(lock)
