"""The executor's line to the agents: the last word from each, and the means to ask for more."""

import time
from contextlib import suppress
from typing import NoReturn

import anyio
import msgspec
import nats.errors
from nats.aio.msg import Msg

from keelrack.events.jetstream.cluster import Cluster
from keelrack.workers.agent.beacon import BEACON_EVERY_S
from keelrack.workers.agent.protocol import Answer, Heard, Report, Subjects, Word

_ANSWER_WAIT_S = 2.0
_MOST_IN_FLIGHT = 256

_reports = msgspec.json.Decoder(Report)
_answers = msgspec.json.Decoder(Answer)


class Roll:
    """Every executor hears every agent, so none depends on another's memory."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._subjects = Subjects(cluster.name)
        self._in_flight = anyio.Semaphore(_MOST_IN_FLIGHT)
        self.heard: dict[str, Heard] = {}

    async def listen(self) -> None:
        await self._cluster.nc.subscribe(self._subjects.reports, cb=self._receive)

    async def send_beacons(self) -> NoReturn:
        while True:
            await self._publish(self._subjects.beacon, b"")
            await anyio.sleep(BEACON_EVERY_S)

    async def nudge(self, node: str, word: Word | None = None) -> None:
        """Ask for a heartbeat now, without waiting for it."""
        await self._publish(self._subjects.of(node, "ping"), (word or "").encode())

    async def tell(self, node: str, packed: bytes) -> None:
        """Send an order without waiting. Its effect shows in the agent's reports."""
        await self._publish(self._subjects.of(node, "order"), packed)

    async def ping(self, node: str) -> None:
        with suppress(msgspec.DecodeError):
            self._note(node, _reports.decode(await self._request(self._subjects.of(node, "ping"), b"")))

    async def order(self, node: str, packed: bytes) -> Answer | None:
        """None if the agent does not answer, which says nothing of whether it got the order."""
        try:
            answer = _answers.decode(await self._request(self._subjects.of(node, "order"), packed))
        except msgspec.DecodeError:
            return None
        self._note(node, answer.report)
        return answer if answer.report.node == node else None

    async def _publish(self, subject: str, body: bytes) -> None:
        if self._cluster.nc.is_connected:
            with suppress(nats.errors.Error):
                await self._cluster.nc.publish(subject, body)

    async def _request(self, subject: str, body: bytes) -> bytes:
        async with self._in_flight:
            if self._cluster.nc.is_connected:
                with suppress(nats.errors.Error, TimeoutError):
                    return (await self._cluster.nc.request(subject, body, timeout=_ANSWER_WAIT_S)).data
        return b""

    async def _receive(self, message: Msg) -> None:
        with suppress(msgspec.DecodeError):
            report = _reports.decode(message.data)
            if message.subject == self._subjects.of(report.node, "report"):
                self._note(report.node, report)

    def _note(self, node: str, report: Report) -> None:
        if report.node != node:  # permissions go by subject, and an agent may put any name in its report
            return
        last = self.heard.get(node)
        if last is None or last.report.life != report.life or last.report.serial < report.serial:
            self.heard[node] = Heard(report, time.monotonic())
