"""Figures that are easy to get wrong, against answers worked out on paper."""

import json
from datetime import date

import pytest
from pytest import approx

from keelrack.core import apply
from keelrack.replay.simulator.figures import measure
from keelrack.replay.simulator.ledger import Ledger
from keelrack.replay.workloads.scenario import Costs
from keelrack.workers.history.period import Period, days_of_month
from keelrack.workers.history.report import gather
from keelrack.workers.history.store import open_store
from tests.support.command_line import CommandLine
from tests.support.journals import event, rack, write_lines
from tests.workers.history.paper import Paper, minute, rows
from tests.workers.history.test_recovery import as_of_version

keelrack = CommandLine()
HOUR = 60
DAY = 24 * HOUR
APRIL = 30 * DAY + 12 * HOUR  # the paper's minute at which it begins


@pytest.fixture
def paper():
    paper = Paper()
    paper.racks("ab")
    return paper


def month(database, name, **variables):
    return gather(database, Period("UTC", *days_of_month(name), **variables))


def upgraded(database):
    with open_store(old := as_of_version(2, database, database.with_name("old.duckdb"))) as store:
        store.stored()
    return old


def simulated(paper):
    ledger = Ledger(Costs())
    for record in paper.records:
        ledger.observe(record, record.time_ms, apply(ledger.state, record))
    ledger.close(ledger.now_ms)
    return measure(ledger)


def test_a_racks_outage_goes_from_alertmanager_to_the_report_as_one_interruption(tmp_path):
    labels = [{"alertname": "PowerLost", "node": f"r1-n{n}", "keelrack": "fail"} for n in range(18)]
    alerts = [{"status": "firing", "labels": each, "fingerprint": f"{n:x}"} for n, each in enumerate(labels)]
    (tmp_path / "alerts.json").write_text(json.dumps({"version": "4", "status": "firing", "alerts": alerts}))
    reported = map(json.loads, keelrack("health", tmp_path / "alerts.json").stdout.splitlines())
    failures = [each | event(60, each["type"]) for each in reported]
    stored = [{name: value for name, value in each.items() if name != "kind"} for each in failures]
    for events in failures, stored:
        path = write_lines(tmp_path / "events.jsonl", [rack("r1"), *events, event(3600, "clock.ticked")])
        figures = json.loads(keelrack("report", "--journal", path, "--json").stdout)
        assert [[*row.values()][:3] for row in figures["failures_by_kind"]] == [["alert/PowerLost", 18, 1]]
        assert figures["monthly_fleet"][0]["interruptions"] == 1


@pytest.mark.parametrize(
    ("reason", "saves", "saves_as_it_stops", "lost_hours"),
    [
        ("failed", False, False, 20),
        ("failed", True, False, 15),
        ("time_limit", True, False, 15),
        ("time_limit", True, True, 0),
        ("time_limit", False, False, 0),  # it may be a service
        ("cancelled", True, False, 0),
    ],
)
def test_what_a_jobs_end_loses(paper, tmp_path, reason, saves, saves_as_it_stops, lost_hours):
    paper.start(0, "x", "a1 a2 a3 a4")
    if saves:
        paper.at(5 * HOUR, "job.checkpointed", job="x")
    paper.at(20 * HOUR, "clock.ticked", paper.command("stop", "x", reason=reason))
    if saves_as_it_stops:
        paper.at(20 * HOUR, "job.checkpointed", job="x")
    paper.confirm(20 * HOUR, "x")
    figures = month(paper.build(tmp_path), "2026-03")
    assert figures["team_use"][0]["lost_gpu_hours"] == 16 * lost_hours
    assert figures["training_time"][0]["ettr"] == approx(1 - lost_hours / 20)


def test_waits_leave_out_holds_and_dependencies(paper, tmp_path):
    paper.start(0, "first", "a1")
    paper.at(0, "job.submitted", job="held")
    paper.at(0, "job.submitted", job="after", after=["first"])
    paper.at(10, "job.updated", job="held", held=True)
    paper.at(50, "job.updated", job="held", held=False)
    paper.at(60, "job.completed", paper.command("place", "held", "a2"), job="first")
    paper.at(65, "clock.ticked", paper.command("place", "after", "a1"))
    paper.at(70, "job.updated", paper.command("stop", "held", reason="preempted"), job="held", held=True)
    paper.confirm(70, "held")
    paper.at(90, "job.updated", job="held", held=False)
    paper.at(97, "clock.ticked")
    waits = "SELECT job, wait_s / 60, requeued_s / 60, blocked_s / 60 FROM waits ORDER BY job_id"
    assert rows(database := paper.build(tmp_path), waits) == [
        ("first", 0, 0, 0),
        ("held", 20, 7, 60),
        ("after", 5, 0, 60),
    ]
    assert rows(database, "SELECT cause, queued_hours * 60 FROM waste_by_cause") == [("preempted", approx(7))]


