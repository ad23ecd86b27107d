"""`keelrack report` and its views, against answers worked out on paper. 15 node-minutes are one GPU-hour."""

import json
import re
from datetime import date
from math import comb

import duckdb
import pytest
from pytest import approx

from keelrack.events import decode_event, encode
from keelrack.events.schema import BaseCommand, CommandSucceeded, to_ms
from keelrack.replay.journal.decide import Decider
from keelrack.workers.history.period import Period, days_of_month
from keelrack.workers.history.report import VIEWS, gather
from tests.support.command_line import CommandLine
from tests.workers.history.cookbook import DOCS
from tests.workers.history.paper import Paper, database_of, minute, rows

keelrack = CommandLine()
DAY = 24 * 60
HOSTILE = "<script>alert(1)</script>"

# The afternoon that is drawn in paper.py.
STATES = {"busy": 101.6, "lent": 10.4, "spare": 10.4, "held": 2, "free": 54.4, "down": 11.2, "cordoned": 2}
STATES |= {"quarantined": 0}
ANSWERS = {
    "fleet_use": [(state, hours, hours / 192) for state, hours in STATES.items()],
    "daily_use": [(date(2026, 3, 1), state, hours) for state, hours in sorted(STATES.items())],
    "team_use": [
        ("vision", 2, 87.2, 87.2 / 114, 12.8, 64, 19.2, 218),
        ("audio", 2, 26.8, 26.8 / 114, 9.2, 16, 10, 67),
    ],
    "user_use": [
        (None, "vision", 2, 87.2, 87.2 / 114, 12.8, 218),
        (None, "audio", 2, 26.8, 26.8 / 114, 9.2, 67),
    ],
    # train, on 4 nodes, loses 48 of its 240 minutes. big, on 6, waits for 12 of its 60. Until it has a
    # claim, after 6 of them, it counts as unplaceable, because it is larger than its team's quota.
    "training_time": [
        (size, 2, (4 * 192 + 6 * 48) / (4 * 240 + 6 * 54), (4 * 192 + 6 * 48) / (4 * 240 + 6 * 48))
        for size in ("2 to 7 nodes", "all")
    ],
    "waits_by_size": [("1 node", 2, 0, 0, 0, 0, 0, 720), ("2 to 7 nodes", 2, 0, 360, 360, 720, 720, 0)],
    "waste_by_cause": [
        ("failure", 3, 12.8, 4.8, 0, 32),
        ("preempted", 1, 7.2, 6.8, 0.4, 18),
        ("defrag", 1, 2, 1.6, 0, 5),
    ],
    # The second swap keeps 12 minutes of train's work. The move lets big run for 48 minutes.
    "trade_offs": [
        ("spares", 2, 10.4, 4 * 12 / 15, "an estimate"),
        ("loans", 1, 7.2, 10.4, "measured"),
        ("defrag", 1, 2, 6 * 48 / 15, "an upper bound"),
    ],
    "failures_by_kind": [("ecc", 2, 2, 2, 2, 0.65, 11.2), ("xid79", 2, 2, 1, 1, 0.75, 1.6)],
    "suspect_nodes": [],
    # Four outages in 4 hours, of 12 nodes that were down for 2.8 hours between them.
    "monthly_fleet": [(date(2026, 3, 1), 192, 112 / 192, 11.2 / 192, 4, 4, (48 - 2.8) / 4, 1, 0.7)],
}


def plain(view):
    return [tuple(approx(each) if isinstance(each, float) else each for each in row.values()) for row in view]


@pytest.fixture(scope="module")
def afternoon(history):
    return gather(history, Period(price=2.5))


@pytest.mark.parametrize("view", ANSWERS)
def test_the_afternoon(afternoon, view):
    assert plain(afternoon[view]) == ANSWERS[view]


@pytest.fixture(scope="module")
def spring(tmp_path_factory):
    """From noon on 1 March, one job runs for 40 days. a6 fails often, and rack b loses power often."""
    paper = Paper()
    paper.racks("ab")
    paper.start(0, "x", "a1", team=HOSTILE, user=HOSTILE)
    for day in range(1, 9):
        nodes = ["a6"] if day < 7 else [f"a{day - 3}"]
        for kind, at in ("failed", day * DAY), ("recovered", day * DAY + 60):
            for node in (*nodes, "b1", "b2"):
                paper.at(at, f"node.{kind}", node=node, fault="power" if node[0] == "b" else HOSTILE)
    paper.at(40 * DAY, "clock.ticked")
    return paper.build(tmp_path_factory.mktemp("spring"))


@pytest.mark.parametrize(
    ("zone", "hours_in_march", "hours_on_the_29th"),
    [("UTC", 732, 24), ("Europe/Berlin", 730, 23), ("Asia/Kathmandu", 726.25, 24)],
)
def test_days_and_months_follow_the_time_zone(spring, zone, hours_in_march, hours_on_the_29th):
    march, april = (gather(spring, Period(zone, *days_of_month(month))) for month in ("2026-03", "2026-04"))
    assert march["team_use"][0]["gpu_hours"] == 4 * hours_in_march
    assert april["team_use"][0]["gpu_hours"] == 4 * (40 * 24 - hours_in_march)
    on_the_29th = sum(row["gpu_hours"] for row in march["daily_use"] if row["day"] == date(2026, 3, 29))
    assert on_the_29th == approx(48 * hours_on_the_29th)
    assert (len(march["waits_by_size"]), april["waits_by_size"], april["failures_by_kind"]) == (1, [], [])


