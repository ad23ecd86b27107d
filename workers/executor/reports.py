"""Publishing what has happened. A full inbox is waited out, since the fact would otherwise be lost."""

import asyncio
from typing import NoReturn

import anyio
import structlog

from keelrack.events.jetstream.cluster import REQUEST_TIMEOUT_S, Cluster
from keelrack.events.jetstream.errors import Refused
from keelrack.events.jetstream.inbox import publish_events
from keelrack.events.jetstream.notices import notice_body
from keelrack.events.jetstream.pipeline import Outgoing
from keelrack.events.jetstream.publishing import read_ack
from keelrack.events.schema import Alarm, Event

_MOST_TOGETHER = 256

log = structlog.get_logger()


async def report(cluster: Cluster, *events: Event) -> None:
    while True:
        try:
            await publish_events(cluster, events)
            return
        except Refused as error:
            log.warning("a report has to wait", cause=str(error))
            await anyio.sleep(1)


async def raise_alarm(cluster: Cluster, reason: str, source: str, seq: int = 0) -> None:
    """Tells the operators. `seq` is the journal's last record, where that is known."""
    log.error("alarm", reason=reason)
    alarm = Outgoing(
        cluster.subject("notices", "alarm"), notice_body(Alarm(reason=reason), seq, source, None)
    )

    async def attempt() -> None:
        (reply,) = await cluster.pipeline.request([alarm], REQUEST_TIMEOUT_S)
        if not read_ack(reply).seq:
            raise TimeoutError

    await cluster.retry("raise an alarm", attempt)


class Reporter:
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
