"""Running the past again: unchanged it repeats itself, and each kind of change has its effect."""

import json
import random
from functools import cache
from pathlib import Path

import pytest
from msgspec import structs

from keelrack.core import snapshot
from keelrack.events.schema import CommandSucceeded, SettingsChange, type_of
from keelrack.replay.journal.decide import Decider
from keelrack.replay.journal.files import read_journal
from keelrack.replay.journal.rebuild import Until
from keelrack.replay.journal.verify import verify
from keelrack.replay.whatif.alteration import Change
from keelrack.replay.whatif.comparison import compare
from keelrack.replay.whatif.past import read_past
from keelrack.replay.whatif.weighing import weigh
from tests.support.command_line import CommandLine
from tests.support.journals import event, rack, save, write_lines
from tests.support.storm import Storm

RELEASED = Path(__file__).parents[1] / "stored" / "format-1" / "journal.jsonl"


@cache
def stormy(seed):
    """A journal like a live one: events and ticks come a little late, and some swaps restart their job."""
    chance, decider, records = random.Random(seed), Decider(), []
    for record in Storm(seed).rage(400).bench.records:
        given = record.event
        if isinstance(given, CommandSucceeded):
            given = structs.replace(given, restarted=chance.choice([None, True, False]))
        records.append(decider.decide(given, max(record.time_ms, decider.now_ms + chance.randrange(3))))
    return records


def run(path, since=None, **change):
    records = []
    past = read_past(read_journal(path, lambda _: None), since)
    return weigh(past, Change(**change), lambda _, record: records.append(record)), records


@pytest.fixture
def ask(tmp_path):
    return lambda events, **change: run(write_lines(tmp_path / "e.jsonl", events), **change)


@pytest.mark.parametrize("since", [1, 150])
@pytest.mark.parametrize("seed", range(2))
def test_with_no_change_the_past_repeats_itself_record_for_record(tmp_path, seed, since):
    past = stormy(seed)
    result, again = run(save(tmp_path / "j", past), Until(seq=since))
    assert again[: len(past) - since + 1] == past[since - 1 :]
    assert {type_of(each.event) for each in again[len(past) - since + 1 :]} <= {
        "clock.ticked",
        "command.succeeded",
    }
    assert result.recorded.gpu_hours_lost == result.unchanged.gpu_hours_lost > 0


@pytest.mark.parametrize("since", [1, 150])
@pytest.mark.parametrize("seed", range(2))
def test_a_changed_past_is_a_sound_journal(tmp_path, seed, since):
    path = save(tmp_path / "j", stormy(seed))
    past = read_past(read_journal(path), Until(seq=since))
    failed = [each.event.node for each in past.records if type_of(each.event) == "node.failed"][-1]
    change = {"settings": SettingsChange(spares=1), "quotas": {"a": 200}, "add_racks": 1}
    result, again = run(
        path, Until(seq=since), drop_faults=(failed,), drop_jobs=(past.ledger.jobs[0].spec.job,), **change
    )
    start = {"after_seq": since - 1, "snapshot": snapshot.dump(past.start)} if since > 1 else {}
    checked = verify(read_journal(save(tmp_path / "again", again, **start)))
    assert (checked.difference, checked.passed) == (None, len(again))
    assert result.changed.days == result.unchanged.days == result.recorded.days
    assert result.changed.alarms == 0 and result.changed != result.unchanged


def two_jobs(**fields):
    return [
        event(0, "job.submitted", job="a", nodes=4, **fields),
        event(0, "job.submitted", job="b", nodes=4, **fields),
        event(3600, "job.completed", job="a"),
        event(7200, "job.completed", job="b"),
    ]


@pytest.mark.parametrize("quota", [32, None])
def test_a_larger_quota_ends_the_wait_whatever_the_journal_set(ask, quota):
    configured = event(0, "team.configured", team="llm", quota_gpus=16)
    result, _ = ask([rack("r1"), configured, *two_jobs(team="llm")], quotas={"llm": quota})
    assert (result.unchanged.wait_max_s, result.changed.wait_max_s) == (3600, 0)


def test_both_sides_are_measured_over_the_same_hours(ask):
    events = [rack("r1", 4), event(0, "policy.changed", settings={"spares": 0}), *two_jobs()]
    result, _ = ask(events, add_racks=1)
    assert result.changed.days == result.unchanged.days == round(2 / 24, 4)
    assert (result.unchanged.goodput, result.changed.goodput) == (1, 0.5)


@pytest.mark.parametrize("name", ["a", "3"])
def test_without_a_job_the_next_starts_at_once_and_so_does_one_that_ran_after_it(ask, name):
    events = [rack("r1", 4), event(0, "policy.changed", settings={"spares": 0}), *two_jobs()]
    events += [event(10, "job.submitted", job="c", after=["a"]), event(7300, "job.completed", job="c")]
    result, again = ask(events, drop_jobs=(name,))
    assert (result.changed.jobs, result.changed.succeeded, result.changed.wait_max_s) == (2, 2, 3590)
    assert "a" not in {getattr(each.event, "job", None) for each in again}


