"""Models of other schedulers' rules, to compare with. They are not those schedulers.

They face the same delays as Keelrack. Where a rule leaves a choice open they get the better one: they
decide at once on every event, small jobs share nodes, and preemption picks the racks that need the
fewest nodes cleared and stops nobody unless the whole job will then fit.

A model shares no code with Keelrack's policy, and keeps its own pool of nodes. Each job is in one place: a
queue, `_claims` while its victims leave, `_placed`, or nowhere while its stop is unconfirmed. A node stays
its tenant's until a worker confirms that the job is off it. Every record also goes through the core's
bookkeeping into `state`, from which the figures are read.
"""

from bisect import insort
from collections import Counter
from collections.abc import Set
from dataclasses import dataclass, field
from heapq import heapify, heappop, heappush
from math import inf
from operator import attrgetter
from typing import Any, NamedTuple

from keelrack.core import apply
from keelrack.events.schema import (
    ClockTicked,
    CommandSucceeded,
    Decision,
    Event,
    JobCompleted,
    JobEnded,
    JobSubmitted,
    NodeFailed,
    NodeRecovered,
    Outcome,
    Place,
    RackRegistered,
    Record,
    Slice,
    Stop,
    StopReason,
    Swap,
    Unplaceable,
    format_time,
)
from keelrack.replay.journal.decide import Decider
from keelrack.replay.simulator.fair_share import FairShare
from keelrack.replay.simulator.pool import Pool
from keelrack.replay.workloads.scenario import SECOND_MS

# NVIDIA's GR00T training on 128 nodes took 1.39 s a step on 8 racks and 1.59 s scattered.
SCATTER_PENALTY = 0.144
_BACKFILL_DEPTH = 500  # how far into the queue Slurm looks by default (bf_max_job_test)


class Rule(NamedTuple):
    knows_racks: bool  # each slice on the tightest rack that holds it; else the first idle nodes
    preempts: bool
    reserves: bool  # for the first job that does not fit, and requeues at the front
    swaps: bool
    fair_share: bool = False  # orders each priority by use and age; else oldest first


RULES = {
    "naive": Rule(knows_racks=False, preempts=False, reserves=False, swaps=False),
    "kueue": Rule(knows_racks=True, preempts=True, reserves=False, swaps=True),
    "slurm": Rule(knows_racks=True, preempts=True, reserves=True, swaps=False),
    "slurm-fair": Rule(knows_racks=True, preempts=True, reserves=True, swaps=False, fair_share=True),
}


@dataclass(eq=False, slots=True)
class _Job:
    turn: tuple[int, int, int]  # its priority negated, 0 if it was requeued at the front, and its number
    spec: JobSubmitted
    sizes: list[int]  # of its slices
    submitted_ms: int
    gpus: int = 0  # that it is charged for
    nodes: list[str] = field(default_factory=list)
    leaving: list[str] = field(default_factory=list)
    unconfirmed: Place | Swap | Stop | None = None
    placed_ms: int = 0
    ends_ms: float = inf  # at its time limit

    @property
    def shape(self) -> tuple[object, ...]:
        return *self.sizes, self.spec.gpus, self.spec.preemptible

    @property
    def limit_ms(self) -> float:
        return self.spec.time_limit_s * SECOND_MS if self.spec.time_limit_s else inf


class _Reservation(NamedTuple):
    nodes: Set[str]
    start_ms: float
    priority: int


