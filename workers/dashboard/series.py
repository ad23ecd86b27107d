"""The cluster's totals at even steps of time, for the charts. Exact, time-weighted figures are SQL's job."""

from weakref import WeakKeyDictionary

from msgspec import Struct

from keelrack.core import views
from keelrack.events.schema.reports import Totals
from keelrack.replay.rebuild import Until
from keelrack.replay.timeline import Chunk, Moment, Timeline

MOST_SAMPLES = 512
_FEW_RECORDS = 20_000

# The samples in each chunk, by time and step. A live page asks for nearly the same ones every second.
_taken: WeakKeyDictionary[Chunk, dict[tuple[int, int], Totals]] = WeakKeyDictionary()


class Series(Struct, frozen=True):
    times: list[int]
    totals: list[Totals]


def series(timeline: Timeline, from_ms: int, to_ms: int) -> Series:
    # Multiples of a power of two stay where they are as the range grows or slides.
    step_ms = 1 << ((to_ms - from_ms) // MOST_SAMPLES).bit_length()
    times = [from_ms, *range((from_ms // step_ms + 1) * step_ms, to_ms, step_ms), to_ms]
    sampler = _Sampler(timeline, step_ms)
    return Series(times, [sampler.at(time_ms) for time_ms in times])


class _Sampler:
    """Goes forward through a timeline, replaying no record twice."""

    def __init__(self, timeline: Timeline, step_ms: int) -> None:
        self._timeline = timeline
        self._step_ms = step_ms
        self._last: tuple[Moment, Totals] | None = None

    def at(self, time_ms: int) -> Totals:
        at = Until(time_ms=time_ms)
        index = self._timeline.chunk_at(at)
        taken = _taken.setdefault(self._timeline.chunks[index], {}) if index >= 0 else {}
        if (totals := taken.get((time_ms, self._step_ms))) is None:
            if len(taken) > MOST_SAMPLES:
                taken.clear()
            totals = taken[time_ms, self._step_ms] = self._sample(at, time_ms)
        return totals

    def _sample(self, at: Until, time_ms: int) -> Totals:
        timeline, last = self._timeline, self._last
        moment = timeline.checkpoint(at)
        # Where replaying would take long, a checkpoint that is less than a step early is as good a sample.
        quick = timeline.end.seq - timeline.start.seq < _FEW_RECORDS or time_ms >= timeline.end.time_ms
        if quick or moment.time_ms <= time_ms - self._step_ms:
            moment = timeline.at(at, near=last and last[0])
        totals = last[1] if last and last[0].state is moment.state else views.totals(moment.state)
        self._last = moment, totals
        return totals