@pytest.mark.parametrize("name", ["r1-n0", "r1", "5"])
def test_without_its_fault_a_job_is_not_moved_and_does_not_report_the_failure(ask, name):
    events = [
        rack("r1"),
        rack("r2"),
        event(0, "job.submitted", job="a", nodes=18),
        event(3600, "node.failed", node="r1-n0"),
        event(3700, "node.failed", node="r1-n0"),
        event(3600 + 300 + 7200, "job.completed", job="a"),
    ]
    if name == "r1":
        events.insert(3, event(3599, "job.completed", job="a", outcome="failed"))
    result, again = ask(events, drop_faults=(name,))
    assert (result.unchanged.relocations, result.unchanged.gpu_hours_redone) == (
        1,
        pytest.approx(72, abs=0.1),
    )
    assert (result.changed.faults, result.changed.gpu_hours_lost, result.changed.succeeded) == (0, 0, 1)
    (end,) = (each for each in again if type_of(each.event) == "job.completed")
    assert end.time_ms - again[0].time_ms == 7_200_000


def test_a_fault_that_was_open_at_the_start_can_be_dropped(ask):
    events = [rack("r1", 4), event(0, "node.failed", node="r1-n0"), event(1, "clock.ticked")]
    events += [event(5, "job.submitted", job="a", nodes=4), event(100, "clock.ticked")]
    result, _ = ask(events, since=Until(seq=4), drop_faults=("r1-n0",))
    assert (result.unchanged.wait_max_s, result.changed.wait_max_s) == (95, 0)


@pytest.mark.parametrize(("restarted", "redone"), [(True, 16 + 16), (False, 0)])
def test_a_swap_that_the_change_brings_about_restarts_the_job_if_the_recorded_one_did(ask, restarted, redone):
    events = [
        rack("r1", 6),
        event(0, "job.submitted", job="a", nodes=4),
        event(0, "command.succeeded", job="a", generation=1),
        event(3600, "node.failed", node="r1-n0"),
        event(3600, "command.succeeded", job="a", generation=2, restarted=restarted),
        event(3601, "node.cordoned", node="r1-n5"),
        event(7200, "node.failed", node="r1-n1"),
        event(7200, "node.recovered", node="r1-n0"),
        event(7200, "command.succeeded", job="a", generation=3, restarted=restarted),
        event(20_000, "clock.ticked"),
    ]
    assert ask(events)[0].unchanged.gpu_hours_redone == redone
    result, _ = ask(events, drop_faults=("r1-n0",))
    assert (result.changed.swaps, result.changed.gpu_hours_redone) == (1, redone)


def test_planned_maintenance_is_part_of_the_past(ask):
    window = {"name": "m", "rack": "r1", "starts": event(10, "")["time"], "ends": event(1000, "")["time"]}
    events = [rack("r1"), event(0, "maintenance.planned", **window), event(20, "job.submitted", job="a")]
    result, _ = ask([*events, event(2000, "job.completed", job="a")], settings=SettingsChange(spares=1))
    assert result.changed.wait_max_s == result.recorded.wait_max_s


def test_a_journal_of_the_first_release_is_compared_with_todays_policy(tmp_path):
    lines = RELEASED.read_text().splitlines()
    first = next(json.loads(line) for line in lines if '"type":"place"' in line)
    result = compare(read_past(read_journal(RELEASED), until=Until(seq=first["seq"])), Change())
    assert (result.recorded_policies, result.jobs, result.differences) == ((1,), 1, ())

    # As if that release had chosen the other end of the rack.
    first["decisions"][0]["slices"][0]["nodes"] = ["r0-n3", "r0-n4", "r0-n5"]
    path = tmp_path / "other.jsonl"
    path.write_text("\n".join([*lines[: first["seq"]], json.dumps(first)]) + "\n")
    said = CommandLine()("replay", path, "--compare").stdout
    assert "differ for 1 of 1 job, for 1 of them only in the choice of nodes" in said
    assert "r0-n[3-5]" in said and "r0-n[0-2]" in said
    assert run(path)[0].departs_at == first["seq"]


def test_the_journal_of_a_what_if_opens_in_sql_with_the_same_waste(tmp_path):
    keelrack, out = CommandLine(), tmp_path / "out.jsonl.gz"
    said = keelrack("replay", RELEASED, "--set", "spares=0", "--journal", out, "--redact", "--json").stdout
    lost = keelrack(
        "sql", "--journal", out, "--json", "SELECT sum(lost_gpu_hours) AS h FROM disruption_costs"
    )
    assert json.loads(lost.stdout)[0]["h"] == pytest.approx(
        json.loads(said)["changed"]["gpu_hours_lost"], abs=0.01
    )
    assert "Verified" in keelrack("replay", out, "--verify").stdout
