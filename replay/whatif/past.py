"""Sorts a journal into what would have happened anyway, and what each job did in answer to its commands."""

from dataclasses import dataclass, field
from statistics import median_low

from keelrack.core import State, next_deadline_ms
from keelrack.events.errors import BadInput
from keelrack.events.schema import (
    Command,
    CommandFailed,
    CommandSucceeded,
    JobCheckpointed,
    JobCompleted,
    JobProgressed,
    JobSubmitted,
    Record,
    Recovery,
    Stop,
    Swap,
)
from keelrack.replay.journal.decide import CommandReport
from keelrack.replay.journal.files import Journal
from keelrack.replay.journal.rebuild import Until, states
from keelrack.replay.simulator.ledger import Ledger, Progress
from keelrack.replay.workloads.scenario import Costs, Work

Report = CommandReport | JobCompleted | JobCheckpointed | JobProgressed


@dataclass(slots=True)
class RecordedStep:
    """A command that a job was given, or a report of its workers."""

    time_ms: int
    seq: int
    what: Command | Report
    stalled: bool = False  # the job lacked a node
    of_a_node: bool = False  # it tells of a failure that was a node's, so it holds only on that node


@dataclass(slots=True)
class RecordedJob:
    """One job from its submission to its end. `restarts` has what its workers said of its swaps."""

    job_id: int
    progress: Progress
    steps: list[RecordedStep] = field(default_factory=list)
    restarts: dict[Recovery | None, bool] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.progress.spec.job

    def work(self) -> Work:
        """Only a job that ended by itself shows how much work it had."""
        job = self.progress
        checkpoints_ms = tuple(sorted(set(job.checkpoints_ms)))
        if job.outcome not in ("succeeded", "failed"):
            return Work(None, checkpoints_ms=checkpoints_ms)
        # A job that was done before it could have redone its work lost less than is assumed. With so
        # little work it would now end before the fault that hit it.
        keeps_work = job.done_ms <= job.disturbed_at_ms
        run_ms = max(job.done_ms + job.undone_ms, job.disturbed_at_ms + 1) if keeps_work else job.done_ms
        return Work(run_ms, job.outcome == "failed", checkpoints_ms, keeps_work)


class Past:
    """A stretch of a journal, which starts from the state `start`, after record `after_seq`."""

    def __init__(self, name: str, start: State, first: Record) -> None:
        self.name, self.start, self.after_seq = name, start, first.seq - 1
        self.start_ms = self.end_ms = start.now_ms if self.after_seq else first.time_ms
        self.records: list[Record] = []
        self.ledger = Ledger(Costs()).adopt(start)
        self.under_way = [RecordedJob(start.jobs[job.spec.job].number, job) for job in self.ledger.jobs]
        self.submitted: dict[int, RecordedJob] = {}  # by record
        self.late_ms: dict[int, int] = {}  # until when the scheduler let each deadline wait
        # By recovery, how many more swaps restarted their job than did not.
        self.restarts: dict[Recovery | None, int] = {}
        self._runs = {run.name: run for run in self.under_way}
        self._issued: dict[int, tuple[int, Command]] = {}
        self._delays_ms: list[int] = []

    @property
    def costs(self) -> Costs:
        return Costs(confirm_ms=median_low(self._delays_ms)) if self._delays_ms else Costs()

    def observe(self, before: State, record: Record, after: State) -> None:
        now_ms = self.end_ms = record.time_ms
        event = record.event if record.accepted else None
        self.records.append(record)
        if (deadline_ms := next_deadline_ms(before)) is not None and deadline_ms <= now_ms:
            self.late_ms[deadline_ms] = now_ms
        if isinstance(event, Report):
            self._hear(self._runs[event.job], record, event, stalled=bool(before.jobs[event.job].lost))
        self.ledger.observe(record, now_ms, after)
        if isinstance(event, JobSubmitted):
            run = RecordedJob(after.submissions, self.ledger.jobs[-1])
            self._runs[event.job] = self.submitted[record.seq] = run
        for command in record.decisions:
            if isinstance(command, Command):
                self._order(self._runs[command.job], record, command)

    def _hear(self, run: RecordedJob, record: Record, report: Report, stalled: bool) -> None:
        blames_a_node = isinstance(report, CommandFailed) and report.node is not None
        of_a_node = blames_a_node or (stalled and _fails(report))
        run.steps.append(RecordedStep(record.time_ms, record.seq, report, stalled, of_a_node))
        if isinstance(report, CommandSucceeded) and report.generation in self._issued:
            issued_ms, command = self._issued.pop(report.generation)
            self._delays_ms.append(record.time_ms - issued_ms)
            if isinstance(command, Swap) and report.restarted is not None:
                run.restarts[command.recovery] = report.restarted
                lead = self.restarts.get(command.recovery, 0)
                self.restarts[command.recovery] = lead + (1 if report.restarted else -1)

    def _order(self, run: RecordedJob, record: Record, command: Command) -> None:
        if not (isinstance(command, Stop) and command.reason == "failed"):
            # The job was repaired, so the failures that it has just reported were the echo of a node's.
            for step in reversed(run.steps):
                if isinstance(step.what, Command):
                    break
                step.of_a_node |= _fails(step.what)
        run.steps.append(RecordedStep(record.time_ms, record.seq, command))
        self._issued[command.generation] = record.time_ms, command


def read_past(journal: Journal, since: Until | None = None, until: Until | None = None) -> Past:
    past = None
    for before, record, after in states(journal, until, since):
        past = past or Past(journal.name, before, record)
        past.observe(before, record, after)
    if past is None and since is not None:
        raise BadInput(f"{journal.name}: no record lies in that stretch, so there is nothing to run again")
    if past is None or not past.ledger.jobs:
        raise BadInput(f"{journal.name}: no job was submitted, so there is nothing to run again")
    past.ledger.close(past.end_ms)
    return past


def _fails(report: Command | Report) -> bool:
    return isinstance(report, JobCompleted) and report.outcome == "failed"
