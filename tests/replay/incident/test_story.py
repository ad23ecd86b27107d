"""Stories hold what concerns their subject, each decision under its cause, and nothing else."""

from typing import get_args

import pytest

from keelrack.core import initial_state
from keelrack.events.schema import (
    Accepted,
    Alarm,
    ClockTicked,
    Decision,
    Defrag,
    Duplicate,
    Hold,
    JobAccepted,
    JobEnded,
    JobMoved,
    JobRequeued,
    JobStarted,
    JobSwapped,
    MaintenanceBegan,
    MaintenanceEnded,
    Move,
    Place,
    Quarantine,
    RackRenamed,
    Recheck,
    Record,
    Reject,
    Release,
    Relocate,
    Slice,
    Stop,
    Swap,
    Unplaceable,
)
from keelrack.replay.stories.sentences import decision_sentence
from keelrack.replay.stories.story import Subject, tell
from tests.support.incident import SECRETS, Script, clock, command_in


def outline(entries):
    """Each entry's event and decisions, without routine confirmations and holds."""
    pairs = [
        (
            entry["type"],
            [line["type"] for line in entry["decisions"] if line["type"] not in ("hold", "release")],
        )
        for entry in entries
    ]
    return [
        (kind, *decisions)
        for (kind, decisions), entry in zip(pairs, entries, strict=True)
        if kind != "command.succeeded" and (decisions or not entry["decisions"] or entry["incident"])
    ]


def told(script, subject):
    steps = zip(script.states, script.records, strict=False)
    return [entry for before, record in steps if (entry := tell(before, record, subject))]


def test_a_jobs_story(replay, incident, journal):
    entries = replay(journal, "--job", "train", "--json").data
    assert outline(entries) == [
        ("job.submitted", "place"),
        ("node.failed", "swap"),
        ("node.failed", "swap"),
        ("node.failed", "relocate"),
        ("job.completed", "job_ended"),
    ]
    first, _, third = (entry for entry in entries if entry["incident"])
    node = incident.nodes[0]
    assert first["text"] == f"Node {node} failed (fault xid79) under job train: GPU fell off the bus."
    assert first["decisions"][0]["text"].startswith(f"Job train takes {incident.spare} in place of {node}")
    assert "A worker confirmed the relocation of job train (command " in entries[-2]["text"]
    assert f" to {incident.new_rack}-n[" in third["decisions"][0]["text"]


def test_a_nodes_story_leaves_out_what_befell_its_neighbours(replay, incident, journal):
    failed = outline(replay(journal, "--node", incident.nodes[0], "--json").data)
    assert failed == [
        ("rack.registered",),
        ("job.submitted", "place"),
        ("node.failed", "swap"),
        ("node.recovered",),
    ]
    spare = outline(replay(journal, "--node", incident.spare, "--json").data)
    assert spare == [("rack.registered",), ("node.failed", "swap"), ("node.failed", "relocate")]


def test_a_racks_story(replay, incident, journal):
    assert outline(replay(journal, "--rack", incident.new_rack, "--json").data) == [
        ("rack.registered",),
        ("job.submitted", "place"),
        ("job.cancelled", "stop"),
        ("node.failed", "relocate"),
        ("job.completed",),
    ]


def test_since_and_until_narrow_a_story(replay, incident, journal):
    entries = replay(
        journal, "--job", "train", "--since", incident.failures[1], "--until", clock(300), "--json"
    ).data
    assert [entry["seq"] for entry in entries] == [incident.failures[1]]
    assert "Nothing to tell" in replay(journal, "--job", "other", "--since", clock(650)).stdout


def test_the_log_tells_every_record_and_no_secret(replay, incident, journal):
    assert len(replay(journal, "--log", "--json").data) == len(incident.script.records)
    text = replay(journal, "--log").stdout
    assert not any(secret in text for secret in SECRETS)
    assert f"2026-03-01T12:03:20Z {incident.failures[0]:>7} ! Node" in text


