"""Works the command queue for any executor: runs each command, reports its result, and only then acks."""

import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import TypeVar

import anyio
import anyio.abc
import msgspec
import structlog
from prometheus_client import Counter, Gauge

from keelrack.events.errors import KeelrackError
from keelrack.events.jetstream.cluster import Cluster
from keelrack.events.jetstream.commands import Delivery, open_queue
from keelrack.events.jetstream.objects import stubs
from keelrack.events.jetstream.streams import ACK_WAIT_S, wait_for_cluster
from keelrack.events.schema import Command, CommandFailed, CommandProgressed, CommandSucceeded, type_of
from keelrack.events.tasks import last_words
from keelrack.workers.executor.protocol import CommandError, Executor, OpenExecutor, Superseded
from keelrack.workers.executor.reports import ReportBatches
from keelrack.workers.hosting.service import readiness

T = TypeVar("T")

TRIES = 3
MOST_DELIVERIES = 10  # beyond this, the command is taken to be what kills the executors
_RECENT_S = 2 * MOST_DELIVERIES * ACK_WAIT_S
_MOST_AT_ONCE = 10_000
_PROGRESS_EVERY_S = 1.0
_REASON_CHARACTERS = 2_000

RESULTS = Counter("keelrack_executor_commands", "Commands that this executor finished with.", ["result"])
IN_PROGRESS = Gauge("keelrack_executor_commands_in_progress", "Commands that this executor is working on.")

log = structlog.get_logger()


@dataclass
class _Work:
    generation: int
    scope: anyio.CancelScope = field(default_factory=anyio.CancelScope)
    over: anyio.Event = field(default_factory=anyio.Event)


async def serve_executor(
    cluster: Cluster,
    open_executor: OpenExecutor,
    *,
    task_status: anyio.abc.TaskStatus[None] = anyio.TASK_STATUS_IGNORED,
) -> None:
    async with open_executor(cluster) as executor:
        await run_executor(cluster, executor, task_status=task_status)


async def run_executor(
    cluster: Cluster,
    executor: Executor,
    *,
    task_status: anyio.abc.TaskStatus[None] = anyio.TASK_STATUS_IGNORED,
) -> None:
    """Run until cancelled. Unfinished commands then go back to the queue."""
    await wait_for_cluster(cluster, "COMMANDS")
    worker = _Worker(cluster, executor)
    room = anyio.Semaphore(_MOST_AT_ONCE, fast_acquire=True)
    try:
        with readiness("executor", lambda: cluster.answers):
            async with anyio.create_task_group() as tasks, open_queue(cluster) as queue:
                tasks.start_soon(worker.keep_deliveries)
                tasks.start_soon(worker.reporter.run)
                log.info("executing", cluster=cluster.name)
                task_status.started()
                while True:
                    deliveries = await queue.take()
                    worker.deliveries.update(deliveries)
                    for delivery in deliveries:
                        await room.acquire()
                        tasks.start_soon(worker.handle, delivery, room)
    finally:
        with last_words():
            for delivery in worker.deliveries:
                await delivery.give_back()


