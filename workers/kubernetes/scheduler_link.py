"""What the executor tells the scheduler and asks of it, apart from the results of commands."""

import math
from contextlib import suppress
from typing import NoReturn

import anyio
from msgspec.structs import replace

from keelrack.events.errors import KeelrackError
from keelrack.events.jetstream.cluster import Cluster
from keelrack.events.jetstream.inbox import publish_events
from keelrack.events.jetstream.queries import ask_settings, ask_status
from keelrack.events.jetstream.streams import Description, describe
from keelrack.events.schema import JobCompleted, Settings
from keelrack.workers.kubernetes.store import StoredRecord
from keelrack.workers.runtime.supervisor import News

SOURCE = "keelrack/kubernetes"

_FRESH_S = 1
_ANSWER_S = 3
_SETTINGS_S = 2


class SchedulerLink:
    def __init__(self, cluster: Cluster) -> None:
        self.settings = Settings(command_timeout_s=0)
        self._cluster = cluster
        self._asking, self._asked_s = anyio.Lock(), -math.inf
        self._sound: set[str] | None = None

    async def journal(self) -> Description:
        """Asked anew each time, since NATS may have lost its store, or been restored."""
        return await describe(self._cluster, "COMMANDS")

    async def report(self, stored: StoredRecord, *events: JobCompleted | News) -> None:
        """Says nothing of work that this scheduler does not know: it may have another job of that name.

        Every executor gives an event the same id, so it counts once.
        """
        if events and not stored.record.unknown and stored.record.is_in(await self.journal()):
            signed = (
                replace(each, source=SOURCE, id=each.id and f"{stored.uid}/{each.id}") for each in events
            )
            await publish_events(self._cluster, signed)

    async def follow_settings(self) -> NoReturn:
        while True:
            with suppress(KeelrackError):
                self.settings = await ask_settings(self._cluster)
            await anyio.sleep(_SETTINGS_S)

    async def sound_nodes(self) -> set[str] | None:
        """The nodes that the scheduler holds for neither failed nor gone, or None if it does not answer."""
        async with self._asking:
            if anyio.current_time() > self._asked_s + _FRESH_S:
                self._sound = None
                with anyio.move_on_after(_ANSWER_S), suppress(KeelrackError):
                    racks = (await ask_status(self._cluster, most_waiting=0)).racks
                    self._sound = {node.node for rack in racks for node in rack.nodes if not node.faults}
                self._asked_s = anyio.current_time()
        return self._sound
