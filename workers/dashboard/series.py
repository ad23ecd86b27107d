"""The cluster's totals at even steps of time, for the charts. Exact, time-weighted figures are SQL's job."""

from collections.abc import Iterator
from weakref import WeakKeyDictionary

from msgspec import Struct

from keelrack.core.queries import views
from keelrack.events.schema.reports import Totals
from keelrack.replay.journal.rebuild import Until
from keelrack.replay.stories.timeline import Chunk, Moment, Recording

MOST_SAMPLES = 512

# The samples in each chunk, by time. A live page asks for nearly the same ones every second.
_taken: WeakKeyDictionary[Chunk, dict[int, Totals]] = WeakKeyDictionary()


class Series(Struct, frozen=True):
    """`failures` are the times at which nodes failed, at most one for each step."""

    times: list[int]
    totals: list[Totals]
    failures: list[int]


def series(timeline: Recording, from_ms: int, to_ms: int) -> Series:
    # Multiples of a power of two stay where they are as the range grows, and the timeline has stills there.
    step_ms = 1 << ((to_ms - from_ms) // MOST_SAMPLES).bit_length()
    times = [from_ms, *range((from_ms // step_ms + 1) * step_ms, to_ms, step_ms), to_ms]
    failures = (each for chunk in timeline.chunks for each in chunk.failures_ms if from_ms <= each <= to_ms)
    marks = {each // step_ms: each for each in failures}
    return Series(times, list(_samples(timeline, times)), list(marks.values()))


def _samples(timeline: Recording, times: list[int]) -> Iterator[Totals]:
    """Goes forward through the timeline, replaying no record twice."""
    moment: Moment | None = None
    by_seq: dict[int, Totals] = {}  # a quiet stretch has many samples of one record
    for time_ms in times:
        index = timeline.chunk_at(at := Until(time_ms=time_ms))
        taken = _taken.setdefault(timeline.chunks[index], {}) if index >= 0 else {}
        if (totals := taken.get(time_ms)) is None:
            if len(taken) > MOST_SAMPLES:
                taken.clear()
            moment = timeline.at(at, near=moment)
            if moment.seq not in by_seq:
                by_seq[moment.seq] = views.totals(moment.state)
            totals = taken[time_ms] = by_seq[moment.seq]
        yield totals
