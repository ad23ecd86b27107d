"""Notices on NATS: how they are written, and following them."""

import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple, get_args

import msgspec

from keelrack.events.codec import encode
from keelrack.events.jetstream.cluster import Cluster
from keelrack.events.jetstream.nats_client import Outgoing
from keelrack.events.jetstream.objects import stubs, unspill
from keelrack.events.jetstream.publishing import store
from keelrack.events.jetstream.reader import StreamMessage, StreamReader, read_stream
from keelrack.events.schema import Alarm, Notice, type_of

_KNOWN = frozenset(type_of(kind) for kind in get_args(Notice))
_notices: msgspec.json.Decoder[Notice] = msgspec.json.Decoder(Notice)


class Heard(NamedTuple):
    """A notice, with its record's `seq` and the `source` and `id` of the event that caused it."""

    notice: Notice
    seq: int
    source: str | None
    id: str | None


def notice_body(notice: Notice, seq: int, source: str | None, event_id: str | None) -> bytes:
    return encode(notice)[:-1] + b"," + encode({"seq": seq, "source": source, "id": event_id})[1:]


async def publish_alarm(cluster: Cluster, reason: str, source: str, seq: int = 0) -> None:
    """For trouble that is no part of the journal. `seq` is the journal's last record, if that is known."""
    body = notice_body(Alarm(reason=reason), seq, source, None)
    await store(cluster, "NOTICES", [Outgoing(cluster.subject("notices", "alarm"), body)])


async def decode_notice(cluster: Cluster, message: StreamMessage, *, spilled: bool = True) -> Heard | None:
    """None for a type of a later version, for what is no notice, and without `spilled` for a stub."""
    with suppress(msgspec.DecodeError):
        stub = stubs.decode(message.body)
        if stub.type in _KNOWN and (spilled or not stub.overflow):
            body = await unspill(cluster, stub.overflow) if stub.overflow else message.body
            return Heard(_notices.decode(body), stub.seq or 0, stub.source, stub.id)
    return None


class NoticeReader:
    def __init__(self, cluster: Cluster, reader: StreamReader) -> None:
        self._cluster = cluster
        self._reader = reader

    async def read(self, timeout_s: float = math.inf) -> list[Heard]:
        """The notices that have arrived, which may be none. Types of later versions are skipped."""
        # A user may not read the overflow store, and no verdict is so large that it goes there.
        spilled = not self._cluster.endpoint.owner
        messages = await self._reader.read(timeout_s)
        heard = [await decode_notice(self._cluster, each, spilled=spilled) for each in messages]
        return [each for each in heard if each]

    async def __aiter__(self) -> AsyncIterator[Heard]:
        while True:
            for each in await self.read():
                yield each


@asynccontextmanager
async def follow_notices(cluster: Cluster, only: str | None = None) -> AsyncIterator[NoticeReader]:
    """Every notice from now on, or those of the type `only`: at least once, and across reconnects."""
    last_seq = (await cluster.info("NOTICES")).state.last_seq
    subject = cluster.subject("notices", only) if only else None
    async with read_stream(cluster, "NOTICES", last_seq, subject=subject) as reader:
        yield NoticeReader(cluster, reader)
