"""What a disruption costs under each recovery, and the rows of maintenance and of renamed racks."""

import json
import shutil

import duckdb
import pytest
from msgspec.structs import replace

from keelrack.events.schema import CommandSucceeded, JobSubmitted, NodeFailed, to_ms
from keelrack.replay.journal.decide import Decider
from keelrack.workers.history.store import open_store
from tests.support.command_line import CommandLine, rack
from tests.support.histories import differences
from tests.workers.history.paper import Paper, database_of, layout, minute, rows

COSTS = "SELECT cause, restarted, stalled_gpus, stalled_s, lost_work_s FROM disruption_costs ORDER BY seq"


@pytest.fixture
def paper():
    paper = Paper()
    paper.racks("ab")
    return paper


def two_slices(paper, kind, first, second, **fields):
    return paper.command(kind, "x", **fields) | {"slices": layout(first) + layout(second)}


def start(paper, recovery, **fields):
    place = two_slices(paper, "place", "a1 a2", "b1 b2", recovery=recovery, restart_generation=1)
    paper.at(0, "job.submitted", place, job="x", nodes=4, slice_size=2, **fields)
    paper.confirm(0, "x")


@pytest.mark.parametrize(
    ("recovery", "fields", "reported", "restarted", "gpus"),
    [
        (None, {}, None, False, 16),
        (None, {}, True, True, 16),
        ("hot", {}, False, False, 16),
        ("restart", {"restart_generation": 2}, None, True, 16),
        ("restart", {"restart_generation": 2}, False, False, 16),
        ("slice", {"slice_generations": [2, 1]}, None, False, 8),
        ("slice", {"slice_generations": [2, 1]}, False, False, 8),
        ("slice", {"slice_generations": [2, 1]}, True, True, 16),
    ],
)
def test_what_a_swap_costs(paper, tmp_path, recovery, fields, reported, restarted, gpus):
    start(paper, recovery)
    fields = {"failed": "a1", "replacement": "a3", "recovery": recovery, "restart_generation": 1} | fields
    paper.at(54, "node.failed", two_slices(paper, "swap", "a3 a2", "b1 b2", **fields), node="a1")
    paper.at(60, "command.succeeded", job="x", generation=2, restarted=reported)
    database = paper.build(tmp_path)
    assert rows(database, COSTS) == [("failure", restarted, gpus, 360, 54 * 60 * restarted)]
    assert rows(database, "SELECT lost_gpu_hours FROM failures") == [(gpus if restarted else gpus / 10,)]
    assert rows(database, "SELECT recovery FROM jobs") == [(recovery,)]


@pytest.mark.parametrize("in_turn", [True, False])
def test_slices_lose_work_only_if_none_runs_on(paper, tmp_path, in_turn):
    start(paper, "slice")

    def swap(second, failed, replacement, generations):
        fields = {"failed": failed, "replacement": replacement, "slice_generations": generations}
        return two_slices(paper, "swap", "a3 a2", second, recovery="slice", **fields)

    paper.at(10, "node.failed", swap("b1 b2", "a1", "a3", [2, 1]), node="a1")
    if in_turn:
        paper.at(11, "command.succeeded", swap("b3 b2", "b1", "b3", [2, 3]), job="x", generation=2)
    else:
        paper.at(11, "node.failed", swap("b3 b2", "b1", "b3", [2, 3]), node="b1")
    paper.confirm(12, "x")
    second = ("drain", False, 8, 60, 0) if in_turn else ("failure", True, 16, 60, 600)
    assert rows(paper.build(tmp_path), COSTS) == [("failure", False, 8, 60, 0), second]


@pytest.mark.parametrize(("policy", "lost_s"), [(2, 0), (1, 1800)])
def test_a_save_during_a_stop_counts_except_in_the_first_release(paper, tmp_path, policy, lost_s):
    start(paper, None, preemptible=True)
    paper.at(30, "clock.ticked", paper.command("stop", "x", reason="preempted", requeued=True))
    paper.at(31, "job.checkpointed", job="x")
    paper.confirm(31, "x")
    paper.records = [replace(record, policy=policy) for record in paper.records]
    assert rows(paper.build(tmp_path), COSTS) == [("preempted", True, 16, 60, lost_s)]


@pytest.mark.parametrize(("recovery", "reported"), [(None, True), ("restart", None)])
def test_work_that_a_swap_lost_is_not_lost_again_by_the_next(tmp_path, recovery, reported):
    decider, opening = Decider(), [rack("r1", 18), JobSubmitted(job="x", nodes=4, recovery=recovery)]
    timed = [*((0, event) for event in opening), (0, CommandSucceeded(job="x", generation=1))]
    for generation, at in (2, 30), (3, 41):
        timed.append((at, NodeFailed(node=f"r1-n{generation}")))
        timed.append((at + 1, CommandSucceeded(job="x", generation=generation, restarted=reported)))
    database = database_of([decider.decide(event, to_ms(minute(at))) for at, event in timed], tmp_path)
    assert rows(database, COSTS) == [("failure", True, 16, 60, 1800), ("failure", True, 16, 60, 600)]


