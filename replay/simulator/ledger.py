"""Follows each job's progress through a stream of records, whoever decided them.

Simulated workers read it to know when a job is done, and every figure comes from it, so Keelrack, the
models of other rules and a recorded journal are all measured by the same code.

Where a job is and whether its command is confirmed are read from the core's books. What held it up, and
whether it then had to start again, is read from the same disruptions that SQL counts. What neither can know
is kept here: how much of its work a job has done, if warming up takes as long as `Costs` assumes.

A job's work is a clock. Any command or disruption pauses it. When a disruption ends, its price is settled:
a restart turns the clock back to the last checkpoint, and any remedy needs a warm-up. The clock runs again
once the newest command is confirmed and the job lacks no node. `useful` gets each stretch of work when the
clock is paused, and gives back whatever a restart undoes.
"""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise
from operator import attrgetter, itemgetter

from keelrack.core import State, initial_state
from keelrack.core.books.jobs import Group, Job
from keelrack.core.books.tenancy import gpus_in
from keelrack.events.schema import (
    BaseCommand,
    CommandFailed,
    CommandSucceeded,
    Decision,
    Event,
    JobCheckpointed,
    JobCompleted,
    JobEnded,
    JobSubmitted,
    Outcome,
    Record,
    Slice,
    Stop,
    type_of,
)
from keelrack.replay.disruptions import (
    LAST_CAUSES,
    SAME_INTERRUPTION_MS,
    Disruption,
    Disruptions,
    commands_by_job,
)
from keelrack.replay.simulator.hardware import Area, Hardware
from keelrack.replay.workloads.scenario import SECOND_MS, Costs

# How much longer a step takes on a layout than on one that is rack-local.
Slowdown = Callable[[JobSubmitted, tuple[Slice, ...]], float]


@dataclass(slots=True)
class Progress:
    """One job. `done_ms` is its work up to `running_from_ms`, which is None while it stands still."""

    spec: JobSubmitted
    submitted_ms: int
    first_placed_ms: int | None = None
    ended_ms: int | None = None
    outcome: Outcome | None = None
    wait_ms: int = 0  # for the cluster, before it was first placed
    requeued_ms: int = 0  # and after that
    waits_counted_ms: int = 0  # until when
    gpus: int = 0  # in its latest layout
    slices: int = 0
    most_racks: int = 0
    slowdown: float = 1
    done_ms: int = 0
    running_from_ms: int | None = None
    paused_ms: int = 0  # since when it stands still
    warm_up_ms: int = 0
    disruption: Disruption | None = None  # that is open
    stalled_slices: int = 0  # in this pause, if the others ran on
    stood_still: bool = True  # all its slices start in this pause
    checkpoints_ms: list[int] = field(default_factory=list)
    keeps_work: bool = False
    undone_ms: int = 0  # by restarts
    disturbed_at_ms: int = -1  # the furthest into its work that it was swapped, moved or requeued
    hit_ms: int | None = None  # since when a fault has kept it from working
    lost_node_ms: int | None = None  # when it last lost a node

    def done_at(self, now_ms: int) -> int:
        if self.running_from_ms is None:
            return self.done_ms
        return self.done_ms + round(max(0, now_ms - self.running_from_ms) / self.slowdown)

    def unsaved_ms(self) -> int:
        """The work since its last checkpoint, and all of it if the job makes none."""
        if self.keeps_work:
            return 0
        if self.checkpoints_ms:
            return self.done_ms - self.checkpoints_ms[-1]
        interval_s = self.spec.checkpoint_interval_s
        return self.done_ms % (interval_s * SECOND_MS) if interval_s else self.done_ms


class _GroupHistory:
    """How many jobs of a group were placed, from each moment at which that changed."""

    def __init__(self) -> None:
        self._steps = [(0, 0)]
        self._full_ms = defaultdict[int, list[int]](lambda: [0])  # by limit, up to each step

    def change(self, at_ms: int, jobs: int) -> None:
        self._steps.append((at_ms, self._steps[-1][1] + jobs))

    def full_ms(self, most: int, until_ms: int) -> int:
        """For how long it had `most` or more. An array's jobs all ask, so the sums are kept."""
        totals = self._full_ms[most]
        for (start_ms, placed), (end_ms, _) in pairwise(self._steps[len(totals) - 1 :]):
            totals.append(totals[-1] + (end_ms - start_ms) * (placed >= most))
        at = bisect_right(self._steps, until_ms, key=itemgetter(0)) - 1
        start_ms, placed = self._steps[at]
        return totals[at] + (until_ms - start_ms) * (placed >= most)


