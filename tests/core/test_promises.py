"""What the queue promises, tried on seeded scenes with endless arrivals and the real budget of work.

KEELRACK_STORMS=200 makes a longer run.
"""

import os
from random import Random

import pytest

from keelrack.core import snapshot
from keelrack.core.books import use
from keelrack.core.books.estimates import estimate_s
from keelrack.core.policy.rules import demand
from keelrack.core.queries.explain import explain
from keelrack.core.queries.forecast import Forecasts
from keelrack.events.schema import Hold, Place, Stop, format_time
from tests.support.reducer import Bench, commands

SCENES = int(os.environ.get("KEELRACK_STORMS", 4))
HOUR, DAY = 3_600, 86_400


class Flow:
    """Small jobs of every sort keep coming, and each ends after at most `longest_s`."""

    def __init__(self, chance, bench, longest_s, **fields):
        self.chance, self.bench, self.longest_s, self.fields = chance, bench, longest_s, fields
        self.runs_s, self.count = {}, 0

    def hour(self):
        bench, chance = self.bench, self.chance
        for name, job in sorted(bench.state.jobs.items()):
            if (
                name in self.runs_s
                and job.layout
                and bench.now_ms - job.placement.placed_ms >= 1000 * self.runs_s[name]
            ):
                bench.send("job.completed", job=name)
        while len(bench.state.jobs) - bench.state.placed_jobs < 5:
            self.count += 1
            name, run_s = f"s{self.count}", chance.randrange(HOUR, self.longest_s)
            self.runs_s[name] = run_s
            options = {
                "user": ["ann", "bo", None],
                "movable": [True, False],
                "run": [None, {"stop_grace_s": 60}],
                "checkpoint_interval_s": [None, 1800],
                "group": [None, "g"],
                "time_limit_s": [run_s + HOUR, 2 * self.longest_s],
                **self.fields,
            }
            fields = {
                key: value for key, values in options.items() if (value := chance.choice(values)) is not None
            }
            bench.send(
                "job.submitted",
                job=name,
                **chance.choice([{"gpus": 2}, {"nodes": 1}, {"nodes": 2}]),
                **fields,
            )
        return bench.work(HOUR)


TEAMS = {
    "no teams": ({}, {}),
    "a quota": ({"quota_gpus": 24}, {}),
    "borrowers": ({"quota_gpus": 0}, {"quota_gpus": 0}),
    "a cap": ({"cap_gpus": 24}, {}),
    "both": ({"quota_gpus": 24, "cap_gpus": 32}, {"quota_gpus": 4}),
}


@pytest.mark.parametrize("teams", TEAMS)
@pytest.mark.parametrize("seed", range(SCENES))
def test_a_large_job_starts_within_its_bound_behind_an_endless_flow(seed, teams):
    """It leads within 11 days, trusts estimates for at most 7, and then waits for the jobs that run."""
    chance = Random(f"{seed} {teams}")
    bench = Bench(
        6, 6, spares=seed % 2, order=chance.choice(["fair", "fair", "fifo"]), short_jobs_first=seed % 3 == 0
    )
    for team, limits in zip("ab", TEAMS[teams], strict=True):
        bench.send("team.configured", team=team, **limits)
    sorts = [True] if teams == "borrowers" else chance.choice([[True], [False], [True, False]])
    limits = {"time_limit_s": [None]} if chance.random() < 0.5 else {}
    flow = Flow(chance, bench, 8 * HOUR, team=["a", "a", "b"], preemptible=sorts, **limits)
    for _ in range(10):
        flow.hour()
    bench.send("job.submitted", job="large", nodes=6, team="a", preemptible=chance.choice(sorts), user="cy")
    for _ in range(12 * 24):
        if bench.state.jobs["large"].generation:
            return
        flow.hour()
    pytest.fail(f"it still waits: {bench.job('large').reason}")


@pytest.mark.parametrize("seed", range(2 * SCENES))
def test_a_strict_reservation_never_gets_later(seed):
    """Whatever comes behind it, and whatever owners do to their limits."""
    chance = Random(seed)
    fifo = seed % 2 == 0
    bench = Bench(6, 6, 6, spares=chance.randrange(2), order="fifo" if fifo else "fair")
    flow = Flow(chance, bench, 12 * HOUR, user=["ann"], preemptible=[True, False, False])
    for _ in range(6):
        flow.hour()
    for name in [name for name, job in sorted(bench.state.jobs.items()) if not job.layout]:
        bench.send("job.cancelled", job=name)
    known = len(bench.records)
    bench.run("large", chance.choice([6, 12]), slice_size=6, priority=0 if fifo else 1)
    while not bench.state.jobs["large"].generation:
        for name in chance.sample(sorted(set(bench.state.jobs) - {"large"}), 2):
            bench.send("job.updated", job=name, user="ann", time_limit_s=chance.randrange(12 * HOUR, 3 * DAY))
        flow.hour()
    mine = [
        (r.time_ms, each)
        for r in bench.records[known:]
        for each in r.decisions
        if getattr(each, "job", 0) == "large"
    ]
    promised = [max(at, each.start_by_ms) for at, each in mine if isinstance(each, Hold) and each.start_by_ms]
    assert promised == sorted(promised, reverse=True)
    assert all(at <= min(promised, default=at) for at, each in mine if isinstance(each, Place))


