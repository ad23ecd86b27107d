"""What single rows hold, and what the database file is like."""

import json
import os
import shutil

import duckdb
import pytest

from keelrack.core import apply, initial_state, snapshot
from keelrack.events.errors import BadInput, KeelrackError
from keelrack.events.schema import Record, Reject
from keelrack.workers.history.build import build_database
from keelrack.workers.history.projection import Projection
from keelrack.workers.history.query import fetch
from keelrack.workers.history.store import open_store
from tests.support.histories import differences
from tests.workers.history.cookbook import DOCS
from tests.workers.history.paper import SECRET, Paper, afternoon, database_of, journal_of, minute, rows


@pytest.fixture
def paper():
    paper = Paper()
    paper.racks("ab")
    return paper


def test_a_name_used_again_is_another_job(paper, tmp_path):
    paper.start(0, "x", "a1", on_gpus=[0, 1], gpus=2)
    paper.at(5, "job.updated", job="x", priority=7)
    paper.at(10, "job.completed", job="x")
    paper.at(20, "job.submitted", paper.command("place", "x", "a1"), job="x")
    paper.confirm(21, "x")
    database = paper.build(tmp_path)
    assert rows(
        database,
        "SELECT job_id, priority, state, outcome, placed_at, started_at, ended_at FROM jobs ORDER BY 1",
    ) == [
        (3, 7, "ended", "succeeded", minute(0), minute(0), minute(10)),
        (7, 0, "running", None, minute(20), minute(21), None),
    ]
    assert rows(
        database, "SELECT job_id, node, rack, gpus, valid_from, valid_to FROM allocations ORDER BY 1"
    ) == [
        (3, "a1", "a", 2, minute(0), minute(10)),
        (7, "a1", "a", 4, minute(20), None),
    ]
    assert rows(database, "SELECT list(job_id ORDER BY seq) FROM events") == [
        ([None, None, 3, 3, 3, 3, 7, 7],)
    ]


def test_a_confirmation_covers_older_commands_and_no_newer_ones(paper, tmp_path):
    paper.at(0, "job.submitted", paper.command("place", "x", "a1"), job="x")
    paper.at(1, "node.failed", paper.command("swap", "x", "a2", failed="a1", replacement="a2"), node="a1")
    swap = paper.command("swap", "x", "a3", failed="a2", replacement="a3")
    paper.at(2, "command.failed", swap, job="x", generation=2, node="a2", reason="no driver")
    paper.at(3, "command.succeeded", job="x", generation=2)
    paper.at(4, "command.succeeded", {"type": "reject", "reason": "no"}, job="x", generation=3)
    database = paper.build(tmp_path)
    assert rows(
        database, "SELECT confirmed_at, failed_at, slices[1].nodes FROM commands ORDER BY generation"
    ) == [
        (minute(3), None, ["a1"]),
        (minute(3), minute(2), ["a2"]),
        (None, None, ["a3"]),
    ]
    assert rows(database, "SELECT node, fault, reason, jobs FROM failures ORDER BY seq") == [
        ("a1", "default", "", ["x"]),
        ("a2", "command", "no driver", ["x"]),
    ]


def test_work_is_lost_once_however_often_a_job_is_hit_before_it_runs_again(paper, tmp_path):
    paper.start(0, "x", "a1 a2")
    paper.at(10, "job.checkpointed", job="x")
    paper.at(30, "node.failed", node="a1")
    paper.at(33, "node.failed", paper.command("relocate", "x", "b1 b2"), node="a2")
    paper.at(35, "node.failed", node="b1")
    paper.at(40, "clock.ticked", paper.command("stop", "x", reason="no_capacity"))
    paper.at(41, "clock.ticked", paper.command("stop", "x", reason="no_capacity"))
    paper.confirm(42, "x")
    paper.at(50, "job.cancelled", job="x")
    paper.at(60, "clock.ticked")
    costs = "SELECT node, remedy, stalled_s / 60, lost_work_s / 60 FROM disruption_costs ORDER BY seq"
    assert rows(paper.build(tmp_path), costs) == [
        ("a1", None, 3, 0),
        ("a2", "relocate", 2, 20),
        ("b1", "requeue", 15, 0),
    ]


