"""Checks the closed form against the reducer: fail nodes at random, fill the fleet, count what runs."""

from collections.abc import Iterable
from math import sqrt
from random import Random
from statistics import fmean, stdev

from msgspec import Struct, structs

from keelrack.events.schema import JobSubmitted
from keelrack.replay.simulator.compare import run
from keelrack.replay.workloads.scenario import (
    HOUR_MS,
    START_MS,
    Arrival,
    Outage,
    UniformFleet,
    Work,
    assemble,
)


class Trial(Struct, frozen=True):
    """Nodes at work on one draw of failures, and what was possible on that draw."""

    possible: int
    placed: int
    with_lending: int
    healthy: int


class Simulated(Struct, frozen=True, kw_only=True):
    """Means over the trials. `short` counts those in which the reducer placed less than was possible."""

    trials: int
    usable_nodes: float
    standard_error: float | None
    short: int
    with_lending: float
    healthy_nodes: float


def trial(fleet: UniformFleet, slice_size: int, unavailable: float, seed: int) -> Trial:
    """Slices ask for every place there could be, then preemptible one-node jobs for every node."""
    chance = Random(f"{seed} capacity")
    down = [[node for node in rack.nodes if chance.random() < unavailable] for rack in fleet.registrations()]
    healthy = [fleet.rack_size - len(nodes) for nodes in down]
    possible = sum(count - count % slice_size for count in healthy)
    jobs = [
        JobSubmitted(job=f"slice-{number}", nodes=slice_size, priority=1)
        for number in range(fleet.racks * (fleet.rack_size // slice_size))
    ]
    jobs += [JobSubmitted(job=f"filler-{n}", preemptible=True) for n in range(sum(healthy) - possible)]
    arrivals = [Arrival(START_MS, job, Work(None)) for job in jobs]
    scenario = assemble(fleet, arrivals, [Outage(node, 0, None) for nodes in down for node in nodes])
    jobs_left = run(structs.replace(scenario, end_ms=START_MS + HOUR_MS, drain=False)).state.jobs.values()
    running = [job.spec for job in jobs_left if job.layout]
    return Trial(
        possible=possible,
        placed=sum(job.nodes for job in running if not job.preemptible),
        with_lending=sum(job.nodes for job in running),
        healthy=sum(healthy),
    )


def summarise(trials: Iterable[Trial]) -> Simulated:
    trials = list(trials)
    placed = [each.placed for each in trials]
    return Simulated(
        trials=len(trials),
        usable_nodes=round(fmean(placed), 2),
        standard_error=round(stdev(placed) / sqrt(len(placed)), 2) if len(placed) > 1 else None,
        short=sum(each.placed < each.possible for each in trials),
        with_lending=round(fmean(each.with_lending for each in trials), 2),
        healthy_nodes=round(fmean(each.healthy for each in trials), 2),
    )
