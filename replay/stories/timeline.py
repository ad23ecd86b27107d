"""A journal held in memory so that any moment of it is quick to reach: the dashboard's time machine.

Records are kept in compressed chunks. States share their structure, so keeping the state before a
chunk is cheap, and reaching a moment replays only from the nearest such checkpoint. States at even steps
of time are kept too, so that a chart of the whole journal replays nothing.
"""

import zlib
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import NamedTuple

import msgspec

from keelrack.core import State, apply
from keelrack.core.rebuilding import trace
from keelrack.events.codec import encode
from keelrack.events.schema import NodeFailed, Record
from keelrack.replay.journal.rebuild import Until
from keelrack.replay.stories.story import is_incident, reach

CHUNK_RECORDS = 256
MOST_CHECKPOINTS = 1_024

_records = msgspec.json.Decoder(tuple[Record, ...])


class Moment(NamedTuple):
    """The state after record `seq`, looked at at `time_ms`."""

    state: State
    seq: int
    time_ms: int


class Still(NamedTuple):
    """A moment that lasted until the next record, at `until_ms`."""

    moment: Moment
    until_ms: int

    def spans_a_multiple_of(self, step_ms: int) -> bool:
        return (self.until_ms - 1) // step_ms * step_ms >= self.moment.time_ms


@dataclass(frozen=True, eq=False)
class Chunk:
    """Consecutive records. `racks` and `jobs` are those that they may concern, to spare a search."""

    first_seq: int
    first_ms: int
    packed: bytes = field(repr=False)
    racks: frozenset[str]
    jobs: frozenset[str]
    has_incident: bool
    failures_ms: tuple[int, ...]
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
class Recording:
    """Immutable, so threads can read one while a Recorder goes on. The first chunk has a checkpoint."""

    start: Moment
    end: Moment
    chunks: tuple[Chunk, ...]
    stills: tuple[Still, ...]

    @property
    def first_ms(self) -> int:
        """An empty cluster has no time of its own, so a journal from the start begins at its first record."""
        return self.chunks[0].first_ms if self.chunks and not self.start.seq else self.start.time_ms

    def chunk_at(self, at: Until) -> int:
        """The index of the chunk with the last record up to `at`; -1 if that lies before them all."""
        if at.seq is not None:
            return bisect_right(self.chunks, at.seq, key=lambda chunk: chunk.first_seq) - 1
        return bisect_right(self.chunks, at.time_ms or 0, key=lambda chunk: chunk.first_ms) - 1

    def _checkpoint(self, at: Until) -> Moment:
        """The latest moment up to `at` that can be had without replaying anything."""
        earlier = (self.chunks[index].before for index in range(self.chunk_at(at), -1, -1))
        moment = next(filter(None, earlier), self.start)
        if at.time_ms is None:
            index = bisect_right(self.stills, at.seq or 0, key=lambda still: still.moment.seq)
        else:
            index = bisect_right(self.stills, at.time_ms, key=lambda still: still.moment.time_ms)
        return max(moment, self.stills[index - 1].moment, key=lambda each: each.seq) if index else moment

    def at(self, at: Until, near: Moment | None = None) -> Moment:
        """The moment at `at`, or the nearest end. `near` is an earlier one that may be a shorter way."""
        if at.compare(self.end.seq, self.end.time_ms) <= 0:
            return self.end
        if self.chunk_at(at) < 0:
            return self.start._replace(time_ms=self.first_ms)
        moment = self._checkpoint(at)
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
        self._stills: list[Still] = []
        self._still_step_ms = 1
        self._racks: set[str] = set()
        self._jobs: set[str] = set()

    def add(self, record: Record) -> None:
        """Raises BadInput, and keeps nothing of it, if the record does not fit the state."""
        racks, jobs = reach(self._state, record.event)
        still = Still(self._end(), record.time_ms)
        self._state, touched = trace(self._state, record)
        if still.moment.seq and still.spans_a_multiple_of(self._still_step_ms):
            self._keep(still)
        self._open.append(record)
        self._racks.update(touched.racks, racks)
        self._jobs.update(touched.jobs, jobs)
        if len(self._open) == CHUNK_RECORDS:
            self._close_chunk()

    def timeline(self) -> Recording:
        chunks = (*self._chunks, self._open_chunk()) if self._open else tuple(self._chunks)
        start = chunks[0].before if chunks else None
        return Recording(start or self._open_start, self._end(), chunks, tuple(self._stills))

    def _keep(self, still: Still) -> None:
        self._stills.append(still)
        while len(self._stills) > MOST_CHECKPOINTS:
            self._still_step_ms *= 2
            self._stills = [each for each in self._stills if each.spans_a_multiple_of(self._still_step_ms)]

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
            failures_ms=tuple(each.time_ms for each in self._open if isinstance(each.event, NodeFailed)),
            before=self._open_start,
        )

    def _close_chunk(self) -> None:
        chunks = self._chunks
        chunk = self._open_chunk()
        chunks.append(replace(chunk, before=None) if len(chunks) % self._spacing else chunk)
        self._open_start, self._open, self._racks, self._jobs = self._end(), [], set(), set()
        if self._most_records and (len(chunks) - self._spacing) * CHUNK_RECORDS >= self._most_records:
            del chunks[: self._spacing]
            self._stills = [each for each in self._stills if each.moment.seq >= chunks[0].first_seq]
        if len(chunks) > MOST_CHECKPOINTS * self._spacing:
            # A long journal gives up some speed, so that its states' memory stays bounded.
            for index in range(self._spacing, len(chunks), 2 * self._spacing):
                chunks[index] = replace(chunks[index], before=None)
            self._spacing *= 2
