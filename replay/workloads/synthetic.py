"""Makes up a shared cluster's jobs and faults from a seed. No public trace has such a mix."""

from collections.abc import Iterator
from itertools import count
from math import log
from random import Random
from statistics import fmean
from typing import NamedTuple

from keelrack.events.schema import JobSubmitted, Settings
from keelrack.replay.workloads.scenario import (
    DAY_MS,
    HOUR_MS,
    MINUTE_MS,
    SECOND_MS,
    START_MS,
    Arrival,
    Costs,
    Outage,
    UniformFleet,
    Work,
)

# Faults come at the rate of the InfiniteHBD trace, and repairs have its median and about its mean.
_UPTIME_MS = 238 * DAY_MS
_REPAIR_MEDIAN_MS = 20 * HOUR_MS
_REPAIR_SIGMA = 1.95
# Faults start well before the run, so that the usual share of nodes is down on its first day, and go
# on after the last arrival, while the last jobs finish.
_FAULTS_BEFORE_MS = 365 * DAY_MS
_FAULTS_AFTER_MS = 60 * DAY_MS
_SHORTEST_RUN_MS = 10 * MINUTE_MS
_LONGEST_RUN_MS = 7 * DAY_MS


class _Kind(NamedTuple):
    """`share` is of the offered load. Run times are log-normal."""

    name: str
    teams: tuple[str, ...]
    share: float
    sizes: list[int]
    mean_hours: float
    sigma: float
    priority: int
    movable: bool | None = None
    preemptible: bool = False
    slice_size: int | None = None


def _kinds(fleet: UniformFleet) -> tuple[_Kind, ...]:
    slice_size = fleet.rack_size - fleet.rack_size // 9  # 16 of 18
    # No job takes over a quarter of the racks, unless it is a single slice.
    slices = [each for each in (1, 1, 1, 1, 2, 2, 4, 8) if each <= max(1, fleet.racks // 4)]
    large = [each * slice_size for each in slices]
    middle = [each for each in (1, 1, 2, 2, 2, 2, 2, 2, 4, 8) if each <= max(1, fleet.rack_size // 2)]
    # Jobs leave the slice size to the policy where its default fits, so that `--set` can change it.
    stated = None if slice_size == Settings().slice_size else slice_size
    return (
        _Kind("pretrain", ("language", "vision"), 0.45, large, 10, 1.0, priority=2, slice_size=stated),
        _Kind("tune", ("language", "vision", "speech"), 0.30, middle, 14, 1.3, priority=1, movable=True),
        _Kind("sweep", ("research", "speech"), 0.25, [1], 20, 1.0, priority=0, preemptible=True),
    )


def synthetic_jobs(fleet: UniformFleet, days: float, seed: int, load: float = 1) -> list[Arrival]:
    """Poisson arrivals over `days` that ask for `load` times the fleet's node time."""
    arrivals = [each for kind in _kinds(fleet) for each in _arrivals(kind, fleet, days, seed, load)]
    return sorted(arrivals, key=lambda each: each.at_ms)


def _arrivals(kind: _Kind, fleet: UniformFleet, days: float, seed: int, load: float) -> Iterator[Arrival]:
    chance = Random(f"{seed} {kind.name}")
    mean_run_ms = kind.mean_hours * HOUR_MS
    gap_ms = fmean(kind.sizes) * mean_run_ms / (kind.share * load * fleet.racks * fleet.rack_size)
    at_ms = 0.0
    for number in count(1):
        at_ms += chance.expovariate(1 / gap_ms)
        if at_ms > days * DAY_MS:
            return
        drawn_ms = chance.lognormvariate(log(mean_run_ms) - kind.sigma**2 / 2, kind.sigma)
        run_ms = _whole_seconds(min(max(drawn_ms, _SHORTEST_RUN_MS), _LONGEST_RUN_MS))
        job = JobSubmitted(
            job=f"{kind.name}-{number}",
            nodes=chance.choice(kind.sizes),
            slice_size=kind.slice_size,
            team=chance.choice(kind.teams),
            priority=kind.priority,
            movable=kind.movable,
            preemptible=kind.preemptible,
            # People ask for more time than they need, and never the right amount.
            time_limit_s=round((run_ms * chance.uniform(1.5, 3) + 2 * HOUR_MS) / SECOND_MS),
            checkpoint_interval_s=Costs().checkpoint_ms // SECOND_MS,
        )
        yield Arrival(START_MS + _whole_seconds(at_ms), job, Work(run_ms))


def synthetic_outages(fleet: UniformFleet, days: float, seed: int) -> list[Outage]:
    """Each node fails and is repaired on its own."""
    chance = Random(f"{seed} faults")
    outages = []
    for node in fleet.nodes():
        end_ms = -_FAULTS_BEFORE_MS
        while True:
            start_ms = end_ms + _whole_seconds(chance.expovariate(1 / _UPTIME_MS))
            if start_ms > days * DAY_MS + _FAULTS_AFTER_MS:
                break
            repair_ms = min(chance.lognormvariate(log(_REPAIR_MEDIAN_MS), _REPAIR_SIGMA), _FAULTS_BEFORE_MS)
            end_ms = start_ms + _whole_seconds(repair_ms)
            if end_ms > 0:
                outages.append(Outage(node, start_ms, end_ms, reason="synthetic fault"))
    return outages


def _whole_seconds(time_ms: float) -> int:
    return round(time_ms / SECOND_MS) * SECOND_MS
