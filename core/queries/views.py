"""Reads a state for people, metrics and projections."""

from collections import Counter
from collections.abc import Iterator
from heapq import merge
from itertools import islice
from typing import get_args

from msgspec import Struct
from msgspec.structs import asdict, replace

from keelrack.core.bits import NO_NODES, NodeMask, first, lowest, members, union
from keelrack.core.books import use
from keelrack.core.books.jobs import Ended, Job
from keelrack.core.books.lifecycle import PHASES, phase_of
from keelrack.core.books.racks import Rack
from keelrack.core.books.state import Books, Team
from keelrack.core.books.tickets import Ticket, demand_of
from keelrack.core.books.windows import begun_on
from keelrack.core.policy.rules import demand
from keelrack.core.policy.rules.order import order_of, weights
from keelrack.core.queries.reasons import reason_for
from keelrack.events.schema import Command
from keelrack.events.schema.reports import (
    Closure,
    Condition,
    JobState,
    JobStatus,
    MaintenanceStatus,
    NodeState,
    NodeStatus,
    RackStatus,
    Status,
    TeamStatus,
    Totals,
)

NODE_STATES: tuple[NodeState, ...] = get_args(NodeState)
CONDITIONS: tuple[Condition, ...] = get_args(Condition)
MOST_WAITING = 200  # jobs in a status, unless more are asked for


class Gauges(Struct, frozen=True):
    waiting_jobs: int
    placed_jobs: int
    open_commands: int
    free_racks: int
    spares: int  # that are idle
    nodes: int


def node_masks(state: Books, rack: Rack) -> dict[NodeState, NodeMask]:
    """The rack's nodes in each state. Spares are only counted, so which nodes they are is a convention."""
    held = union([each.nodes for each in rack.holds]) if rack.holds else NO_NODES
    occupied, idle = rack.occupied & ~rack.down, rack.usable & ~rack.occupied
    closed = first(NodeMask, len(rack.nodes)) & ~(rack.down | rack.occupied | rack.usable)
    cordoned = closed if rack.cordon else closed & (rack.cordoned | rack.serviced)
    unheld = idle & ~held
    spare = _last(unheld, rack.spares)
    lent = _last(rack.loanable, rack.spares - rack.idle if state.settings.lend_spares or not rack.room else 0)
    return {
        "down": rack.down,
        "busy": occupied & ~lent,
        "lent": lent,
        "cordoned": cordoned,
        "quarantined": closed & ~cordoned,
        "held": idle & held,
        "spare": spare,
        "free": unheld & ~spare,
    }


def _last(nodes: NodeMask, count: int) -> NodeMask:
    return nodes ^ lowest(nodes, max(0, nodes.bit_count() - count)) if count > 0 else NO_NODES


def rack_names(state: Books) -> list[str]:
    """In order of registration. A rack that has lost all its nodes is gone."""
    return [rack.name for number in range(len(state.racks)) if (rack := state.racks[number]).nodes]


def rack_of(state: Books, node: str) -> str | None:
    return state.racks[state.nodes[node].rack].name if node in state.nodes else None


def rack_status(state: Books, name: str) -> RackStatus | None:
    return _rack_status(state, state.rack_named(name)) if name in state.rack_numbers else None


def _rack_status(state: Books, rack: Rack) -> RackStatus:
    states = {at: kind for kind, mask in node_masks(state, rack).items() for at in members(mask)}
    jobs: dict[int, tuple[str, ...]] = {}
    gpus: Counter[int] = Counter()
    for stay in rack.stays:
        for at in members(stay.nodes):
            jobs[at] = (*jobs.get(at, ()), stay.job)
            gpus[at] += stay.gpus.bit_count() or rack.gpus
    nodes = []
    for at, name in enumerate(rack.nodes):
        node = state.nodes[name]
        window = begun_on(state, name) if node.windows else None
        held = f"the breaker holds a report of {node.suspicions[0].fault}" if node.suspicions else ""
        marks = (
            node.faults,
            node.cordon is not None,
            node.cordon_reason or (f"maintenance {window}" if window else held),
            node.quarantined_until_ms is not None,
            node.fault_reason,
            node.since_ms,
            node.suspicions,
            closures(state, rack, name),
        )
        nodes.append(NodeStatus(name, states[at], jobs.get(at, ()), min(gpus[at], rack.gpus), *marks))
    closed = rack.cordon is not None
    return RackStatus(rack.name, rack.gpus, dict(rack.labels), closed, tuple(nodes), rack.cordon_reason)