def test_drains_and_removed_nodes_are_not_failures(paper, tmp_path):
    paper.start(0, "x", "a1")
    paper.at(5, "node.failed", node="a6")
    paper.at(
        10,
        "node.cordoned",
        paper.command("swap", "x", "a2", failed="a1", replacement="a2"),
        node="a1",
        drain=True,
    )
    paper.confirm(11, "x")
    paper.at(
        20,
        "rack.registered",
        paper.command("swap", "x", "a3", failed="a2", replacement="a3"),
        rack="a",
        nodes=["a3"],
    )
    paper.confirm(22, "x")
    database = paper.build(tmp_path)
    assert rows(database, "SELECT cause, stalled_s FROM disruption_costs ORDER BY seq") == [
        ("drain", 60),
        ("node_removed", 120),
    ]
    assert rows(database, "SELECT node, repair_hours, lost_gpu_hours FROM failures") == [("a6", 0.25, 0)]


def test_overlapping_faults_are_one_outage(paper, tmp_path):
    for at, kind, fault in [
        (0, "failed", "f"),
        (30, "failed", "g"),
        (60, "recovered", "f"),
        (120, "recovered", "g"),
    ]:
        paper.at(at, f"node.{kind}", node="a1", fault=fault)
    paper.at(180, "node.failed", node="a1", fault="f")
    paper.at(240, "clock.ticked")
    database = paper.build(tmp_path)
    assert rows(database, "FROM node_reliability WHERE node = 'a1'") == [("a1", "a", 2, 1, 1, 3, 0.5, 2)]
    assert rows(database, "SELECT repair_hours FROM failures ORDER BY seq") == [(1,), (1.5,), (None,)]


def test_scattered_nodes_hold_fewer_slices_than_packed_ones(paper, tmp_path):
    paper.at(0, "policy.changed", settings={"slice_size": 4})
    paper.at(30, "policy.changed", settings={"slice_size": 12})
    paper.at(60, "clock.ticked")
    assert rows(paper.build(tmp_path), "FROM fragmentation") == [(minute(0), 12, 1, 2, 8, 2, 0)]


def test_any_text_survives(paper, tmp_path):
    name, reason = "'); DROP TABLE jobs; -- \"\\ \U0001f680 ?", "a\0b\r\n\x1b[2J"
    metadata = {"big": 2**70, "deep": [[{"\0": None}]], "": 0.1}
    paper.start(0, name, "a1", metadata=metadata)
    paper.at(1, "node.failed", node="a1", reason=reason)
    directory = tmp_path / "it's a [new] *dir"
    directory.mkdir()
    database = paper.build(directory)
    assert rows(database, "SELECT jobs, reason FROM failures") == [([name], reason)]
    ((event,),) = rows(database, "SELECT event FROM events WHERE type = 'job.submitted'")
    assert json.loads(event)["metadata"] == metadata


