"""Follows each job's progress through a stream of records, whoever decided them.

Simulated workers read it to know when a job is done, and every figure comes from it, so Keelrack, the
models of other rules and a recorded journal are all measured by the same code.

Waste and waits are read from the core's books, as SQL reads them. What the books cannot know is kept here:
how much of its work a job has done, if warming up takes as long as `Costs` assumes.
"""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from operator import attrgetter

from keelrack.core import State, initial_state
from keelrack.core.books.decisions import requeues
from keelrack.core.books.jobs import Job
from keelrack.core.queries import views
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
    NodeFailed,
    Outcome,
    Place,
    RackRegistered,
    RackRenamed,
    Record,
    Slice,
    Stop,
    Swap,
    Unplaceable,
    limits,
    type_of,
)
from keelrack.events.schema.decisions import LayoutCommand
from keelrack.replay.disruptions import (
    SAME_INTERRUPTION_MS,
    Disruption,
    Disruptions,
    commands_by_job,
    counts_late_saves,
    ends_unsaved,
    restarted_slices,
)
from keelrack.replay.journal.decide import is_accepted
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
    blocked_since_ms: int | None = None  # it is held, or awaits another job
    blocked_ms: int = 0  # before it was first placed
    blocked_again_ms: int = 0
    ends_unsaved: bool = False
    generation: int = 0
    confirmed: bool = True
    nodes: dict[str, int] = field(default_factory=dict)  # its GPUs on each
    lost_nodes: set[str] = field(default_factory=set)  # whose ranks are yet to start again
    gpus: int = 0
    held_gpus: int = 0
    most_racks: int = 0
    slowdown: float = 1
    done_ms: int = 0
    running_from_ms: int | None = None
    paused_ms: int = 0  # since when it stands still
    warm_up_ms: int = 0
    slices: int = 0
    # The slices that swaps and moves start again, until a worker has said how it went. Empty if all are hot.
    repairing: set[int] | None = None
    stood_still: bool = False  # all its slices restarted in this pause
    checkpoints_ms: list[int] = field(default_factory=list)
    keeps_work: bool = False
    undone_ms: int = 0  # by restarts
    just_undone_ms: int = 0  # by the commands that are yet to be confirmed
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


def is_blocked(job: Job) -> bool:
    """It waits for its owner or for another job, and not for the cluster."""
    return bool(job.spec.held or job.wait.awaits) and not (job.layout or job.unconfirmed)


def _kind(decision: Decision) -> str:
    if not isinstance(decision, Stop):
        return type_of(decision)
    return "retry" if decision.reason == "failed" and decision.requeued else decision.reason


