"""What the executor tells the scheduler and asks of it, apart from the results of commands."""

import math
from collections.abc import Callable
from contextlib import suppress

import anyio
from msgspec.structs import replace

from keelrack.events.errors import KeelrackError
from keelrack.events.jetstream.cluster import Cluster
from keelrack.events.jetstream.inbox import publish_events
from keelrack.events.jetstream.queries import ask_job, ask_settings, ask_status
from keelrack.events.jetstream.streams import Description, describe
from keelrack.events.schema import Command, JobCompleted, Settings
from keelrack.workers.executor.protocol import Progress
from keelrack.workers.kubernetes.record import JobRecord
from keelrack.workers.kubernetes.store import Stored
from keelrack.workers.runtime.supervisor import News

SOURCE = "keelrack/kubernetes"

_FRESH_S = 1
_ANSWER_S = 3
_SETTINGS_S = 2
_LONGEST_SILENCE_S = 60


class SchedulerLink:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._asking = anyio.Lock()
        self._asked_s = -math.inf
        self._sound: frozenset[str] | None = None
        self._settings = Settings(command_timeout_s=0)

    async def journal(self) -> Description:
        """Asked anew each time, since NATS may have lost its store, or been restored."""
        return await describe(self._cluster, "COMMANDS")

    async def report(self, stored: Stored, *events: JobCompleted | News) -> None:
        """Says nothing of work that this scheduler does not know: it may have another job of that name.

        Every executor gives an event the same id, so it counts once.
        """
        if not events or stored.record.unknown or not stored.record.is_in(await self.journal()):
            return
        signed = (replace(each, source=SOURCE, id=each.id and f"{stored.uid}/{each.id}") for each in events)
        await publish_events(self._cluster, signed)

    async def retries_left(self, job: str) -> int:
        status = await ask_job(self._cluster, job)
        return status.retries_left if status else 0

    async def time_limit_at_s(self, command: Command) -> float | None:
        """When the job reaches its time limit, which may have been changed since its command."""
        job = await ask_job(self._cluster, command.job)
        if job is None or job.job_id != command.job_id or job.placed_ms is None or job.time_limit_s is None:
            return None
        return job.placed_ms / 1000 + job.time_limit_s

    def has_abandoned(self, record: JobRecord, journal: Description) -> bool:
        """Whether an operator has said that unknown work of the record's journal may be ended."""
        return self._settings.abandoned_journal == record.word_in(journal)

    async def is_current(self, command: Command) -> bool:
        """Whether this is the newest command of a job that has not ended."""
        job = await ask_job(self._cluster, command.job)
        return job is not None and job.outcome is None and job.generation == command.generation

    def paced(self, progress: Progress) -> Progress:
        """Passes on just enough reports to keep a command from timing out: each is a journal record."""
        last_s = -math.inf

        async def report() -> None:
            nonlocal last_s
            if anyio.current_time() - last_s >= min(self._settings.command_timeout_s / 4, _LONGEST_SILENCE_S):
                last_s = anyio.current_time()
                await progress()

        return report

    async def follow_settings(self) -> None:
        while True:
            with suppress(KeelrackError):
                self._settings = await ask_settings(self._cluster)
            await anyio.sleep(_SETTINGS_S)

    async def lost_nodes(self) -> Callable[[str], bool]:
        """Tells whether the scheduler holds a node for failed or gone. With no answer, none is.

        Kubernetes may think well of a node whose GPU has hung, and on which a pod will never end.
        """
        async with self._asking:
            if anyio.current_time() > self._asked_s + _FRESH_S:
                self._sound = await self._sound_nodes()
                self._asked_s = anyio.current_time()
        sound = self._sound
        return lambda node: sound is not None and node not in sound

    async def _sound_nodes(self) -> frozenset[str] | None:
        with anyio.move_on_after(_ANSWER_S):
            try:
                status = await ask_status(self._cluster, most_waiting=0)
            except KeelrackError:
                return None
            return frozenset(node.node for rack in status.racks for node in rack.nodes if not node.faults)
        return None
