"""Many requests in flight on one reply subscription, which is faster than a task for each."""

import asyncio
from collections.abc import Sequence
from itertools import count
from typing import NamedTuple

import anyio
from nats.aio.client import Client
from nats.aio.msg import Msg


class Outgoing(NamedTuple):
    subject: str
    body: bytes
    headers: dict[str, str] | None = None


class _Flight:
    def __init__(self, size: int) -> None:
        self.replies: list[Msg | None] = [None] * size
        self.missing = size
        self.over = asyncio.Event()


class Pipeline:
    """Takes the place of nats-py's `publish_async`, whose future never resolves on a refusal."""

    def __init__(self, nc: Client) -> None:
        self._nc = nc
        self._inbox = ""
        self._numbers = count()
        self._flights: dict[str, _Flight] = {}

    async def request(self, messages: Sequence[Outgoing], timeout_s: float) -> list[Msg | None]:
        """Send the messages in order. None stands for a reply that did not come."""
        if not self._inbox:  # on first use, because some users may not subscribe to replies at all
            self._inbox = self._nc.new_inbox()
            await self._nc.subscribe(f"{self._inbox}.*.*", cb=self._receive)
        number = str(next(self._numbers))
        flight = self._flights[number] = _Flight(len(messages))
        try:
            for index, (subject, body, headers) in enumerate(messages):
                await self._nc.publish(subject, body, f"{self._inbox}.{number}.{index}", headers)
            with anyio.move_on_after(timeout_s):
                await flight.over.wait()
        finally:
            del self._flights[number]
        return flight.replies

    def give_up(self) -> None:
        """Stop waiting, since the connection is lost."""
        for flight in self._flights.values():
            flight.over.set()

    async def _receive(self, reply: Msg) -> None:
        _, number, index = reply.subject.rsplit(".", 2)
        flight = self._flights.get(number)
        if flight is not None and flight.replies[int(index)] is None:
            flight.replies[int(index)] = reply
            flight.missing -= 1
            if not flight.missing:
                flight.over.set()
