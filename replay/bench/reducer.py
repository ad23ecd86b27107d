"""Times the reducer's steps, in CPU time so that a busy machine disturbs the figures less."""

import gc
import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from random import Random
from statistics import fmean, median, quantiles
from time import thread_time_ns

from keelrack.core import step
from keelrack.core.books.racks import Rack
from keelrack.events import schema
from keelrack.events.errors import KeelrackError
from keelrack.events.schema import type_of
from keelrack.replay.bench.clusters import TEAMS, Cluster, fragmented, half_full, mixed_job, team_job
from keelrack.replay.bench.figures import Figure

_YARDSTICK = json.dumps({"type": "job.submitted", "job": "x" * 63, "nodes": 16, "priority": 1, "team": "a"})


def _median_us(work: Callable[[], object], times: int, batch: int = 1) -> float:
    samples = []
    for _ in range(times):
        began = thread_time_ns()
        for _ in range(batch):
            work()
        samples.append(thread_time_ns() - began)
    return median(samples) / batch / 1000


def _step_us(cluster: Cluster, event: schema.Event, expected: type[schema.Decision], times: int) -> float:
    work = partial(step, cluster.state, event, cluster.now_ms)
    if not any(isinstance(decision, expected) for decision in work()[1]):
        raise KeelrackError(f"the benchmark's {type_of(event)} gave no {type_of(expected)}")
    return _median_us(work, times)


def placement(quick: bool) -> Iterator[Figure]:
    yield Figure("json.loads of a 140-byte event", _median_us(partial(json.loads, _YARDSTICK), 50, 200), "µs")
    event, times = schema.JobSubmitted(job="new", nodes=16), 200 if quick else 2_000
    base = _step_us(half_full(128), event, schema.Place, times)
    yield Figure("Place 16 nodes, 128 racks half full, median", base, "µs", at_most=100)
    for racks in (1_280,) if quick else (1_280, 5_600):
        cost = _step_us(half_full(racks), event, schema.Place, times)
        yield Figure(f"The same at {racks:,} racks", cost, "µs", at_most=2 * base)


def defrag(quick: bool) -> Iterator[Figure]:
    for racks, most_ms in ((128, 20),) if quick else ((128, 20), (1_280, 200)):
        cluster = fragmented(racks)
        cluster.configure(defrag_after_s=0)
        cost = _step_us(cluster, schema.JobSubmitted(job="large", nodes=128), schema.Defrag, 9)
        yield Figure(f"Defrag step for 128 nodes, {racks:,} racks", cost / 1000, "ms", at_most=most_ms)


def _timing(cluster: Cluster) -> dict[str, list[float]]:
    """The times of its steps from now on, by the type of their events."""
    samples = defaultdict[str, list[float]](list)
    cluster.watch = lambda _, event, __, cost_us: samples[type_of(event)].append(cost_us)
    gc.collect()
    return samples


def _rounds(cluster: Cluster, chance: Random, count: int, every_ms: int) -> Iterator[None]:
    """In each the caller has a job end and others come, and in every tenth a node fails and recovers."""
    for turn in range(count):
        cluster.now_ms += every_ms
        yield
        if turn % 10 == 0:
            node = chance.choice(_some_rack(cluster, chance).nodes)
            cluster.send(schema.NodeFailed(node=node))
            cluster.send(schema.NodeRecovered(node=node))


def _some_rack(cluster: Cluster, chance: Random) -> Rack:
    return cluster.state.racks[chance.randrange(len(cluster.state.racks))]


def _churn(waiting: int, rounds: int) -> dict[str, list[float]]:
    """Step times by event type on 128 racks, with that many jobs kept waiting."""
    cluster, chance = Cluster(128), Random(3)

    def top_up() -> None:
        while cluster.waiting < waiting:
            cluster.send(mixed_job(f"job{cluster.state.submissions}", chance))

    top_up()
    samples = _timing(cluster)
    for _ in _rounds(cluster, chance, rounds, 10_000):
        if stays := _some_rack(cluster, chance).stays:
            cluster.send(schema.JobCompleted(job=chance.choice(stays).job))
        top_up()
    return samples


def _after_a_pause(racks: int, waiting: int, rounds: int) -> list[float]:
    """Step times from the end of a pause in which a queue built up. The quotas add up to 150% of the GPUs."""
    cluster, chance = Cluster(racks), Random(4)

    def submit() -> None:
        cluster.send(team_job(f"job{cluster.state.submissions}", chance))

    cluster.configure(levels=("spine", "hall"))
    for team in range(TEAMS):
        cluster.send(schema.TeamConfigured(team=f"team{team}", quota_gpus=racks * 72 * 3 // 2 // TEAMS))
    while cluster.state.idle_nodes > 3 * racks and cluster.waiting < TEAMS:
        submit()
    cluster.now_ms += 700_000
    cluster.configure(paused=True)
    for _ in range(waiting):
        submit()
    samples = _timing(cluster)
    cluster.configure(paused=False)
    for _ in _rounds(cluster, chance, rounds, 1_000):
        # Each placed job has a timer. All are equally likely to end, so about as many nodes go as come.
        cluster.send(schema.JobCompleted(job=chance.choice(list(cluster.state.timers))[1]))
        submit()
    return list(chain(*samples.values()))


def many_teams(quick: bool) -> Iterator[Figure]:
    most_us: float | None = 1_000
    for racks, waiting in ((128, 1_000),) if quick else ((128, 1_000), (1_280, 10_000), (1_280, 100_000)):
        samples = _after_a_pause(racks, waiting, 100 if quick else 1_500)
        size = f"{TEAMS} teams, {racks:,} racks, {waiting:,} waiting"
        yield Figure(f"Any step with {size}, mean", fmean(samples), "µs", at_most=most_us)
        yield Figure("The slowest of those", max(samples) / 1000, "ms", at_most=100)
        most_us = 3 * fmean(samples) if racks == 128 else None


def long_queue(quick: bool) -> Iterator[Figure]:
    rounds, waiting = (200, 1_000) if quick else (3_000, 10_000)
    full = _churn(waiting, rounds)
    for kind, samples in sorted(full.items()):
        bound = 1_000 if kind == "job.completed" else None
        yield Figure(f"{kind} with {waiting:,} waiting, mean", fmean(samples), "µs", at_most=bound)
    for count, run in ((100, _churn(100, rounds)), (waiting, full)):
        yield Figure(f"Any step with {count:,} waiting, mean", fmean(chain(*run.values())), "µs")
    slowest = quantiles(chain(*full.values()), n=100)[-1]
    yield Figure(f"Any step with {waiting:,} waiting, p99", slowest / 1000, "ms", at_most=5)
