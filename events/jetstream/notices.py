"""Notices on NATS: how they are written, and following them."""

import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NamedTuple, get_args

import msgspec

from keelrack.events.codec import encode
from keelrack.events.jetstream.cluster import Cluster
from keelrack.events.jetstream.overflow import stubs, unspill
from keelrack.events.jetstream.reader import StreamReader, read_stream
from keelrack.events.schema import Notice, type_of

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


class NoticeReader:
    def __init__(self, cluster: Cluster, reader: StreamReader) -> None:
        self._cluster = cluster
        self._reader = reader

    async def read(self, timeout_s: float = math.inf) -> list[Heard]:
        """The notices that have arrived, which may be none. Types of later versions are skipped."""
        heard = []
        for message in await self._reader.read(timeout_s):
            try:
                stub = stubs.decode(message.body)
                if stub.type in _KNOWN:
                    body = await unspill(self._cluster, stub.overflow) if stub.overflow else message.body
                    heard.append(Heard(_notices.decode(body), stub.seq or 0, stub.source, stub.id))
            except msgspec.DecodeError:
                continue
        return heard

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