def closures(state: Books, rack: Rack, name: str) -> tuple[Closure, ...]:
    """Why that node of the rack is out of service or is being emptied, worst first."""
    if rack.bits[name] & rack.usable & ~rack.draining:
        return ()
    node, occupied, found = state.nodes[name], rack.occupied & rack.bits[name], []
    if node.faults:
        named = ", ".join(fault for fault in node.faults if fault != "default")
        found.append(Closure("down", _joined(named and f"fault {named}", node.fault_reason)))
    for whose, closed in (("", node), ("the whole rack", rack)):
        reason = _joined(whose, closed.cordon_reason)
        if closed.cordon == "drain" and occupied:  # once it is empty, a drain is a cordon
            found.append(Closure("draining", reason, closed.drain_by_ms))
        elif closed.cordon:
            found.append(Closure("cordoned", reason))
    found += [Closure("cordoned", f"the breaker holds a report of {each.fault}") for each in node.suspicions]
    if node.quarantined_until_ms is not None:
        found.append(Closure("quarantined", "it fails too often", node.quarantined_until_ms))
    for title in node.windows:
        if (window := state.windows[title]).stage == "begun":
            found.append(Closure("maintenance", title, window.ends_ms))
        elif window.stage == "near" and occupied:
            found.append(Closure("draining", f"maintenance {title} is near", window.starts_ms))
    return tuple(sorted(found, key=lambda each: CONDITIONS.index(each.condition)))


def _joined(*parts: str) -> str:
    return ": ".join(filter(None, parts))


def job_state(job: Job) -> JobState:
    return PHASES[phase_of(job)][0]


def job_status(state: Books, name: str) -> JobStatus | None:
    """Also of a job that has ended, for as long as it is remembered."""
    job = state.jobs.get(name) or state.ended.get(name)
    return None if job is None else status_of(state, job)


def status_of(state: Books, job: Job | Ended) -> JobStatus:
    spec = job.spec
    past = job if isinstance(job, Ended) else job.placement
    status = JobStatus(
        job=spec.job,
        job_id=job.number,
        state="ended" if isinstance(job, Ended) else job_state(job),
        nodes=spec.nodes,
        gpus=spec.gpus,
        team=spec.team,
        user=spec.user,
        priority=spec.priority,
        preemptible=spec.preemptible,
        recovery=spec.recovery,
        submitted_ms=job.submitted_ms,
        placed_ms=past.placed_ms if job.generation else None,
        generation=job.generation,
        attempts=past.attempts or int(job.generation > 0),
        restarts=past.restarts,
        exit_code=job.exit_code,
        group=spec.group,
        time_limit_s=spec.time_limit_s,
        metadata=spec.metadata,
        slices=() if isinstance(job, Ended) else job.layout,
        reason=job.reason if isinstance(job, Ended) else reason_for(state, job),
    )
    if isinstance(job, Ended):
        return replace(status, outcome=job.outcome, ended_ms=job.ended_ms)
    return replace(
        status,
        held=spec.held,
        recovery=job.placement.recovery or spec.recovery,
        progress_ms=job.placement.progress_ms,
        retries_left=spec.retries - job.retries_used,
    )


def least_gpus(state: Books, job: Job) -> int:
    """Its GPUs on the kind of node that has the fewest and could hold it."""
    return demand.least_gpus(state, demand_of(job))


def waiting_jobs(state: Books) -> int:
    """Those without a layout, so also one that is being stopped."""
    return len(state.jobs) - state.placed_jobs