def test_time_behind_a_groups_limit_is_no_wait(paper, tmp_path):
    def submit(minutes, job, **fields):
        paper.at(minutes, "job.submitted", job=job, nodes=4, **{"group": "g", "user": "ann"} | fields)

    paper.start(0, "first", "a1 a2 a3 a4", group="g", user="ann", max_running=1)
    submit(0, "second", max_running=1)
    submit(10, "third", max_running=1)
    submit(10, "pair", max_running=2)
    submit(10, "theirs", max_running=1, user="bob")
    paper.at(30, "job.completed", job="first")
    paper.at(35, "clock.ticked", paper.command("place", "second", "a1 a2 a3 a4"))
    paper.confirm(35, "second")
    paper.at(40, "job.updated", job="third", held=True)
    paper.at(45, "job.updated", job="third", held=False)
    paper.at(60, "clock.ticked")
    database = paper.build(tmp_path)
    assert rows(database, "SELECT job, wait_s / 60, blocked_s / 60 FROM waits ORDER BY job_id") == [
        ("first", 0, 0),
        ("second", 5, 30),
        ("third", 5, 45),
        ("pair", 50, 0),
        ("theirs", 50, 0),
    ]
    wanted = "SELECT wanted_s / 60, queued_s / 60 FROM job_training_time WHERE job = 'second'"
    assert rows(database, wanted) == [(30, 5)]


def test_reboots_during_maintenance_are_no_failures(paper, tmp_path):
    paper.at(0, "maintenance.planned", name="m", node="a1", starts=minute(10), ends=minute(40))
    paper.at(0, "maintenance.planned", name="short", rack="b", starts=minute(10))
    for at in 15, 25, 45:
        paper.at(at, "node.failed", node="a1")
        paper.at(at + 5, "node.recovered", node="a1")
    paper.at(55, "maintenance.cancelled", name="short")
    database = paper.build(tmp_path)
    assert (
        rows(database, "SELECT time FROM failures")
        == rows(database, "SELECT time FROM outages")
        == [(minute(45),)]
    )
    assert rows(database, "SELECT outages, down_hours FROM node_reliability WHERE node = 'a1'") == [(1, 0.25)]
    assert rows(database, "SELECT began_at, ended_at FROM maintenance ORDER BY seq") == [
        (minute(10), minute(40)),
        (minute(10), minute(55)),
    ]


@pytest.fixture
def two_months(paper, tmp_path):
    """x saves 10 hours before April, stands still for the 2 around midnight, and restarts 3 hours in."""
    paper.start(0, "x", "a1 a2 a3 a4", team="t", metadata={"cost/centre": "A"})
    paper.start(0, "y", "b1", team="t", metadata={"cost/centre": 7})
    paper.start(0, "z", "b2", team="u")
    paper.at(APRIL - 10 * HOUR, "job.checkpointed", job="x")
    swap = paper.command("swap", "x", "a5 a2 a3 a4", failed="a1", replacement="a5")
    paper.at(APRIL - HOUR, "node.failed", swap, node="a1")
    paper.confirm(APRIL + HOUR, "x")
    paper.at(APRIL + 3 * HOUR, "node.failed", paper.command("stop", "x", reason="no_capacity"), node="a2")
    paper.confirm(APRIL + 3 * HOUR, "x")
    paper.at(APRIL + 5 * HOUR, "clock.ticked", paper.command("place", "x", "b3 b4 b5 b6"))
    paper.confirm(APRIL + 6 * HOUR, "x")
    paper.at(APRIL + 10 * HOUR, "clock.ticked")
    return paper.build(tmp_path)


