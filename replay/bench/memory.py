"""Measures the reducer's memory, in a process of its own so that nothing else is counted."""

from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from random import Random

import psutil

from keelrack.core import snapshot
from keelrack.events.schema import JobCompleted, JobSubmitted, Run
from keelrack.replay.bench.clusters import RACK_NODES, Cluster
from keelrack.replay.bench.figures import Figure


def _resident_mb() -> float:
    return psutil.Process().memory_info().rss / 1e6


def _at_scale(count: int) -> float:
    """Every rack busy and `count` jobs waiting, each with an id and a command, while a snapshot is taken."""
    cluster, chance = Cluster(-(-count // RACK_NODES)), Random(5)
    for number in range(len(cluster.state.racks)):
        cluster.send(JobSubmitted(job=f"running{number}", nodes=16))
    for number in range(count):
        name = f"waiting{number}"
        run = Run(command=("python", "train.py", "--name", name), env={"SEED": str(number)})
        cluster.send(JobSubmitted(job=name, nodes=chance.choice((1, 4, 16, 64)), id=name, run=run))
    _held = snapshot.dump(cluster.state)
    return _resident_mb()


def _growth(events: int) -> float:
    """In percent, over the last two thirds of the events; the windows of ids and ended jobs fill before."""
    cluster, early_mb = Cluster(128), 0.0
    for number in range(events // 3):
        cluster.now_ms += 1_000
        cluster.send(JobSubmitted(job=f"job{number}", nodes=4, id=f"submit{number}"))
        cluster.send(JobCompleted(job=f"job{number - 200}", id=f"complete{number}"))
        if number == events // 9:
            early_mb = _resident_mb()
    return 100 * (_resident_mb() / early_mb - 1)


def _apart(measure: Callable[[int], float], size: int) -> float:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(measure, size).result()


def memory(quick: bool) -> Iterator[Figure]:
    count = 1_000 if quick else 100_000
    name = f"Reducer memory, {count:,} nodes and {count:,} waiting jobs"
    yield Figure(name, _apart(_at_scale, count), "MB", at_most=1_000)
    if not quick:
        yield Figure("Its growth from 333,000 events to 1,000,000", _apart(_growth, 1_000_000), "%")