def test_an_unknown_name_is_refused_with_a_hint(replay, journal):
    assert "has no job 'nobody'" in replay(journal, "--job", "nobody", code=1).stderr
    assert "it is a rack: use --rack" in replay(journal, "--job", "r1", code=1).stderr


def test_a_preempted_job_hears_who_took_its_room_and_the_other_whom_it_displaced():
    script = Script()
    script.racks("r", size=2)
    script.at(0, "policy.changed", settings={"min_run_s": 0})
    script.at(1, "job.submitted", job="low", nodes=2, preemptible=True)
    arrival = script.at(1000, "job.submitted", job="high", nodes=2, priority=5)
    for job in ("low", "high"):
        (entry,) = (each for each in told(script, Subject("job", job)) if each.seq == arrival.seq)
        assert entry.text == "Job high was submitted: 2 nodes, priority 5."
        assert any(line.text.startswith("Job low is preempted and requeued") for line in entry.decisions)


def test_a_job_hears_of_a_failure_that_nothing_could_be_done_about_and_of_a_node_taken_away():
    script = Script()
    script.racks("r", size=2)
    script.at(1, "job.submitted", job="a", nodes=2)
    script.at(5, "rack.registered", rack="r", nodes=["r-n01", "r-n02"], labels={"hall": "1"})
    failure = script.at(10, "node.failed", node="r-n01")
    removal = script.at(20, "rack.registered", rack="r", nodes=["r-n01"])
    assert [each.seq for each in told(script, Subject("job", "a"))][-3:] == [3, failure.seq, removal.seq]
    assert told(script, Subject("node", "r-n02"))[-1].seq == removal.seq


def test_a_placement_says_how_long_the_job_waited():
    script = Script()
    script.at(0, "job.submitted", job="a")
    script.at(90, "rack.registered", rack="r", nodes=["n"])
    assert (
        told(script, Subject("job", "a"))[1]
        .decisions[0]
        .text.startswith("Job a is placed on n after waiting 1m30s")
    )


def test_rejects_and_duplicates_stand_under_their_event():
    script = Script()
    script.at(0, "job.cancelled", job="ghost")
    for _ in range(2):
        script.at(1, "job.submitted", job="ghost", id="1")
    rejected, _, repeated = told(script, Subject("job", "ghost"))
    assert rejected.decisions[0].text.startswith("That was rejected and changed nothing: ")
    assert [line.type for line in repeated.decisions] == ["duplicate"]


def test_a_terminal_is_not_handed_escape_codes(replay, tmp_path):
    script = Script()
    script.racks("r", size=1)
    script.at(1, "node.failed", node="r-n01", reason="\x1b]0;owned\x07 [red]\nforged line" + "x" * 10_000)
    text = replay(script.write(tmp_path / "j.jsonl"), "--node", "r-n01").stdout
    assert "\\x1b]0;owned\\x07 [red] forged line" in text
    assert len(text.splitlines()) == 2 and len(text) < 600


@pytest.mark.parametrize(
    ("event", "sentence"),
    [
        (
            {"type": "node.cordoned", "rack": "r", "drain": True, "reason": "firmware"},
            "Rack r was cordoned and set to drain: firmware.",
        ),
        ({"type": "node.uncordoned", "node": "n"}, "Node n was uncordoned."),
        ({"type": "node.recovered", "node": "n", "fault": "*"}, "Node n recovered (all faults)."),
        (
            {"type": "job.updated", "job": "a", "priority": 0, "time_limit_s": 5400},
            "Job a was given priority 0 and a time limit of 1h30m.",
        ),
        ({"type": "job.checkpointed", "job": "a"}, "Job a saved a checkpoint."),
        ({"type": "job.completed", "job": "a", "outcome": "failed"}, "Job a exited with an error."),
        (
            {"type": "command.failed", "job": "a", "generation": 3, "node": "n", "reason": "no disk"},
            "A worker gave up on command 3 for job a, blaming node n: no disk.",
        ),
        (
            {"type": "policy.changed", "settings": {"spares": 0, "paused": True}},
            "The policy was changed: spares=0, paused=true.",
        ),
        (
            {"type": "team.configured", "team": "t", "quota_gpus": 0},
            "Team t was given a quota of 0 GPUs and no cap.",
        ),
    ],
)
def test_events_in_words(event, sentence):
    assert tell(initial_state(), Script().at(0, **event)).text == sentence


