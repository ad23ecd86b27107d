"""Publishing what has happened. A full inbox is waited out, since the fact would otherwise be lost."""

import asyncio
from typing import NoReturn

import structlog

from keelrack.events.errors import Refused
from keelrack.events.jetstream.cluster import Cluster
from keelrack.events.jetstream.inbox import publish_events
from keelrack.events.jetstream.notices import publish_alarm
from keelrack.events.schema import Event
from keelrack.events.tasks import keep_trying

_MOST_TOGETHER = 256

log = structlog.get_logger()


async def report(cluster: Cluster, *events: Event) -> None:
    def tell(error: Refused) -> None:
        log.warning("a report has to wait", cause=str(error))

    await keep_trying(lambda: publish_events(cluster, events), Refused, every_s=1, tell=tell)


async def raise_alarm(cluster: Cluster, reason: str, source: str, seq: int = 0) -> None:
    """Tells the operators. `seq` is the journal's last record, where that is known."""
    log.error("alarm", reason=reason)
    try:
        await publish_alarm(cluster, reason, source, seq)
    except Refused as error:  # a full store must not end the executor
        log.error("the alarm is only in this log", cause=str(error))


class ReportBatches:
    """Sends the reports of many tasks together, which costs far less than a round trip for each."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._waiting: asyncio.Queue[tuple[Event, asyncio.Event]] = asyncio.Queue()

    async def report(self, event: Event) -> None:
        """Return once the event is stored."""
        stored = asyncio.Event()
        self._waiting.put_nowait((event, stored))
        await stored.wait()

    async def run(self) -> NoReturn:
        while True:
            together = [await self._waiting.get()]
            while len(together) < _MOST_TOGETHER and not self._waiting.empty():
                together.append(self._waiting.get_nowait())
            await report(self._cluster, *(event for event, _ in together))
            for _, stored in together:
                stored.set()