class Model(Decider):
    """A scheduler that follows one rule. It knows the events that the simulator makes, and no others."""

    def __init__(self, rule: Rule, scatter_penalty: float = SCATTER_PENALTY) -> None:
        super().__init__()
        self._rule = rule
        self._scatter_penalty = scatter_penalty
        self._pool = Pool()
        self._shares = FairShare()
        self._jobs: dict[str, _Job] = {}
        self._placed: dict[str, _Job] = {}
        self._queues: dict[tuple[object, ...], list[_Job]] = {}  # by shape and owner, each in turn
        self._claims: dict[str, list[str]] = {}
        self._limits: list[tuple[float, str]] = []
        self._clearable_by_priority: dict[int, dict[str, list[str]]] = {}  # until anything changes
        self._decisions: list[Decision] = []
        self._generation = 0

    def slowdown(self, job: JobSubmitted, layout: tuple[Slice, ...]) -> float:
        return 1 + self._scatter_penalty if len(layout) > len(self._jobs[job.job].sizes) else 1

    def deadline_ms(self) -> int | None:
        while self._limits:
            at_ms, name = self._limits[0]
            if (job := self._placed.get(name)) and job.ends_ms == at_ms:
                return int(at_ms)
            heappop(self._limits)
        return None

    def decide(self, event: Event, now_ms: int) -> Record:
        self.now_ms, self._decisions = now_ms, []
        self.seq += 1
        self._clearable_by_priority.clear()
        if self._observe(event):
            self._start_claimants()
            self._serve_queue()
        record = Record(self.seq, format_time(now_ms), event, tuple(self._decisions))
        self.state = apply(self.state, record)
        return record

    def _observe(self, event: Event) -> bool:
        """Return whether a waiting job might now start."""
        match event:
            case RackRegistered():
                self._pool.register(event)
            case NodeFailed():
                self._pool.set_fault(event.node, event.fault, is_open=True)
                self._repair(event.node)
            case NodeRecovered():
                self._pool.set_fault(event.node, event.fault, is_open=False)
            case JobSubmitted():
                self._submit(event)
            case JobCompleted():
                job = self._placed.pop(event.job)
                self._charge(job, 0)
                self._pool.leave(event.job, job.nodes)
                self._end(job, event.outcome)
            case CommandSucceeded():
                return self._confirm(self._jobs[event.job], event.generation)
            case ClockTicked():
                while (at_ms := self.deadline_ms()) is not None and at_ms <= self.now_ms:
                    self._stop(self._placed[self._limits[0][1]], "time_limit")
        return True

    def _submit(self, spec: JobSubmitted) -> None:
        fits_a_rack = spec.nodes <= self.state.largest_rack
        size = spec.slice_size or (spec.nodes if fits_a_rack else self.state.settings.slice_size)
        whole, rest = divmod(spec.nodes, size)
        job = _Job((-spec.priority, 1, self.seq), spec, [size] * whole + [rest] * bool(rest), self.now_ms)
        self._jobs[spec.job] = job
        if self._choose(job, {name: set(rack.nodes) for name, rack in self._pool.racks.items()}, {}):
            self._enqueue(job)
        else:
            self._decisions.append(Unplaceable(job=spec.job, reason="the racks could never hold it"))

    def _enqueue(self, job: _Job) -> None:
        owner = job.spec.user if self._rule.fair_share else None
        insort(self._queues.setdefault((job.shape, owner), []), job, key=attrgetter("turn"))

    def _confirm(self, job: _Job, generation: int) -> bool:
        command = job.unconfirmed
        if command is None or command.generation != generation:
            return False
        self._pool.leave(job.spec.job, job.leaving)
        job.leaving, job.unconfirmed = [], None
        if isinstance(command, Stop) and command.reason == "time_limit":
            self._end(job, "time_limit")
        elif isinstance(command, Stop):
            self._enqueue(job)
        return not isinstance(command, Place)

    def _end(self, job: _Job, outcome: Outcome) -> None:
        del self._jobs[job.spec.job]
        self._decisions.append(JobEnded(job=job.spec.job, outcome=outcome))

    def _repair(self, node: str) -> None:
        for name in [name for name, nodes in self._claims.items() if node in nodes]:
            self._pool.set_claim(self._claims.pop(name), claimed=False)
            self._enqueue(self._jobs[name])
        for job in [self._jobs[name] for name in self._pool.tenants[node]]:
            if node in job.nodes and not self._swap(job, node):
                if self._rule.reserves:
                    job.turn = (job.turn[0], 0, job.turn[2])
                self._stop(job, "no_capacity")

    def _swap(self, job: _Job, failed: str) -> bool:
        """One node at a time, and only onto one that is free."""
        rack = self._pool.rack_of[failed]
        shared = [node for node in self._sharable(job) if self._pool.rack_of[node] == rack]
        free = shared or sorted(self._pool.idle[rack])
        if not self._rule.swaps or not free or isinstance(job.unconfirmed, Swap):
            return False
        self._pool.take(job.spec.job, free[:1], job.spec.gpus)
        job.nodes[job.nodes.index(failed)] = free[0]
        job.leaving.append(failed)
        self._issue(job, Swap, reason="a node failed", failed=failed, replacement=free[0])
        return True

    def _start_claimants(self) -> None:
        for name, nodes in list(self._claims.items()):
            if not any(self._pool.tenants[node] for node in nodes):
                self._pool.set_claim(self._claims.pop(name), claimed=False)
                self._place(self._jobs[name], nodes)

    def _serve_queue(self) -> None:
        """Go through the queue in turn. Once a job does not fit, neither do later ones of its shape."""
        self._queues = {key: queue for key, queue in self._queues.items() if queue}
        heads = [(self._turn(queue[0]), 0, queue) for queue in self._queues.values()]
        heapify(heads)
        reservation, misfits = None, set()
        while heads:
            _, index, queue = heappop(heads)
            barred = self._barred(job := queue[index], reservation)
            if (kind := (job.shape, bool(barred))) not in misfits and self._try_to_start(job, barred):
                del queue[index]
            elif barred and reservation:  # but a later one may be short enough to backfill
                misfits.add(kind)
                later = range(index + 1, min(len(queue), _BACKFILL_DEPTH))
                index = next((i for i in later if not self._barred(queue[i], reservation)), len(queue))
            else:
                misfits.add(kind)
                if self._rule.reserves and reservation is None:
                    reservation = self._reserve(job)
                continue
            if index < len(queue):
                heappush(heads, (self._turn(queue[index]), index, queue))

    def _turn(self, job: _Job) -> tuple[float, ...]:
        if not self._rule.fair_share:
            return job.turn
        *rank, number = job.turn
        return *rank, -self._shares.priority(job.spec.user, job.submitted_ms, self.now_ms), number

    def _barred(self, job: _Job, reservation: _Reservation | None) -> Set[str]:
        if reservation is None or (job.spec.preemptible and job.spec.priority < reservation.priority):
            return frozenset()
        end_ms = self.now_ms + job.limit_ms
        return frozenset() if end_ms < inf and end_ms <= reservation.start_ms else reservation.nodes

    def _try_to_start(self, job: _Job, barred: Set[str]) -> bool:
        shared = [node for node in self._sharable(job) if node not in barred]
        idle = {rack: nodes - barred if barred else nodes for rack, nodes in self._pool.idle.items()}
        if nodes := shared[:1] or self._choose(job, idle, {}):
            self._place(job, nodes)
            return True
        if not self._rule.preempts or not (nodes := self._choose(job, idle, self._clearable(job, barred))):
            return False
        for node in nodes:
            for name in list(self._pool.tenants[node]):
                if name in self._placed:
                    self._stop(self._placed[name], "preempted")
        self._claims[job.spec.job] = nodes
        self._pool.set_claim(nodes, claimed=True)
        return True

    def _sharable(self, job: _Job) -> list[str]:
        """Nodes in use that have room for a job smaller than a node, fullest first."""
        if job.spec.gpus is None:
            return []
        room = [(len(free), node) for node, free in self._pool.partly_used.items()]
        return [node for free, node in sorted(room) if free >= job.spec.gpus]

    def _clearable(self, job: _Job, barred: Set[str]) -> dict[str, list[str]]:
        """By rack, the nodes that preemption would free, those of the latest starts first."""
        pool = self._pool
        if (priority := job.spec.priority) not in self._clearable_by_priority:
            lower = (each for each in reversed(self._placed.values()) if each.spec.priority < priority)
            victims = {each.spec.job: each for each in lower if each.spec.preemptible}
            by_rack = self._clearable_by_priority[priority] = {}
            for node in dict.fromkeys(node for each in victims.values() for node in each.nodes):
                if pool.is_open(node) and pool.tenants[node].keys() <= victims.keys():
                    by_rack.setdefault(pool.rack_of[node], []).append(node)
        by_rack = self._clearable_by_priority[priority]
        if not barred:
            return by_rack
        return {rack: [node for node in nodes if node not in barred] for rack, nodes in by_rack.items()}

    def _choose(self, job: _Job, idle: dict[str, set[str]], busy: dict[str, list[str]]) -> list[str]:
        """The job's nodes in rank order, or none. Nodes in `busy` are a last resort, in their order."""
        if sum(map(len, idle.values())) + sum(map(len, busy.values())) < job.spec.nodes:
            return []
        if not self._rule.knows_racks:
            return sorted(node for nodes in idle.values() for node in nodes)[: job.spec.nodes]
        taken: Counter[str] = Counter()
        chosen: list[str] = []
        for size in job.sizes:
            fits = [
                (max(0, size - max(0, len(nodes) - taken[rack])), room, rack)
                for rack, nodes in idle.items()
                if (room := len(nodes) + len(busy.get(rack, ())) - taken[rack]) >= size
            ]
            if not fits:
                return []
            _, _, rack = min(fits)
            chosen += [*sorted(idle[rack]), *busy.get(rack, ())][taken[rack] : taken[rack] + size]
            taken[rack] += size
        return chosen

    def _reserve(self, job: _Job) -> _Reservation | None:
        """The nodes on which the job could start soonest, going by time limits.

        Jobs with no limit are taken to end last, oldest first. No start time is known then, so
        nothing can be shown to end before it.
        """
        pool = self._pool
        ending = sorted(self._placed.values(), key=attrgetter("ends_ms", "placed_ms"))
        soon = self._clearable(job, frozenset())
        room = {rack: nodes | set(soon.get(rack, ())) for rack, nodes in pool.idle.items()}
        later: dict[str, list[str]] = {}
        left: Counter[str] = Counter()
        # Choosing is slow, so it waits until a count shows room for the job's full slices.
        size = job.sizes[0]
        missing = job.sizes.count(size) - sum(len(nodes) // size for nodes in room.values())
        for other in ending:
            for node in other.nodes:
                left[node] += 1
                rack = pool.rack_of[node]
                if left[node] == len(pool.tenants[node]) and pool.is_open(node) and node not in room[rack]:
                    later.setdefault(rack, []).append(node)
                    missing -= (len(room[rack]) + len(later[rack])) % size == 0
            if missing <= 0 and (nodes := self._choose(job, room, later)):
                return _Reservation(set(nodes), other.ends_ms, job.spec.priority)
        return None

    def _place(self, job: _Job, nodes: list[str]) -> None:
        self._pool.take(job.spec.job, nodes, job.spec.gpus)
        job.nodes, job.placed_ms, job.ends_ms = nodes, self.now_ms, self.now_ms + job.limit_ms
        self._placed[job.spec.job] = job
        self._charge(job, sum(len(self._pool.tenants[node][job.spec.job]) for node in nodes))
        if job.limit_ms < inf:
            heappush(self._limits, (job.ends_ms, job.spec.job))
        self._issue(job, Place, reason="it fits")

    def _charge(self, job: _Job, gpus: int) -> None:
        self._shares.change(job.spec.user, gpus - job.gpus, self.now_ms)
        job.gpus = gpus

    def _stop(self, job: _Job, reason: StopReason) -> None:
        del self._placed[job.spec.job]
        self._charge(job, 0)
        job.leaving, job.nodes = job.leaving + job.nodes, []
        self._issue(job, Stop, reason=reason)

    def _issue(self, job: _Job, kind: type[Place | Swap | Stop], **fields: Any) -> None:
        self._generation += 1
        self._clearable_by_priority.clear()
        name = job.spec.job
        layout = self._pool.slices(name, job.nodes, job.sizes, shares=job.spec.gpus is not None)
        if kind is not Stop:
            fields |= self._restarts(job, layout, fields.get("replacement"))
        job.unconfirmed = kind(
            job=name, generation=self._generation, slices=layout, leaving=tuple(job.leaving), **fields
        )
        self._decisions.append(job.unconfirmed)

    def _restarts(self, job: _Job, layout: tuple[Slice, ...], replacement: str | None) -> dict[str, Any]:
        """What starts again at a place, or at a swap that brings in `replacement`."""
        default, now = self.state.settings.default_recovery, self._generation
        recovery = job.spec.recovery or ("restart" if default == "none" else default)
        restart, slices = now, (now,) * len(layout) if recovery == "slice" else ()
        if replacement and recovery != "restart":
            was = self.state.jobs[job.spec.job].placement
            pairs = zip(layout, was.slice_generations, strict=False)
            restart = was.restart_generation
            slices = tuple(now if replacement in part.nodes else old for part, old in pairs)
        return {"recovery": recovery, "restart_generation": restart, "slice_generations": slices}
