"""The projector service: follows the journal, and publishes a fresh copy of the history every second.

The file must never mix two journals. So whenever the journal may have changed under the projector, as at a
lost connection, it drops what it has not written, and starts again by checking its file against the journal.
Rows and position are written in one transaction, so being killed is no different.
"""

import asyncio
import logging
import time
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import anyio
import structlog
from anyio.to_thread import run_sync
from prometheus_client import Gauge

from keelrack.events import clock
from keelrack.events.errors import BadInput, JournalGap, KeelrackError, NoCluster
from keelrack.events.jetstream.cluster import Cluster
from keelrack.events.jetstream.journal import JournalEntry, JournalReader, follow_journal, last_head
from keelrack.events.jetstream.streams import describe, wait_for_cluster
from keelrack.events.tasks import keep_trying
from keelrack.workers.history.build import BATCH_ROWS
from keelrack.workers.history.copies import HistoryFiles, own_copies
from keelrack.workers.history.projection import Projection
from keelrack.workers.history.starting import take_up
from keelrack.workers.history.status import CopyStatus, write_status
from keelrack.workers.history.store import Unusable, Unwritable
from keelrack.workers.hosting.service import readiness

_LAST_READ_S = 3.0
# Much of a write's cost is the same for any batch, so a projector that lags makes its batches larger.
_FAR_BEHIND = 2_000  # records
_CATCHING_UP = 3  # times the usual interval
_RECORDS_AT_ONCE = 16  # under `keelrack up`, the scheduler waits its turn on the same event loop

_SEQ = Gauge("keelrack_projector_seq", "The last record in the published copy.")
_LAG = Gauge("keelrack_projector_lag_records", "Records that the published copy lacked when it was made.")
_AS_OF = Gauge("keelrack_projector_as_of_timestamp_seconds", "The copy has every record up to this time.")
_PUBLISH = Gauge("keelrack_projector_publish_seconds", "Time taken to write and publish the latest copy.")

log = structlog.get_logger()


class _Interrupted(KeelrackError):
    """The journal may no longer be the one that was being read."""


_SETBACKS = (_Interrupted, JournalGap, NoCluster, Unusable)


async def run_projector(
    cluster: Cluster, database: Path, *, archive: Path | None = None, interval_s: float = 1.0
) -> None:
    """Keep `database` until cancelled, and then publish what the journal holds one last time."""
    run: _Follower | None = None

    def start_again(level: int, message: str, error: Exception) -> None:
        nonlocal run
        run = None
        log.log(level, message, cause=str(error))

    async def follow() -> None:
        nonlocal run
        async with _start(cluster, copies, archive) as run:
            await run.keep(interval_s)

    setback = partial(start_again, logging.WARNING, "checking the history against the journal")
    full_disk = partial(start_again, logging.ERROR, "the history cannot be written; trying again")
    with own_copies(database) as copies, readiness("projector", lambda: run is not None and cluster.answers):
        try:  # under `keelrack up`, giving up would end the scheduler too
            checked = partial(keep_trying, follow, _SETBACKS, every_s=0.25, tell=setback)
            await keep_trying(checked, (Unwritable, OSError), every_s=5 * min(interval_s, 1), tell=full_disk)
        except anyio.get_cancelled_exc_class():
            if run is None and cluster.nc.is_connected:  # stopped before it had begun
                with (
                    anyio.move_on_after(_LAST_READ_S, shield=True),
                    suppress(*_SETBACKS, Unwritable, OSError),
                ):
                    async with _start(cluster, copies, archive) as run:
                        await run.finish()
            raise


@asynccontextmanager
async def _start(cluster: Cluster, copies: HistoryFiles, archive: Path | None) -> AsyncIterator["_Follower"]:
    await wait_for_cluster(cluster)
    identity, disconnects = await _identity(cluster), cluster.disconnects
    projection = await take_up(cluster, copies, archive)
    log.info("projecting", database=str(copies.public), after_seq=projection.seq)
    async with follow_journal(cluster, projection.seq) as journal:
        yield _Follower(cluster, identity, disconnects, journal, projection, copies)


