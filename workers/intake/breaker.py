"""The breaker between health sources and the inbox. Its rule is in `ledger`.

The ledger is one message on the NATS server, which is replaced by compare-and-set. So every gateway,
command and executor counts together. A sender that cannot reach the ledger gets an error, and nothing passes.
"""

import math
import time
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

import anyio
import msgspec
from msgspec.structs import replace
from nats.js.errors import NotFoundError
from prometheus_client import Gauge

from keelrack.events.client.asynchronous import AsyncClient
from keelrack.events.client.results import Receipt
from keelrack.events.errors import KeelrackError
from keelrack.events.jetstream.cluster import REQUEST_TIMEOUT_S, Cluster
from keelrack.events.jetstream.errors import Refused, Unavailable
from keelrack.events.jetstream.inbox import publish_events
from keelrack.events.jetstream.notices import notice_body
from keelrack.events.jetstream.pipeline import Outgoing
from keelrack.events.jetstream.publishing import check_refusal, store_after
from keelrack.events.jetstream.queries import ask_status
from keelrack.events.schema import Alarm, NodeFailed, NodeRecovered
from keelrack.events.schema.reports import RackStatus
from keelrack.workers.intake.ledger import Fleet, HealthEvent, Ledger, Report, Ruling, Sifted, rule_on, sift

T = TypeVar("T")

HELD = Gauge(
    "keelrack_health_held_reports", "Health reports that wait for an operator to confirm or drop them."
)

_SOURCE = "keelrack/breaker"
_WATCH_S = 10


class Breaker:
    def __init__(self, cluster: Cluster, warn: Callable[[str], object]) -> None:
        self._cluster, self._warn = cluster, warn
        self._subject = cluster.subject("leases", "health")  # that stream keeps each subject's last message
        self._writing, self._asking = anyio.Lock(), anyio.Lock()
        self._fleet: Fleet | None = None
        self._asked_s = -math.inf

    async def sift(self, events: Sequence[HealthEvent]) -> Sifted:
        """Sends what is to be held. The caller then sends what has passed."""
        if not events:
            return Sifted(passed=[])
        failures = any(isinstance(event, NodeFailed) for event in events)
        return await self._sift(events, await self._ask_fleet() if failures else None, standing=False)

    async def sift_standing(self, faults: Sequence[NodeFailed], racks: Sequence[RackStatus]) -> Sifted:
        """For a source that names all of its faults each time, and takes one back by leaving it out."""
        return await self._sift(faults, Fleet.of(racks), standing=True)

    async def held(self) -> list[Report]:
        return list((await self._fleet_now()).held.values())

    async def ledger(self) -> Ledger:
        return (await self._cluster.retry("read the breaker's ledger", self._read))[1]

    async def watch(self) -> None:
        """Keeps the metric current, whoever holds a report or rules on it."""
        while True:
            with suppress(KeelrackError):
                HELD.set(len(await self.held()))
            await anyio.sleep(_WATCH_S)

    async def set_share(self, percent: int) -> None:
        await self._change(lambda old: (replace(old, share_percent=percent), None))

    async def drop(self, events: Sequence[NodeFailed], client: AsyncClient) -> list[Receipt]:
        """The reports are marked first, so that no copy is held again."""
        await self._rule(events, "dropped")
        return await client.send_all(
            NodeRecovered(source=_SOURCE, node=event.node, fault=event.fault) for event in events
        )

    async def confirm(self, events: Sequence[NodeFailed], client: AsyncClient) -> list[Receipt]:
        """A report that its source takes back meanwhile is rejected."""
        receipts = await client.send_all(
            replace(event, if_suspected=True) for event in await self._idle_first(list(events))
        )
        await self._rule(events, "confirmed")
        return receipts

    async def _idle_first(self, events: list[NodeFailed]) -> list[NodeFailed]:
        """So that no repair picks a spare that is about to fail."""
        with suppress(Unavailable):
            racks = (await ask_status(self._cluster, most_waiting=0)).racks
            busy = {node.node for rack in racks for node in rack.nodes if node.jobs}
            return sorted(events, key=lambda event: event.node in busy)
        return events

    async def _rule(self, events: Sequence[NodeFailed], ruling: Ruling) -> None:
        await self._change(lambda old: (rule_on(old, events, ruling, int(time.time())), None))

    async def _sift(self, events: Sequence[HealthEvent], fleet: Fleet | None, standing: bool) -> Sifted:
        sifted = await self._change(lambda old: sift(old, events, fleet, int(time.time()), standing))
        await publish_events(self._cluster, sifted.news)
        if fleet:
            HELD.set(len({*fleet.held, *((event.node, event.fault) for event in sifted.held)}))
        for cause in sifted.tripped:
            await self._raise_alarm(cause)
        return sifted

    async def _fleet_now(self) -> Fleet:
        return Fleet.of((await ask_status(self._cluster, most_waiting=0)).racks)

    async def _raise_alarm(self, cause: str) -> None:
        reason = f"too many nodes fail with {cause}, so its reports are held; see `keelrack breaker`"
        self._warn(reason)
        subject, body = (
            self._cluster.subject("notices", "alarm"),
            notice_body(Alarm(reason=reason), 0, _SOURCE, None),
        )
        await self._cluster.retry("raise an alarm", lambda: self._cluster.nc.publish(subject, body))

    async def _ask_fleet(self) -> Fleet | None:
        """Reports that arrive together share one question."""
        arrived_s = time.monotonic()
        async with self._asking:
            if self._asked_s <= arrived_s:
                asked_s = time.monotonic()
                try:
                    self._fleet = await self._fleet_now()
                except Unavailable:
                    self._fleet = None
                self._asked_s = asked_s
            return self._fleet

    async def _change(self, change: Callable[[Ledger], tuple[Ledger, T]]) -> T:
        async def attempt() -> T:
            began_s = time.monotonic()
            revision, old = await self._read()
            new, result = change(old)
            if new != old:
                body = zlib.compress(msgspec.json.encode(new))
                if len(body) > self._cluster.most_bytes:
                    raise Refused(
                        "the breaker can count no more health reports for now; send them again later"
                    )
                message = Outgoing(self._subject, body)
                ack = await store_after(self._cluster, revision, message, REQUEST_TIMEOUT_S, on_subject=True)
                if not ack.seq:
                    check_refusal(self._cluster, "LEASES", ack.error)
                    self._cluster.check_access(began_s)
                    raise TimeoutError(ack.error.description if ack.error else "")  # to be tried again
            return result

        async with self._writing:
            return await self._cluster.retry("update the breaker's ledger", attempt)

    async def _read(self) -> tuple[int, Ledger]:
        stream = self._cluster.stream("LEASES")
        try:
            message = await self._cluster.js.get_last_msg(stream, self._subject)
        except NotFoundError:
            await self._cluster.js.stream_info(stream)  # it may be the stream that is missing
            return 0, Ledger()
        return message.seq or 0, msgspec.json.decode(zlib.decompress(message.data or b""), type=Ledger)
