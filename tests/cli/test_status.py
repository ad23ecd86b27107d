import io
import json

import msgspec
import pytest
from msgspec.structs import replace
from rich.console import Console

from keelrack.cli.render import print_explanation, print_status
from keelrack.events import encode
from keelrack.events.schema import (
    JobCompleted,
    JobSubmitted,
    NodeCordoned,
    NodeFailed,
    PolicyChanged,
    SettingsChange,
)
from keelrack.events.schema.reports import Explanation, Status
from tests.support.command_line import rack

FRAGMENTED = [
    rack("r1"),
    rack("r2"),
    PolicyChanged(settings=SettingsChange(spares=0, defrag=False)),
    *(JobSubmitted(job=job, nodes=2, movable=True) for job in "abcd"),
    JobCompleted(job="b"),
    JobCompleted(job="d"),
    JobSubmitted(job="whole", nodes=4, slice_size=4),
]


def event_file(events):
    return b"\n".join(map(encode, events))


def test_the_map_reads_without_colour(offline):
    events = [
        rack("r1", 18),
        JobSubmitted(job="big", nodes=16),
        NodeFailed(node="r1-n3", fault="xid/79"),
        rack("r2", 4),
        NodeCordoned(node="r2-n4"),
        JobSubmitted(job="notebook", gpus=1),
        JobSubmitted(job="huge", nodes=64),
    ]
    lines = offline("status", "--journal", "-", input=event_file(events)).stdout.splitlines()
    rows = {line.split()[0]: line.split()[1:] for line in lines if line}
    assert rows["r1"] == ["AAXAAAAAAAAAAAAAA+", "0"]
    assert rows["r2"] == [":..-", "2"]
    assert "A big   + spare   - cordoned   . free   : small jobs   X down" in lines
    assert {"Down (xid/79): r1-n3", "Cordoned: r2-n4"} <= set(lines)
    assert rows["huge"][:2] == ["64", "nodes"]


def test_nodes_that_are_kept_for_a_waiting_job_are_called_reserved(offline):
    events = [rack("r1"), PolicyChanged(settings=SettingsChange(spares=0))]
    events += [
        JobSubmitted(job="low", nodes=2, preemptible=True),
        JobSubmitted(job="high", nodes=4, priority=9),
    ]
    journal = {"input": event_file(events)}
    text = offline("status", "--journal", "-", **journal).stdout
    assert "= reserved" in text and "2 reserved" in text and "held" not in text
    for state in ("reserved", "held"):
        assert offline("nodes", "--journal", "-", "--state", state, **journal).stdout.count("reserved") == 2
    assert offline.json("status", "--journal", "-", **journal)["totals"]["nodes"]["held"] == 2


def test_status_and_explain_tell_how_a_job_has_fared(offline):
    plain = offline(
        "status", "--journal", "-", "--json", input=event_file([rack("r1"), JobSubmitted(job="a")])
    )
    status = msgspec.json.decode(plain.stdout, type=Status)
    fared = replace(
        status.jobs[0], recovery="hot", attempts=2, restarts=3, progress_ms=status.time_ms - 90_000
    )
    console = Console(file=io.StringIO())
    print_status(console, status)
    assert "RECOVERY" not in console.file.getvalue()
    print_status(console, replace(status, jobs=(fared,)))
    print_explanation(console, Explanation(job=fared), status.time_ms)
    lines = [" ".join(line.split()) for line in console.file.getvalue().splitlines()]
    assert any(line.endswith("r1 hot 2 3 1m30s ago") for line in lines)
    assert "recovery hot, placed 2 times, 3 restarts for repairs or moves, last progress 1m30s ago" in lines


def test_many_racks_go_side_by_side_and_none_is_lost(offline):
    lines = offline(
        "status", "--journal", "-", input=event_file(rack(f"r{n}", 18) for n in range(101))
    ).stdout
    assert {f"r{n}" for n in range(101)} <= set(lines.split())
    assert len(lines.splitlines()) < 50
    assert max(map(len, lines.splitlines())) <= 120


def test_a_long_queue_is_cut_unless_all_is_asked_for(offline):
    events = event_file(JobSubmitted(job=f"job-{n}") for n in range(260))
    assert "and 210 more" in offline("status", "--journal", "-", input=events).stdout
    assert "job-259" in offline("status", "--journal", "-", "--all", input=events).stdout


@pytest.mark.parametrize("command", [["status"], ["explain", "[red]:fire:\u202e"]])
def test_names_stay_text(offline, command):
    events = [rack("[bold]"), JobSubmitted(job="[red]:fire:\u202e")]
    output = offline(*command, "--journal", "-", input=event_file(events)).stdout
    assert "[red]:fire:\\u202e" in output
    assert "[bold]" in output


def test_a_file_answers_as_the_live_cluster_does(keelrack, client, tmp_path):
    for event in FRAGMENTED:
        client.send(event)
        if getattr(event, "movable", False):
            client.wait(event.job, "running")
    live = keelrack.json("explain", "whole")
    (journal := tmp_path / "journal.jsonl").write_bytes(event_file(keelrack.journal()))
    recorded = keelrack.json("explain", "whole", "--journal", journal)
    assert (recorded["job"], recorded["nearest"]) == (live["job"], live["nearest"])
    assert keelrack.json("status", "--journal", journal)["racks"] == keelrack.json("status")["racks"]
    assert [plan["for_job"] for plan in keelrack.json("defrag", "--dry-run")] == ["whole"]
    assert (
        "no job is called 'whole'"
        in keelrack("explain", "whole", "--journal", journal, "--until", 3, code=1).stderr
    )


def test_explain_names_the_obstacles_and_the_remedy(offline):
    text = offline("explain", "whole", "--journal", "-", input=event_file(FRAGMENTED)).stdout
    assert all(part in text for part in ("whole is waiting", "a (2 nodes)", "c (2 nodes)", "Remedy: move"))


def test_a_defrag_plan_has_its_moves_its_gain_and_its_cost(offline):
    args = "defrag", "--dry-run", "--journal", "-"
    words = [line.split()[0] for line in offline(*args, input=event_file(FRAGMENTED)).stdout.splitlines()]
    assert words == ["For", "move", "frees", "costs"]
    assert json.loads(offline(*args, "--json", input=event_file([rack("r1")])).stdout) == []


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["defrag"], "--dry-run"),
        (["status", "--until", 3], "--journal"),
        (["status", "--journal", "no"], "no:"),
    ],
)
def test_bad_usage(offline, args, message):
    assert message in offline(*args, code=2).stderr
