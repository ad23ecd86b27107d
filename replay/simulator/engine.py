"""Feeds a scenario to a scheduler in virtual time, and plays the workers."""

from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Mapping
from typing import Literal

from keelrack.events.schema import (
    BaseCommand,
    CommandSucceeded,
    JobCheckpointed,
    JobCompleted,
    JobSubmitted,
    Record,
)
from keelrack.replay.journal.decide import FIRST, Decider, Driver
from keelrack.replay.simulator.ledger import Ledger, Progress
from keelrack.replay.workloads.scenario import Scenario

# With nothing else left to happen, a scheduler that only ticks will never start the jobs that wait.
_MOST_IDLE_TICKS = 1000


class Simulation(Driver):
    """`watch` sees each record once the ledger has."""

    def __init__(
        self,
        scenario: Scenario,
        scheduler: Decider,
        ledger: Ledger,
        watch: Callable[[Record, Ledger], None] | None = None,
        late_ms: Mapping[int, int] | None = None,
    ) -> None:
        super().__init__(scheduler, late_ms)
        self._scenario, self._ledger, self._watch = scenario, ledger, watch
        self._arrivals_left = sum(isinstance(event, JobSubmitted) for _, event in scenario.events)
        for at_ms, event in scenario.events:
            self.plan(event, at_ms, FIRST + 1)

    def play(self) -> Ledger:
        deque(self.run(self._goes_on), maxlen=0)
        self._ledger.close(self._scenario.end_ms)
        return self._ledger

    def _goes_on(self, now_ms: int, _: float) -> bool:
        if now_ms <= self._scenario.end_ms:
            return True
        if not self._scenario.drain or self.idle_ticks > _MOST_IDLE_TICKS:
            return False
        jobs = self.scheduler.state.jobs
        return self._arrivals_left > 0 or not all(job.wait.unplaceable for job in jobs.values())

    def _took(self, record: Record) -> None:
        self._ledger.observe(record, self.now_ms, self.scheduler.state)
        event = record.event
        if isinstance(event, JobSubmitted):
            self._arrived(event.job, record.accepted)
        if isinstance(event, CommandSucceeded | JobCheckpointed) and record.accepted:
            job = self.scheduler.state.jobs.get(event.job)
            if job and (isinstance(event, JobCheckpointed) or event.generation == job.generation):
                self._report_later(self._ledger.live[job.name])
        for decision in record.decisions:
            if isinstance(decision, BaseCommand):
                self._obey(decision)
        if self._watch:
            self._watch(record, self._ledger)

    def _arrived(self, name: str, accepted: bool) -> None:
        self._arrivals_left -= 1

    def _obey(self, command: BaseCommand) -> None:
        self.confirm(command, self.now_ms + self._ledger.costs.confirm_ms)

    def _report_later(self, job: Progress) -> None:
        """Plan a running job's next checkpoint, or else its end. Either is void if the job is disturbed."""
        if (from_ms := job.running_from_ms) is None:
            return
        name = job.spec.job
        work, generation = self._scenario.work[name], self.scheduler.state.jobs[name].generation
        job.keeps_work = work.keeps_work
        saved = bisect_right(work.checkpoints_ms, job.checkpoints_ms[-1]) if job.checkpoints_ms else 0
        report: JobCheckpointed | JobCompleted
        if saved < len(work.checkpoints_ms):
            due_ms, report = work.checkpoints_ms[saved], JobCheckpointed(job=name)
        elif work.run_ms is not None:
            outcome: Literal["failed", "succeeded"] = "failed" if work.fails else "succeeded"
            due_ms, report = work.run_ms, JobCompleted(job=name, outcome=outcome, generation=generation)
        else:
            return
        at_ms = from_ms + round(max(0, due_ms - job.done_ms) * job.slowdown)
        self.plan(report, at_ms, unless=lambda: job.running_from_ms != from_ms)
