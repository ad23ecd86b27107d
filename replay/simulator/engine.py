"""The simulator's loop: feeds a scenario to a scheduler in virtual time, and plays the workers."""

from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterable
from heapq import heappop, heappush
from itertools import count
from typing import Protocol

from keelrack.events.schema import (
    BaseCommand,
    CommandSucceeded,
    Event,
    JobCheckpointed,
    JobCompleted,
    JobSubmitted,
    Record,
)
from keelrack.replay.simulator.ledger import Ledger, Progress
from keelrack.replay.simulator.scenario import Scenario

# With nothing else left to happen, a scheduler that only ticks will never start the jobs that wait.
_MOST_IDLE_TICKS = 1000


class Scheduler(Protocol):
    """Keelrack's reducer, or a model of another rule."""

    def decide(self, event: Event, now_ms: int, /) -> Record: ...
    def deadline_ms(self) -> int | None: ...
    def tick(self, deadline_ms: int, /) -> Record: ...


class Simulation:
    """`watch` sees each record once the ledger has."""

    def __init__(
        self,
        scenario: Scenario,
        scheduler: Scheduler,
        ledger: Ledger | None = None,
        watch: Callable[[Record, Ledger], None] | None = None,
    ) -> None:
        self._scenario = scenario
        self._scheduler = scheduler
        self._ledger = ledger or Ledger(scenario.costs)
        self._watch = watch
        self._script = deque(scenario.events)
        self._arrivals_left = sum(isinstance(event, JobSubmitted) for _, event in scenario.events)
        # What workers will report. A job's own report is void if the job was disturbed meanwhile,
        # which shows in when it has been running from.
        self._reports: list[tuple[int, int, Event, tuple[Progress, int] | None]] = []
        self._order = count()
        self._idle_ticks = 0

    def run(self, open_commands: Iterable[BaseCommand] = ()) -> Ledger:
        """`open_commands` are those of a scheduler that starts from a snapshot."""
        for command in open_commands:
            self._confirm_later(command)
        for job in self._ledger.live.values():
            self._report_later(job)
        while (now_ms := self._next_ms()) is not None and not self._is_over(now_ms):
            record = self._advance(now_ms)
            self._ledger.observe(record, now_ms)
            self._play_workers(record)
            if self._watch:
                self._watch(record, self._ledger)
        self._ledger.close(self._scenario.end_ms)
        return self._ledger

    def _next_ms(self) -> int | None:
        while self._reports and (guard := self._reports[0][3]) and guard[0].running_from_ms != guard[1]:
            heappop(self._reports)
        times = [queue[0][0] for queue in (self._reports, self._script) if queue]
        if (deadline_ms := self._scheduler.deadline_ms()) is not None:
            times.append(deadline_ms)
        return max(self._ledger.now_ms, min(times)) if times else None

    def _is_over(self, now_ms: int) -> bool:
        if now_ms <= self._scenario.end_ms:
            return False
        if not self._scenario.drain or self._idle_ticks > _MOST_IDLE_TICKS:
            return True
        return not self._arrivals_left and len(self._ledger.live) == len(self._ledger.unplaceable)

    def _advance(self, now_ms: int) -> Record:
        """At one instant workers report first and timeouts fire last, as on a live cluster."""
        if self._reports and self._reports[0][0] <= now_ms:
            event = heappop(self._reports)[2]
        elif self._script and self._script[0][0] <= now_ms:
            event = self._script.popleft()[1]
            self._arrivals_left -= isinstance(event, JobSubmitted)
        else:
            self._idle_ticks += not (self._reports or self._script)
            deadline_ms = self._scheduler.deadline_ms()
            return self._scheduler.tick(now_ms if deadline_ms is None else deadline_ms)
        self._idle_ticks = 0
        return self._scheduler.decide(event, now_ms)

    def _play_workers(self, record: Record) -> None:
        for decision in record.decisions:
            if isinstance(decision, BaseCommand):
                self._confirm_later(decision)
        event = record.event
        if isinstance(event, CommandSucceeded | JobCheckpointed):
            job = self._ledger.live.get(event.job)
            if job and (isinstance(event, JobCheckpointed) or event.generation == job.generation):
                self._report_later(job)

    def _confirm_later(self, command: BaseCommand) -> None:
        at_ms = self._ledger.now_ms + self._scenario.costs.confirm_ms
        confirmation = CommandSucceeded(job=command.job, generation=command.generation)
        heappush(self._reports, (at_ms, next(self._order), confirmation, None))

    def _report_later(self, job: Progress) -> None:
        """Schedule a running job's next checkpoint, or else its end."""
        if job.running_from_ms is None:
            return
        work = self._scenario.work[job.spec.job]
        job.keeps_work = work.keeps_work
        saved = bisect_right(work.checkpoints_ms, job.checkpoints_ms[-1]) if job.checkpoints_ms else 0
        report: Event
        if saved < len(work.checkpoints_ms):
            due_ms, report = work.checkpoints_ms[saved], JobCheckpointed(job=job.spec.job)
        elif work.run_ms is not None:
            due_ms = work.run_ms
            report = JobCompleted(
                job=job.spec.job, outcome="failed" if work.fails else "succeeded", generation=job.generation
            )
        else:
            return
        at_ms = job.running_from_ms + round(max(0, due_ms - job.done_ms) * job.slowdown)
        heappush(self._reports, (at_ms, next(self._order), report, (job, job.running_from_ms)))