def test_input_that_did_not_decode_in_words():
    record = Record(
        1, clock(0), None, (Reject(reason="not JSON"),), subject="keelrack.c.events.x", excerpt="{"
    )
    assert tell(initial_state(), record).text == "A message on keelrack.c.events.x could not be read."
    assert tell(initial_state(), record, Subject("job", "a")) is None


def test_the_start_of_maintenance_is_in_the_stories_of_its_rack_and_its_nodes():
    script = Script()
    script.racks("r", "s", size=1)
    record = Record(3, clock(0), ClockTicked(), (MaintenanceBegan(name="m", rack="r"),))
    subjects = [Subject("rack", "r"), Subject("node", "r-n01"), Subject("rack", "s"), Subject("job", "a")]
    assert [tell(script.states[-1], record, each) is not None for each in subjects] == [
        True,
        True,
        False,
        False,
    ]


def test_every_kind_of_decision_has_words_unless_it_is_a_note_to_self():
    script = Script()
    script.racks("r", size=1)
    command_in(script.at(0, "job.submitted", job="a"), Place)
    there = (Slice("s", ("s1", "s2")),)
    layout = {"job": "a", "generation": 7, "reason": "a cause", "slices": there}
    expected = [
        (Place(**layout), "Job a is placed on s[1-2] (command 7): a cause."),
        (Swap(**layout, failed="n", replacement="n"), "Job a restarts its rank on n (command 7): a cause."),
        (Relocate(**layout), "Job a moves from r-n01 to s[1-2] (command 7): a cause."),
        (Defrag(**layout), "Job a moves from r-n01 to s[1-2] (command 7): a cause."),
        (
            Stop(job="a", generation=7, reason="command_failed", slices=(), detail="no image", backoff_s=30),
            "Job a is requeued after a command failed, to sit out 30s (command 7): no image.",
        ),
        (Reject(reason="why"), "That was rejected and changed nothing: why."),
        (Duplicate(), "That was a duplicate and changed nothing."),
        (Unplaceable(job="a", reason="why"), "Job a cannot be placed as things stand: why."),
        (JobStarted(job="a"), "Job a is running."),
        (JobEnded(job="a", outcome="time_limit"), "Job a has ended: time limit."),
        (
            Quarantine(node="n", until_ms=0),
            "Node n fails too often and is kept out until 1970-01-01T00:00:00Z.",
        ),
        (
            Hold(job="a", kind="claim", slices=there, moves=(Move("b", 0, there[0]),)),
            "Room on s[1-2] is being made for job a, by moving b.",
        ),
        (Release(job="a"), "The nodes held for job a are released."),
        (Alarm(reason="why"), "The policy broke and decided nothing: why."),
        (MaintenanceBegan(name="m", rack="r"), "Rack r is closed: maintenance m has begun."),
        (MaintenanceEnded(name="m", node="n"), "Node n is out of maintenance m, which has ended."),
        (
            Stop(job="a", generation=7, reason="no_capacity", slices=(), cause="maintenance", requeued=True),
            "Job a is requeued for maintenance (command 7).",
        ),
        (Recheck(at_ms=0), None),
        (Accepted(), None),
        (RackRenamed(rack="s", was="r"), "That is rack r under a new name, so its jobs carry on."),
        (JobAccepted(job="a"), None),
        (JobSwapped(job="a", failed="m", replacement="n", reason=""), None),
        (JobMoved(job="a", racks=("s",), reason=""), None),
        (JobRequeued(job="a", reason="preempted"), None),
    ]
    assert {type(decision) for decision, _ in expected} == set(get_args(Decision))
    for decision, sentence in expected:
        assert decision_sentence(decision, script.states[-1], script.records[0].time_ms + 60_000) == sentence
