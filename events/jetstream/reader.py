"""Reading a stream in order from a position, with no gap and no repeat, across reconnects.

nats-py's `fetch` waits to fill its batch, and its ordered consumer drops what overflows. Here a
pull request stays open on the server, so a lone message arrives at once and a backlog in bulk.

Sequence numbers alone cannot say where to go on. They are given out again by a stream that was made
anew or lost its tail. So each new consumer starts at the last message read, and must find that
message's time there. If it does not, the reader goes by time instead.
"""

import asyncio
import math
import time
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime, timedelta
from typing import Literal, NamedTuple

import anyio
import nats.errors
from nats.aio.msg import Msg
from nats.js.api import AckPolicy, ConsumerConfig, DeliverPolicy

from keelrack.events.codec import encode
from keelrack.events.errors import Unavailable
from keelrack.events.jetstream.cluster import Cluster, Stream
from keelrack.events.tasks import last_words

_PULL_MESSAGES = 2_000
_PULL_BYTES = 16 * 2**20
_PULL_S = 1.0
_SILENCE_S = 2.5  # a pull ends with a status after _PULL_S, so this much silence means a lost consumer
_STALL_S = 2.0
_IDLE_CONSUMER_S = 30
_LOOK_BACK_S = 1.0


class StreamMessage(NamedTuple):
    """A message, with the sequence number and the time that its stream gave it."""

    seq: int
    time_ns: int
    subject: str
    body: bytes
    headers: dict[str, str] | None