class Ledger:
    """`fault_gpu_ms` over `hit_gpus` is the time that a fault costs a job that is not preemptible."""

    def __init__(self, costs: Costs, slowdown: Slowdown | None = None) -> None:
        self.costs = costs
        self.hardware = Hardware()
        self.state = initial_state()
        self.disruptions: dict[tuple[int, int], Disruption] = {}
        self.jobs: list[Progress] = []
        self.live: dict[str, Progress] = {}
        self.unplaceable: set[str] = set()
        self.counts: Counter[str] = Counter()
        self.held = Area()
        self.useful = Area()
        self.fault_gpu_ms = 0
        self.hit_gpus = 0
        self.now_ms = 0
        self._slowdown = slowdown
        self._disruptions = Disruptions(self._keep, attrgetter("number"))
        self._tenants: defaultdict[str, dict[str, Progress]] = defaultdict(dict)
        self._leavers: dict[str, Progress] = {}  # yet to be confirmed off some nodes

    def adopt(self, state: State) -> None:
        """Start from a cluster that is under way. Only work and waiting from now on are counted."""
        status = views.status(state, state.now_ms, most_waiting=limits.CLUSTER_JOBS)
        self.state, self.now_ms = state, status.time_ms
        for rack in status.racks:
            names = tuple(node.node for node in rack.nodes)
            self._observe(
                RackRegistered(
                    rack=rack.rack, nodes=names, gpus_per_node=rack.gpus_per_node, labels=rack.labels
                )
            )
            for node in rack.nodes:
                for fault in node.faults:
                    self._observe(NodeFailed(node=node.node, fault=fault))
        self.hardware.forget_outages()
        for each in status.jobs:
            self._observe(
                JobSubmitted(
                    job=each.job,
                    nodes=each.nodes,
                    gpus=each.gpus,
                    preemptible=each.preemptible,
                    recovery=each.recovery,
                    checkpoint_interval_s=state.jobs[each.job].spec.checkpoint_interval_s,
                )
            )
            if each.slices:
                self._obey(Place(job=each.job, generation=each.generation, reason="", slices=each.slices))
            if each.slices and each.state != "starting":
                self._observe(CommandSucceeded(job=each.job, generation=each.generation))
            self._note_block(self.live[each.job], state.jobs[each.job])
            self._count_held(self.live[each.job])

    def observe(self, record: Record, now_ms: int, after: State) -> None:
        """`after` is the state after the record."""
        before, self.state, self.now_ms = self.state, after, now_ms
        self.counts["records"] += 1
        if record.event is not None and is_accepted(record):
            saver = self.live.get(record.event.job) if isinstance(record.event, JobCheckpointed) else None
            if saver and not saver.confirmed and counts_late_saves(record):
                self._undo(saver, -saver.just_undone_ms, saver.paused_ms)
            self._observe(record.event)
            self._disruptions.follow(before, record, after, now_ms)
            for name in commands_by_job(record):
                if job := self.live.get(name):
                    self._note_block(job, before.jobs.get(name))
                    self._note_block(job, after.jobs.get(name))
        for decision in record.decisions:
            self.counts[_kind(decision)] += 1
            if isinstance(decision, BaseCommand):
                self._obey(decision)
                if isinstance(decision, Stop) and (stopped := before.jobs.get(decision.job)):
                    self.live[decision.job].ends_unsaved |= bool(ends_unsaved(decision, stopped))
            elif isinstance(decision, JobEnded):
                self._end(decision)
            elif isinstance(decision, Unplaceable):
                self.unplaceable.add(decision.job)
            elif isinstance(decision, RackRenamed):
                del self.hardware.racks[decision.was]

    def close(self, end_ms: int) -> None:
        """Count what is under way up to the end of the run."""
        self.now_ms = max(self.now_ms, end_ms)
        for job in self.live.values():
            self._pause(job)
            self._settle_hit(job, self.now_ms)
            self._note_block(job, self.state.jobs.get(job.spec.job))

    def _keep(self, row: Disruption) -> None:
        self.disruptions[row.job_id, row.seq] = row

    def _note_block(self, progress: Progress, job: Job | None) -> None:
        """No record names a job when the last one that it awaits ends, but the books tell the time."""
        blocked = job is not None and is_blocked(job)
        if progress.blocked_since_ms is not None:
            until_ms = self.now_ms if blocked or job is None else job.wait.since_ms
            if progress.first_placed_ms is None:
                progress.blocked_ms += until_ms - progress.blocked_since_ms
            else:
                progress.blocked_again_ms += until_ms - progress.blocked_since_ms
        progress.blocked_since_ms = self.now_ms if blocked else None

    def _observe(self, event: Event) -> None:
        if isinstance(event, JobSubmitted):
            self.live[event.job] = Progress(event, self.now_ms)
            self.jobs.append(self.live[event.job])
            return
        for node in (changed := self.hardware.observe(event, self.now_ms, self.state)):
            for tenant in self._tenants[node].values():
                if not self.hardware.is_up(node):
                    self._hit(tenant, node)
                self._count_held(tenant)
        for leaver in list(self._leavers.values()) if changed else ():
            self._count_held(leaver)
        if (job := self.live.get(getattr(event, "job", ""))) is None:
            return
        if job.spec.job in self._leavers:
            self._count_held(job)
        match event:
            case CommandSucceeded() if not job.confirmed:
                if job.repairing is not None and event.restarted:
                    self._restart(job)
                if event.generation == job.generation:
                    job.confirmed = True
                    self._settle_repair(job, event.restarted)
                    job.just_undone_ms = 0
                    self._resume(job)
            case JobCheckpointed():
                job.checkpoints_ms.append(job.done_at(self.now_ms))
            case JobCompleted() | CommandFailed():
                self._pause(job)

    def _hit(self, job: Progress, node: str) -> None:
        self._pause(job)
        job.lost_nodes.add(node)
        anew = job.lost_node_ms is None or self.now_ms - job.lost_node_ms > SAME_INTERRUPTION_MS
        job.lost_node_ms = self.now_ms
        self.counts["interruptions"] += anew
        if not job.spec.preemptible:
            self.hit_gpus += job.gpus * anew
            job.hit_ms = self.now_ms if job.hit_ms is None else job.hit_ms

    def _obey(self, command: BaseCommand) -> None:
        if (job := self.live.get(command.job)) is None:
            return
        self._pause(job)
        goes_on = not isinstance(command, Stop) or requeues(command)
        if goes_on and job.nodes:
            job.disturbed_at_ms = max(job.disturbed_at_ms, job.done_ms)
        if isinstance(command, LayoutCommand) and not isinstance(command, Place):
            self._repair(job, command)
        elif goes_on:
            self._restart(job)
            job.lost_nodes.clear()
        if isinstance(command, Place) and job.first_placed_ms is None:
            job.first_placed_ms = self.now_ms
            self.unplaceable.discard(command.job)
        job.generation, job.confirmed = command.generation, False
        self._move(job, command.slices)

    def _repair(self, job: Progress, command: LayoutCommand) -> None:
        slices = restarted_slices(command, command.recovery or job.spec.recovery)
        if isinstance(command, Swap):
            job.warm_up_ms = max(job.warm_up_ms, self.costs.swap_ms)
            job.lost_nodes -= {command.failed}
        elif len(slices) == len(command.slices):
            self._restart(job)
            job.lost_nodes.clear()
            return
        elif not slices:  # a hot move
            job.warm_up_ms = max(job.warm_up_ms, self.costs.swap_ms)
        job.repairing = slices | (job.repairing or set())

    def _settle_repair(self, job: Progress, restarted: bool | None) -> None:
        """What the worker saw counts for more than what the commands let one expect."""
        if job.repairing and len(job.repairing) == job.slices:
            if restarted is None:
                self._restart(job)
            job.repairing = None

    def _restart(self, job: Progress) -> None:
        self._undo(job, job.unsaved_ms(), self.now_ms)
        job.warm_up_ms = 0 if job.first_placed_ms is None else self.costs.restart_ms
        job.repairing, job.stood_still = None, True

    def _move(self, job: Progress, slices: tuple[Slice, ...]) -> None:
        for node in job.nodes:
            del self._tenants[node][job.spec.job]
        job.nodes = {
            node: len(part.gpus) if part.gpus else self.hardware.racks[part.rack].gpus_per_node
            for part in slices
            for node in part.nodes
        }
        for node in job.nodes:
            self._tenants[node][job.spec.job] = job
        job.lost_nodes = {
            node for node in job.nodes if node in job.lost_nodes or not self.hardware.is_up(node)
        }
        if slices:
            job.gpus, job.slices = sum(job.nodes.values()), len(slices)
            job.most_racks = max(job.most_racks, len({part.rack for part in slices}))
            job.slowdown = self._slowdown(job.spec, slices) if self._slowdown else 1
        self._count_held(job)

    def _end(self, notice: JobEnded) -> None:
        if (job := self.live.pop(notice.job, None)) is None:
            return
        self._pause(job)
        self._settle_hit(job, self.now_ms)
        if job.ends_unsaved:
            self.useful.add(job.paused_ms - job.unsaved_ms(), job.paused_ms, -job.gpus)
        self._move(job, ())
        self.unplaceable.discard(notice.job)
        job.ended_ms, job.outcome = self.now_ms, notice.outcome

    def _count_held(self, job: Progress) -> None:
        """A job has the nodes that it is leaving until a worker confirms that it is off them."""
        booked, is_up = self.state.jobs.get(job.spec.job), self.hardware.is_up
        leaving = {
            node: len(part.gpus) if part.gpus else self.hardware.gpus_of(node)
            for each in (booked.leaving if booked else ())
            for part in each.slices
            for node in filter(is_up, part.nodes)
        }
        if booked and booked.leaving:
            self._leavers[job.spec.job] = job
        else:
            self._leavers.pop(job.spec.job, None)
        held = sum(gpus for node, gpus in (leaving | job.nodes).items() if is_up(node))
        self.held.change(self.now_ms, held - job.held_gpus)
        job.held_gpus = held

    def _pause(self, job: Progress) -> None:
        if job.running_from_ms is None:
            return
        if job.running_from_ms < self.now_ms:
            self.useful.add(job.running_from_ms, self.now_ms, job.gpus / job.slowdown)
        job.warm_up_ms = max(0, job.running_from_ms - self.now_ms)
        job.done_ms, job.running_from_ms = job.done_at(self.now_ms), None
        job.paused_ms, job.stood_still = self.now_ms, False

    def _resume(self, job: Progress) -> None:
        if job.nodes and not job.lost_nodes:
            warm_up_ms = self.costs.restart_ms if job.repairing else job.warm_up_ms
            job.running_from_ms = self.now_ms + warm_up_ms
            if job.repairing and not job.stood_still:
                # The other slices ran on, which is as if the whole job had paused for a part of the time.
                pause_ms = job.running_from_ms - job.paused_ms
                job.running_from_ms = job.paused_ms + pause_ms * len(job.repairing) // job.slices
            job.repairing = None
            self._settle_hit(job, job.running_from_ms)

    def _undo(self, job: Progress, lost_ms: int, until_ms: int) -> None:
        """A negative amount gives work back."""
        job.done_ms -= lost_ms
        job.undone_ms += lost_ms
        job.just_undone_ms += lost_ms
        if lost_ms:
            self.useful.add(until_ms - abs(lost_ms), until_ms, -job.gpus if lost_ms > 0 else job.gpus)
        if job.hit_ms is not None:
            self.fault_gpu_ms += lost_ms * job.gpus

    def _settle_hit(self, job: Progress, at_ms: int) -> None:
        if job.hit_ms is not None:
            self.fault_gpu_ms += (at_ms - job.hit_ms) * job.gpus
            job.hit_ms = None


def ledger_from(state: State, costs: Costs | None = None) -> Ledger:
    """A ledger for the records that follow `state`."""
    ledger = Ledger(costs or Costs())
    ledger.adopt(state)
    return ledger