def test_lost_work_counts_in_the_month_in_which_it_was_done(two_months):
    march, april = (month(two_months, name) for name in ("2026-03", "2026-04"))
    assert [[*row.values()][:5] for row in march["waste_by_cause"]] == [["failure", 1, 16 * 10, 16 * 9, 0]]
    assert [[*row.values()][:5] for row in april["waste_by_cause"]] == [["failure", 1, 16 * 4, 16 * 2, 2]]
    assert april["training_time"][0]["ettr"] == approx(4 / 10)
    assert rows(two_months, "SELECT sum(lost_gpu_hours) FROM disruption_costs") == [(16 * 14,)]
    assert rows(two_months, "SELECT month, lost_gpu_hours FROM monthly_use WHERE team = 't'") == [
        (date(2026, 3, 1), 16 * 10),
        (date(2026, 4, 1), 16 * 4),
    ]


def test_use_is_priced_and_grouped_by_a_key_of_metadata(two_months):
    options = "--db", two_months, "--month", "2026-04", "--price", "2.5", "--group-by", "cost/centre"
    figures = json.loads(keelrack("report", *options, "--json").stdout)
    used = 16 * 8 + 4  # the failed node is its own until the swap is confirmed
    assert [(row["value"], row["gpu_hours"], row["cost"]) for row in figures["metadata_use"]] == [
        ("A", used, 2.5 * used),
        ("7", 40, 100),
        (None, 40, 100),
    ]
    assert figures["metadata_use"] == json.loads(
        keelrack("sql", *options, "--json", "FROM metadata_use").stdout
    )


@pytest.mark.parametrize(
    ("query", "in_april"),
    [
        ("sum(gpu_hours) FROM team_hours WHERE team = 'u'", 40),
        ("sum(gpu_hours) FROM gpu_hours", 480),
        ("count(*) FROM fragmentation", 10),
        ("count(*) FROM waits", 0),
        ("count(*) FROM disruption_costs", 1),
        ("count(*) FROM failures", 1),
        ("sum(outages) FROM node_reliability", 1),
        ("sum(up_hours + down_hours) FROM node_reliability", 120),
        ("max(mtbi_hours) FROM rack_reliability", 10),
        ("max(mtbi_hours) FROM fault_reliability", 10),
        ("count(*) FROM faults WHERE in_period(valid_from)", 1),
    ],
)
def test_every_view_heeds_the_month(two_months, query, in_april):
    done = keelrack("sql", "--db", two_months, "--month", "2026-04", "--json", f"SELECT {query}")
    assert ([*json.loads(done.stdout)[0].values()], done.stderr) == ([approx(in_april)], "")


def test_a_table_that_the_month_does_not_cut_is_named(two_months):
    said = keelrack("sql", "--db", two_months, "--month", "2026-04", "SELECT count(*) FROM Faults").stderr
    assert "only views are cut to April 2026, and faults has all its rows" in said


def test_the_first_estimate_stands_beside_the_real_run_time(paper, tmp_path):
    paper.at(0, "job.submitted", paper.command("place", "x", "a1", estimate_s=900), job="x")
    paper.at(10, "clock.ticked", paper.command("stop", "x", reason="preempted"))
    paper.confirm(10, "x")
    paper.at(30, "clock.ticked", paper.command("place", "x", "a1", estimate_s=60))
    paper.confirm(30, "x")
    paper.at(40, "job.completed", job="x")
    assert rows(paper.build(tmp_path), "SELECT job, estimate_s, run_s FROM run_times") == [("x", 900, 1200)]


def test_faults_loans_and_moves_cost_a_month_only_its_own_work(paper, tmp_path):
    paper.at(0, "policy.changed", settings={"slice_size": 4})
    paper.start(0, "x", "a1 a2 a3 a4")
    paper.start(0, "borrower", "a6", priority=-1, preemptible=True)
    paper.start(0, "moved", "b1")
    for job in "x", "borrower", "moved":
        paper.at(APRIL - 10 * HOUR, "job.checkpointed", job=job)
    stop = paper.command("stop", "borrower", reason="preempted", leaving=["a6"])
    paper.at(APRIL + HOUR, "clock.ticked", stop, paper.command("defrag", "moved", "b2"))
    paper.at(APRIL + HOUR, "node.failed", paper.command("stop", "x", reason="no_capacity"), node="a1")
    for job in "borrower", "moved", "x":
        paper.confirm(APRIL + HOUR, job)
    database = paper.build(tmp_path)
    for name, times, hours in ("2026-03", 0, 10), ("2026-04", 1, 1):
        figures = month(database, name)
        kinds = [(row["failures"], row["lost_gpu_hours"]) for row in figures["failures_by_kind"]]
        assert kinds == [(times, 16 * hours)]
        costs = {row["mechanism"]: (row["times"], row["cost_gpu_hours"]) for row in figures["trade_offs"]}
        assert costs["loans"] == costs["defrag"] == (times, 4 * hours)


