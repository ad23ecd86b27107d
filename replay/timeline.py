"""A journal held in memory so that any moment of it is quick to reach: the dashboard's time machine.

Records are kept in compressed chunks. States share their structure, so keeping the state before a
chunk is cheap, and reaching a moment replays only from the nearest such checkpoint.
"""

import zlib
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import NamedTuple

import msgspec

from keelrack.core import State, apply
from keelrack.core.reducer import trace
from keelrack.events.codec import encode
from keelrack.events.schema import Record
from keelrack.replay.rebuild import Until
from keelrack.replay.redact import redact_record
from keelrack.replay.story import is_incident, reach

CHUNK_RECORDS = 256
MOST_CHECKPOINTS = 1_024

_records = msgspec.json.Decoder(tuple[Record, ...])


class Moment(NamedTuple):
    """The state after record `seq`, looked at at `time_ms`."""

    state: State
    seq: int
    time_ms: int


@dataclass(frozen=True, eq=False)
class Chunk:
    """Consecutive records. `racks` and `jobs` are those that they may concern, to spare a search."""

    first_seq: int
    first_ms: int
    packed: bytes = field(repr=False)
    racks: frozenset[str]
    jobs: frozenset[str]
    has_incident: bool
    before: Moment | None

    def mentions(self, name: str) -> bool:
        return encode(name) in zlib.decompress(self.packed)

    @property
    def records(self) -> tuple[Record, ...]:
        return _unpack(self.packed)


@lru_cache(maxsize=32)
def _unpack(packed: bytes) -> tuple[Record, ...]:
    return _records.decode(zlib.decompress(packed))


@dataclass(frozen=True)
class Timeline:
    """Immutable, so threads can read one while a Recorder goes on. The first chunk has a checkpoint."""

    start: Moment
    end: Moment
    chunks: tuple[Chunk, ...]

    @property
    def first_ms(self) -> int:
        """An empty cluster has no time of its own, so a journal from the start begins at its first record."""
        return self.chunks[0].first_ms if self.chunks and not self.start.seq else self.start.time_ms

    def chunk_at(self, at: Until) -> int:
        """The index of the chunk with the last record up to `at`; -1 if that lies before them all."""
        if at.seq is not None:
            return bisect_right(self.chunks, at.seq, key=lambda chunk: chunk.first_seq) - 1
        return bisect_right(self.chunks, at.time_ms or 0, key=lambda chunk: chunk.first_ms) - 1

    def checkpoint(self, at: Until) -> Moment:
        """The latest moment up to `at` that can be had without replaying anything."""
        earlier = (self.chunks[index].before for index in range(self.chunk_at(at), -1, -1))
        return next(filter(None, earlier), self.start)

    def at(self, at: Until, near: Moment | None = None) -> Moment:
        """The moment at `at`, or the nearest end. `near` is an earlier one that may be a shorter way."""
        if at.seq >= self.end.seq if at.seq is not None else (at.time_ms or 0) >= self.end.time_ms:
            return self.end
        if self.chunk_at(at) < 0:
            return self.start._replace(time_ms=self.first_ms)
        moment = self.checkpoint(at)
        state, seq, time_ms = near if near and near.seq > moment.seq else moment
        last = None
        for record in self._records_after(seq):
            if record.seq > at.seq if at.seq is not None else record.time_ms > (at.time_ms or 0):
                break
            state, last = apply(state, record), record
        if last:
            seq, time_ms = last.seq, last.time_ms
        return Moment(state, seq, time_ms if at.time_ms is None else at.time_ms)

    def steps(self, chunk: Chunk) -> Iterator[tuple[State, Record]]:
        """A chunk's records, each with the state before it."""
        state = self.at(Until(seq=chunk.first_seq - 1)).state
        for record in chunk.records:
            yield state, record
            state = apply(state, record)

    def _records_after(self, seq: int) -> Iterator[Record]:
        for index in range(self.chunk_at(Until(seq=seq + 1)), len(self.chunks)):
            chunk = self.chunks[index]
            yield from chunk.records[max(0, seq + 1 - chunk.first_seq) :]


class Recorder:
    """Takes records in order. With `most_records`, it forgets the oldest so as to keep about that many."""

    def __init__(self, state: State, after_seq: int = 0, most_records: int | None = None) -> None:
        self._most_records = most_records
        self._chunks: list[Chunk] = []
        self._spacing = 1  # chunks from one checkpoint to the next
        self._state = state
        self._open_start = Moment(state, after_seq, state.now_ms)
        self._open: list[Record] = []
        self._racks: set[str] = set()
        self._jobs: set[str] = set()

    def add(self, record: Record) -> None:
        """Raises BadInput, and keeps nothing of it, if the record does not fit the state."""
        record = redact_record(record)  # nothing here shows what it drops, which may be most of its bytes
        racks, jobs = reach(self._state, record.event)
        self._state, touched = trace(self._state, record)
        self._open.append(record)
        self._racks.update(touched.racks, racks)
        self._jobs.update(touched.jobs, jobs)
        if len(self._open) == CHUNK_RECORDS:
            self._close_chunk()

    def timeline(self) -> Timeline:
        chunks = (*self._chunks, self._open_chunk()) if self._open else tuple(self._chunks)
        start = chunks[0].before if chunks else None
        return Timeline(start or self._open_start, self._end(), chunks)

    def _end(self) -> Moment:
        if not self._open:
            return self._open_start
        return Moment(self._state, self._open[-1].seq, self._open[-1].time_ms)

    def _open_chunk(self) -> Chunk:
        return Chunk(
            first_seq=self._open[0].seq,
            first_ms=self._open[0].time_ms,
            packed=zlib.compress(encode(self._open), 1),
            racks=frozenset(self._racks),
            jobs=frozenset(self._jobs),
            has_incident=any(map(is_incident, self._open)),
            before=self._open_start,
        )

    def _close_chunk(self) -> None:
        chunks = self._chunks
        chunk = self._open_chunk()
        chunks.append(replace(chunk, before=None) if len(chunks) % self._spacing else chunk)
        self._open_start, self._open, self._racks, self._jobs = self._end(), [], set(), set()
        if self._most_records and (len(chunks) - self._spacing) * CHUNK_RECORDS >= self._most_records:
            del chunks[: self._spacing]
        if len(chunks) > MOST_CHECKPOINTS * self._spacing:
            # A long journal gives up some speed, so that its states' memory stays bounded.
            for index in range(self._spacing, len(chunks), 2 * self._spacing):
                chunks[index] = replace(chunks[index], before=None)
            self._spacing *= 2
