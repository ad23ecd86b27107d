"""The leader's loop: read the inbox, decide, store one fenced entry, and only then act on it.

What must always be true:

- The state moves on only when the journal has the entry. That entry also says how far the inbox is decided,
  so a leader that dies at any moment leaves each event either decided once or not at all.
- Commands and notices go out after the write, and only under the lease. The next entry notes that they did.
  A new leader first writes an empty entry, which fences out all earlier ones, and sends what may be owed.
- No deadline is judged on stale knowledge. After an outage the timeouts start afresh, and a tick waits until
  whatever could avert it has been decided.
"""

import asyncio
import math
import time
import uuid
from typing import NamedTuple

import anyio
import structlog

from keelrack.core import next_deadline_ms
from keelrack.core.queries import views
from keelrack.events import clock
from keelrack.events.jetstream.cluster import Cluster
from keelrack.events.jetstream.inbox import inbox_end, may_avert_timeouts_after
from keelrack.events.jetstream.journal import Head, InboxPosition, append
from keelrack.events.jetstream.lease import LEASE_S, Lease
from keelrack.events.jetstream.reader import StreamReader, read_stream
from keelrack.events.schema import Alarm, ClockTicked, Record, Reject, SchedulerResumed, type_of
from keelrack.workers.following.checkpoints import Checkpoint
from keelrack.workers.scheduler import metrics
from keelrack.workers.scheduler.batch import Batch
from keelrack.workers.scheduler.housekeeping import Snapshots, trim_inbox
from keelrack.workers.scheduler.outbox import commands_in, resend_notices, send_commands, send_notices
from keelrack.workers.scheduler.store import StoreWatch
from keelrack.workers.scheduler.timekeeping import JournalClock
from keelrack.workers.scheduler.waiting import WaitingEvents

_LONGEST_WAIT_S = 0.5
_LAG_S = 0.25  # after this long a backlog, faults and reports go first
_READ_AHEAD_S = 0.1  # between two batches
_SEND_S = 0.15  # for a batch's notices. A server that syncs each one stores only some 500 a second.
_FEWEST_RECORDS = 16
_FRESH_BACKLOG_S = 5.0
_SLOW_BACKLOG_S = 0.4
_BARREN_TICKS = 50  # after this many in a row that leave a deadline due, ticks come once a second

log = structlog.get_logger()


class _DueTick(NamedTuple):
    """A due tick waits for the inbox up to `end`, where a confirmation may lie unread."""

    end: InboxPosition | None
    asked_at: float
    searched_at: float