def test_only_a_node_that_fails_by_itself_and_often_is_a_suspect(spring):
    at_least_6_of_8 = sum(comb(8, k) * (1 / 12) ** k * (11 / 12) ** (8 - k) for k in (6, 7, 8))
    assert rows(spring, "FROM suspect_nodes") == [
        ("a6", "a", 6, approx(8 / 12), approx(12 * at_least_6_of_8))
    ]
    assert rows(spring, "SELECT failures, interruptions FROM failures_by_kind") == [(16, 8), (8, 8)]


def test_waits_by_cause(tmp_path):
    def rack(name):
        return {
            "type": "rack.registered",
            "rack": name,
            "nodes": [f"{name}1", f"{name}2"],
            "labels": {"r": name},
        }

    def job(name, **fields):
        return {"type": "job.submitted", "job": name, **fields}

    timed = [
        (0, {"type": "policy.changed", "settings": {"spares": 0}}),
        (0, rack("a")),
        (0, rack("b")),
        (0, {"type": "team.configured", "team": "t", "quota_gpus": 4, "cap_gpus": 4}),
        (0, job("on-a", selector={"r": "a"}, team="t")),
        (0, job("on-b", selector={"r": "b"})),
        (0, job("second", team="t")),
        (0, job("later", after=["on-a"])),
        (0, job("pair", nodes=2, slice_size=2)),
        # No record names pair here, yet from now on it lacks nodes and not just a rack.
        (120, {"type": "node.failed", "node": "b2"}),
        (300, {"type": "clock.ticked"}),
    ]
    decider, records = Decider(), []
    for at, event in timed:
        records.append(decider.decide(decode_event(encode(event)), to_ms(minute(at))))
        for command in [each for each in records[-1].decisions if isinstance(each, BaseCommand)]:
            confirmation = CommandSucceeded(job=command.job, generation=command.generation)
            records.append(decider.decide(confirmation, decider.now_ms))
    assert rows(database_of(records, tmp_path), "SELECT * EXCLUDE share FROM waits_by_cause") == [
        ("capacity", 1, 3, 24),
        ("dependency", 1, 5, 20),
        ("quota", 1, 5, 20),
        ("fragmentation", 1, 2, 16),
    ]


def test_the_page_and_the_json_have_the_figures_of_the_views(spring, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = ("--db", spring, "--month", "March 2026", "--time-zone", "europe/berlin", "--group-by", HOSTILE)
    assert "only a part of March 2026" in keelrack("report", *options).stderr
    page = (tmp_path / "keelrack-report-2026-03.html").read_text()
    assert "2026-04-01 00:00" in page and "Europe/Berlin" in page and "2,920" in page
    assert "&lt;script&gt;" in page and not re.search(r"<script|src=|href=|url\(", page)
    figures = json.loads(keelrack("report", *options, "--json").stdout)
    assert figures["period"]["ends_at"] == "2026-04-01T00:00:00+02:00"
    assert figures["team_use"] == json.loads(keelrack("sql", *options, "--json", "FROM team_use").stdout)
    manual = (DOCS / "history/sql.md").read_text()
    assert all(f"<code>{view}</code>" in page and f"`{view}`" in manual for view in VIEWS)


@pytest.mark.parametrize("text", ["2026-03", "2026-3", "202603", "03/2026", " mar 2026 ", "2026 March"])
def test_a_month_as_people_write_it(text):
    assert days_of_month(text) == (date(2026, 3, 1), date(2026, 3, 31))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--month", "2026-13"], "not a month"),
        (["--month", "03/04"], "not a month"),
        (["--month", "2026-05"], "no time in May 2026; it goes from 2026-03-01"),
        (["--month", "2026-03", "--year", "2026"], "not both"),
        (["--time-zone", "CST"], "Europe/Berlin"),
        (["-o", "report.pdf"], ".html or .json"),
    ],
)
def test_what_is_refused(history, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    assert message in keelrack("report", "--db", history, *options, code=2).stderr
    assert not list(tmp_path.iterdir())


def test_every_table_is_exported_to_parquet(history, tmp_path):
    keelrack("sql", "--db", history, "--export", tmp_path / "out")
    with duckdb.connect(history, read_only=True) as db:
        names = [name for (name,) in db.sql("SHOW TABLES").fetchall()]
        assert sorted(file.stem for file in (tmp_path / "out").iterdir()) == names
        for (name,) in db.sql("SELECT table_name FROM duckdb_tables()").fetchall():
            exported = db.read_parquet(str(tmp_path / "out" / f"{name}.parquet"))
            assert exported.fetchall() == db.table(name).fetchall()