def totals(state: Books) -> Totals:
    nodes = dict.fromkeys(NODE_STATES, 0)
    for rack in state.racks.values():
        for kind, mask in node_masks(state, rack).items():
            nodes[kind] += mask.bit_count()
    return Totals(
        nodes=nodes,
        gpus=sum(rack.gpus * len(rack.nodes) for rack in state.racks.values()),
        gpus_used=sum(rack.gpus_used() for rack in state.racks.values()),
        racks=len(rack_names(state)),
        free_racks=state.empty_racks.bit_count(),
        placed_jobs=state.placed_jobs,
        waiting_jobs=waiting_jobs(state),
    )


def gauges(state: Books) -> Gauges:
    return Gauges(
        waiting_jobs=waiting_jobs(state),
        placed_jobs=state.placed_jobs,
        open_commands=state.open_commands,
        free_racks=state.empty_racks.bit_count(),
        spares=sum(min(rack.spares, rack.idle) for rack in state.racks.values()),
        nodes=len(state.nodes),
    )


def tickets_in_order(state: Books) -> Iterator[Ticket]:
    """In the order in which they would come to lead. Each line keeps its own order."""
    order = order_of(state)
    lines = (((t.urgency, order[t].at_ms, t.number, t) for t in line) for line in state.lines.values())
    return (turn[3] for turn in merge(*lines))


def in_queue_order(state: Books) -> Iterator[str]:
    """The waiting jobs: those for which room is being made, the queue in its order, and the blocked ones."""
    yield from (name for _, _, name in state.claimants)
    yield from (ticket.name for ticket in tickets_in_order(state))
    yield from (name for _, _, name in state.blocked)


def status(state: Books, now_ms: int, most_waiting: int = MOST_WAITING) -> Status:
    racks = list(map(state.rack_named, rack_names(state)))
    housed = {stay.job for rack in racks for stay in rack.stays}
    housed.update(name for _, _, name in state.troubled)  # and those whose nodes are all gone
    housed.update(name for _, name in (*state.timers, *state.retries) if state.jobs[name].unconfirmed)
    names = sorted(housed, key=lambda name: state.jobs[name].number)
    names += islice(in_queue_order(state), most_waiting)
    return Status(
        time_ms=max(now_ms, state.now_ms),
        settings=state.settings,
        totals=totals(state),
        racks=tuple(_rack_status(state, rack) for rack in racks),
        jobs=tuple(status_of(state, state.jobs[name]) for name in names),
        teams=teams(state, max(now_ms, state.now_ms)),
        maintenance=tuple(
            MaintenanceStatus(name=name, node=w.node, rack=w.rack, starts_ms=w.starts_ms, ends_ms=w.ends_ms)
            for name, w in sorted(state.windows.items(), key=lambda each: (each[1].starts_ms, each[0]))
        ),
    )


def teams(state: Books, now_ms: int) -> tuple[TeamStatus, ...]:
    """Those that are configured, hold GPUs, or have had a noticeable part of recent use."""
    everyone = use.faded(state.use.get(use.EVERYONE, use.UNUSED), now_ms).gpu_s or 1
    parts = {n: use.faded(each, now_ms).gpu_s / everyone for (k, n), each in state.use.items() if k == "team"}
    names = {*state.rosters, *(team for team, _ in state.team_gpus), *(n for n in parts if parts[n] > 0.001)}
    weight = weights(state)
    all_shares = sum(weight.get(name, 1) for name in sorted(names)) or 1

    def one(name: str) -> TeamStatus:
        limits, roster = state.teams.get(name), state.rosters.get(name)
        return TeamStatus(
            team=name,
            **asdict(limits or Team(None, None)),
            **(asdict(roster) if roster else {}),
            gpus_used=state.used_gpus(name),
            recent_use=round(parts.get(name, 0), 4),
            share=round(weight.get(name, 1) / all_shares, 4),
        )

    return tuple(map(one, sorted(names)))


def open_commands(state: Books) -> list[Command]:
    """Each job's newest command, where a worker is yet to answer it; oldest first."""
    jobs = state.jobs.values() if state.open_commands else ()
    commands = [job.orders.command for job in jobs if job.orders.command and job.orders.asked_ms is not None]
    return sorted(commands, key=lambda command: command.generation)