def _is_placed(job: Job | None) -> bool:
    return job is not None and (bool(job.layout) or job.unconfirmed)


def _kind(decision: Decision) -> str:
    if not isinstance(decision, Stop):
        return type_of(decision)
    return "retry" if decision.reason == "failed" and decision.requeued else decision.reason


class Ledger:
    """`fault_gpu_ms` over `hit_gpus` is the time that a fault costs a job that is not preemptible."""

    def __init__(self, costs: Costs, slowdown: Slowdown | None = None) -> None:
        self.costs = costs
        self.state = initial_state()
        self.hardware = Hardware(self.state)
        self.disruptions: dict[tuple[int, int], Disruption] = {}
        self.jobs: list[Progress] = []
        self.live: dict[str, Progress] = {}
        self.counts: Counter[str] = Counter()
        self.useful = Area()
        self.fault_gpu_ms = 0
        self.hit_gpus = 0
        self.now_ms = 0
        self._slowdown = slowdown
        self._groups = defaultdict[Group, _GroupHistory](_GroupHistory)
        self._disruptions = Disruptions(self._keep, attrgetter("number"))

    def adopt(self, state: State) -> "Ledger":
        """Start from a cluster that is under way. Only work and waiting from now on are counted."""
        self.state, self.now_ms, self.hardware = state, state.now_ms, Hardware(state)
        for booked in sorted(state.jobs.values(), key=attrgetter("number")):
            job = self._submit(booked.spec)
            self._lay_out(job, booked.layout)
            self._follow_job(job, None, booked)
            if not booked.unconfirmed:
                self._resume(job, booked)
        return self

    def observe(self, record: Record, now_ms: int, after: State) -> None:
        """`after` is the state after the record."""
        before, self.state, self.now_ms = self.state, after, now_ms
        self.counts["records"] += 1
        if (event := record.event) is not None and record.accepted:
            named = commands_by_job(record)
            self.hardware.observe(before, event, after, named)
            self._disruptions.follow(before, record, after, now_ms)
            if isinstance(event, JobSubmitted):
                self._submit(event)
            elif job := self.live.get(getattr(event, "job", "")):
                self._hear(job, before.jobs[job.spec.job], event)
            for name in named.keys() & self.live.keys():
                self._follow_job(self.live[name], before.jobs.get(name), after.jobs.get(name))
        for decision in record.decisions:
            self.counts[_kind(decision)] += 1
            if isinstance(decision, BaseCommand):
                self._pause(self.live[decision.job])
                self._lay_out(self.live[decision.job], decision.slices)
            elif isinstance(decision, JobEnded) and decision.job in self.live:
                self._end(self.live.pop(decision.job), decision.outcome)

    def close(self, end_ms: int) -> None:
        """Count what is under way up to the end of the run."""
        self.now_ms = max(self.now_ms, end_ms)
        for job in self.live.values():
            self._pause(job)
            self._settle_disruption(job)
            self._settle_hit(job, self.now_ms)
            booked = self.state.jobs.get(job.spec.job)
            self._follow_job(job, booked, booked)

    def _keep(self, row: Disruption) -> None:
        is_new = (row.job_id, row.seq) not in self.disruptions
        self.disruptions[row.job_id, row.seq] = row
        if (job := self.live.get(row.job)) is None:
            return
        self._pause(job)
        job.disruption = row
        if is_new and row.node is not None:
            self._hit(job)
        if row.ended_at is not None:
            self._settle_disruption(job)

    def _follow_job(self, job: Progress, old: Job | None, new: Job | None) -> None:
        """Count its wait up to now. Time spent held, awaiting a job or behind its `max_running` is none."""
        if old and not (_is_placed(old) or old.spec.held or old.wait.awaits):
            # No record names a job when the last one that it awaits ends, but the books tell the time.
            since_ms = max(job.waits_counted_ms, old.wait.since_ms)
            waited_ms = self.now_ms - since_ms
            if old.group and (most := old.spec.max_running):
                group = self._groups[old.group]
                waited_ms -= group.full_ms(most, self.now_ms) - group.full_ms(most, since_ms)
            if job.first_placed_ms is None:
                job.wait_ms += waited_ms
            else:
                job.requeued_ms += waited_ms
        job.waits_counted_ms = self.now_ms
        if (either := old or new) and either.group and (step := _is_placed(new) - _is_placed(old)):
            self._groups[either.group].change(self.now_ms, step)

    def _submit(self, spec: JobSubmitted) -> Progress:
        job = self.live[spec.job] = Progress(spec, self.now_ms)
        self.jobs.append(job)
        return job

    def _hear(self, job: Progress, booked: Job, event: Event) -> None:
        """Take a report of the job's workers. `booked` is the job just before it."""
        match event:
            case CommandSucceeded() if booked.unconfirmed and event.generation == booked.generation:
                self._resume(job, booked)
            case JobCheckpointed() if not (job.disruption and job.disruption.redone_gpu_s()):  # or too late
                job.checkpoints_ms.append(job.done_at(self.now_ms))
            case JobCompleted() | CommandFailed():
                self._pause(job)

    def _hit(self, job: Progress) -> None:
        anew = job.lost_node_ms is None or self.now_ms - job.lost_node_ms > SAME_INTERRUPTION_MS
        job.lost_node_ms = self.now_ms
        self.counts["interruptions"] += anew
        if not job.spec.preemptible:
            self.hit_gpus += job.gpus * anew
            job.hit_ms = self.now_ms if job.hit_ms is None else job.hit_ms

    def _settle_disruption(self, job: Progress) -> None:
        if (row := job.disruption) is None:
            return
        job.disruption, lost_ms = None, job.unsaved_ms() if row.restarted else 0
        self.useful.add(job.paused_ms - lost_ms, job.paused_ms, -job.gpus if lost_ms else 0)
        if row.cause in LAST_CAUSES or row.remedy is None:
            return
        job.disturbed_at_ms = max(job.disturbed_at_ms, job.done_ms)
        job.done_ms, job.undone_ms = job.done_ms - lost_ms, job.undone_ms + lost_ms
        self.fault_gpu_ms += 0 if job.hit_ms is None else lost_ms * job.gpus
        job.stalled_slices, job.stood_still = len(row.stalled_slices or ()), job.stood_still or row.restarted
        is_hot = not (row.restarted or row.stalled_slices)
        job.warm_up_ms = max(job.warm_up_ms, self.costs.swap_ms) if is_hot else self.costs.restart_ms

    def _lay_out(self, job: Progress, slices: tuple[Slice, ...]) -> None:
        if slices:
            job.first_placed_ms = self.now_ms if job.first_placed_ms is None else job.first_placed_ms
            job.gpus, job.slices = gpus_in(self.state, slices), len(slices)
            job.most_racks = max(job.most_racks, len({part.rack for part in slices}))
            job.slowdown = self._slowdown(job.spec, slices) if self._slowdown else 1

    def _end(self, job: Progress, outcome: Outcome) -> None:
        self._pause(job)
        self._settle_hit(job, self.now_ms)
        job.ended_ms, job.outcome = self.now_ms, outcome

    def _pause(self, job: Progress) -> None:
        if job.running_from_ms is None:
            return
        if job.running_from_ms < self.now_ms:
            self.useful.add(job.running_from_ms, self.now_ms, job.gpus / job.slowdown)
        job.warm_up_ms = max(0, job.running_from_ms - self.now_ms)
        job.done_ms, job.running_from_ms = job.done_at(self.now_ms), None
        job.paused_ms, job.stalled_slices, job.stood_still = self.now_ms, 0, False

    def _resume(self, job: Progress, booked: Job) -> None:
        if booked.layout and not booked.lost:
            job.running_from_ms = self.now_ms + job.warm_up_ms
            if job.stalled_slices and not job.stood_still:
                # The other slices ran on, which is as if the whole job had paused for a part of the time.
                pause_ms = job.running_from_ms - job.paused_ms
                job.running_from_ms = job.paused_ms + pause_ms * job.stalled_slices // job.slices
            self._settle_hit(job, job.running_from_ms)

    def _settle_hit(self, job: Progress, at_ms: int) -> None:
        if job.hit_ms is not None:
            self.fault_gpu_ms += (at_ms - job.hit_ms) * job.gpus
            job.hit_ms = None