def test_no_environment_reaches_the_file(tmp_path):
    paper = afternoon()
    paper.at(
        240, "job.submitted", {"type": "reject", "reason": "in use"}, job="big", run={"env": {"A": SECRET}}
    )
    paper.at(240, "job.submitted", {"type": "duplicate"}, job="big", run={"env": {"A": SECRET}})
    excerpt = f'{{"run": {{"env": {{"A": "{SECRET}"'
    paper.records.append(
        Record(len(paper.records) + 1, paper.records[-1].time, None, (Reject(reason="cut"),), excerpt=excerpt)
    )
    state = initial_state()
    for record in paper.records[:12]:
        state = apply(state, record)
    whole = paper.build(tmp_path)
    later = database_of(paper.records[12:], tmp_path, "later", after_seq=12, snapshot=snapshot.dump(state))
    for database in (whole, later):
        assert SECRET in database.with_suffix(".jsonl").read_text()
        tables = rows(database, "SELECT table_name FROM duckdb_tables()")
        everything = str(
            rows(database, " UNION ALL ".join(f"SELECT t::VARCHAR FROM {name} t" for (name,) in tables))
        )
        assert "train.py" in everything and SECRET not in everything and "PASSWORD" not in everything
        assert rows(database, "SELECT type, status, rejection FROM events ORDER BY seq DESC LIMIT 3") == [
            (None, "rejected", "cut"),
            ("job.submitted", "duplicate", None),
            ("job.submitted", "rejected", "in use"),
        ]


def test_rows_and_position_are_written_together_or_not_at_all(tmp_path):
    projection = Projection(initial_state(), 0)
    for record in afternoon().records:
        projection.add(record)
    batch = projection.take()
    batch["coverage"] = batch.pop("coverage") + b'{"last_seq": "not a number"}\n'  # it is written last
    with pytest.raises(KeelrackError), open_store(tmp_path / "h.duckdb", create=True) as store:
        store.write(batch)
    counts = (
        "SELECT last_seq, (SELECT count(*) FROM events), (SELECT count(*) FROM node_history) FROM coverage"
    )
    assert rows(tmp_path / "h.duckdb", counts) == [(0, 0, 0)]


def test_a_record_that_does_not_fit_is_named_and_the_older_database_stays(paper, tmp_path):
    database = paper.build(tmp_path)
    paper.at(1, "node.failed", node="nowhere")
    with pytest.raises(BadInput, match=r"bad\.jsonl, line 4: record 3"):
        build_database(journal_of(paper.records, tmp_path / "bad.jsonl"), database)
    assert rows(database, "SELECT last_seq FROM coverage") == [(2,)]
    assert sorted(os.listdir(tmp_path)) == ["bad.jsonl", "history.duckdb", "history.jsonl"]


def test_a_comparison_finds_one_changed_value_and_one_row_too_many(history, tmp_path):
    other = shutil.copyfile(history, tmp_path / "other.duckdb")
    assert differences(history, other) == []
    with duckdb.connect(other) as connection:
        connection.execute("UPDATE jobs SET ended_at = ended_at + INTERVAL 1 MILLISECOND WHERE job = 'small'")
        connection.execute("INSERT INTO faults FROM faults LIMIT 1; DROP TABLE notices")
    found = differences(history, other)
    assert [each.split(":")[0] for each in found] == ["faults", "jobs", "jobs", "notices"]
    assert "small" in found[1] and str(other) in found[2]


def test_stock_duckdb_and_pandas_get_utc_hours_in_any_time_zone(history):
    with duckdb.connect(history, read_only=True) as connection:
        connection.execute("SET TimeZone = 'Asia/Kathmandu'")
        frame = connection.sql(
            "SELECT hour, sum(gpu_hours) AS total FROM gpu_hours GROUP BY 1 ORDER BY 1"
        ).df()
    assert list(frame["hour"]) == [minute(0), minute(60), minute(120), minute(180)]
    assert list(frame["total"]) == pytest.approx([48] * 4)
    # Bytes 12 to 19 are the storage version: 64 is what DuckDB 1.0 reads.
    assert int.from_bytes(history.read_bytes()[12:20], "little") == 64


def test_every_column_has_a_comment_and_every_table_is_in_the_manual(history):
    columns = fetch(history, "FROM duckdb_columns() WHERE database_name = 'history' AND NOT internal")
    assert len(columns) > 200 and all(column["comment"] for column in columns)
    manual = (DOCS / "history/sql.md").read_text()
    assert [name for name in {column["table_name"] for column in columns} if f"`{name}`" not in manual] == []
