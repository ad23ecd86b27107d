"""`replay --transcript`: an incident as a small case that tests/core/test_transcripts.py runs."""

import pytest

from keelrack.events.schema import Command, Stop, type_of
from keelrack.replay.journal.files import read_journal
from keelrack.replay.journal.rebuild import Until
from keelrack.replay.transcripts import cutting
from keelrack.replay.transcripts.cutting import cut_transcript
from tests.core.test_transcripts import answered
from tests.support.incident import SECRETS
from tests.support.journals import save
from tests.support.reducer import Bench
from tests.support.storm import Storm


def inputs(case):
    return [line.split()[1] for line in case.splitlines() if line.startswith(">")]


def test_a_relocation_needs_two_racks_one_job_and_three_failures(replay, incident, journal):
    case = replay(journal, "--transcript", "--job", "train").stdout
    assert inputs(case) == ["cluster", "rack", "rack", "placed", *["node.failed"] * 3]
    assert case.startswith(f"== record {incident.failures[2]}: relocate j0\n") and "    relocate j0" in case
    assert answered(case) == case


def test_the_uncut_scene_keeps_every_job_and_none_of_the_names(replay, incident, journal):
    stretch = "--since", incident.failures[0], "--until", incident.failures[2]
    case = replay(journal, "--transcript", "--all", *stretch).stdout
    assert {"job.submitted", "confirm", "wait"} <= set(inputs(case)) and inputs(case).count("rack") == 3
    assert not [word for word in (*SECRETS, "train", "xid79", "fell off", "r1-n") if word in case]
    assert answered(case) == case


def test_a_command_that_todays_policy_does_not_give_is_not_passed_off_as_a_case(replay, incident, journal):
    text = journal.read_text()
    journal.write_text(text.replace('"type":"relocate"', '"type":"defrag"'))
    said = replay(journal, "--transcript", "--until", incident.failures[2], code=1).stderr
    assert "does not give the command" in said and "--compare" in said


def test_a_start_that_recent_use_brought_forward_is_cut_though_a_scene_has_no_recent_use(tmp_path):
    bench = Bench(2)
    bench.run("long", 2, user="ann")
    bench.advance(86_400)
    bench.send("job.completed", job="long")
    bench.run("short", 2, user="cy")
    for job, user in (("older", "ann"), ("newer", "bo")):
        bench.run(job, 2, user=user)
    bench.send("job.completed", job="short")
    assert bench.racks("newer") == ["r0"]
    case = cut_transcript(
        read_journal(save(tmp_path / "j", bench.records)),
        "newer",
        since=Until(seq=len(bench.records)),
        until=None,
    )
    assert answered(case) == case and "    place j" in case


def test_each_kind_of_command_in_a_storm_is_cut_to_a_case_that_runs(tmp_path):
    records = Storm(0).rage(130).bench.records
    path = save(tmp_path / "j", records)
    latest = {
        (type_of(each), isinstance(each, Stop) and each.reason): (record.seq, each.job)
        for record in records
        for each in record.decisions
        if isinstance(each, Command)
    }
    assert len(latest) >= 3
    for seq, job in latest.values():
        case = cut_transcript(read_journal(path), job, since=None, until=Until(seq=seq))
        assert answered(case) == case and len(inputs(case)) <= 25


@pytest.mark.parametrize("reason", ["no_capacity", "time_limit"])
def test_a_cut_keeps_the_cause_and_invents_no_failed_commands(tmp_path, reason):
    bench = Bench(2)
    bench.run("first", 2)
    bench.run("victim", 2, time_limit_s=7_200 if reason == "time_limit" else None)
    bench.send("job.completed", job="first")
    bench.settle()
    if reason == "no_capacity":
        bench.send("node.failed", node="r0n0")
    bench.advance(7_300)
    stop = next(each for each in bench.records if any(isinstance(one, Stop) for one in each.decisions))
    journal = read_journal(save(tmp_path / "j", bench.records))
    case = cut_transcript(journal, "victim", since=Until(seq=1), until=Until(seq=stop.seq))
    assert f"({reason})" in case and "command_failed" not in case and answered(case) == case
    assert ("node.failed" in inputs(case)) == (reason == "no_capacity")


def test_cutting_stops_at_its_budget_with_a_case_that_still_runs(incident, journal, monkeypatch):
    monkeypatch.setattr(cutting, "_MOST_PLAYED", 30)
    sizes = []
    case = cut_transcript(read_journal(journal), "train", since=None, until=None, progress=sizes.append)
    assert sum(sizes[1:]) <= 30 and "    relocate j0" in case and answered(case) == case
