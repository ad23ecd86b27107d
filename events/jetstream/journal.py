"""Reading the journal on the server, from any record on."""

import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from keelrack.events.jetstream.cluster import Cluster
from keelrack.events.jetstream.entries import Entry, Head, head_of
from keelrack.events.jetstream.errors import JournalGap
from keelrack.events.jetstream.reader import Stored, StreamReader, read_stream


class JournalReader:
    """`seq` is the last record handed out, and `position` the last message of the stream read."""

    def __init__(
        self, cluster: Cluster, reader: StreamReader, after: int, position: int, in_step: bool
    ) -> None:
        self.seq = after
        self.position = position
        self._cluster = cluster
        self._reader = reader
        self._parts: list[bytes] = []
        self._in_step = in_step  # else the first entry may begin with records that are not wanted

    @property
    def behind(self) -> int:
        """Messages still to be read, each of which may hold many records."""
        return self._reader.behind

    async def read(self, timeout_s: float = math.inf) -> list[Entry]:
        """The entries that have arrived, as soon as any message has. The list may be empty."""
        return [entry for message in await self._reader.read(timeout_s) if (entry := self._take(message))]

    async def backlog(self) -> AsyncIterator[Entry]:
        """Entries at least up to the journal's present end."""
        end = (await self._cluster.info("JOURNAL")).state.last_seq
        while self.position < end:
            before = self.position
            for entry in await self.read(1.0):
                yield entry
            if self.position == before:  # the end that was seen may since have been purged or lost
                state = (await self._cluster.info("JOURNAL")).state
                end = min(end, state.last_seq) if state.messages else 0

    def _take(self, message: Stored) -> Entry | None:
        self.position = message.seq
        head = head_of(message.headers)
        if head is None:
            return None
        if head.part == 1:  # whatever was begun before and not finished never happened
            self._parts = []
        self._parts.append(message.body)
        if head.part < head.parts:
            return None
        parts, self._parts = self._parts, []
        if head.first > self.seq + 1 or len(parts) != head.parts:
            raise JournalGap(
                f"the journal of {self._cluster} goes on at record {head.first}, not {self.seq + 1}; "
                "the records between were archived"
            )
        if self._in_step and head.first <= self.seq:
            raise JournalGap(f"the journal of {self._cluster} was started again by a restore")
        self._in_step = head.last >= self.seq
        lines = b"".join(parts)
        if known := min(self.seq + 1 - head.first, head.count):
            lines = lines.split(b"\n", known)[known]
        self.seq = max(self.seq, head.last)
        return Entry(head, message.seq, lines)


@asynccontextmanager
async def follow_journal(
    cluster: Cluster, after: int = 0, *, position: int | None = None
) -> AsyncIterator[JournalReader]:
    """Read the records that follow record `after`. Reading raises JournalGap if they were archived.

    A caller that knows the `position` of the entry that ends with `after` saves a search.
    """
    in_step = position is not None
    if position is None:
        position = await _position_before(cluster, after + 1) if after else 0
    async with read_stream(cluster, "JOURNAL", position) as reader:
        yield JournalReader(cluster, reader, after, position, in_step)


async def head_at(cluster: Cluster, position: int) -> Head | None:
    message = await cluster.message("JOURNAL", position)
    return head_of(message.headers) if message else None


async def last_head(cluster: Cluster) -> Head | None:
    """The head of the newest whole entry, whose `last` is the journal's last record."""
    state = (await cluster.info("JOURNAL")).state
    for position in range(state.last_seq, max(state.first_seq, 1) - 1, -1):
        head = await head_at(cluster, position)
        if head and head.part == head.parts:
            return head
    return None


async def _position_before(cluster: Cluster, seq: int) -> int:
    """Bisect for the last entry that starts at or before record `seq`."""
    state = (await cluster.info("JOURNAL")).state
    low, high, found = max(state.first_seq, 1), state.last_seq, 0
    while low <= high:
        probe = middle = (low + high) // 2
        while (head := await head_at(cluster, probe)) is None and probe < high:
            probe += 1
        if head and head.first <= seq:
            low, found = probe + 1, probe - head.part
        else:
            high = middle - 1
    return found