def test_a_retry_is_a_requeue_and_not_an_end(paper, tmp_path):
    start(paper, None, retries=1, user="ann")
    stop = paper.command("stop", "x", reason="failed", requeued=True)
    paper.at(10, "job.completed", stop, job="x", outcome="failed", exit_code=3)
    paper.confirm(11, "x", paper.command("place", "x", "a1 a2 a3 a4"))
    paper.confirm(12, "x")
    ended = {"type": "job_ended", "job": "x", "outcome": "succeeded", "exit_code": 0}
    paper.at(20, "job.completed", ended, job="x", exit_code=0)
    database = paper.build(tmp_path)
    assert rows(database, COSTS) == [("retry", True, 16, 120, 600)]
    assert rows(database, "SELECT user, outcome, exit_code FROM jobs") == [("ann", "succeeded", 0)]


def test_maintenance_and_a_renamed_rack(paper, tmp_path):
    paper.start(0, "x", "a1")
    paper.at(1, "node.failed", node="a6")
    paper.at(2, "maintenance.planned", name="m", node="b1", starts=minute(600))
    paper.at(3, "maintenance.cancelled", name="m")
    paper.at(4, "maintenance.planned", name="m", rack="a", starts=minute(600), ends=minute(660))
    renamed = {"type": "rack_renamed", "rack": "c", "was": "a"}
    paper.at(30, "rack.registered", renamed, rack="c", nodes=[f"a{n}" for n in range(1, 7)])
    paper.at(90, "clock.ticked")
    database = paper.build(tmp_path)
    assert rows(database, "SELECT * EXCLUDE seq FROM maintenance ORDER BY seq") == [
        ("m", "b1", None, minute(2), minute(600), None, minute(3), None, None),
        ("m", None, "c", minute(4), minute(600), minute(660), None, None, None),
    ]
    assert rows(database, "SELECT rack, valid_from, valid_to FROM allocations") == [("c", minute(0), None)]
    assert rows(database, "FROM disruptions") == []
    assert rows(database, "SELECT rack, outages, hours FROM rack_reliability ORDER BY rack") == [
        ("a", 0, 0.5),
        ("b", 0, 1.5),
        ("c", 1, 1),
    ]
    assert rows(database, "SELECT max(racks), max(nodes) FROM capacity_history") == [(2, 12)]
    now = "SELECT rack, count(*) FROM node_history WHERE valid_to IS NULL GROUP BY rack ORDER BY rack"
    assert rows(database, now) == [("b", 6), ("c", 6)]


# By the version that lacks them.
LATER_COLUMNS = {
    1: {
        "jobs": "user recovery exit_code whole_nodes",
        "disruptions": "restarted stalled_gpus stalled_slices queued_s queued_at",
    },
    2: {
        "coverage": "journal",
        "commands": "cause",
        "jobs": "group max_running max_disrupted after after_any exclude warm_spares metadata estimate_s",
        "team_history": "max_time_limit_s",
        "faults": "kind in_maintenance",
        "maintenance": "began_at ended_at",
    },
}


def as_of_version(version, database, old):
    shutil.copyfile(database, old)
    with duckdb.connect(old) as connection:
        connection.execute(f"UPDATE coverage SET version = {version}; DROP VIEW disruption_costs")
        connection.execute("DELETE FROM disruptions WHERE cause IN ('crash', 'time_limit')")
        if version == 1:
            connection.execute("UPDATE jobs SET gpus = NULL WHERE whole_nodes")
        for lacking in range(2, version - 1, -1):
            for table, columns in LATER_COLUMNS[lacking].items():
                for column in columns.split():
                    connection.execute(f'ALTER TABLE {table} DROP COLUMN "{column}"')
        if version == 1:
            connection.execute("DROP TABLE maintenance; DROP TABLE wait_history")
    return old


def test_a_database_of_version_1_is_read_whole_and_upgraded_in_place(history, tmp_path):
    old = as_of_version(1, history, tmp_path / "old.duckdb")
    before = old.read_bytes()
    figures = json.loads(CommandLine()("report", "--db", old, "--json").stdout)
    assert old.read_bytes() == before
    assert [(row["cause"], row["job_hours"]) for row in figures["waits_by_cause"]] == [("unknown", 0.6)]
    with open_store(old) as store:
        store.stored()
    assert {each.split(":")[0] for each in differences(history, old)} == {"wait_history"}


def test_a_database_of_version_2_gains_what_its_own_rows_tell(paper, tmp_path):
    paper.start(0, "crash", "a1", metadata={"centre": 7})
    paper.start(0, "slow", "a2", checkpoint_interval_s=1500)
    paper.start(0, "service", "a3")
    paper.at(0, "job.submitted", job="later", after=["service"])
    paper.at(1, "maintenance.planned", name="m", rack="b", starts=minute(5), ends=minute(15))
    paper.at(6, "node.failed", node="b1", fault="xid/79/0008:01:00")
    paper.at(10, "job.checkpointed", job="crash")
    paper.at(16, "node.failed", node="b2", fault="alert/Hot/1f")
    paper.at(
        20, "node.failed", paper.command("swap", "crash", "a4", failed="a1", replacement="a4"), node="a1"
    )
    paper.confirm(22, "crash")
    paper.at(30, "job.completed", job="crash", outcome="failed")
    for job, reason in ("crash", "failed"), ("slow", "time_limit"), ("service", "time_limit"):
        paper.at(31, "clock.ticked", paper.command("stop", job, reason=reason))
    for job in "crash", "slow", "service":
        paper.confirm(32, job)
    database = paper.build(tmp_path)
    assert rows(database, COSTS)[1:] == [("crash", True, 4, 60, 19 * 60), ("time_limit", True, 4, 60, 6 * 60)]
    with open_store(old := as_of_version(2, database, tmp_path / "old.duckdb")) as store:
        store.stored()
    assert differences(database, old) == []
