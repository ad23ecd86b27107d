"""What holds for any events at all, tried on seeded storms."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from keelrack.core import next_deadline_ms, snapshot
from keelrack.core.books.lifecycle import phase_of
from keelrack.core.queries import explain, views
from tests.support.storm import Storm

STORMS = int(os.environ.get("KEELRACK_STORMS", 6))
ONCE_FAILED = (10, 19, 35, 36, 64, 126)


def one_quick(seeds):
    return [pytest.param(seed, marks=[pytest.mark.slow] if at else []) for at, seed in enumerate(seeds)]


@pytest.mark.parametrize("seed", one_quick(sorted({*range(STORMS), *ONCE_FAILED})))
def test_the_books_hold_through_a_storm_and_all_is_mended_in_the_calm(seed):
    storm = Storm(seed)
    bench = storm.bench
    for _ in range(10):
        storm.rage(80)
        bench.check_books()
        status = views.status(bench.state, bench.now_ms)
        assert sum(status.totals.nodes.values()) == len(bench.state.nodes)
        assert sorted(job.job for job in status.jobs) == sorted(bench.state.jobs)
        assert all(job.reason for job in status.jobs)
        for job in status.jobs[-2:]:
            answer = explain.explain(bench.state, job.job, bench.now_ms)
            assert answer.job.reason
            queued = job.state == "waiting" and phase_of(bench.state.jobs[job.job]) != "blocked"
            assert sum(answer.racks.values()) + answer.racks_with_room == (len(status.racks) if queued else 0)
    storm.calm()
    bench.check_books()
    assert not bench.state.jobs, "these never ran"
    bench.advance(86_400)  # a wake-up that was asked for earlier may still be due
    assert next_deadline_ms(bench.state) is None
    assert views.totals(bench.state).nodes["free"] == len(storm.nodes)


@pytest.mark.parametrize("seed", one_quick(range(3)))
def test_a_state_from_a_snapshot_decides_as_the_live_one_does(seed):
    live, reloaded = Storm(seed), Storm(seed)
    for _ in range(12):
        live.rage(50)
        reloaded.rage(50)
        reloaded.bench.state = snapshot.load(snapshot.dump(reloaded.bench.state))
    assert live.bench.records == reloaded.bench.records


def test_decisions_do_not_depend_on_hash_order():
    digests = {
        subprocess.check_output(
            [sys.executable, "-m", "tests.support.storm"],
            cwd=Path(__file__).parents[2],
            env=os.environ | {"PYTHONHASHSEED": seed},
        )
        for seed in ("0", "1", "4242")
    }
    assert len(digests) == 1
