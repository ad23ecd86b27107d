"""The largest jobs and racks, the bound on a step's output, and refusals beyond the cluster's limits."""

import gc
import json

import pytest

from keelrack.core import initial_state, snapshot, step
from keelrack.core.policy.budget import MOST_DECISIONS
from keelrack.events.schema import (
    ClockTicked,
    Defrag,
    Duplicate,
    JobCheckpointed,
    JobSubmitted,
    Reject,
    Unplaceable,
    format_time,
    limits,
)
from tests.support.reducer import START_MS, Bench, commands

MANY = MOST_DECISIONS + 50


def assert_bounded(bench):
    """A step may finish what it has begun, and a command can have a notice that tells of it."""
    assert max(len(record.decisions) for record in bench.records) <= 2 * MOST_DECISIONS + 8
    bench.check_books()


@pytest.mark.parametrize("slice_size", [1, 16, limits.RACK_NODES])
def test_the_largest_job_is_placed_repaired_and_stopped(slice_size):
    bench = Bench(*[limits.RACK_NODES] * 3)
    assert commands(bench.run("huge", limits.JOB_NODES, slice_size=slice_size)) == ["place huge"]
    before = [node for part in bench.job("huge").slices for node in part.nodes]
    assert len(set(before)) == limits.JOB_NODES
    (repair, _notice) = bench.send("node.failed", node=before[-1])
    after = [node for part in repair.slices for node in part.nodes]
    assert before[-1] not in after
    assert after[:-slice_size] == before[:-slice_size]
    (stop,) = bench.send("job.cancelled", job="huge")
    assert set(stop.leaving) == {*before, *after}


def test_a_long_queue_starts_in_order_over_several_steps():
    bench = Bench(*[18] * 40, paused=True)
    for number in range(MANY):
        bench.send("job.submitted", job=f"j{number}")
    started = bench.send("policy.changed", settings={"paused": False})
    assert commands(started) == [f"place j{number}" for number in range(MANY)]
    assert_bounded(bench)


@pytest.fixture
def crowded():
    """One rack, with a preemptible job on every node."""
    bench = Bench(MANY, min_run_s=0)
    for number in range(MANY):
        bench.run(f"j{number}", preemptible=True, time_limit_s=1000, team="red")
    return bench


def test_many_timeouts_at_once_take_several_steps(crowded):
    assert len(commands(crowded.advance(1000))) == MANY
    assert_bounded(crowded)


def test_many_victims_take_several_steps(crowded):
    decided = commands(crowded.run("urgent", MANY, priority=1))
    assert (len(decided), decided[-1]) == (MANY + 1, "place urgent")
    assert_bounded(crowded)


def test_many_repairs_take_several_steps(crowded):
    crowded.register("r1", MANY)
    assert len(commands(crowded.register("r0", 0))) == MANY
    assert_bounded(crowded)


def test_many_stops_under_a_cap_take_several_steps(crowded):
    crowded.register("r1", MANY)
    crowded.send("team.configured", team="red", quota_gpus=4 * MANY, cap_gpus=4 * MANY)
    assert len(commands(crowded.run("regular", MANY, team="red"))) == MANY + 1
    assert_bounded(crowded)


def test_many_jobs_are_told_that_they_no_longer_fit():
    bench = Bench(2)
    for number in range(MANY + 1):
        bench.run(f"j{number}", 2)
    assert sum(isinstance(each, Unplaceable) for each in bench.register("r0", 1)) == MANY
    assert_bounded(bench)


@pytest.mark.parametrize(
    ("limit", "kind", "fields"),
    [
        ("CLUSTER_JOBS", "job.submitted", lambda name: {"job": name}),
        ("CLUSTER_TEAMS", "team.configured", lambda name: {"team": name, "quota_gpus": 1}),
        ("CLUSTER_RACKS", "rack.registered", lambda name: {"rack": name, "nodes": []}),
        ("CLUSTER_NODES", "rack.registered", lambda name: {"rack": name, "nodes": [name]}),
        ("NODE_FAULTS", "node.failed", lambda name: {"node": "r0n0", "fault": name}),
    ],
)
def test_one_too_many_is_rejected_with_the_limit(monkeypatch, limit, kind, fields):
    monkeypatch.setattr(limits, limit, 3)
    bench = Bench(1) if kind == "node.failed" else Bench()
    for name in "abc":
        assert Reject not in map(type, bench.send(kind, **fields(name)))
    before = bench.state
    (reject,) = bench.send(kind, **fields("d"))
    assert " 3 " in reject.reason
    assert bench.state == before


