"""Left alone, a cluster comes to rest: jobs never go on stopping or moving each other."""

import os
from random import Random

import pytest

from tests.support.reducer import Bench

SHAPES = [{"gpus": 1}, {"gpus": 3}, *({"nodes": n} for n in (1, 1, 2, 3, 4)), {"nodes": 4, "slice_size": 2}]
SCENES = int(os.environ.get("KEELRACK_SCENES", 300))
TANGLED = (4982, 5694)  # three jobs or more, each with a claim on the next


def crowded(seed):
    """A few small racks, and more endless jobs of a few teams than they hold."""
    chance = Random(seed)
    bench = Bench(min_run_s=chance.choice([0, 600]), spares=chance.randrange(2), defrag_after_s=0)
    for number in range(chance.randint(1, 3)):
        bench.register(f"r{number}", chance.choice([2, 4, 6]), gpus_per_node=chance.choice([4, 4, 4, 8]))
    for team in chance.choice(["a", "ab", "abc"]):
        quota = chance.choice([4, 7, 8, 16, 24])
        bench.send("team.configured", team=team, quota_gpus=quota, cap_gpus=chance.choice([None, 2 * quota]))
    for number in range(chance.randint(4, 12)):
        wishes = {"priority": chance.randrange(3), "preemptible": chance.random() < 0.8}
        bench.send(
            "job.submitted", job=f"j{number}", team=chance.choice("abc"), **chance.choice(SHAPES), **wishes
        )
        work(bench, chance.randrange(2))
    return bench


def work(bench, rounds):
    """Return how many commands were confirmed in that many quarters of an hour."""
    confirmed = 0
    for _ in range(rounds):
        for _ in range(20):
            if bench.open:
                bench.confirm(bench.open[0])
                confirmed += 1
        bench.advance(1 if bench.open else 900)
    return confirmed


def restless(seed):
    bench = crowded(seed)
    busy = 0
    while work(bench, 3):
        if (busy := busy + 1) > 10:
            return True
    return False


def test_teams_and_priorities_come_to_rest():
    assert [seed for seed in (*range(SCENES), *TANGLED) if restless(seed)] == []


@pytest.mark.parametrize("seed", range(SCENES // 50))
def test_a_full_cluster_comes_to_rest_after_each_fault(seed):
    """Shared nodes, loans and quotas together, where a repair and the queue want the same GPUs."""
    chance = Random(seed)
    bench = Bench(*[6] * chance.randint(1, 3), min_run_s=chance.choice([0, 600]), spares=1)
    for team in chance.choice(["", "ab"]):
        bench.send("team.configured", team=team, quota_gpus=chance.choice([4, 12]))
    for turn in range(150):
        jobs = sorted(bench.state.jobs)
        if len(jobs) - bench.state.placed_jobs < 6:
            wishes = {"priority": chance.randrange(3), "preemptible": chance.random() < 0.5}
            shape = chance.choice([{"gpus": 1}, {"gpus": 2}, {"nodes": 5}, *SHAPES])
            bench.send("job.submitted", job=f"j{turn}", team=chance.choice("abc"), **shape, **wishes)
        elif chance.random() < 0.5:
            bench.send("job.cancelled", job=chance.choice(jobs))
        else:
            node = chance.choice(sorted(bench.state.nodes))
            bench.send("node.failed", node=node)
            assert work(bench, 5) < 100
            bench.send("node.recovered", node=node)
        assert work(bench, 5) < 100
