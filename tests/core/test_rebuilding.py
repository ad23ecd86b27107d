"""Purity, rebuilding from records, and snapshots."""

import json

import pytest
from msgspec.structs import replace

from keelrack.core import apply, initial_state, next_deadline_ms, rebuilding, reducer, snapshot, step
from keelrack.core.queries import views
from keelrack.events.errors import BadInput
from keelrack.events.schema import ClockTicked, Duplicate, JobCancelled, JobSubmitted, NodeFailed, Slice
from tests.support.reducer import Bench, commands


@pytest.fixture
def bench():
    """Jobs that run, wait and are under repair."""
    bench = Bench(18, 18, min_run_s=0)
    bench.run("big", 16, id="1", run={"command": ["train"]})
    bench.run("spot", 4, preemptible=True)
    bench.run("waiting", 18)
    bench.send("node.failed", node="r0n0")
    return bench


@pytest.mark.parametrize(
    "event",
    [JobSubmitted(job="urgent", nodes=16, priority=1), NodeFailed(node="r0n1"), JobCancelled(job="big")],
)
def test_a_step_leaves_the_old_state_as_it_was(bench, event):
    before = snapshot.dump(bench.state)
    state, decisions = step(bench.state, event, bench.now_ms)
    assert commands(decisions)
    assert step(bench.state, event, bench.now_ms) == (state, decisions)
    assert bench.state == snapshot.load(before)


@pytest.mark.parametrize("event", [JobSubmitted(job="big"), JobSubmitted(job="other", id="1")])
def test_a_refused_event_changes_nothing_not_even_the_time(bench, event):
    state, decisions = step(bench.state, event, bench.now_ms + 5000)
    assert (state, len(decisions)) == (bench.state, 1)


def test_time_does_not_run_backwards(bench):
    assert step(bench.state, ClockTicked(), bench.now_ms - 5000)[0].now_ms == bench.now_ms


def test_a_timeout_fires_only_on_a_tick(bench):
    late_ms = next_deadline_ms(bench.state) + 3_600_000
    state, decisions = step(bench.state, NodeFailed(node="r1n17"), late_ms)
    assert commands(decisions) == []
    assert commands(step(state, ClockTicked(), late_ms)[1]) == ["stop big"]


def test_a_rebuild_follows_the_recorded_decisions_and_never_asks_the_policy(monkeypatch):
    bench = Bench(2, 2)
    bench.send("job.submitted", job="a")
    *racks, submission = bench.records
    elsewhere = (Slice("r1", ("r1n1",)),)
    records = [*racks, replace(submission, decisions=(replace(submission.decisions[0], slices=elsewhere),))]
    monkeypatch.delattr(reducer, "decide")
    state = initial_state()
    for record in records:
        state = apply(state, record)
    assert views.job_status(state, "a").slices == elsewhere


def test_a_record_that_does_not_fit_is_named(bench):
    with pytest.raises(BadInput, match=rf"record {len(bench.records)} .*r0n0"):
        apply(initial_state(), bench.records[-1])


def test_a_trace_names_what_a_record_touched(bench):
    before = bench.state
    bench.step({"type": "job.checkpointed", "job": "spot"})
    bench.step({"type": "node.failed", "node": "r0n1"})
    state, touched = rebuilding.trace(before, bench.records[-2])
    assert (touched.racks, touched.jobs) == ((), ("spot",))
    state, touched = rebuilding.trace(state, bench.records[-1])
    assert (state, touched.racks, touched.jobs) == (bench.state, ("r0",), ("big",))


def test_a_snapshot_keeps_what_a_new_leader_must_send_again(bench):
    (swap,) = views.open_commands(snapshot.load(snapshot.dump(bench.state)))
    assert swap == bench.open[-1]
    assert swap.run.command == ("train",)


def edited(**fields):
    return lambda data: json.dumps(json.loads(data) | fields).encode()


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data.replace(b"big", b"\xff"),
        lambda data: b'{"version": 1, "x": ' + b"[" * 100_000,
        lambda data: b'{"version": 1}',
        edited(racks=[]),
        edited(generation="many"),
    ],
    ids=["empty", "cut", "not text", "deep", "bare", "jobs without racks", "wrong type"],
)
def test_a_damaged_snapshot_is_refused(bench, damage):
    with pytest.raises(BadInput, match="damaged"):
        snapshot.load(damage(snapshot.dump(bench.state)))


def test_a_snapshot_of_a_later_version_is_refused_by_its_number(bench):
    with pytest.raises(BadInput, match="version 99"):
        snapshot.load(edited(version=99, racks="of another form")(snapshot.dump(bench.state)))


def test_a_cordon_in_an_older_journal_still_ends_the_drain():
    bench = Bench(1)
    bench.send("node.cordoned", node="r0n0", drain=True)
    before = bench.state
    bench.send("node.cordoned", node="r0n0")
    assert bench.state.nodes["r0n0"].cordon == "drain"
    assert apply(before, replace(bench.records[-1], policy=2)).nodes["r0n0"].cordon == "cordon"


def test_a_repeat_learns_its_jobs_id_and_another_use_of_the_id_is_named_also_after_a_snapshot():
    bench = Bench(2)
    bench.run("first"), bench.run("a", id="x")
    bench.state = snapshot.load(snapshot.dump(bench.state))
    assert bench.run("a", id="x") == [Duplicate(job_id=2)]
    for (answer,) in bench.run("b", id="x"), bench.send("job.cancelled", job="a", id="x"):
        assert answer.job_id is None and "job.submitted of job 'a'" in answer.conflict