def to_datetime(time_ns: int) -> datetime:
    return datetime(1970, 1, 1, tzinfo=UTC) + timedelta(microseconds=time_ns // 1000)


class StreamReader:
    """`behind` is how many messages the server last said were still to come."""

    def __init__(self, cluster: Cluster, stream: Stream, seq: int, time_ns: int, subject: str | None) -> None:
        self.behind = 0
        self._cluster = cluster
        self._kind: Stream = stream
        self._stream = cluster.stream(stream)
        self._subject = subject
        self._seq, self._time_ns = seq, time_ns  # of the last message read; a time of 0 is unknown
        self._finding: Literal["by number", "by time"] | None = None
        self._inbox = cluster.nc.new_inbox()
        self._arrived: list[StreamMessage] = []
        self._news = asyncio.Event()
        self._consumer: str | None = None
        self._broken = True
        self._disconnects = 0
        self._delivered = 0
        self._owed = 0
        self._heard_at = 0.0
        self._moved_at = time.monotonic()
        self._end_seen = 0

    async def read(self, timeout_s: float = math.inf) -> list[StreamMessage]:
        """Whatever has arrived, as soon as there is any; nothing after the timeout."""
        until = time.monotonic() + timeout_s
        while not self._arrived:
            await self._keep_pulling()
            if self._arrived:
                break
            left_s = until - time.monotonic()
            if left_s <= 0:
                await anyio.lowlevel.checkpoint()
                break
            self._news.clear()
            with anyio.move_on_after(min(left_s, _PULL_S)):
                await self._news.wait()
        if not self._owed and not self._broken:
            await self._pull()  # the server sends the next batch while the caller works on this one
        arrived, self._arrived = self._arrived, []
        return arrived

    async def _check_for_stall(self) -> None:
        """A consumer lives on one replica, and answers as usual when that replica has stopped following."""
        if self._end_seen > self._seq:
            self._broken = True
        self._end_seen = 0
        with suppress(Unavailable):
            info = await self._cluster.once("look", lambda: self._cluster.look(self._kind))
            self._end_seen = info.state.last_seq if info.state.messages else 0
        self._moved_at = time.monotonic()

    async def _keep_pulling(self) -> None:
        if self._subject is None and self._cluster.clustered and time.monotonic() - self._moved_at > _STALL_S:
            await self._check_for_stall()
        silent = self._owed and time.monotonic() - self._heard_at > _SILENCE_S
        if self._broken or silent or self._disconnects != self._cluster.disconnects:
            self._cluster.check_access(self._heard_at or math.inf)
            await self._cluster.retry(f"read the stream {self._stream}", self._replace_consumer)
        if not self._owed:
            await self._pull()

    async def _replace_consumer(self) -> None:
        await self._drop_consumer()
        self._disconnects = self._cluster.disconnects
        name = uuid.uuid4().hex
        if self._time_ns:
            self._finding = self._finding or "by number"
        by_time = self._finding == "by time"
        config = ConsumerConfig(
            name=name,
            deliver_policy=DeliverPolicy.BY_START_TIME if by_time else DeliverPolicy.BY_START_SEQUENCE,
            opt_start_time=to_datetime(self._time_ns) if by_time else None,
            opt_start_seq=None if by_time else self._seq if self._finding else self._seq + 1,
            filter_subject=self._subject,  # one filter only: 2.9 ignores a list of them
            ack_policy=AckPolicy.NONE,
            inactive_threshold=_IDLE_CONSUMER_S,
            mem_storage=True,
            num_replicas=1,
        )
        info = await self._cluster.js.add_consumer(self._stream, config)
        self.behind = info.num_pending or 0
        self._consumer, self._broken, self._delivered, self._owed = name, False, 0, 0
        if self._finding == "by number" and not self.behind:
            self._finding = "by time"
            await self._replace_consumer()

    async def _drop_consumer(self) -> None:
        """A courtesy that awaits no answer: the server drops an idle consumer by itself."""
        name, self._consumer, self._broken = self._consumer, None, True
        if name and self._cluster.nc.is_connected:
            subject = f"$JS.API.CONSUMER.DELETE.{self._stream}.{name}"
            await self._cluster.nc.publish(subject, reply=f"{self._inbox}.dropped")

    async def _pull(self) -> None:
        request = {"batch": _PULL_MESSAGES, "max_bytes": _PULL_BYTES, "expires": int(_PULL_S * 1e9)}
        self._owed, self._heard_at = _PULL_MESSAGES, time.monotonic()
        subject = f"$JS.API.CONSUMER.MSG.NEXT.{self._stream}.{self._consumer}"
        try:
            await self._cluster.nc.publish(subject, encode(request), f"{self._inbox}.{self._consumer}")
        except (OSError, nats.errors.Error):
            self._broken = True

    async def _receive(self, message: Msg) -> None:
        if self._broken:
            return
        if message.reply:
            # $JS.ACK.<stream>.<consumer>.<deliveries>.<stream seq>.<consumer seq>.<time>.<pending>, with
            # a domain and an account in front on newer servers.
            tokens = message.reply.split(".")
            consumer, _, seq, delivered, time_ns, pending = tokens[3:9] if len(tokens) == 9 else tokens[5:11]
            if consumer != self._consumer:
                return
            self._delivered += 1
            if int(delivered) != self._delivered:
                self._broken = True
            elif self._is_new(int(seq), int(time_ns)):
                self._arrived.append(
                    StreamMessage(int(seq), int(time_ns), message.subject, message.data, message.headers)
                )
                self._seq, self._time_ns, self._moved_at = int(seq), int(time_ns), time.monotonic()
            self._owed = max(0, self._owed - 1)
            self.behind = int(pending)
        elif message.subject.endswith(f".{self._consumer}"):
            self._end_pull(message.headers or {})
        self._heard_at = time.monotonic()
        self._news.set()

    def _is_new(self, seq: int, time_ns: int) -> bool:
        if self._finding is None:
            return seq > self._seq  # the server moves a start beyond the stream's end back to it
        if time_ns == self._time_ns:
            self._finding, self._seq = None, seq
        elif self._finding == "by number":
            self._finding, self._broken = "by time", True
        elif time_ns > self._time_ns:
            self._finding = None
            return True
        return False

    def _end_pull(self, status: dict[str, str]) -> None:
        description = status.get("Description", "")
        if description == "Batch Completed":  # the count has already told, and the next pull may be open
            return
        # The server says what it did not send. Any other shortfall was lost on the way.
        unsent = int(status.get("Nats-Pending-Messages", self._owed))
        ordinary = status.get("Status") == "408" or "MaxBytes" in description
        self._broken = not ordinary or unsent != self._owed
        self._owed = 0


@asynccontextmanager
async def read_stream(
    cluster: Cluster, stream: Stream, after: int, time_ns: int = 0, *, subject: str | None = None
) -> AsyncIterator[StreamReader]:
    """Read what follows the message number `after`, which was stored at `time_ns` if that is known."""
    reader = StreamReader(cluster, stream, after, time_ns, subject)
    async with cluster.listening(f"{reader._inbox}.*", reader._receive):
        try:
            await reader._keep_pulling()
            yield reader
        finally:
            with last_words():
                await reader._drop_consumer()


async def last_messages(
    cluster: Cluster, stream: Stream, count: int, end: int | None = None
) -> list[StreamMessage]:
    """So many up to the number `end`, or to the stream's. Fewer if they do not come in a moment."""
    state = (await cluster.info(stream)).state
    last = state.last_seq if end is None else min(end, state.last_seq)
    messages: list[StreamMessage] = []
    if state.messages and (after := max(last - count, state.first_seq - 1)) < last:
        with anyio.move_on_after(_LOOK_BACK_S):
            async with read_stream(cluster, stream, after) as reader:
                while not messages or messages[-1].seq < last:
                    messages += await reader.read()
    return [message for message in messages if message.seq <= last]