@pytest.mark.parametrize("seed", range(SCENES))
def test_expected_starts_are_exact_when_nothing_is_unknown(seed):
    chance, bench = Random(seed), Bench(18, 18, order=["fair", "fifo"][seed % 3 == 2])
    for team in "ab":
        bench.send("team.configured", team=team, quota_gpus=96)
    starts, ends = (format_time(bench.now_ms + 1000 * hours * HOUR) for hours in (30, 33))
    bench.send("maintenance.planned", name="m", rack="r1", starts=starts, ends=ends)
    for number in range(40):
        fields = {
            "team": chance.choice("ab"),
            "user": chance.choice(["ann", "bo"]),
            "priority": chance.randrange(2),
        }
        limit_s, nodes = chance.randrange(1, 12) * HOUR, chance.choice([1, 2, 4, 8, 16])
        bench.run(f"j{number}", nodes, time_limit_s=limit_s, preemptible=chance.random() < 0.3, **fields)
        bench.work(chance.randrange(300))
    forecasts = Forecasts()
    waiting = [name for name, job in bench.state.jobs.items() if not job.layout]
    answers = {name: forecasts.about(bench.state, name, bench.now_ms).start_of(name) for name in waiting}
    expected = {name: each.at_ms for name, each in answers.items()}
    assert explain(bench.state, waiting[0], bench.now_ms).expected_start_ms == expected[waiting[0]]
    known = len(bench.records)
    bench.work(30 * DAY)
    places = [
        (each.job, r.time_ms)
        for r in bench.records[known:]
        for each in r.decisions
        if isinstance(each, Place)
    ]
    assert expected
    assert expected == {name: at_ms for name, at_ms in reversed(places) if name in expected}
    assert not any(each.estimated for each in answers.values())


@pytest.mark.parametrize("seed", range(SCENES))
def test_short_jobs_never_stop_each_other_in_a_loop(seed):
    chance, bench = Random(seed), Bench(4, 4, spares=0, short_jobs_first=True)
    fields = {"preemptible": True, "movable": False, "checkpoint_interval_s": 1800}
    for number in range(12):
        limit = {"time_limit_s": chance.choice([600, 4 * HOUR])} if number > 3 and number % 2 else {}
        bench.run(
            f"j{number}", 2 if number < 4 else chance.choice([1, 2]), user=f"u{number}", **fields, **limit
        )
        bench.work(chance.choice([HOUR, DAY]))
    bench.work(5 * DAY)
    stops = [each for r in bench.records for each in r.decisions if isinstance(each, Stop) and each.requeued]
    assert {each.cause for each in stops} == {"short_job"}
    assert len(stops) <= 2 * 12  # each job stops others once at most, and needs two nodes at most


def ran_tiny_jobs(bench, count, **fields):
    for number in range(count):
        bench.run(f"tiny{number}", user="mal", **fields)
        bench.work(5)
        bench.send("job.completed", job=f"tiny{number}")


@pytest.mark.parametrize("limit", [{}, {"time_limit_s": DAY}])
@pytest.mark.parametrize("tiny", [{"nodes": 1}, {"nodes": 4, "time_limit_s": 60}])
def test_tiny_jobs_of_another_kind_get_a_long_one_no_place_ahead(tiny, limit):
    bench = Bench(4)
    ran_tiny_jobs(bench, 100, **tiny)
    bench.run("busy", 4)
    bench.run("honest", 4, user="ann", **limit)
    bench.run("long", 4, user="mal", **limit)
    bench.work(60)
    assert commands(bench.send("job.completed", job="busy")) == ["place honest"]


