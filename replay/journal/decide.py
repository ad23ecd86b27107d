"""Runs a scheduler in virtual time, with no server: for event files, transcripts, the simulator and what-if.

`Decider` is the scheduler's part, which the models of other rules replace. `Driver` is the one loop around
it: it keeps an agenda of what is yet to be sent, and puts a tick in wherever a deadline comes first. Whoever
plays the workers overrides `_took`, sees each record there, and adds their answers to the agenda.
"""

from collections.abc import Callable, Iterator, Mapping
from heapq import heappop, heappush
from itertools import count
from math import inf

from keelrack.core import POLICY_VERSION, State, initial_state, next_deadline_ms, step
from keelrack.core.books.decisions import confirmation
from keelrack.events.schema import (
    BaseCommand,
    ClockTicked,
    CommandFailed,
    CommandProgressed,
    CommandSucceeded,
    Event,
    Record,
    format_time,
)

CommandReport = CommandSucceeded | CommandProgressed | CommandFailed

# The order of what is due at one instant. Workers report first and timeouts fire last, as on a live cluster.
FIRST, LAST = 0, inf

_TICK = ClockTicked()
_Test = Callable[[], bool]
_Planned = Event | Callable[[], Record | None]  # an event to send, or an action that may decide one record


class Decider:
    """Turns events into numbered records, and knows when the state wants a tick."""

    def __init__(self, state: State | None = None, after_seq: int = 0) -> None:
        self.state = initial_state() if state is None else state
        self.seq = after_seq
        self.now_ms = self.state.now_ms
        self._spent_deadline_ms: int | None = None

    def decide(self, event: Event, now_ms: int) -> Record:
        self.now_ms = max(self.now_ms, now_ms)
        self.seq += 1
        self.state, decisions = step(self.state, event, self.now_ms, seq=self.seq)
        self._spent_deadline_ms = None
        return Record(self.seq, format_time(self.now_ms), event, decisions, POLICY_VERSION)

    def deadline_ms(self) -> int | None:
        deadline = next_deadline_ms(self.state)
        return None if deadline == self._spent_deadline_ms else deadline

    def tick(self, deadline_ms: int, now_ms: int = 0) -> Record:
        """At the deadline, or at `now_ms` if that is later."""
        before = self.state
        record = self.decide(_TICK, max(deadline_ms, now_ms))
        # Virtual time stands still while a deadline is due, so one that a tick does nothing about
        # must not be asked for again.
        if self.state.now_ms == before.now_ms and self.state == before:
            self._spent_deadline_ms = deadline_ms
        return record


class Driver:
    """`late_ms` has deadlines that are to wait, and until when. `idle_ticks` came with nothing planned."""

    def __init__(self, scheduler: Decider, late_ms: Mapping[int, int] | None = None) -> None:
        self.scheduler = scheduler
        self.now_ms = scheduler.state.now_ms
        self.idle_ticks = 0
        self._late_ms = late_ms or {}
        self._agenda: list[tuple[int, float, int, _Planned, _Test | None]] = []
        self._turn = count()

    def plan(self, what: _Planned, at_ms: int, order: float = FIRST, unless: _Test | None = None) -> None:
        """`unless` tells that the plan has become void."""
        heappush(self._agenda, (at_ms, order, next(self._turn), what, unless))

    def run(self, goes_on: Callable[[int, float], bool]) -> Iterator[Record]:
        """Take what is due next, for as long as there is any and `goes_on` agrees to its time and order."""
        agenda = self._agenda
        while True:
            while agenda and (void := agenda[0][4]) and void():
                heappop(agenda)
            deadline_ms = self.scheduler.deadline_ms()
            tick_ms = inf if deadline_ms is None else self._late_ms.get(deadline_ms, deadline_ms)
            planned = bool(agenda) and agenda[0][:2] < (tick_ms, LAST)
            at_ms, order = agenda[0][:2] if planned else (tick_ms, LAST)
            if at_ms == inf or not goes_on(int(at_ms), order):
                return
            self.idle_ticks = 0 if agenda else self.idle_ticks + 1
            self.now_ms = max(self.now_ms, int(at_ms))
            if not planned:
                record: Record | None = self.scheduler.tick(deadline_ms or 0, self.now_ms)
            elif callable(what := heappop(agenda)[3]):
                record = what()
            else:
                record = self.scheduler.decide(what, self.now_ms)
            if record is not None:
                self._took(record)
                yield record

    def run_until(self, time_ms: int, order: float = LAST) -> Iterator[Record]:
        return self.run(lambda *due: due <= (time_ms, order))

    def send(self, event: Event, time_ms: int) -> Record:
        """Decide an event now, whatever else is due."""
        self.now_ms = max(self.now_ms, time_ms)
        self._took(record := self.scheduler.decide(event, self.now_ms))
        return record

    def confirm(self, command: BaseCommand, at_ms: int, restarted: bool | None = None) -> None:
        self.plan(confirmation(command, restarted), at_ms)

    def _took(self, record: Record) -> None:
        pass
