"""The command queue, as a worker takes from it."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import anyio
import msgspec
import nats.errors
from nats.aio.msg import Msg

from keelrack.events.jetstream.cluster import Cluster
from keelrack.events.jetstream.objects import stubs, unspill
from keelrack.events.jetstream.streams import EXECUTORS
from keelrack.events.schema import Command
from keelrack.events.tasks import last_words

_PULL_MESSAGES = 128
_PULL_S = 1.0  # short, so that a worker that freezes soon stops being handed commands

_commands: msgspec.json.Decoder[Command] = msgspec.json.Decoder(Command)


class Delivery:
    """One delivery of a command. An answer that is lost only means another delivery."""

    def __init__(self, cluster: Cluster, message: Msg) -> None:
        self.body = message.data
        self._cluster = cluster
        self._message = message

    @property
    def count(self) -> int:
        """How often the command has been handed out, this time included."""
        return self._message.metadata.num_delivered

    async def command(self) -> Command:
        """Raises msgspec.DecodeError if it is no command, and KeelrackError if its overflow is gone."""
        try:
            return _commands.decode(self.body)
        except msgspec.ValidationError:
            if (name := stubs.decode(self.body).overflow) is None:
                raise
        return _commands.decode(await unspill(self._cluster, name))

    async def done(self) -> None:
        await self._answer(b"+ACK")

    async def still_working(self) -> None:
        await self._answer(b"+WPI")

    async def give_back(self) -> None:
        # Once this worker's last pull has expired: 2.9 loses count of a command that it offers to a dead one.
        await self._answer(b'-NAK {"delay": %d}' % (1.1 * _PULL_S * 1e9))

    async def _answer(self, word: bytes) -> None:
        with suppress(OSError, nats.errors.Error):
            await self._cluster.nc.publish(self._message.reply, word)


class CommandQueue:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._inbox = cluster.nc.new_inbox()
        self._arrived: list[Delivery] = []
        self._news = asyncio.Event()
        self._owed = 0
        self._pulled_at = 0.0
        self._unanswered_since: float | None = None

    async def take(self) -> list[Delivery]:
        """Wait for commands, and return as soon as there is one."""
        while not self._arrived:
            self._news.clear()
            if self._owed > 0 and time.monotonic() - self._pulled_at > 1.5 * _PULL_S:  # it was never answered
                self._cluster.check_access(self._pulled_at)
                self._unanswered_since = self._unanswered_since or self._pulled_at
                await self._cluster.leave_if_silent(self._unanswered_since)
                self._owed = 0
            if self._owed <= 0:
                await self._cluster.retry("take commands", self._pull)
            with anyio.move_on_after(_PULL_S / 4):
                await self._news.wait()
        arrived, self._arrived = self._arrived, []
        return arrived

    async def _pull(self) -> None:
        self._owed, self._pulled_at = _PULL_MESSAGES, time.monotonic()
        subject = f"$JS.API.CONSUMER.MSG.NEXT.{self._cluster.stream('COMMANDS')}.{EXECUTORS}"
        request = msgspec.json.encode({"batch": _PULL_MESSAGES, "expires": int(_PULL_S * 1e9)})
        await self._cluster.nc.publish(subject, request, self._inbox)

    async def _receive(self, message: Msg) -> None:
        if message.reply:
            self._arrived.append(Delivery(self._cluster, message))
            self._owed, self._unanswered_since = self._owed - 1, None
        elif (message.headers or {}).get("Status") == "408":  # any other trouble is sat out, not spun on
            self._owed, self._unanswered_since = 0, None
        self._news.set()


@asynccontextmanager
async def open_queue(cluster: Cluster) -> AsyncIterator[CommandQueue]:
    queue = CommandQueue(cluster)
    try:
        async with cluster.listening(queue._inbox, queue._receive):
            yield queue
    finally:
        with last_words():
            for delivery in queue._arrived:
                await delivery.give_back()
