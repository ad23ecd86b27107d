"""Sorts a journal into what would have happened anyway, and what each job did in answer to its commands."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from statistics import median_low
from typing import NamedTuple

from keelrack.core import State, next_deadline_ms
from keelrack.core.queries import views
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
from keelrack.replay.journal.decide import CommandReport, is_accepted
from keelrack.replay.journal.files import Journal
from keelrack.replay.journal.rebuild import Until, is_since, states
from keelrack.replay.simulator.ledger import Ledger, Progress, ledger_from
from keelrack.replay.workloads.scenario import Costs, Work

Report = CommandReport | JobCompleted | JobCheckpointed | JobProgressed


@dataclass(slots=True)
class Step:
    """A command that a job was given, or a report of its workers."""

    time_ms: int
    seq: int
    what: Command | Report
    stalled: bool = False  # the job lacked a node
    of_a_node: bool = False  # it tells of a failure that was a node's, so it holds only on that node


@dataclass(slots=True)
class Run:
    """One job from its submission to its end. `restarts` has what its workers said of its swaps."""

    job_id: int
    progress: Progress
    steps: list[Step] = field(default_factory=list)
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


class Past(NamedTuple):
    """A stretch of a journal, which starts from the state after record `after_seq`."""

    name: str
    start: State
    after_seq: int
    start_ms: int
    records: list[Record]
    under_way: list[Run]  # at the start
    submitted: dict[int, Run]  # by record
    ledger: Ledger
    costs: Costs
    late_ms: dict[int, int]  # until when the scheduler let each deadline wait
    restarts: dict[Recovery | None, bool]  # whether most swaps restarted their job

    @property
    def end_ms(self) -> int:
        return self.records[-1].time_ms if self.records else self.start_ms


def read_past(journal: Journal, since: Until | None = None, until: Until | None = None) -> Past:
    reader = None
    for before, record, after in states(journal, until):  # applying each record shows that it can be trusted
        if reader is None and is_since(record, since):
            reader = _Reader(before)
        if reader is not None:
            reader.observe(before, record, after)
    if reader is None and since is not None:
        raise BadInput(f"{journal.name}: no record lies in that stretch, so there is nothing to run again")
    if reader is None or not reader.ledger.jobs:
        raise BadInput(f"{journal.name}: no job was submitted, so there is nothing to run again")
    return reader.past(journal.name)


class _Reader:
    def __init__(self, start: State) -> None:
        self.ledger = ledger_from(start)
        self._start = start
        self._records: list[Record] = []
        statuses = filter(None, (views.job_status(start, name) for name in self.ledger.live))
        self._under_way = [Run(job.job_id, self.ledger.live[job.job]) for job in statuses]
        self._runs = {run.name: run for run in self._under_way}
        self._submitted: dict[int, Run] = {}
        self._issued: dict[int, tuple[int, Command]] = {}
        self._delays_ms: list[int] = []
        self._late_ms: dict[int, int] = {}
        self._restarts: defaultdict[Recovery | None, Counter[bool]] = defaultdict(Counter)

    def observe(self, before: State, record: Record, after: State) -> None:
        now_ms, event = record.time_ms, record.event if is_accepted(record) else None
        self._records.append(record)
        if (deadline_ms := next_deadline_ms(before)) is not None and deadline_ms <= now_ms:
            self._late_ms[deadline_ms] = now_ms
        if isinstance(event, Report):
            self._hear(self._runs[event.job], record, event)
        self.ledger.observe(record, now_ms, after)
        if isinstance(event, JobSubmitted):
            ids = (
                getattr(each, "job_id", 0)
                for each in record.decisions
                if getattr(each, "job", "") == event.job
            )
            run = Run(next(ids, 0) or before.submissions + 1, self.ledger.jobs[-1])
            self._runs[event.job] = self._submitted[record.seq] = run
        for command in record.decisions:
            if isinstance(command, Command):
                self._order(self._runs[command.job], record, command)

    def _hear(self, run: Run, record: Record, report: Report) -> None:
        stalled = bool(run.progress.lost_nodes)
        of_a_node = (
            report.node is not None if isinstance(report, CommandFailed) else stalled and _fails(report)
        )
        run.steps.append(Step(record.time_ms, record.seq, report, stalled, of_a_node))
        if isinstance(report, CommandSucceeded) and report.generation in self._issued:
            issued_ms, command = self._issued.pop(report.generation)
            self._delays_ms.append(record.time_ms - issued_ms)
            if isinstance(command, Swap) and report.restarted is not None:
                run.restarts[command.recovery] = report.restarted
                self._restarts[command.recovery][report.restarted] += 1

    def _order(self, run: Run, record: Record, command: Command) -> None:
        if not (isinstance(command, Stop) and command.reason == "failed"):
            # The job was repaired, so the failures that it has just reported were the echo of a node's.
            for step in reversed(run.steps):
                if isinstance(step.what, Command):
                    break
                step.of_a_node |= _fails(step.what)
        run.steps.append(Step(record.time_ms, record.seq, command))
        self._issued[command.generation] = record.time_ms, command

    def past(self, name: str) -> Past:
        first = self._records[0]
        self.ledger.close(self.ledger.now_ms)
        return Past(
            name=name,
            start=self._start,
            after_seq=first.seq - 1,
            start_ms=self._start.now_ms if first.seq > 1 else first.time_ms,
            records=self._records,
            under_way=self._under_way,
            submitted=self._submitted,
            ledger=self.ledger,
            costs=Costs(confirm_ms=median_low(self._delays_ms)) if self._delays_ms else Costs(),
            late_ms=self._late_ms,
            restarts={recovery: said[True] > said[False] for recovery, said in self._restarts.items()},
        )


def _fails(report: Command | Report) -> bool:
    return isinstance(report, JobCompleted) and report.outcome == "failed"
