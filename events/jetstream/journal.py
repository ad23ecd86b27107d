"""The journal on the server: entries of many records, each one message or a run of parts.

Writing is fenced. Each message names the one before it, so of two writers only one can succeed, and a leader
that has been replaced stores nothing. An entry exists only once its last part does, so a writer that dies
halfway leaves parts that every reader skips. A reader hands out each record once and in order, or raises
JournalGap.
"""

import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NamedTuple

import msgspec

from keelrack.events.errors import Fenced, JournalGap, KeelrackError
from keelrack.events.jetstream.cluster import REQUEST_TIMEOUT_S, Cluster
from keelrack.events.jetstream.nats_client import Outgoing
from keelrack.events.jetstream.publishing import check_refusal, store_after
from keelrack.events.jetstream.reader import StreamMessage, StreamReader, read_stream
from keelrack.events.schema import FORMAT_VERSION, Record

HEAD_HEADER = "Keelrack-Entry"

ENTRY_BYTES = 512 * 1024  # where a writer closes an entry; one large record may take it far beyond

_records = msgspec.json.Decoder(Record)


class InboxPosition(msgspec.Struct, frozen=True, array_like=True):
    """The last message read. Its time tells it from one that got the same number in a later inbox."""

    seq: int = 0
    time_ns: int = 0

    def has_reached(self, end: "InboxPosition | None") -> bool:
        """Neither is enough alone: servers' clocks differ, and so may their numbering."""
        return (
            end is None or self.time_ns == end.time_ns or (self.seq >= end.seq and self.time_ns > end.time_ns)
        )


class Head(msgspec.Struct, frozen=True, kw_only=True):
    """What an entry says about itself, in a header of each of its parts.

    `write` is unique to the entry. It holds `count` records from `first` on; one with none marks a
    change of leader. The commands and notices of records up to `sent` are known to have gone out.

    The inbox is decided up to `inbox`. The entry also decided the messages `passed`, ahead of their turn.
    The earlier entries that did so for a message beyond `inbox` all come after the position `passed_since`,
    which is 0 if there is none.
    """

    format: int = FORMAT_VERSION
    write: str
    first: int
    count: int
    time_ms: int
    inbox: InboxPosition
    sent: int
    passed: tuple[InboxPosition, ...] = ()
    passed_since: int = 0
    restoring: bool = False
    part: int = 1
    parts: int = 1

    @property
    def last(self) -> int:
        return self.first + self.count - 1


class JournalEntry(NamedTuple):
    """`lines` are records as JSON Lines. `position` is the stream's number for the last part."""

    head: Head
    position: int
    lines: bytes

    def records(self) -> list[Record]:
        try:
            return _records.decode_lines(self.lines)
        except msgspec.DecodeError as error:
            raise KeelrackError(
                f"journal records {self.head.first} to {self.head.last} cannot be read: {error}. "
                "If a newer Keelrack wrote them, upgrade this one."
            ) from None


def head_of(headers: dict[str, str] | None) -> Head | None:
    """None for a message that someone other than a scheduler put on the journal's subject."""
    if not headers or HEAD_HEADER not in headers:
        return None
    try:
        head = msgspec.json.decode(headers[HEAD_HEADER], type=Head)
    except msgspec.DecodeError as error:
        raise KeelrackError(
            f"a journal entry cannot be read ({error}); it may need a newer Keelrack"
        ) from None
    if head.format > FORMAT_VERSION:
        raise KeelrackError(f"the journal holds an entry of format {head.format}; upgrade Keelrack")
    return head


async def append(cluster: Cluster, position: int, head: Head, lines: bytes) -> int:
    """Store an entry right after `position` and return its own, or raise Fenced.

    Parts go one at a time: of several fenced writes in flight, the server may store those after a refusal.
    """
    size = cluster.most_bytes
    starts = range(0, max(len(lines), 1), size)
    for part, start in enumerate(starts, 1):
        stamp = msgspec.json.encode(msgspec.structs.replace(head, part=part, parts=len(starts))).decode()
        message = Outgoing(cluster.subject("journal"), lines[start : start + size], {HEAD_HEADER: stamp})
        await _append_part(cluster, position, message, stamp)
        position += 1
    return position


async def _append_part(cluster: Cluster, position: int, message: Outgoing, stamp: str) -> None:
    async def attempt() -> None:
        ack = await store_after(cluster, position, message, REQUEST_TIMEOUT_S)
        if ack.error and not cluster.clustered:
            # A single 2.10 server counts a write that its account had no room for, except by subject.
            ack = await store_after(cluster, position, message, REQUEST_TIMEOUT_S, on_subject=True)
        if ack.seq == position + 1 and not ack.error:
            return
        check_refusal(cluster, "JOURNAL", ack.error)
        # Neither silence nor a refusal says who won: an earlier try of this very write may have.
        landed = await cluster.message("JOURNAL", position + 1)
        if landed and (landed.headers or {}).get(HEAD_HEADER) == stamp:
            return
        last_seq = (await cluster.info("JOURNAL")).state.last_seq
        if landed or last_seq not in (position, position + 1):
            raise Fenced(f"someone else has written to the journal of {cluster}")
        raise TimeoutError(ack.error.description if ack.error else "")

    await cluster.retry("write to the journal", attempt)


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

    async def read(self, timeout_s: float = math.inf) -> list[JournalEntry]:
        """The entries that have arrived, as soon as any message has. The list may be empty."""
        return [entry for message in await self._reader.read(timeout_s) if (entry := self._take(message))]

    async def backlog(self) -> AsyncIterator[JournalEntry]:
        """Entries at least up to the journal's present end."""
        end = (await self._cluster.info("JOURNAL")).state.last_seq
        while self.position < end:
            before = self.position
            for entry in await self.read(1.0):
                yield entry
            if self.position == before:  # the end that was seen may since have been purged or lost
                state = (await self._cluster.info("JOURNAL")).state
                end = min(end, state.last_seq) if state.messages else 0

    def _take(self, message: StreamMessage) -> JournalEntry | None:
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
        return JournalEntry(head, message.seq, lines)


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
