"""A policy that raises, or makes an unsafe command, loses no fact and does not wedge the cluster."""

import json

import pytest

from keelrack.core import apply, next_deadline_ms, reducer, step
from keelrack.core.policy import commit, orders
from keelrack.core.policy.actions import start
from keelrack.core.policy.plan import RoomPlan
from keelrack.core.queries import views
from keelrack.events import decode_event
from keelrack.events.schema import Alarm, Record, Reject, Slice, format_time
from tests.support.reducer import Bench, commands


def take(bench, kind, **fields):
    """One step that may raise an alarm, which `Bench.send` would not allow."""
    event = decode_event(json.dumps({"type": kind, **fields}))
    before = bench.state
    bench.state, decisions = step(before, event, bench.now_ms)
    assert apply(before, Record(1, format_time(bench.now_ms), event, decisions)) == bench.state
    return decisions


def alarms(decisions):
    return [each.reason for each in decisions if isinstance(each, Alarm)]


def broken(*_):
    raise ZeroDivisionError("a bug")


def test_the_facts_are_kept_and_decided_on_at_a_later_tick(monkeypatch):
    bench = Bench(18)
    bench.run("a", 16)
    with monkeypatch.context() as patch:
        patch.setattr(orders, "swap", broken)
        decisions = take(bench, "node.failed", node="r0n0")
    assert alarms(decisions) == ["ZeroDivisionError: a bug"]
    assert commands(decisions) == []
    assert views.job_status(bench.state, "a").state == "repairing"
    assert bench.now_ms < next_deadline_ms(bench.state) <= bench.now_ms + 60_000
    bench.now_ms = next_deadline_ms(bench.state)
    assert commands(take(bench, "clock.ticked")) == ["swap a"]


def test_a_lasting_fault_does_not_spin(monkeypatch):
    bench = Bench(2)
    monkeypatch.setattr(orders, "place", broken)
    take(bench, "job.submitted", job="a")
    for _ in range(3):
        assert next_deadline_ms(bench.state) > bench.now_ms
        bench.now_ms = next_deadline_ms(bench.state)
        assert alarms(take(bench, "clock.ticked"))


def test_a_job_that_breaks_the_planner_does_not_hold_up_repairs_and_stops(monkeypatch):
    bench = Bench(18, 18)
    bench.run("a", 16)
    find_start = start.find_start

    def breaks_on_odd(books, job, requests, moves):
        return (broken if job.name == "odd" else find_start)(books, job, requests, moves)

    monkeypatch.setattr(start, "find_start", breaks_on_odd)
    assert alarms(take(bench, "job.submitted", job="odd", nodes=3))
    assert commands(take(bench, "node.failed", node="r0n0")) == ["swap a"]
    assert commands(take(bench, "job.cancelled", job="a")) == ["stop a"]


def test_an_event_that_cannot_be_entered_is_rejected(monkeypatch):
    bench = Bench(2)
    before = bench.state
    monkeypatch.setattr(reducer, "enter_event", broken)
    assert [type(each) for each in take(bench, "job.submitted", job="a")] == [Reject, Alarm]
    assert bench.state == before


@pytest.mark.parametrize(
    ("fields", "layout", "problem"),
    [
        ({}, [("r0", "r0n0")], "already booked"),
        ({}, [("r0", "r0n1")], "already booked"),  # by a job that is yet to confirm its stop
        ({}, [("r0", "r0n2")], "down or closed"),
        ({}, [("r0", "r0n3")], "down or closed"),
        ({}, [("r0", "r1n0")], "r1n0"),
        ({"nodes": 2}, [("r1", "r1n0")], "needs 2 nodes"),
        ({"nodes": 2}, [("r1", "r1n0"), ("r1", "r1n0")], "given twice"),
        ({"nodes": 2, "slice_size": 2}, [("r0", "r0n4"), ("r1", "r1n0")], "slices of 2"),
        ({"nodes": 2, "spread": True}, [("r1", "r1n0"), ("r1", "r1n1")], "share a rack"),
        ({"nodes": 2, "same": "hall"}, [("r0", "r0n4"), ("r1", "r1n0")], "share one 'hall'"),
        ({"selector": {"hall": "east"}}, [("r0", "r0n4")], "selector"),
        ({"gpus": 2}, [("r1", "r1n0")], "2 of the node's GPUs"),
    ],
)
def test_an_unsafe_placement_is_never_issued(monkeypatch, fields, layout, problem):
    bench = Bench(6)
    bench.run("running")
    bench.run("leaving")
    bench.send("job.cancelled", job="leaving")
    bench.send("node.failed", node="r0n2")
    bench.send("node.cordoned", node="r0n3")
    bench.register("r1", 2, labels={"hall": "east"})
    plan = RoomPlan(tuple(Slice(rack, (node,)) for rack, node in layout))
    monkeypatch.setattr(start, "pool_of", lambda *_: -1)
    monkeypatch.setattr(start, "find_start", lambda *_, **__: plan)
    monkeypatch.setattr(commit, "is_ready", lambda *_: True)
    decisions = take(bench, "job.submitted", job="new", **fields)
    assert commands(decisions) == []
    assert problem in alarms(decisions)[0]
    assert views.job_status(bench.state, "new").state == "waiting"


@pytest.mark.parametrize(
    ("order", "problem"),
    [
        (lambda draft, job: orders.stop(draft, job, "preempted", ""), "not preemptible"),
        (lambda draft, job: orders.defrag(draft, job, {0: Slice("r1", ("r1n0",))}, None), "not movable"),
        (lambda draft, job: orders.place(draft, job, (Slice("r1", ("r1n0",)),), ""), "wrong phase"),
        (lambda draft, job: orders.swap(draft, job, 0, "r0n0", Slice("r1", ("r1n0",)), ""), "in its rack"),
    ],
)
def test_a_running_job_is_safe_from_a_wrong_command(monkeypatch, order, problem):
    bench = Bench(1, 1)
    bench.run("a")
    monkeypatch.setattr(reducer, "decide", lambda draft, *_: order(draft, draft.jobs["a"]))
    decisions = take(bench, "job.checkpointed", job="a")
    assert commands(decisions) == []
    assert problem in alarms(decisions)[0]
    assert bench.racks("a") == ["r0"]