class _Worker:
    def __init__(self, cluster: Cluster, executor: Executor) -> None:
        self.deliveries: set[Delivery] = set()
        self.reporter = ReportBatches(cluster)
        self._cluster = cluster
        self._executor = executor
        self._newest: dict[str, _Work] = {}
        IN_PROGRESS.set_function(self.deliveries.__len__)

    async def keep_deliveries(self) -> None:
        """Tell the queue that this process lives. The scheduler's timeout is another matter."""
        while True:
            await anyio.sleep(ACK_WAIT_S / 5)
            for delivery in list(self.deliveries):
                await delivery.still_working()

    async def handle(self, delivery: Delivery, room: anyio.Semaphore) -> None:
        try:
            command = await self._despite_outages(delivery.command)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError, KeelrackError) as error:
            result = await self._report_unreadable(delivery, error)
        else:
            result = await self._take_turn(command, delivery.count)
        await delivery.done()
        self.deliveries.discard(delivery)
        room.release()
        RESULTS.labels(result).inc()

    async def _take_turn(self, command: Command, deliveries: int) -> str:
        """For one job the highest generation wins, and only one call runs at a time."""
        while (other := self._newest.get(command.job)) and other.generation == command.generation:
            await other.over.wait()  # a repeat: its ack, too, must wait for a stored result
            if not other.scope.cancel_called:
                return "repeated"
        if other and other.generation > command.generation:
            return "superseded"
        work = self._newest[command.job] = _Work(command.generation)
        try:
            if other:
                other.scope.cancel()
                await other.over.wait()
            with work.scope:
                await anyio.lowlevel.checkpoint_if_cancelled()
                return await self._carry_out(command, deliveries)
            return "superseded"
        finally:
            if self._newest.get(command.job) is work:
                del self._newest[command.job]
            work.over.set()

    async def _carry_out(self, command: Command, deliveries: int) -> str:
        job, generation = command.job, command.generation
        try:
            # Deliveries are also lost in outages. A process that a command kills is too young to recall one.
            if deliveries > MOST_DELIVERIES and time.monotonic() - self._cluster.troubled_at > _RECENT_S:
                raise CommandError(f"no executor finished the command in {MOST_DELIVERIES} deliveries")
            restarted = await self._execute(command)
        except Superseded:
            return "superseded"
        except CommandError as error:
            await self._report_failure(job, generation, error)
            return "failed"
        await self.reporter.report(CommandSucceeded(job=job, generation=generation, restarted=restarted))
        log.debug("command carried out", type=type_of(command), job=job, generation=generation)
        return "succeeded"

    async def _execute(self, command: Command) -> bool | None:
        progressed_at = 0.0

        async def progress() -> None:
            nonlocal progressed_at
            if time.monotonic() - progressed_at >= _PROGRESS_EVERY_S:
                progressed_at = time.monotonic()
                await self.reporter.report(CommandProgressed(job=command.job, generation=command.generation))

        tries = 0
        while True:  # not by tenacity, whose set-up would slow every command
            tries += 1
            try:
                return await self._despite_outages(lambda: self._executor.execute(command, progress))
            except (CommandError, Superseded):
                raise
            except Exception as error:
                log.exception("a command broke the executor", job=command.job, generation=command.generation)
                if tries == TRIES:
                    raise CommandError(f"{TRIES} tries failed, the last with {error!r}") from error
            await anyio.sleep(0.25 * 2**tries)

    async def _despite_outages(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """An error counts only if NATS answered all the while. Any other may be the outage's doing."""
        while True:
            began = time.monotonic()
            try:
                return await attempt()
            except Superseded:
                raise
            except Exception as error:
                if self._cluster.answers and self._cluster.troubled_at < began:
                    raise
                log.warning("an error during an outage of NATS; trying again", cause=repr(error))
            await anyio.sleep(1)
            await self._cluster.info("COMMANDS")  # returns once the outage is over

    async def _report_unreadable(self, delivery: Delivery, error: Exception) -> str:
        try:
            stub = stubs.decode(delivery.body)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            stub = None
        if stub and stub.job and stub.generation:
            failure = CommandError(f"the command cannot be read: {error}")
            await self._report_failure(stub.job, stub.generation, failure)
        else:
            log.error("dropped a message that is no command", cause=str(error)[:_REASON_CHARACTERS])
        return "unreadable"

    async def _report_failure(self, job: str, generation: int, error: CommandError) -> None:
        reason = error.reason[:_REASON_CHARACTERS].encode(errors="replace").decode()
        log.warning("command failed", job=job, generation=generation, reason=reason, node=error.node)
        await self.reporter.report(
            CommandFailed(job=job, generation=generation, reason=reason, node=error.node, final=error.final)
        )
