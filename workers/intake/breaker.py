"""The breaker between health sources and the inbox. Its rule is in `ledger`.

The ledger is one note on the NATS server, which is replaced by compare-and-set. So every gateway,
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
from prometheus_client import Gauge

from keelrack.events.client import AsyncClient, Receipt
from keelrack.events.errors import KeelrackError, Refused, Unavailable
from keelrack.events.jetstream.cluster import Cluster
from keelrack.events.jetstream.inbox import publish_events
from keelrack.events.jetstream.notes import read_note, replace_note
from keelrack.events.jetstream.notices import publish_alarm
from keelrack.events.jetstream.queries import ask_rack, ask_status
from keelrack.events.schema import NodeFailed, NodeRecovered
from keelrack.events.schema.reports import RackStatus
from keelrack.workers.intake.findings import Findings, node_events
from keelrack.workers.intake.ledger import Census, HealthEvent, HeldReport, Ledger, Sifted, rule_on, sift

T = TypeVar("T")

HELD = Gauge(
    "keelrack_health_held_reports", "Health reports that wait for an operator to confirm or drop them."
)

_SOURCE = "keelrack/breaker"
_WATCH_S = 10


class HealthChange(msgspec.Struct, frozen=True):
    event: NodeFailed | NodeRecovered
    receipt: Receipt


class HealthResult(msgspec.Struct):
    """`ignored` counts the reports that changed no node, by the reason. `held` wait for an operator."""

    changes: list[HealthChange]
    ignored: dict[str, int]
    held: list[NodeFailed]


class Breaker:
    def __init__(self, cluster: Cluster, warn: Callable[[str], object]) -> None:
        self._cluster, self._warn = cluster, warn
        self._writing, self._asking = anyio.Lock(), anyio.Lock()
        self._census: Census | None = None
        self._asked_s = -math.inf

    async def send(self, findings: Findings, client: AsyncClient) -> HealthResult:
        """An all-clear names no fault, so the scheduler is first asked which ones its node has."""
        open_faults: dict[str, list[str]] = {}
        try:
            for name in findings.cleared_nodes:
                if rack := await ask_rack(self._cluster, node=name):
                    node = next(node for node in rack.nodes if node.node == name)
                    open_faults[name] = [*node.faults, *(each.fault for each in node.suspicions)]
        except Unavailable:
            # The report must be sent again for its all-clears, but the rest should not wait for that.
            sifted = await self.sift(node_events(findings.found, open_faults))
            await client.send_all(sifted.passed, wait=False)
            raise
        sifted = await self.sift(node_events(findings.found, open_faults))
        changes = list(map(HealthChange, sifted.passed, await client.send_all(sifted.passed)))
        dropped = {"an operator has dropped this report": len(sifted.dropped)} if sifted.dropped else {}
        return HealthResult(changes, {**findings.ignored, **dropped}, sifted.held)

    async def sift(self, events: Sequence[HealthEvent]) -> Sifted:
        """Sends what is to be held. The caller then sends what has passed."""
        if not events:
            return Sifted(passed=[])
        failures = any(isinstance(event, NodeFailed) for event in events)
        return await self._sift(events, await self._shared_census() if failures else None, standing=False)

    async def sift_standing(self, faults: Sequence[NodeFailed], racks: Sequence[RackStatus]) -> Sifted:
        """For a source that names all of its faults each time, and takes one back by leaving it out."""
        return await self._sift(faults, Census.of(racks), standing=True)

    async def held(self) -> list[HeldReport]:
        return list(Census.of(await self._racks()).held.values())

    async def watch(self) -> None:
        """Keeps the metric current, whoever holds a report or rules on it."""
        while True:
            with suppress(KeelrackError):
                HELD.set(len(await self.held()))
            await anyio.sleep(_WATCH_S)

    async def share(self, percent: int | None = None) -> int:
        """The share of the fleet that one cause may fail, after setting it if one is given."""
        if percent is None:
            return await self._change(lambda old: (old, old.share_percent))
        return await self._change(lambda old: (replace(old, share_percent=percent), percent))

    async def drop(self, events: Sequence[NodeFailed], client: AsyncClient) -> list[Receipt]:
        """The reports are marked first, so that no copy is held again."""
        await self._change(lambda old: (rule_on(old, events, "dropped", int(time.time())), None))
        return await client.send_all(
            NodeRecovered(source=_SOURCE, node=event.node, fault=event.fault) for event in events
        )

    async def confirm(self, events: Sequence[NodeFailed], client: AsyncClient) -> list[Receipt]:
        """A report that its source takes back meanwhile is rejected."""
        with suppress(Unavailable):  # idle nodes go first, so that no repair picks a spare that is to fail
            busy = {node.node for rack in await self._racks() for node in rack.nodes if node.jobs}
            events = sorted(events, key=lambda event: event.node in busy)
        receipts = await client.send_all(replace(event, if_suspected=True) for event in events)
        await self._change(lambda old: (rule_on(old, events, "confirmed", int(time.time())), None))
        return receipts

    async def _sift(self, events: Sequence[HealthEvent], census: Census | None, standing: bool) -> Sifted:
        sifted = await self._change(lambda old: sift(old, events, census, int(time.time()), standing))
        await publish_events(self._cluster, sifted.news)
        if census:
            HELD.set(len({*census.held, *((event.node, event.fault) for event in sifted.held)}))
        for cause in sifted.tripped:
            reason = f"too many nodes fail with {cause}, so its reports are held; see `keelrack breaker`"
            self._warn(reason)
            with suppress(Refused):  # a full store of notices must not keep the other causes from passing
                await publish_alarm(self._cluster, reason, _SOURCE)
        return sifted

    async def _racks(self) -> Sequence[RackStatus]:
        return (await ask_status(self._cluster, most_waiting=0)).racks

    async def _shared_census(self) -> Census | None:
        """Reports that arrive together share one question."""
        arrived_s = time.monotonic()
        async with self._asking:
            if self._asked_s <= arrived_s:
                asked_s, census = time.monotonic(), None
                with suppress(Unavailable):
                    census = Census.of(await self._racks())
                self._asked_s, self._census = asked_s, census
            return self._census

    async def _change(self, change: Callable[[Ledger], tuple[Ledger, T]]) -> T:
        async def attempt() -> T:
            revision, old = 0, Ledger()
            if note := await read_note(self._cluster, "health"):
                revision = note.seq or 0
                old = msgspec.json.decode(zlib.decompress(note.data or b""), type=Ledger)
            new, result = change(old)
            if new != old:
                if len(body := zlib.compress(msgspec.json.encode(new))) > self._cluster.most_bytes:
                    raise Refused(
                        "the breaker can count no more health reports for now; send them again later"
                    )
                if not await replace_note(self._cluster, "health", revision, body):
                    raise TimeoutError("another sender came first")  # to be tried again
            return result

        async with self._writing:
            return await self._cluster.retry("update the breaker's ledger", attempt)
