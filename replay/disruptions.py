"""Defines waste and delay. SQL, the simulator and what-if all count them with this code.

A disruption lasts from when a placed job is held up until it runs again. Its waste is the GPU time for
which the job had nodes and stood still, plus the unsaved work that it lost. Time in the queue holds no
GPUs, so that is delay and never waste. A job that fails for good has one last disruption, which loses
its unsaved work and ends with the job.

All that is known of a job is read from the core's books, just before and just after each record. Those
do not remember stalls, so the stalls since a job's last restart are kept here: they are no part of the
work that its next restart loses.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from keelrack.core import State
from keelrack.core.books.decisions import requeues, restarts_job
from keelrack.core.books.jobs import Job
from keelrack.core.books.tenancy import gpus_in
from keelrack.events.schema import (
    BaseCommand,
    CommandFailed,
    CommandSucceeded,
    Defrag,
    Event,
    JobCheckpointed,
    JobCompleted,
    JobEnded,
    LayoutCommand,
    NodeFailed,
    RackRegistered,
    RackRenamed,
    Record,
    Recovery,
    Slice,
    Stop,
    Swap,
    type_of,
)

# Nodes that go down this soon after one another, as when a rack loses power, are one interruption.
SAME_INTERRUPTION_MS = 60_000

_MILDEST_FIRST = (None, "swap", "relocate", "defrag", "requeue")
LAST_CAUSES = ("crash", "time_limit")  # the job ends with the disruption


class Disruption(Struct, frozen=True, kw_only=True, gc=False):
    """A row of the SQL table `disruptions`, whose comments say what each field means."""

    job_id: int
    job: str
    seq: int
    cause: str
    remedy: str | None = None
    node: str | None = None
    rack: str | None = None
    rack_down: int | None = None
    gpus: int
    unsaved_s: float
    began_at: int
    ended_at: int | None = None
    restarted: bool = False
    stalled_gpus: int
    stalled_slices: tuple[int, ...] | None = None
    queued_s: float = 0.0
    queued_at: int | None = None

    def delay_s(self, now_ms: int) -> float:
        return self.queued_s + (0 if self.queued_at is None else (now_ms - self.queued_at) / 1000)

    def stalled_gpu_s(self, now_ms: int) -> float:
        until_ms = now_ms if self.ended_at is None else self.ended_at
        return self.stalled_gpus * ((until_ms - self.began_at) / 1000 - self.delay_s(now_ms))

    def redone_gpu_s(self) -> float:
        return self.gpus * self.unsaved_s if self.restarted else 0.0


class _JobAtRecord(NamedTuple):
    """One job at one record. `job` is as the books had it just before."""

    seq: int
    now_ms: int
    job_id: int
    job: Job
    recovery: Recovery | None


class Disruptions:
    """A job has one at a time. A new cause ends the one before, so that no stall is counted twice.

    `keep` is given each new version of a row. `earlier` are the rows of the jobs that have not ended.
    """

    def __init__(
        self,
        keep: Callable[[Disruption], None],
        id_of: Callable[[Job], int],
        earlier: Iterable[Disruption] = (),
    ) -> None:
        self._keep, self._id_of = keep, id_of
        self._open: dict[int, Disruption] = {}
        self._stalls = defaultdict[int, list[Disruption]](list)
        for row in sorted(earlier, key=lambda row: row.seq):
            self._file(row)

    def follow(self, before: State, record: Record, after: State, now_ms: int) -> None:
        """Take in a record whose event was accepted."""
        event, lost = record.event, _nodes_lost(before, record)
        hit: dict[str, Sequence[BaseCommand]] = dict.fromkeys(lost, ())
        for name, commands in (hit | commands_by_job(record)).items():
            if (old := before.jobs.get(name)) is None:
                continue
            job_id, new = self._id_of(old), after.jobs.get(name)
            if not old.layout and commands[1:] and commands[0].slices:  # placed, and at once disturbed
                old, commands = replace(old, gpus=gpus_in(after, commands[0].slices)), commands[1:]
            if job_id in self._open or name in lost or (commands and old.gpus):
                recovery = next((each.recovery for each in commands if isinstance(each, LayoutCommand)), None)
                recovery = recovery or old.placement.recovery or old.spec.recovery
                at = _JobAtRecord(record.seq, now_ms, job_id, old, recovery)
                own = event if getattr(event, "job", None) == name else None
                if job_id in self._open:
                    self._follow_report(at, own, record)
                if name in lost:
                    self._follow_loss(at, event, lost[name], before, after)
                for command in commands if old.gpus else ():  # else a start, or a stop said again
                    self._follow_command(at, command, own)
                if job_id in self._open:
                    self._follow_outcome(at, new)
            if new is None:
                self._stalls.pop(job_id, None)

    def _follow_report(self, at: _JobAtRecord, event: Event | None, record: Record) -> None:
        """What the executor saw counts for more than what the command let one expect."""
        row = self._open[at.job_id]
        if isinstance(event, JobCheckpointed) and at.job.unconfirmed and record.policy != 1:
            # A save before the confirmation is in time, though not in the records of the first release.
            self._put(replace(row, unsaved_s=0.0))
        elif not isinstance(event, CommandSucceeded):
            return
        elif event.restarted:
            self._put(_restarting(row))
        elif event.restarted is not None and row.remedy == "swap" and at.recovery in ("restart", "hot"):
            self._put(replace(row, restarted=False))
        elif row.stalled_slices and event.generation == at.job.generation and not at.job.lost:
            self._end(at)  # these slices run again, even if a drain moves the next one at once

    def _follow_loss(
        self, at: _JobAtRecord, event: Event | None, node: str, before: State, after: State
    ) -> None:
        rack, layout = after.racks[before.nodes[node].rack], at.job.layout
        row = self._begin(at, "node_removed" if isinstance(event, RackRegistered) else "failure")
        row = _stalling(row, layout, _slices_with(node, layout))
        self._put(replace(row, node=node, rack=rack.name, rack_down=rack.down.bit_count()))

    def _follow_command(self, at: _JobAtRecord, command: BaseCommand, event: Event | None) -> None:
        job, row = at.job, self._open.get(at.job_id)
        crashed = job.trouble.failing_ms is not None or isinstance(event, JobCompleted)
        # A job that lacks a node and has no open row lost it before the history began.
        mending = "failure" if job.lost else "retry" if crashed else "drain"
        match command:
            case Defrag():
                remedy, row = "defrag", self._begin(at, "defrag")
            case LayoutCommand():
                remedy, row = type_of(command), row or self._begin(at, mending)
            case Stop() if not requeues(command):
                if cause := _ends_unsaved(command, job):
                    self._put(_restarting(self._begin(at, cause)))
                return
            case Stop(reason="preempted" | "failed"):
                cause = "retry" if command.reason == "failed" else "preempted"
                remedy, row = "requeue", self._begin(at, cause)
            case _:
                cause = "command_failed" if command.reason == "command_failed" else mending
                remedy, row = "requeue", row or self._begin(at, cause)
        row = replace(row, remedy=max(row.remedy, remedy, key=_MILDEST_FIRST.index))
        if isinstance(command, LayoutCommand):
            self._put(_stalling(row, command.slices, _restarted_slices(command, at.recovery), restart=True))
        else:
            self._put(_restarting(row))

    def _follow_outcome(self, at: _JobAtRecord, job: Job | None) -> None:
        """`job` is as the record leaves it."""
        row = self._open[at.job_id]
        if job is None or (job.outcome and row.cause not in LAST_CAUSES) or _works(job):
            self._end(at)
        elif job.layout or job.unconfirmed:
            if row.queued_at is not None:
                self._put(_out_of_the_queue(row, at.now_ms))
        elif row.queued_at is None:
            self._put(replace(row, queued_at=at.now_ms))

    def _begin(self, at: _JobAtRecord, cause: str) -> Disruption:
        slices: tuple[int, ...] | None = () if at.recovery == "slice" else None
        if (earlier := self._open.get(at.job_id)) is None:
            unsaved_s = self._unsaved_s(at)
        elif earlier.seq == at.seq:
            return earlier
        else:  # the job has done no work since, and may have lost what it had
            unsaved_s, slices = 0.0 if earlier.restarted else earlier.unsaved_s, earlier.stalled_slices
            self._end(at)
        return Disruption(
            job_id=at.job_id,
            job=at.job.name,
            seq=at.seq,
            cause=cause,
            gpus=at.job.gpus,
            unsaved_s=unsaved_s,
            began_at=at.now_ms,
            stalled_gpus=at.job.gpus,
            stalled_slices=slices,
        )

    def _unsaved_s(self, at: _JobAtRecord) -> float:
        """Leaves out what is counted already: stalls since the last save, and all before a restart."""
        job = at.job
        if not job.layout or job.orders.confirmed < job.placement.restart_generation:
            return 0.0
        worked_until_ms = job.trouble.failing_ms or at.now_ms  # a job that has crashed saves no more
        saved_ms = worked_until_ms - max(0, job.unsaved_ms(worked_until_ms))
        work_ms = at.now_ms - saved_ms
        for stall in reversed(self._stalls.get(at.job_id, ())):
            if stall.ended_at is None or stall.ended_at <= saved_ms:
                break
            since_ms = saved_ms if stall.restarted else max(stall.began_at, saved_ms)
            work_ms -= (stall.ended_at - since_ms) * stall.stalled_gpus // stall.gpus
        return work_ms / 1000

    def _end(self, at: _JobAtRecord) -> None:
        self._put(replace(_out_of_the_queue(self._open.pop(at.job_id), at.now_ms), ended_at=at.now_ms))

    def _put(self, row: Disruption) -> None:
        self._file(row)
        self._keep(row)

    def _file(self, row: Disruption) -> None:
        if row.ended_at is None:
            self._open[row.job_id] = row
        elif row.restarted:
            self._stalls[row.job_id] = [row]
        else:
            self._stalls[row.job_id].append(row)


def commands_by_job(record: Record) -> dict[str, Sequence[BaseCommand]]:
    """With an empty entry for each other job that the event names or that ends."""
    jobs: dict[str, Sequence[BaseCommand]] = {name: ()} if (name := getattr(record.event, "job", "")) else {}
    for each in record.decisions:
        if isinstance(each, BaseCommand):
            jobs[each.job] = (*jobs.get(each.job, ()), each)
        elif isinstance(each, JobEnded):
            jobs.setdefault(each.job, ())
    return jobs


def _restarted_slices(command: LayoutCommand, recovery: Recovery | None) -> set[int]:
    """By index. Once all of them start again, no peer has the job's state, and its unsaved work is lost.

    A stored swap that states no recovery counts as hot until its executor reports otherwise.
    """
    every = set(range(len(command.slices)))
    if recovery == "slice" and command.slice_generations:
        return {at for at, each in enumerate(command.slice_generations) if each == command.generation}
    if recovery == "restart" or restarts_job(command):
        return every
    if recovery == "hot" and (command.restart_generation or isinstance(command, Swap)):
        return every if len(every) == len(command.slices[0].nodes) == 1 else set()
    return set() if isinstance(command, Swap) else every


def _ends_unsaved(stop: Stop, job: Job) -> str | None:
    """The cause, if this stop ends the job and loses its unsaved work.

    A job that never saves may be meant to run until its time limit, as a service or a notebook is.
    """
    if requeues(stop) or stop.reason == "completed":
        return None
    if stop.reason == "failed" or job.trouble.failing_ms is not None:  # whatever then ends it
        return "crash"
    saves = job.spec.checkpoint_interval_s or job.placement.checkpointed_ms is not None
    return "time_limit" if stop.reason == "time_limit" and saves else None


def _nodes_lost(before: State, record: Record) -> dict[str, str]:
    """By job, a node of its layout that the event took. The books forget one that was mended at once."""
    match record.event:
        case NodeFailed(node=str(node)) | CommandFailed(node=str(node)):
            taken = {node}
        case RackRegistered() as event if not any(isinstance(each, RackRenamed) for each in record.decisions):
            had = before.rack_named(event.rack).nodes if event.rack in before.rack_numbers else ()
            taken = {node for node in set(had) ^ set(event.nodes) if node in before.nodes}
        case _:
            return {}
    lost = {}
    racks = sorted({before.nodes[node].rack for node in taken})
    for job in (before.jobs[stay.job] for rack in racks for stay in before.racks[rack].stays):
        fresh = taken - {node for node, _ in job.lost}
        nodes = [node for part in job.layout for node in part.nodes if node in fresh]
        if nodes and job.running:
            lost[job.name] = nodes[0]
    return lost


def _works(job: Job) -> bool:
    return job.running and not job.lost and not job.unconfirmed


def _slices_with(node: str, slices: tuple[Slice, ...]) -> set[int]:
    return {at for at, part in enumerate(slices) if node in part.nodes}


def _out_of_the_queue(row: Disruption, now_ms: int) -> Disruption:
    return replace(row, queued_s=row.delay_s(now_ms), queued_at=None)


def _restarting(row: Disruption) -> Disruption:
    return replace(row, restarted=True, stalled_gpus=row.gpus, stalled_slices=None)


def _stalling(
    row: Disruption, layout: tuple[Slice, ...], slices: set[int], *, restart: bool = False
) -> Disruption:
    """Add slices that stand still. With `restart` they start again, which needs a peer that ran on."""
    stalled = sorted(slices.union(row.stalled_slices or ()))
    if restart and len(stalled) == len(layout):
        return _restarting(row)
    if row.stalled_slices is None:
        return row
    nodes, all_nodes = sum(len(layout[at].nodes) for at in stalled), sum(len(part.nodes) for part in layout)
    return replace(row, stalled_gpus=row.gpus * nodes // all_nodes, stalled_slices=tuple(stalled))
