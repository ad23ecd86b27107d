"""Runs a journal's past again under today's policy, with or without a change.

A job's workers say what they said in the journal, after the same delays, for as long as the job gets the
commands that it got then. From its first other command on, the simulator plays them. So a run with no
change repeats the past, and the simulator's assumptions touch only the jobs whose story changes.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from keelrack.core import State, step
from keelrack.events.schema import (
    BaseCommand,
    ClockTicked,
    Command,
    CommandFailed,
    Duplicate,
    Event,
    JobCancelled,
    JobEnded,
    JobSubmitted,
    JobUpdated,
    NodeFailed,
    Place,
    Record,
    Reject,
    Stop,
    Swap,
    format_time,
)
from keelrack.replay.journal.decide import LAST, Decider
from keelrack.replay.simulator.engine import Simulation
from keelrack.replay.simulator.hardware import is_up
from keelrack.replay.simulator.ledger import Ledger, Progress
from keelrack.replay.whatif.alteration import Alteration, Change
from keelrack.replay.whatif.past import Past, RecordedJob, RecordedStep, Report
from keelrack.replay.workloads.scenario import Scenario

Watch = Callable[[State, Record], None]
"""Sees each new record, with the state before it."""

# A live scheduler acts a little after a deadline, so a command that is this much early is still the same.
_TICK_DELAY_MS = 5_000


def rerun(past: Past, change: Change, watch: Watch | None = None) -> Ledger:
    return _Rerun(past, Alteration(past, change), watch).play()


@dataclass(slots=True)
class _Repeater:
    """A job that follows its recorded steps. Its time is the recorded time plus `shift_ms`."""

    run: RecordedJob
    job: Progress
    command: BaseCommand | None  # the newest
    next: int = 0
    shift_ms: int = 0
    same_nodes: bool = True
    generations: dict[int, int] = field(default_factory=dict)  # today's, by the recorded ones

    @property
    def due(self) -> RecordedStep | None:
        return self.run.steps[self.next] if self.next < len(self.run.steps) else None


class _Rerun(Simulation):
    """Within one instant, what was recorded keeps the order of its records' numbers."""

    def __init__(self, past: Past, alteration: Alteration, watch: Watch | None) -> None:
        self._past, self._alteration, self._see = past, alteration, watch
        ledger, all_ended = Ledger(past.costs).adopt(past.start), not past.ledger.live
        scenario = Scenario(events=(), work={}, end_ms=past.end_ms, drain=all_ended)
        super().__init__(scenario, Decider(past.start, past.after_seq), ledger, late_ms=past.late_ms)
        self._runs: dict[str, RecordedJob] = {}
        self._repeaters: dict[str, _Repeater] = {}
        self._names: dict[str, str | None] = {}  # today's name of each recorded name's latest run

    def play(self) -> Ledger:
        past = self._past
        for run in past.under_way:
            self._follow(run, run.name, past.start.jobs[run.name].orders.command)
        dropped = (run for run in past.under_way if run.job_id in self._alteration.dropped_jobs)
        for event in (*self._alteration.opening(), *(JobCancelled(job=run.name) for run in dropped)):
            self.send(event, past.start_ms)
        for record in past.records:
            deque(self.run_until(record.time_ms, record.seq), maxlen=0)
            self._repeat(record)
            for event in self._alteration.following(record):
                self.send(event, record.time_ms)
        deque(self.run(self._goes_on), maxlen=0)
        if self.scheduler.now_ms < past.end_ms:  # so that its journal covers the same time
            self.send(ClockTicked(), past.end_ms)
        self._ledger.close(past.end_ms)
        return self._ledger

    def _took(self, record: Record) -> None:
        if self._see:
            self._see(self._ledger.state, record)
        super()._took(record)
        for decision in record.decisions:
            if isinstance(decision, JobEnded):
                self._repeaters.pop(decision.job, None)

    def _arrived(self, name: str, accepted: bool) -> None:
        if accepted and name in self._ledger.live:
            self._follow(self._runs[name], name)

    def _report_later(self, job: Progress) -> None:
        if job.spec.job not in self._repeaters:
            super()._report_later(job)

    def _repeat(self, record: Record) -> None:
        """Send what would have happened anyway. Workers' reports come from the jobs' recorded steps."""
        if record.event is None:
            self.scheduler.seq, self.now_ms = self.scheduler.seq + 1, max(self.now_ms, record.time_ms)
            self._took(replace(record, seq=self.scheduler.seq, time=format_time(self.now_ms)))
        elif (event := self._event_today(record, record.event)) is not None:
            self.send(event, record.time_ms)

    def _event_today(self, record: Record, event: Event) -> Event | None:
        if not record.accepted:  # nothing is known of what it would have led to, so it stays refused
            answer = step(self.scheduler.state, event, record.time_ms)[1]
            return event if answer and isinstance(answer[0], Reject | Duplicate) else None
        if record.seq in self._alteration.dropped_records:
            return None
        if isinstance(event, CommandFailed) and event.node and is_up(self.scheduler.state, event.node):
            return NodeFailed(node=event.node, fault="command", reason=event.reason)
        if isinstance(event, JobSubmitted):
            spec = self._submission(self._past.submitted[record.seq], event)
            return spec and self._alteration.altered(spec)
        if isinstance(event, JobUpdated | JobCancelled):
            live = self.scheduler.state.jobs.get(self._names.get(event.job) or "")
            return replace(event, job=live.name, job_id=event.job_id and live.number) if live else None
        return None if isinstance(event, Report) else self._alteration.altered(event)

    def _submission(self, run: RecordedJob, spec: JobSubmitted) -> JobSubmitted | None:
        """A name is free when its job has ended, which may now be later. Then the next job gets another."""
        after, after_any = (
            tuple(filter(None, (self._names.get(name, name) for name in names)))
            for names in (spec.after, spec.after_any)
        )
        if run.job_id in self._alteration.dropped_jobs:
            self._names[spec.job] = None
            return None
        name = f"{spec.job[:24]}#{run.job_id}" if spec.job in self._ledger.live else spec.job
        self._names[spec.job], self._runs[name] = name, run
        return replace(spec, job=name, after=after, after_any=after_any)

    def _follow(self, run: RecordedJob, name: str, command: BaseCommand | None = None) -> None:
        self._names[run.name], self._runs[name] = name, run
        self._repeaters[name] = repeater = _Repeater(run, self._ledger.live[name], command)
        self._plan_next(repeater)

    def _plan_next(self, repeater: _Repeater) -> None:
        """Schedule the job's next report, or the moment by which its next command should have come."""
        due, at = repeater.due, repeater.next
        if isinstance(due.what, Place) if due else repeater.shift_ms >= 0:
            return
        # With nothing due, the job started earlier, and now runs on beyond what the journal tells of it.
        time_ms = (due.time_ms if due else self._past.end_ms) + repeater.shift_ms
        report = due if due and isinstance(due.what, Report) else None
        self.plan(
            lambda: self._report(repeater, report),
            time_ms,
            report.seq if report else LAST,
            unless=lambda: self._repeaters.get(repeater.job.spec.job) is not repeater or repeater.next != at,
        )

    def _report(self, repeater: _Repeater, due: RecordedStep | None) -> Record | None:
        if due is None or not self._holds(repeater, due):
            self._hand_over(repeater)
            return None
        report = due.what
        assert isinstance(report, Report)
        if generation := getattr(report, "generation", None):
            report = replace(report, generation=repeater.generations.get(generation, generation))
        repeater.next += 1
        self._plan_next(repeater)
        return self.scheduler.decide(replace(report, job=repeater.job.spec.job), self.now_ms)

    def _holds(self, repeater: _Repeater, due: RecordedStep) -> bool:
        """Whether the job is as it was when its workers said this."""
        job = self.scheduler.state.jobs[repeater.job.spec.job]
        if due.stalled != bool(job.lost):
            return False
        nodes = (node for part in job.layout for node in part.nodes)
        as_then = repeater.same_nodes and not repeater.shift_ms
        return not due.of_a_node or (as_then and self._alteration.mended_nodes.isdisjoint(nodes))

    def _obey(self, command: BaseCommand) -> None:
        if (repeater := self._repeaters.get(command.job)) is None:
            self._confirm_later(command)
            return
        repeater.command, due = command, repeater.due
        shift_ms = self.now_ms - due.time_ms if due else 0
        in_time = isinstance(command, Place) or abs(shift_ms - repeater.shift_ms) <= _TICK_DELAY_MS
        if due is None or not isinstance(due.what, Command) or not (in_time and _alike(command, due.what)):
            self._hand_over(repeater)
            return
        repeater.next += 1
        repeater.shift_ms, repeater.same_nodes = shift_ms, command.slices == due.what.slices
        repeater.generations[due.what.generation] = command.generation
        self._plan_next(repeater)

    def _hand_over(self, repeater: _Repeater) -> None:
        """From here on the simulator plays the job's workers."""
        job, work = repeater.job, repeater.run.work()
        del self._repeaters[job.spec.job]
        self._scenario.work[job.spec.job] = work
        if work.keeps_work:
            job.keeps_work, job.done_ms, job.undone_ms = True, job.done_ms + job.undone_ms, 0
        if repeater.command is not None and self.scheduler.state.jobs[job.spec.job].unconfirmed:
            self._confirm_later(repeater.command)
        else:
            self._report_later(job)

    def _confirm_later(self, command: BaseCommand) -> None:
        """A swap restarts the job if this job's swaps did, or else if most swaps under its recovery did."""
        restarted = None
        if isinstance(command, Swap):
            lead = self._past.restarts.get(command.recovery)
            usual = None if lead is None else lead > 0
            restarted = self._runs[command.job].restarts.get(command.recovery, usual)
        self.confirm(command, self.now_ms + self._ledger.costs.confirm_ms, restarted)


def _alike(command: BaseCommand, recorded: Command) -> bool:
    if isinstance(command, Stop) and isinstance(recorded, Stop):
        return command.reason == recorded.reason
    recovery, recorded_recovery = (getattr(each, "recovery", None) for each in (command, recorded))
    return type(command) is type(recorded) and (isinstance(command, Place) or recovery == recorded_recovery)
