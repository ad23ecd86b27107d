"""Why a job waits and what would help; dry runs of a submission and of defrag."""

import pytest
from msgspec.structs import astuple

from keelrack.core.queries.explain import defrag_plans, dry_run, explain
from keelrack.core.queries.views import rack_status
from keelrack.events.errors import BadInput
from keelrack.events.schema import JobSubmitted
from tests.support.reducer import Bench, commands


def why(bench, job):
    return explain(bench.state, job, bench.now_ms)


def fragmented(fields=None, **settings):
    """Two racks of four: job "light" has one node of r0, and the pinned "heavy" two of r1."""
    bench = Bench(4, **{"min_run_s": 0, "defrag_after_s": 0, **settings})
    bench.run("light", **fields or {})
    bench.register("r1", 4, labels={"hall": "west"})
    bench.run("heavy", 2, movable=False, selector={"hall": "west"})
    return bench


def test_each_rack_is_counted_under_the_constraint_that_rules_it_out():
    bench, wanted = Bench(4), {"gpu": "b200"}
    bench.register("busy", 4, labels=wanted)
    bench.run("tenant", 2, movable=False, selector=wanted)
    for rack, size in (("small", 2), ("closed", 4), ("broken", 4)):
        bench.register(rack, size, labels=wanted)
    bench.send("node.cordoned", rack="closed")
    bench.send("node.failed", node="brokenn1")
    bench.run("a", 4, selector=wanted)
    answer = why(bench, "a")
    assert answer.racks == {
        "not gpu=b200": 1,
        "too small": 1,
        "cordoned": 1,
        "too many nodes down or closed": 1,
        "busy": 1,
    }
    assert [(near.rack, near.free, near.jobs, near.down) for near in answer.nearest[:2]] == [
        ("broken", 3, {}, ("brokenn1",)),
        ("busy", 2, {"tenant": 2}, ()),
    ]
    assert answer.remedy == "uncordon closed; or wait for, or cancel, tenant"


def test_spares_are_named_as_the_obstacle():
    bench = Bench(18)
    bench.run("big", 16)
    bench.run("a")
    answer = why(bench, "a")
    assert (answer.racks, answer.nearest[0].spares) == ({"kept as spares": 1}, 2)
    assert "spares" in answer.job.reason


def test_a_job_behind_a_reservation_learns_whose_it_is():
    bench = Bench(4, order="fifo")
    for job, nodes in (("running", 1), ("big", 4), ("small", 1)):
        bench.run(job, nodes)
    answer = why(bench, "small")
    assert (answer.ahead, answer.racks) == (1, {"held for another job": 1})
    assert answer.nearest[0].held_for == ("big",)
    assert "held for big" in answer.job.reason


@pytest.mark.parametrize("limit_s", [None, 900])
def test_the_start_is_foretold_by_a_time_limit_or_else_by_an_estimate(limit_s):
    bench = Bench(4)
    bench.run("running", 4, time_limit_s=limit_s)
    bench.run("a", 4)
    answer = why(bench, "a")
    assert answer.expected_start_ms == bench.now_ms + 1000 * (limit_s or 7200)
    assert answer.start_is_estimated == (limit_s is None)


@pytest.mark.parametrize(
    ("light", "settings", "remedy", "kind", "fields", "effect"),
    [
        ({}, {}, "set `movable_by_default`; then: move light", "policy.changed",
         {"settings": {"movable_by_default": True}}, "defrag light"),
        ({"movable": True}, {"defrag": False}, "move light", "policy.changed",
         {"settings": {"defrag": True}}, "defrag light"),
        ({"preemptible": True, "movable": False}, {}, "raise its priority; then: stop light", "job.updated",
         {"job": "a", "priority": 1}, "stop light"),
        ({"movable": False}, {}, "wait for, or cancel, light", "job.cancelled",
         {"job": "light"}, "stop light"),
    ],
)  # fmt: skip
def test_the_remedy_works(light, settings, remedy, kind, fields, effect):
    bench = fragmented(light, **settings)
    assert commands(bench.run("a", 4)) == []
    assert why(bench, "a").remedy.startswith(remedy)
    assert commands(bench.send(kind, **fields) + bench.settle())[:2] == [effect, "place a"]


@pytest.mark.parametrize(
    ("kind", "fields", "remedy"),
    [
        ("policy.changed", {"settings": {"paused": True}}, "resume"),
        ("node.failed", {"node": "r0n0"}, "recover or uncordon"),
        ("rack.registered", {"rack": "r0", "nodes": ["r0n0"]}, "register racks"),
        ("team.configured", {"team": "default", "quota_gpus": 1}, "team's limits"),
    ],
)
def test_a_cause_other_than_other_jobs_has_its_own_remedy(kind, fields, remedy):
    bench = Bench(4)
    bench.send(kind, **fields)
    bench.run("a", 4)
    assert remedy in why(bench, "a").remedy


@pytest.mark.parametrize("target", [{"rack": "r0"}, {"node": "r0n1"}])
def test_only_the_cordon_that_keeps_a_job_out_is_named(target):
    bench = Bench(4, 2)
    bench.send("node.cordoned", **target, reason="fan")
    bench.send("node.cordoned", rack="r1")
    bench.run("a", 4)
    assert why(bench, "a").remedy == f"uncordon {target.get('rack', 'r0n1')} (fan)"
    assert commands(bench.send("node.uncordoned", **target)) == ["place a"]