def test_tiny_jobs_of_its_own_kind_hide_a_long_job_only_once():
    """Nothing tells the first long job from the tiny ones. But its overrun is charged to all that follow."""
    bench = Bench(4)
    ran_tiny_jobs(bench, 100, nodes=4, time_limit_s=DAY)
    bench.run("first", 4, user="mal", time_limit_s=DAY)
    bench.work(DAY - 60)
    bench.send("job.completed", job="first")
    ran_tiny_jobs(bench, 100, nodes=4, time_limit_s=DAY)
    bench.run("busy", 4)
    bench.run("honest", 4, user="ann", time_limit_s=DAY)
    bench.run("long", 4, user="mal", time_limit_s=DAY)
    bench.work(60)
    assert commands(bench.send("job.completed", job="busy")) == ["place honest"]


def test_estimates_learn_from_jobs_that_ended_and_from_those_that_still_run():
    bench = Bench(8)
    bench.send("job.submitted", job="next", user="ann", held=True)

    def estimate():
        bench.send("job.submitted", job=f"nudge{len(bench.records)}", held=True)
        return estimate_s(bench.state, bench.state.jobs["next"])

    assert estimate() == 2 * HOUR
    for number in range(20):
        bench.run(f"j{number}", user="ann")
        bench.work(600)
        bench.send("job.completed", job=f"j{number}")
    bench.work(60)
    assert 600 <= estimate() <= 700
    bench.run("endless", user="ann")
    bench.work(DAY)
    assert estimate() > HOUR
    loaded = snapshot.load(snapshot.dump(bench.state))
    assert estimate_s(loaded, loaded.jobs["next"]) == estimate_s(bench.state, bench.state.jobs["next"])


def test_accounts_are_bounded_and_owners_who_are_long_gone_are_forgotten(monkeypatch):
    monkeypatch.setattr(use, "MOST_ACCOUNTS", 60)
    bench = Bench(2, quarantine_failures=0)
    bench.run("stays", user="ann")
    for number in range(100):
        bench.run("job", user=f"u{number}")
        bench.work(1)
        bench.send("job.completed", job="job", outcome="failed")
        bench.work(60)
        assert len(bench.state.use) <= 62
    bench.work(41 * DAY)
    bench.run("later", user="ann")
    assert {name for kind, name in bench.state.use if kind == "user"} == {"ann"}
    assert not bench.state.failures
    bench.check_books()


def test_a_due_recheck_is_paid_by_the_first_event_and_by_no_other():
    bench = Bench(2, 2, min_run_s=0)
    for name in "abcd":
        bench.run(name, movable=True)
    bench.send("job.completed", job="a"), bench.send("job.completed", job="c")
    bench.run("big", 2)
    bench.now_ms += 61_000
    assert commands(bench.step({"type": "job.checkpointed", "job": "b"})) == ["defrag b"]
    assert bench.state.recheck_ms is None or bench.state.recheck_ms > bench.now_ms


def test_a_rule_on_which_racks_a_team_may_use_needs_one_place(monkeypatch):
    """The tour's example. No line, cache or query is told of it."""
    usual = demand.constraints

    def constraints(books, asked):
        yield from usual(books, asked)
        if asked.team == "red":
            yield "leave for team red", "closed to team red", ~1

    monkeypatch.setattr(demand, "constraints", constraints)
    bench = Bench(2, 2, order="fifo", defrag=False)
    bench.run("first", 2), bench.run("second", 2)
    bench.run("barred", 1, team="red", priority=1), bench.run("free", 2, team="blue")
    assert commands(bench.send("job.completed", job="first")) == ["place free"]
    assert commands(bench.send("job.completed", job="second")) == ["place barred"]


def test_every_chosen_stop_has_its_cause():
    bench = Bench(1, min_run_s=0)
    spot = {"preemptible": True, "team": "b"}

    def cause(kind, **fields):
        bench.run("spot", **spot)
        (stop,) = (each for each in bench.send(kind, **fields) + bench.work(HOUR) if isinstance(each, Stop))
        for name in list(bench.state.jobs):
            bench.send("job.cancelled", job=name), bench.settle()
        bench.send("node.uncordoned", node="r0n0"), bench.send("node.recovered", node="r0n0")
        return stop.cause

    assert cause("job.submitted", job="urgent", priority=1) == "priority"
    assert cause("node.cordoned", node="r0n0", drain=True) == "drain"
    assert cause("node.failed", node="r0n0") == "fault"
    starts, ends = (format_time(bench.now_ms + ms) for ms in (600_000, 900_000))
    assert cause("maintenance.planned", name="m", rack="r0", starts=starts, ends=ends) == "maintenance"
    bench.send("team.configured", team="a", quota_gpus=4)
    assert cause("job.submitted", job="owner", team="a") == "quota"
    assert cause("team.configured", team="b", cap_gpus=0) == "cap"
