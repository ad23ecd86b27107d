"""The cluster's totals at even steps of time, for the charts. Exact, time-weighted figures are SQL's job."""

from weakref import WeakKeyDictionary

from msgspec import Struct

from keelrack.core.queries import views
from keelrack.events.schema.reports import Totals
from keelrack.replay.journal.rebuild import Until
from keelrack.replay.stories.timeline import Chunk, Moment, Timeline

MOST_SAMPLES = 512

# The samples in each chunk, by time. A live page asks for nearly the same ones every second.
_taken: WeakKeyDictionary[Chunk, dict[int, Totals]] = WeakKeyDictionary()


class Series(Struct, frozen=True):
    """`failures` are the times at which nodes failed, at most one for each step."""

    times: list[int]
    totals: list[Totals]
    failures: list[int]


def series(timeline: Timeline, from_ms: int, to_ms: int) -> Series:
    # Multiples of a power of two stay where they are as the range grows, and the timeline has stills there.
    step_ms = 1 << ((to_ms - from_ms) // MOST_SAMPLES).bit_length()
    times = [from_ms, *range((from_ms // step_ms + 1) * step_ms, to_ms, step_ms), to_ms]
    sampler = _Sampler(timeline)
    failures = (each for chunk in timeline.chunks for each in chunk.failures_ms if from_ms <= each <= to_ms)
    marks = {each // step_ms: each for each in failures}
    return Series(times, [sampler.at(time_ms) for time_ms in times], list(marks.values()))


class _Sampler:
    """Goes forward through a timeline, replaying no record twice."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._last: tuple[Moment, Totals] | None = None

    def at(self, time_ms: int) -> Totals:
        at = Until(time_ms=time_ms)
        index = self._timeline.chunk_at(at)
        taken = _taken.setdefault(self._timeline.chunks[index], {}) if index >= 0 else {}
        if (totals := taken.get(time_ms)) is None:
            if len(taken) > MOST_SAMPLES:
                taken.clear()
            totals = taken[time_ms] = self._sample(at)
        return totals

    def _sample(self, at: Until) -> Totals:
        last = self._last
        moment = self._timeline.at(at, near=last[0] if last else None)
        totals = last[1] if last and last[0].seq == moment.seq else views.totals(moment.state)
        self._last = moment, totals
        return totals