async def _identity(cluster: Cluster) -> tuple[str, int]:
    """A restore keeps the journal's id, but goes on from an earlier record in another way."""
    description = await describe(cluster)
    return description.id, description.restored_ms


@dataclass
class _Follower:
    """Following one journal over one connection. A thread writes one batch while the next is read."""

    _cluster: Cluster
    _identity: tuple[str, int]
    _disconnects: int
    _journal: JournalReader
    _projection: Projection
    _copies: HistoryFiles
    _unread: deque[JournalEntry] = field(default_factory=deque)
    _published: int | None = None
    _publish_s: float = 0.0

    async def keep(self, interval_s: float) -> None:
        try:
            await self._read(0)
            while True:
                end, end_ms = await self._look()
                wait_s = interval_s * (_CATCHING_UP if end - self._projection.seq > _FAR_BEHIND else 1)
                # No cancel scope reaches this task, so a batch that has been taken is always written.
                publishing = asyncio.create_task(self._publish(end, end_ms))
                try:
                    # A large file takes long to copy, and the disk should be idle half of the time.
                    await self._read(max(wait_s, 2 * self._publish_s))
                finally:
                    with anyio.CancelScope(shield=True):
                        await publishing
        except anyio.get_cancelled_exc_class():
            with anyio.CancelScope(shield=True), suppress(Unusable):
                await self.finish()
            raise

    async def _read(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        while self._projection.pending_rows < BATCH_ROWS:
            if self._unread:
                await anyio.lowlevel.checkpoint()
                await self._add(self._unread.popleft())
            else:
                entries = await self._journal.read(max(0, until - time.monotonic()))
                if self._cluster.disconnects != self._disconnects:  # the server may have lost its last writes
                    raise _Interrupted("the connection was lost")
                self._unread.extend(entries)
            if time.monotonic() >= until:
                return

    async def _add(self, entry: JournalEntry) -> None:
        for count, record in enumerate(entry.records(), 1):
            try:
                self._projection.add(record)
            except BadInput as error:
                await self._look()
                raise KeelrackError(f"the journal of {self._cluster} is damaged: {error}") from error
            if count % _RECORDS_AT_ONCE == 0:
                await anyio.lowlevel.cancel_shielded_checkpoint()

    async def _look(self) -> tuple[int, int]:
        """The journal's last record, and a time up to which that is all."""
        now_ms = clock.now_ms()
        head = await last_head(self._cluster)
        if await _identity(self._cluster) != self._identity:
            raise _Interrupted("the journal was replaced")
        return head.last if head else 0, now_ms

    async def _publish(self, end: int, end_ms: int) -> None:
        batch, seq, copies = self._projection.take(), self._projection.seq, self._copies
        as_of_ms = end_ms if seq >= end else self._projection.now_ms

        def publish() -> None:
            began = time.monotonic()
            if seq != self._published:
                copies.write(batch, seq)
            if seq != self._published or not copies.public.exists():
                copies.publish()
                self._published, self._publish_s = seq, time.monotonic() - began
            write_status(copies.public, CopyStatus(self._identity[0], seq, as_of_ms))

        await run_sync(publish)
        _SEQ.set(seq)
        _LAG.set(max(0, end - seq))
        _AS_OF.set(as_of_ms / 1000)
        _PUBLISH.set(self._publish_s)

    async def finish(self) -> None:
        end, end_ms = self._projection.seq + 1, 0  # with no server to ask, there may be more
        with anyio.move_on_after(_LAST_READ_S), suppress(JournalGap, NoCluster, _Interrupted):
            if self._cluster.nc.is_connected:
                end, end_ms = await self._look()
                while self._projection.seq < end and self._projection.pending_rows < BATCH_ROWS:
                    await self._read(0.05)
        with anyio.CancelScope(shield=True):
            await self._publish(end, end_ms)