@pytest.mark.parametrize("reason", ["cancelled", "time_limit"])
def test_a_crash_loses_its_work_whatever_then_ends_the_job(paper, tmp_path, reason):
    paper.start(0, "x", "a1 a2 a3 a4")
    paper.at(20 * HOUR, "job.completed", job="x", outcome="failed")
    stop = paper.command("stop", "x", reason=reason)
    if reason == "cancelled":
        paper.at(20 * HOUR, "job.cancelled", stop, job="x")
    else:
        paper.at(20 * HOUR, "clock.ticked", stop)
    paper.confirm(20 * HOUR, "x", {"type": "job_ended", "job": "x", "outcome": reason})
    database = paper.build(tmp_path)
    for each in database, upgraded(database):
        figures = month(each, "2026-03")
        assert [[*row.values()][:3] for row in figures["waste_by_cause"]] == [["crash", 1, 16 * 20]]
        assert figures["training_time"][0]["ettr"] == 0
    assert (simulated(paper).gpu_hours_lost, simulated(paper).gpu_hours_useful) == (16 * 20, 0)


def test_a_job_holds_its_nodes_until_it_is_confirmed_off_them(paper, tmp_path):
    paper.start(0, "x", "a1")
    paper.at(HOUR, "clock.ticked", paper.command("defrag", "x", "b1"))
    paper.confirm(2 * HOUR, "x")
    paper.at(3 * HOUR, "clock.ticked", paper.command("stop", "x", reason="preempted"))
    paper.confirm(5 * HOUR, "x")
    paper.at(9 * HOUR, "clock.ticked")
    figures = simulated(paper)
    assert (figures.gpu_hours_held, figures.gpu_hours_lost) == (4 * (2 + 4), 4 * 5)
    assert rows(paper.build(tmp_path), "SELECT gpu_hours, lost_gpu_hours FROM job_use") == [(24, 20)]


def test_a_fault_that_outlasts_maintenance_counts_from_its_end(paper, tmp_path):
    paper.at(0, "maintenance.planned", name="m", rack="a", starts=minute(10), ends=minute(40))
    paper.at(0, "maintenance.planned", name="more", node="a3", starts=minute(40), ends=minute(70))
    paper.at(0, "maintenance.planned", name="short", node="b1", starts=minute(10))
    paper.at(0, "maintenance.planned", name="endless", node="b2", starts=minute(10))
    for node in "b1", "b2", "a1", "a2", "a3", "a4":
        paper.at(15, "node.failed", node=node)
    paper.at(40, "node.recovered", node="a4")
    paper.at(55, "node.recovered", node="a1")
    paper.at(60, "node.recovered", node="a3")
    paper.at(80, "maintenance.cancelled", name="short")
    paper.at(90, "clock.ticked")
    database = paper.build(tmp_path)
    counted = [("a1", minute(40), 0.25), ("a2", minute(40), None), ("b1", minute(80), None)]
    for each in database, upgraded(database):
        for view in "failures", "outages":
            assert rows(each, f"SELECT node, time, repair_hours FROM {view} ORDER BY node") == counted
    assert rows(database, "SELECT outages, interruptions FROM monthly_fleet") == [(3, 2)]
    assert simulated(paper).faults == 3


def test_alerts_whose_names_hold_a_slash_keep_their_kinds(tmp_path):
    names = ["gpu/FellOff", "gpu/TooHot"]
    labels = [{"alertname": name, "node": f"r1-n{n}", "keelrack": "fail"} for n, name in enumerate(names)]
    (tmp_path / "alerts.json").write_text(json.dumps({"alerts": [{"labels": each} for each in labels]}))
    reported = map(json.loads, keelrack("health", tmp_path / "alerts.json").stdout.splitlines())
    failures = [each | event(60, each["type"]) for each in reported]
    for events in failures, [each | {"kind": None} for each in failures]:
        path = write_lines(tmp_path / "events.jsonl", [rack("r1"), *events, event(3600, "clock.ticked")])
        figures = json.loads(keelrack("report", "--journal", path, "--json").stdout)
        assert [row["fault"] for row in figures["failures_by_kind"]] == [f"alert/{name}" for name in names]