class Leader:
    """One term of office. `checkpoint` is always a state that the journal holds."""

    def __init__(
        self,
        cluster: Cluster,
        lease: Lease,
        start: Checkpoint,
        position: int,
        snapshots: Snapshots,
        store: StoreWatch,
        journal_clock: JournalClock,
    ) -> None:
        self.checkpoint = start
        self.waiting = WaitingEvents()
        self.time = journal_clock
        self.sent = start.head.sent if start.head else 0
        self._cluster = cluster
        self._lease = lease
        self._position = position
        self._snapshots = snapshots
        self._store = store
        self._progress = asyncio.Event()
        self._seen_outages: tuple[int, int] | None = None
        self._slept_s = clock.steady_s() - time.monotonic()
        self._due_tick: _DueTick | None = None
        self._commit_s = 0.0
        self._most_records = 4.0 * _FEWEST_RECORDS
        self._barren_ticks = 0
        self._no_tick_before_ms = 0

    async def take_over(self, unsent: list[Record]) -> None:
        """Fence out every earlier leader with an entry, then send what they may not have."""
        await self.waiting.recall(self._cluster, self.checkpoint.head, self.checkpoint.position)
        await self._write(Batch(self.checkpoint, self.time.now_ms()))
        await self._lease.confirm()
        await send_commands(self._cluster, views.open_commands(self.checkpoint.state))
        await resend_notices(self._cluster, unsent)
        self.sent = self.checkpoint.seq
        self._snapshots.offer(self.checkpoint, 0)
        await self.waiting.recall_first_tries(self._cluster, self._journaled())

    async def run(self) -> None:
        """Lead until Fenced is raised."""
        last_read = self._journaled()
        async with (
            anyio.create_task_group() as tasks,
            read_stream(self._cluster, "EVENTS", last_read.seq, last_read.time_ns) as inbox,
        ):
            tasks.start_soon(trim_inbox, self._cluster, self._journaled)
            while True:
                await self._turn(inbox)
                await self._read(inbox)

    async def resign(self) -> None:
        """Note that everything went out, which spares subscribers a repeat from the next leader."""
        head = self.checkpoint.head
        if head and head.sent < self.sent and self._lease.held and self._cluster.nc.is_connected:
            await self._write(Batch(self.checkpoint, self.time.now_ms()))

    async def wait_for_backlog(self) -> None:
        """Return once the journal holds every event that the inbox holds now."""
        end = await inbox_end(self._cluster)
        while not self._journaled().has_reached(end):
            await self._progress.wait()

    async def _read(self, inbox: StreamReader) -> None:
        """Reading is far quicker than deciding, and a fault may lie at the inbox's very end."""
        if not self.waiting or (self._store.is_short and self.waiting.is_searched):
            if self.waiting.has_room:
                self.waiting.extend(await inbox.read(self._time_to_wait_s()))
            else:
                await anyio.sleep(_LONGEST_WAIT_S)
            return
        until = time.monotonic() + _READ_AHEAD_S
        while self.waiting.has_room:
            self.waiting.extend(await inbox.read(until - time.monotonic() if inbox.behind else 0))
            if not inbox.behind or time.monotonic() > until:
                return

    async def _turn(self, inbox: StreamReader) -> None:
        await self._prepare_tick()
        await self._lease.confirm()
        # The time is read before the look for an outage, so that no freeze can come between unnoticed.
        batch = Batch(self.checkpoint, self.time.now_ms(), self._commit_s, self._most_records)
        if self._had_outage():
            self._due_tick = None
            if next_deadline_ms(batch.state) is not None:
                batch.decide(SchedulerResumed())
        if self.waiting.busy_s > _LAG_S or self._store.is_short:
            self.waiting.take_urgent(batch)
        if not self._store.is_short:
            self.waiting.take_in_turn(batch)
        busy = self.waiting or batch.inbox != self._journaled()
        waited_s = self.time.server_s() - batch.inbox.time_ns / 1e9 if busy and batch.inbox.seq else 0.0
        if self._due_tick and time.monotonic() - self._due_tick.asked_at > _FRESH_BACKLOG_S:
            self._due_tick = None  # more may have piled up behind it
        elif self._due_tick and self.waiting.clear_for_a_tick(batch, self._due_tick.end):
            self._due_tick = None
            self._tick(batch)
        if batch.records or batch.passed or batch.inbox != self._journaled():
            began = time.monotonic()
            await self._commit(batch)
            self._commit_s = time.monotonic() - began
        metrics.LAG_EVENTS.set(len(self.waiting) + inbox.behind)
        metrics.LAG_SECONDS.set(max(0.0, waited_s))

    async def _prepare_tick(self) -> None:
        now = time.monotonic()
        if self._due_tick is None:
            if self._next_tick_ms() <= self.time.now_ms():
                self._due_tick = _DueTick(await inbox_end(self._cluster), now, now)
        elif now - self._due_tick.searched_at > _SLOW_BACKLOG_S and (read := self.waiting.last_read):
            # A single server that syncs delivers nothing until it has stored a whole burst, but it answers.
            if await may_avert_timeouts_after(self._cluster, read.seq):
                self._due_tick = self._due_tick._replace(searched_at=now)
            else:
                self._due_tick = _DueTick(read, now, now)

    async def _commit(self, batch: Batch) -> None:
        write_s = await self._write(batch)
        began = time.perf_counter()
        await self._lease.confirm()  # a leader that froze after its write leaves these to its successor
        await send_commands(self._cluster, commands_in(batch.records))
        await send_notices(self._cluster, batch.records)
        if len(batch.records) >= _FEWEST_RECORDS:  # a far server's round trips are no reason to send fewer
            pace = len(batch.records) / (time.perf_counter() - began)
            self._most_records = max(_FEWEST_RECORDS, pace * max(_SEND_S, 3 * write_s))
        self.sent = self.checkpoint.seq
        self._progress.set()
        self._progress = asyncio.Event()
        self._snapshots.offer(self.checkpoint, len(batch.lines))
        metrics.count(batch.records)
        _log_decisions(batch.records)

    async def _write(self, batch: Batch) -> float:
        """Return how long it took."""
        head = Head(
            write=uuid.uuid4().hex,
            first=batch.first,
            count=len(batch.records),
            time_ms=batch.time_ms,
            inbox=batch.inbox,
            sent=self.sent,
            passed=tuple(batch.passed),
            passed_since=self.waiting.passed_since(batch, self._position),
        )
        started = time.perf_counter()
        self._position = await append(self._cluster, self._position, head, bytes(batch.lines))
        metrics.WRITE_SECONDS.observe(took_s := time.perf_counter() - started)
        self.checkpoint = Checkpoint(batch.state, head.last, self._position, head)
        return took_s

    def _had_outage(self) -> bool:
        """Since the last call, or on the first. The lease cannot tell that the machine was suspended."""
        outages = (self._lease.lapses, self._cluster.disconnects)
        slept_s = clock.steady_s() - time.monotonic()
        had = outages != self._seen_outages or slept_s - self._slept_s > LEASE_S or not self._lease.held
        self._seen_outages, self._slept_s = outages, slept_s
        return had

    def _tick(self, batch: Batch) -> None:
        if (deadline := next_deadline_ms(batch.state)) is None or deadline > batch.time_ms:
            return
        batch.decide(ClockTicked())
        still_due = (deadline := next_deadline_ms(batch.state)) is not None and deadline <= batch.time_ms
        barren = still_due and not commands_in(batch.records[-1:])
        self._barren_ticks = self._barren_ticks + 1 if barren else 0
        if self._barren_ticks >= _BARREN_TICKS:
            self._no_tick_before_ms = self.time.now_ms() + 1000

    def _next_tick_ms(self) -> float:
        deadline = next_deadline_ms(self.checkpoint.state)
        return math.inf if deadline is None else max(deadline, self._no_tick_before_ms)

    def _time_to_wait_s(self) -> float:
        if self._due_tick:
            return _LONGEST_WAIT_S
        return min(_LONGEST_WAIT_S, (self._next_tick_ms() - self.time.now_ms()) / 1000)

    def _journaled(self) -> InboxPosition:
        return self.checkpoint.head.inbox if self.checkpoint.head else InboxPosition()


def _log_decisions(records: list[Record]) -> None:
    for record in records:
        for decision in record.decisions:
            if isinstance(decision, Alarm):
                cause = type_of(record.event) if record.event else None
                log.error("alarm", seq=record.seq, event_type=cause, reason=decision.reason)
            elif isinstance(decision, Reject):
                log.debug("rejected", seq=record.seq, reason=decision.reason)
