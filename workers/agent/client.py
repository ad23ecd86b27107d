"""The executor's line to the agents: the last word from each, and the means to ask for more."""

import asyncio
import time
import zlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import NoReturn

import anyio
import msgspec
import nats.errors
from msgspec import structs
from nats.aio.msg import Msg

from keelrack.events.codec import encode
from keelrack.events.jetstream.cluster import Cluster
from keelrack.workers.agent import protocol
from keelrack.workers.agent.protocol import (
    AgentOrder,
    AgentReport,
    EndingNote,
    JournalTimeline,
    LastReport,
    OrderResult,
    Ping,
)

_ANSWER_WAIT_S = 2.0
_MOST_IN_FLIGHT = 256
_COPIES_OF_AN_ENDING = 4

_reports = msgspec.json.Decoder(AgentReport)
_results = msgspec.json.Decoder(OrderResult)


class AgentClient:
    """Every executor hears every agent, so none depends on another's memory.

    `trouble` is set whenever a report shows a rank that may have lost a peer.
    """

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._subjects = protocol.Subjects(cluster.name)
        self._in_flight = anyio.Semaphore(_MOST_IN_FLIGHT)
        self.timeline = JournalTimeline("none")  # until it is told which to follow
        self.heard: dict[str, LastReport] = {}
        self.trouble = asyncio.Event()

    async def listen(self, receipt_for: Callable[[str], protocol.ReportReceipt]) -> None:
        async def receive(message: Msg) -> None:
            with suppress(msgspec.DecodeError):
                report = _reports.decode(message.data)
                if message.subject == self._subjects.of(report.node, "report"):
                    self._note(report.node, report)
                    await self.send(report.node, Ping(receipt=receipt_for(report.node)))

        await self._cluster.nc.subscribe(self._subjects.reports, cb=receive)

    def follow(self, timeline: JournalTimeline) -> None:
        """Sort what was heard anew, for another journal or a restored one."""
        self.timeline = timeline
        for node, (report, at, standbys, unknown) in self.heard.items():
            ranks = report.ranks + standbys + unknown
            self.heard[node] = self._sorted(structs.replace(report, ranks=ranks), at)

    async def send_beacons(self) -> NoReturn:
        while True:
            await self._publish(self._subjects.beacon, b"")
            await anyio.sleep(protocol.BEACON_EVERY_S)

    async def send(self, node: str, ping: Ping) -> None:
        """Do not wait for an answer. An empty ping asks for a heartbeat now."""
        await self._publish(self._subjects.of(node, "ping"), encode(ping))

    async def tell(self, node: str, order: AgentOrder) -> None:
        """Send an order without waiting. Its effect shows in the agent's reports."""
        await self._publish(self._subjects.of(node, "order"), protocol.pack(order))

    async def leave_note(self, nodes: Sequence[str], ending: EndingNote) -> None:
        """A few nodes keep it, spread over the job's racks."""
        for node in nodes[:: -(-len(nodes) // _COPIES_OF_AN_ENDING) or 1]:
            await self.send(node, Ping(ending=ending))

    async def ping(self, nodes: Iterable[str], wait_s: float = _ANSWER_WAIT_S) -> None:
        """Ask for heartbeats, and wait for them."""

        async def ask(node: str) -> None:
            with suppress(msgspec.DecodeError):
                body = await self._request(self._subjects.of(node, "ping"), b"", wait_s)
                self._note(node, _reports.decode(body))

        async with anyio.create_task_group() as tasks:
            for node in nodes:
                tasks.start_soon(ask, node)

    async def recall(self, node: str, timeline: JournalTimeline) -> list[EndingNote] | None:
        """The endings that the node knows of and the restore has lost; None if it does not answer."""
        body = await self._request(self._subjects.of(node, "ping"), encode(Ping(recall=timeline)))
        with suppress(msgspec.DecodeError, zlib.error):
            return protocol.unpack(body, list[EndingNote])
        return None

    async def order(self, node: str, packed: bytes) -> OrderResult | None:
        """None if the agent does not answer, which says nothing of whether it got the order."""
        try:
            answer = _results.decode(await self._request(self._subjects.of(node, "order"), packed))
        except msgspec.DecodeError:
            return None
        self._note(node, answer.report)
        return answer if answer.report.node == node else None

    async def _publish(self, subject: str, body: bytes) -> None:
        if self._cluster.nc.is_connected:
            with suppress(nats.errors.Error):
                await self._cluster.nc.publish(subject, body)

    async def _request(self, subject: str, body: bytes, wait_s: float = _ANSWER_WAIT_S) -> bytes:
        async with self._in_flight:
            if self._cluster.nc.is_connected:
                with suppress(nats.errors.Error, TimeoutError):
                    return (await self._cluster.nc.request(subject, body, timeout=wait_s)).data
        return b""

    def _note(self, node: str, report: AgentReport) -> None:
        if report.node != node:  # permissions go by subject, and an agent may put any name in its report
            return
        last = self.heard.get(node)
        if last is None or last.report.life != report.life or last.report.serial < report.serial:
            self.heard[node] = self._sorted(report, time.monotonic())
            if any(rank.is_troubled for rank in report.ranks):
                self.trouble.set()

    def _sorted(self, report: AgentReport, at: float) -> LastReport:
        known, standbys, unknown = [], [], []
        for rank in report.ranks:
            if rank.standby:
                standbys.append(rank)
            elif self.timeline.knows(rank):
                known.append(rank)
            else:
                unknown.append(rank)
        return LastReport(structs.replace(report, ranks=tuple(known)), at, tuple(standbys), tuple(unknown))
