"""The chores beside the leader's loop: saving snapshots and trimming the inbox."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

import anyio
import structlog

from keelrack.events.errors import Unavailable
from keelrack.events.jetstream.cluster import Cluster
from keelrack.events.jetstream.inbox import trim_inbox_before
from keelrack.events.jetstream.journal import InboxPosition
from keelrack.workers.following import checkpoints
from keelrack.workers.following.checkpoints import Checkpoint
from keelrack.workers.scheduler import metrics

_SNAPSHOT_BYTES = 256 * 2**20  # of journal; large records slow a restart as many records do
_TRIM_EVERY_S = 1.0
# A server that does not sync each write can lose two minutes of journal with the power. The events
# are then decided again, so they are kept for longer than that while there is room.
_KEEP_EVENTS_S = 150.0
_CROWDED = 0.25

log = structlog.get_logger()


class Snapshots:
    """Saves one every so many records, off the loop's path: a state never changes once it is made."""

    def __init__(self, cluster: Cluster, every: int) -> None:
        self._cluster = cluster
        self._every = every
        self._saved_seq = 0
        self._bytes = 0
        self._latest: Checkpoint | None = None
        self._due = asyncio.Event()

    def offer(self, checkpoint: Checkpoint, written_bytes: int) -> None:
        """Its notices must have gone out, since whoever starts from it will not see their records."""
        self._latest = checkpoint
        self._bytes += written_bytes
        if self._is_due(checkpoint):
            self._due.set()

    async def run(self) -> NoReturn:
        self._saved_seq = await checkpoints.newest_snapshot_seq(self._cluster)
        metrics.SNAPSHOT_SEQ.set(self._saved_seq)
        while True:
            await self._due.wait()
            self._due.clear()
            if (checkpoint := self._latest) and self._is_due(checkpoint):
                self._saved_seq, self._bytes = checkpoint.seq, 0
                await self._save(checkpoint)

    def _is_due(self, checkpoint: Checkpoint) -> bool:
        return abs(checkpoint.seq - self._saved_seq) >= self._every or self._bytes >= _SNAPSHOT_BYTES

    async def _save(self, checkpoint: Checkpoint) -> None:
        try:
            saved = await checkpoints.save_snapshot(self._cluster, checkpoint)
            await checkpoints.prune_snapshots(self._cluster, saved)
        except Exception:  # scheduling goes on without; only the next start is slower
            log.exception("snapshot failed", seq=checkpoint.seq)
        else:
            metrics.SNAPSHOT_SEQ.set(checkpoint.seq)
            log.info("snapshot saved", seq=checkpoint.seq)


async def trim_inbox(cluster: Cluster, journaled: Callable[[], InboxPosition]) -> NoReturn:
    """The last message in the journal stays, because it is how a leader finds its place again."""
    marks: deque[tuple[float, InboxPosition]] = deque()
    while True:
        await anyio.sleep(_TRIM_EVERY_S)
        marks.append((time.monotonic(), journaled()))
        info = await cluster.info("EVENTS")
        size = info.config.max_bytes or 0
        fill = info.state.bytes / size if size > 0 else 0.0
        metrics.INBOX_FILL.set(fill)
        replicas = (info.cluster and info.cluster.replicas) or []
        metrics.REPLICAS_BEHIND.set(sum(bool(each.offline or not each.current) for each in replicas))
        keep_from = InboxPosition()
        while marks and (fill > _CROWDED or time.monotonic() - marks[0][0] > _KEEP_EVENTS_S):
            _, keep_from = marks.popleft()
        if keep_from.seq > info.state.first_seq:
            with suppress(Unavailable):
                await trim_inbox_before(cluster, keep_from)
