"""Looks ahead by running the reducer on a copy of the state.

Each job runs to its time limit there, or to its expected end if it has none. So a forecast counts all that
the policy counts: the jobs ahead, quotas, dependencies and maintenance. It knows nothing of jobs yet to come,
of failures, or of early ends. Its work is bounded: for a job that it does not reach, it only reckons how long
the cluster will need for the work that is still ahead of that job.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from heapq import heappop, heappush
from typing import NamedTuple

from keelrack.core.books.decisions import confirmation
from keelrack.core.books.endings import first_dependent
from keelrack.core.books.estimates import expected_end_ms
from keelrack.core.books.state import State, due
from keelrack.core.policy.rules.order import order_of
from keelrack.core.queries.views import open_commands, tickets_in_order
from keelrack.core.reducer import next_deadline_ms, step
from keelrack.events.schema import BaseCommand, ClockTicked, Event, JobCompleted, Place

MOST_STEPS = 1_500
_FEW_JOBS = 100  # with more, each step costs more, and `explain` takes fewer of them
_LEAST_STEPS = 45
_QUIET_TICKS = 16  # with no job left to end, so many without a command mean that nothing more will happen
_SHARED_MS = 2_000


class Start(NamedTuple):
    at_ms: int
    estimated: bool  # it rests on more than time limits


class Future:
    """The commands that would follow some events, each with its time. Workers answer at once."""

    def __init__(self, state: State, now_ms: int, events: Sequence[Event] = ()) -> None:
        self.state, self.now_ms = state, max(now_ms, state.now_ms)
        self.estimated = False  # a job with no limit has been taken to end
        self.over = False  # nothing more will happen
        self._due = deque[Event]([*events, *map(confirmation, open_commands(state))])
        self._ends: list[tuple[int, int, str]] = []  # of jobs with no limit, each with its `place`

    def commands(self, steps: int, until_ms: int | None = None) -> Iterator[BaseCommand]:
        """With `until_ms`, no job ends but by its limit."""
        if until_ms is None:
            for name in sorted({stay.job for rack in self.state.racks.values() for stay in rack.stays}):
                self._expect_end(name)
        quiet = 0
        for _ in range(steps + len(self._due)):
            if not self._due:
                times = [next_deadline_ms(self.state), self._ends[0][0] if self._ends else None]
                at_ms = min([each for each in times if each is not None], default=None)
                if at_ms is None or quiet > _QUIET_TICKS or (until_ms is not None and at_ms > until_ms):
                    self.over = True
                    return
                self.now_ms = max(self.now_ms, at_ms)
                self._due.append(self._next_event())
                quiet += not (self.state.timers or self.state.window_times or self._ends)
            self.state, decisions = step(self.state, self._due.popleft(), self.now_ms)
            for command in (each for each in decisions if isinstance(each, BaseCommand)):
                quiet = 0
                self._due.append(confirmation(command))
                if isinstance(command, Place) and until_ms is None:
                    self._expect_end(command.job)
                yield command

    def starts(self, steps: int) -> Iterator[tuple[str, Start]]:
        places = (each for each in self.commands(steps) if isinstance(each, Place))
        return ((place.job, Start(self.now_ms, self.estimated)) for place in places)

    def _expect_end(self, name: str) -> None:
        if (job := self.state.jobs[name]).layout and job.spec.time_limit_s is None:
            heappush(self._ends, (expected_end_ms(job, self.now_ms), job.placement.placed_generation, name))

    def _next_event(self) -> Event:
        """A job that others run after is taken to succeed just as its limit ends, so that they get a turn."""
        state = self.state
        while self._ends and self._ends[0][0] <= self.now_ms:
            _, generation, name = heappop(self._ends)
            job = state.jobs.get(name)
            if job and job.running and job.placement.placed_generation == generation:
                self.estimated = True
                return JobCompleted(job=name)
        for job in state.jobs_in(due(state.timers, self.now_ms)):
            at_limit = job.running and not job.lost and job.limit_ms <= self.now_ms
            if at_limit and first_dependent(state, job.number):
                return JobCompleted(job=job.name)
        return ClockTicked()


def starts(state: State, now_ms: int) -> Iterator[tuple[str, Start]]:
    """The jobs that would be placed, and when, in order."""
    return Future(state, now_ms).starts(MOST_STEPS)


class Forecast:
    """The starts of all waiting jobs. It looks ahead only as far as the questions so far have needed."""

    def __init__(self, state: State, now_ms: int) -> None:
        self.state, self.now_ms = state, now_ms
        self._future = Future(state, now_ms)
        steps = int(MOST_STEPS * (_FEW_JOBS / max(_FEW_JOBS, len(state.jobs))) ** 1.5)
        self._coming = self._all_starts(max(_LEAST_STEPS, steps))
        self._starts: dict[str, Start] = {}

    def _all_starts(self, steps: int) -> Iterator[tuple[str, Start]]:
        yield from self._future.starts(steps)
        if not self._future.over:
            yield from _reckoned(self._future)

    def start_of(self, name: str) -> Start | str:
        """When the job starts, or else why that is unknown."""
        while name not in self._starts and (found := next(self._coming, None)):
            self._starts.setdefault(*found)
        if self._future.over:
            return self._starts.get(name, "it would still wait once every running job had ended")
        return self._starts.get(name, "it waits for other jobs, beyond what is worked out ahead")


def _reckoned(future: Future) -> Iterator[tuple[str, Start]]:
    """As if the queue's jobs ran for their estimates, in order, and filled the cluster without a gap."""
    state, order, ahead_gpu_ms = future.state, order_of(future.state), 0
    gpus = sum(rack.gpus * rack.usable.bit_count() for rack in state.racks.values())
    yield from ((name, Start(future.now_ms, True)) for _, _, name in state.claimants)
    for ticket in tickets_in_order(state) if gpus else ():
        size = ticket.line.size
        if not ticket.line.unplaceable:
            ahead_gpu_ms += (size.gpus or size.nodes * state.largest_node) * order[ticket].estimate_ms
        yield ticket.name, Start(future.now_ms + ahead_gpu_ms // gpus, True)


class Forecasts:
    """Shares one forecast among those who ask at about the same time. It is for one thread."""

    def __init__(self) -> None:
        self._latest: Forecast | None = None

    def about(self, state: State, name: str, now_ms: int) -> Forecast:
        """On a busy cluster it may be of a state two seconds old, if that job has not changed since."""
        latest = self._latest
        if latest is not None and 0 <= now_ms - latest.now_ms <= _SHARED_MS:
            known = latest.state.jobs.get(name)
            if latest.state is state or (len(state.jobs) > _FEW_JOBS and known is state.jobs[name]):
                return latest
        self._latest = Forecast(state, now_ms)
        return self._latest