def test_a_job_behind_a_reservation_learns_which_limit_would_fit_before_it():
    bench = Bench(4, order="fifo")
    for job, nodes, limit_s in (("running", 1, 3600), ("big", 4, None), ("small", 1, 7200)):
        bench.run(job, nodes, time_limit_s=limit_s)
    assert why(bench, "small").remedy.startswith(
        "give it a time limit of less than 1h; or raise its priority"
    )
    assert commands(bench.send("job.updated", job="small", time_limit_s=3540)) == ["place small"]


@pytest.mark.parametrize(
    ("team", "nodes", "remedy"),
    [
        ({}, 5, "register racks that can hold it, or ask for less"),
        ({"quota_gpus": 4}, 2, "raise its team's limits, submit it as preemptible, or ask for less"),
        ({"quota_gpus": 4, "cap_gpus": 4}, 2, "raise its team's limits, or ask for less"),
    ],
)
def test_an_unplaceable_job_is_told_only_what_applies_to_it(team, nodes, remedy):
    bench = Bench(4)
    bench.send("team.configured", team="default", **team)
    bench.run("a", nodes)
    assert why(bench, "a").remedy == remedy


def test_jobs_that_delay_nobody_are_not_counted_as_ahead():
    bench = Bench(4, order="fifo")
    bench.send("team.configured", team="llm", quota_gpus=16)
    bench.run("running", 4, team="llm")
    for job, nodes, fields in (
        ("huge", 100, {}),
        ("over quota", 1, {"team": "llm"}),
        ("held", 1, {"held": True}),
        ("first", 1, {}),
        ("second", 1, {}),
        ("also over quota", 1, {"team": "llm"}),
        ("also held", 1, {"held": True}),
    ):
        bench.run(job, nodes, **fields)
    assert [why(bench, job).ahead for job in ("first", "second", "also held")] == [0, 1, 0]
    assert why(bench, "also over quota").ahead >= 1


def test_a_job_is_told_why_it_was_moved_stopped_or_ended():
    moved, stopped = fragmented({"movable": True}), fragmented({"preemptible": True, "movable": False})
    moved.run("a", 4)
    assert why(moved, "light").job.reason == "moved to make room for a"
    stopped.run("a", 6, slice_size=2, priority=1)
    assert "stopped to make room for a" in why(stopped, "light").job.reason
    stopped.send("job.cancelled", job="light")
    assert why(stopped, "light").job.outcome == "cancelled"
    assert why(stopped, "nobody") is None


def test_a_dry_run_gives_the_layout_that_the_submission_then_gets():
    bench = fragmented()
    answer = dry_run(bench.state, JobSubmitted(job="a", nodes=3), bench.now_ms)
    assert bench.job("a") is None
    assert answer.job.slices == bench.run("a", 3)[0].slices


@pytest.mark.parametrize("light", [{"movable": True}, {"preemptible": True, "movable": False}])
def test_a_dry_run_names_whom_the_submission_then_disturbs(light):
    bench = fragmented(light)
    plan = dry_run(bench.state, JobSubmitted(job="a", nodes=4, priority=1), bench.now_ms).plan
    foretold = [f"defrag {move.job}" for move in plan.moves] + [f"stop {job}" for job in plan.stops]
    assert commands(bench.run("a", 4, priority=1))[:2] == [*foretold, "place a"]
    assert plan.frees == bench.job("a").slices
    assert plan.cost_gpu_s == 4 * 300  # four GPUs restart, with nothing unsaved


def test_a_dry_run_of_a_name_in_use_says_so():
    bench = fragmented()
    with pytest.raises(BadInput, match="in use"):
        dry_run(bench.state, JobSubmitted(job="light"), bench.now_ms)


def test_defrag_plans_are_shown_while_defrag_is_off():
    bench = fragmented({"movable": True}, defrag=False, min_run_s=600)
    (ahead_of_demand,) = defrag_plans(bench.state, bench.now_ms)
    bench.run("a", 4)
    (on_demand,) = defrag_plans(bench.state, bench.now_ms + 100_000)
    assert (ahead_of_demand.for_job, on_demand.for_job) == (None, "a")
    for plan in (ahead_of_demand, on_demand):
        assert [(move.job, move.to.rack) for move in plan.moves] == [("light", "r1")]
        assert [part.rack for part in plan.frees] == ["r0"]
    assert on_demand.cost_gpu_s - ahead_of_demand.cost_gpu_s == 4 * 100


def test_there_is_no_plan_where_nothing_may_move():
    bench = fragmented()
    bench.run("a", 4)
    assert defrag_plans(bench.state, bench.now_ms) == []


def test_racks_with_room_are_counted_apart_and_none_is_blamed_for_a_held_job():
    bench = Bench(4, 4)
    bench.run("tenant", 3, movable=False)
    bench.run("two", 8, slice_size=4), bench.run("held", 4, held=True)
    answer, held = why(bench, "two"), why(bench, "held")
    assert (answer.racks, answer.racks_with_room) == ({"busy": 1}, 1)
    assert (held.racks, held.nearest, held.remedy) == ({}, (), "release it")


def test_a_node_has_every_reason_why_it_is_closed_worst_first():
    bench = Bench(2)
    bench.run("tenant", 2)
    bench.send("node.cordoned", node="r0n0", drain=True, reason="fans", deadline_s=60)
    bench.send("node.cordoned", rack="r0"), bench.send("node.failed", node="r0n0", fault="xid", reason="79")
    assert [astuple(each) for each in rack_status(bench.state, "r0").nodes[0].closures] == [
        ("down", "fault xid: 79", None),
        ("draining", "fans", bench.now_ms + 60_000),
        ("cordoned", "the whole rack", None),
    ]