def test_an_id_is_remembered_for_exactly_as_long_as_promised():
    state, _ = step(initial_state(), JobSubmitted(job="a"), START_MS)
    seen = [["", str(number)] for number in range(100_000)]  # quicker to load than to send
    state = snapshot.load(json.dumps(json.loads(snapshot.dump(state)) | {"seen": seen}).encode())
    first = JobCheckpointed(job="a", id="0")
    assert step(state, first, START_MS)[1] == (Duplicate(),)
    state, _ = step(state, JobCheckpointed(job="a", id="one more"), START_MS)
    assert step(state, first, START_MS)[1] == ()


@pytest.mark.parametrize(("others", "delay_s"), [(10, 0), (500, 300)])
def test_a_long_queue_puts_off_the_search_for_moves_by_five_minutes(others, delay_s):
    bench = Bench(2, 2, defrag_after_s=0, min_run_s=0)
    for name in "abcd":
        bench.run(name, movable=True)
    bench.run("big", 2)
    for number in range(others):
        bench.run(f"other{number}", selector={"kind": "none"})
    decisions = bench.send("job.completed", job="a") + bench.send("job.completed", job="c")
    if delay_s:
        assert not [each for each in decisions + bench.advance(delay_s - 1) if isinstance(each, Defrag)]
        decisions = bench.advance(1)
    assert [each.for_job for each in decisions if isinstance(each, Defrag)] == ["big"]


def test_a_pass_that_outlasts_the_budget_gets_past_jobs_that_borrow(monkeypatch):
    bench = Bench(1, paused=True)
    bench.send("team.configured", team="red", quota_gpus=0)
    bench.send("node.cordoned", rack="r0")
    bench.send("job.submitted", job="borrower", team="red", preemptible=True)
    for number in range(100):
        bench.send("job.submitted", job=f"j{number}", team="red", user=f"u{number}", preemptible=True)
    monkeypatch.setattr("keelrack.core.policy.budget.STEP_WORK", 5)
    bench.send("policy.changed", settings={"paused": False})  # which fails if the ticks never end
    assert bench.state.resume_at is None
    assert sum(isinstance(record.event, ClockTicked) for record in bench.records) > 1


def test_a_long_queue_gives_the_garbage_collector_no_work():
    """Its passes would stall steps: over cycles that hold old states, or over an object for each job."""
    bench = Bench(1)
    bench.run("full", 18)
    state = bench.state
    gc.collect()
    objects = len(gc.get_objects())
    gc.disable()
    try:
        for number in range(5000):
            state, _ = step(state, JobSubmitted(job=f"j{number}", nodes=1 + number % 4), bench.state.now_ms)
        cycles = gc.collect()
    finally:
        gc.enable()
    assert cycles == 0
    assert len(gc.get_objects()) - objects < 1500


def test_catching_up_ends_although_maintenance_wakes_every_claim_in_every_step(monkeypatch):
    bench = Bench(18, 1, min_run_s=0, spares=0, defrag=False)
    for number in range(19):
        bench.run(f"spot{number}", preemptible=True)
    for number in range(16):
        bench.send("job.submitted", job=f"urgent{number}", priority=5)
    monkeypatch.setattr("keelrack.core.policy.budget.STEP_WORK", 30)
    bench.send("maintenance.planned", name="m", rack="r1", starts=format_time(bench.now_ms + 10**10))
    bench.send("job.submitted", job="late", priority=5)  # which fails if the ticks never end
    assert bench.state.resume_at is None
    assert bench.state.jobs["late"].claim is not None
