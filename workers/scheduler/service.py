"""A scheduler's life: follow the journal on standby, lead while it has the lease, and stand by again."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

import anyio
import anyio.abc
import structlog

from keelrack.events import clock
from keelrack.events.errors import Fenced, KeelrackError, Refused, first_error
from keelrack.events.jetstream.cluster import Cluster
from keelrack.events.jetstream.lease import SCHEDULER_LEASE, Lease
from keelrack.events.jetstream.notices import publish_alarm
from keelrack.events.jetstream.streams import StreamOptions, create_streams
from keelrack.events.tasks import beside, last_words
from keelrack.workers.following.checkpoints import Checkpoint
from keelrack.workers.following.replica import Replica
from keelrack.workers.hosting.service import readiness
from keelrack.workers.scheduler import metrics
from keelrack.workers.scheduler.answers import answer_queries
from keelrack.workers.scheduler.housekeeping import Snapshots
from keelrack.workers.scheduler.leader import Leader
from keelrack.workers.scheduler.store import StoreWatch
from keelrack.workers.scheduler.timekeeping import JournalClock, report_steps

SNAPSHOT_EVERY = 50_000
_REFUSED_WAIT_S = 2.0

log = structlog.get_logger()


@dataclass(frozen=True)
class SchedulerOptions:
    streams: StreamOptions = field(default_factory=StreamOptions)
    snapshot_every: int = SNAPSHOT_EVERY
    trust_clock: bool = False


async def run_scheduler(
    cluster: Cluster,
    options: SchedulerOptions,
    *,
    task_status: anyio.abc.TaskStatus[None] = anyio.TASK_STATUS_IGNORED,
) -> None:
    """Run until cancelled. It has started once it leads, or has caught up with another that does."""
    await _Scheduler(cluster, options, task_status.started).run()


class _Scheduler:
    def __init__(self, cluster: Cluster, options: SchedulerOptions, started: Callable[[], None]) -> None:
        self._cluster = cluster
        self._options = options
        self._started = started
        self._ready = False
        self._trusted_offset_s = clock.wall_offset_s() if options.trust_clock else None
        self._lease = Lease(cluster, SCHEDULER_LEASE)
        self._replica = Replica(cluster)
        self._leader: Leader | None = None
        self._store = StoreWatch(cluster)

    async def run(self) -> None:
        with readiness("scheduler", self._is_ready), metrics.reporting(self._checkpoint):
            description = await create_streams(self._cluster, self._options.streams)
            log.info("scheduler started", cluster=self._cluster.name, simulated=description.simulated)
            try:
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(report_steps, self._alarm)
                    tasks.start_soon(self._store.run, lambda: self._lease.held, self._alarm)
                    while True:
                        await self._serve_a_term()
            except* KeelrackError as errors:
                raise first_error(errors) from None

    async def _serve_a_term(self) -> None:
        async with self._replica:
            try:
                await self._stand_by()
                async with self._lease.hold():
                    await self._lead()
            except* Fenced as lost:
                log.warning("no longer the leader", cause=str(first_error(lost)))
            except* Refused as refusals:
                log.error("waiting for room in the store of NATS", cause=str(first_error(refusals)))
                self._announce()
                await anyio.sleep(_REFUSED_WAIT_S)
        self._step_down()

    async def _stand_by(self) -> None:
        """Return with the lease."""
        await self._replica.catch_up()
        if self._restoring():
            log.warning("waiting for a restore to finish; if it was interrupted, run it again")
            self._announce()
            while self._restoring():
                await self._replica.advance()
        async with beside(self._replica.follow):
            await self._lease.acquire(on_wait=self._announce_standby)

    def _announce_standby(self) -> None:
        log.info("standing by", seq=self._replica.seq)
        self._announce()

    async def _lead(self) -> None:
        await self._replica.catch_up()
        if self._restoring():
            return
        position, unsent = self._replica.position, self._replica.unsent
        await self._replica.close()
        snapshots = Snapshots(self._cluster, self._options.snapshot_every)
        start = self._replica.checkpoint
        last_ms = start.head.time_ms if start.head else 0
        server_offset_s = await self._lease.server_offset_s()
        time = JournalClock(self._lease, last_ms, server_offset_s, trusted_offset_s=self._trusted_offset_s)
        leader = self._leader = Leader(
            self._cluster, self._lease, start, position, snapshots, self._store, time
        )
        self._replica = Replica(self._cluster)  # lets go of a state that would only grow old
        try:
            await leader.take_over(unsent)
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(snapshots.run)
                tasks.start_soon(leader.time.report_offsets, self._alarm)
                await tasks.start(answer_queries, self._cluster, self._lease, leader)
                metrics.LEADER.set_function(lambda: self._lease.held)  # not while it is cut off from NATS
                metrics.TAKEOVERS.inc()
                log.info("leading", seq=leader.checkpoint.seq)
                self._announce()
                await leader.run()
        finally:
            metrics.LEADER.set_function(lambda: 0)
            with last_words():
                await leader.resign()

    def _step_down(self) -> None:
        if leader := self._leader:
            # Notices that it could not send are in records that a replica would have to read again.
            all_sent = leader.sent == leader.checkpoint.seq
            self._replica = Replica(self._cluster, leader.checkpoint if all_sent else None)
            self._leader = None

    def _restoring(self) -> bool:
        head = self._replica.checkpoint.head
        return head is not None and head.restoring

    def _announce(self) -> None:
        if not self._ready:
            self._ready = True
            self._started()

    def _is_ready(self) -> bool:
        return self._ready and self._cluster.answers and (self._leader is None or self._lease.held)

    async def _alarm(self, reason: str) -> None:
        """For trouble with the machines, which is no part of the journal."""
        log.error("alarm", reason=reason)
        with suppress(Refused):
            await publish_alarm(self._cluster, reason, "keelrack/scheduler", self._checkpoint().seq)

    def _checkpoint(self) -> Checkpoint:
        return (self._leader or self._replica).checkpoint
