"""What-if: a journal's arrivals, run times and faults, run again."""

import pytest
from msgspec import structs

from keelrack.cli.common.output import console
from keelrack.core import snapshot
from keelrack.events.errors import BadInput
from keelrack.events.schema import SettingsChange
from keelrack.replay.journal.files import read_journal
from keelrack.replay.journal.rebuild import Until, rebuild
from keelrack.replay.simulator.compare import run
from keelrack.replay.tables import what_if_table
from keelrack.replay.whatif.alteration import Change
from keelrack.replay.whatif.past import read_past
from keelrack.replay.whatif.weighing import weigh
from keelrack.replay.workloads.scenario import UniformFleet
from keelrack.replay.workloads.workload import Workload
from tests.support.journals import decided, event, rack, save, write_lines

QUEUE = [
    rack("r1"),
    event(0, "job.submitted", job="a", nodes=16),
    event(0, "job.submitted", job="b", nodes=16),
    event(3600, "job.completed", job="a"),
    event(7200, "job.completed", job="b"),
]


def what_if(journal, **change):
    return weigh(read_past(journal), Change(**change))


@pytest.fixture
def ask(tmp_path):
    return lambda events, **change: what_if(read_journal(write_lines(tmp_path / "e.jsonl", events)), **change)


def same(one, other):
    return structs.replace(one, records=0) == structs.replace(other, records=0)


def test_with_nothing_changed_a_simulated_journal_comes_out_the_same(tmp_path):
    records = []
    run(Workload(UniformFleet(4), days=3).scenario(seed=3), watch=lambda record, _: records.append(record))
    result = what_if(read_journal(save(tmp_path / "j", records)))
    assert result.recorded.preemptions > 0
    assert result.recorded == result.unchanged
    assert same(result.recorded, result.changed)


def test_another_rack_ends_the_wait_and_jobs_keep_their_run_times(ask):
    result = ask(QUEUE, add_racks=1)
    assert (result.unchanged.wait_max_s, result.changed.wait_max_s) == (3600, 0)
    assert result.changed.gpu_hours_useful == result.recorded.gpu_hours_useful == 128
    assert result.costs.confirm_ms == 0


def test_no_spares_overrides_the_journals_settings_and_the_jobs_own(ask):
    events = [
        rack("r1"),
        event(0, "policy.changed", settings={"spares": 2}),
        event(0, "job.submitted", job="big", nodes=16, spares=2),
        event(10, "job.submitted", job="small", nodes=2),
        event(100, "node.failed", node="r1-n3"),
        event(7200, "job.completed", job="big"),
        event(9000, "job.completed", job="small"),
    ]
    result = ask(events, settings=SettingsChange(spares=0))
    assert (result.unchanged.swaps, result.unchanged.requeues) == (1, 0)
    assert (result.changed.swaps, result.changed.requeues, result.changed.succeeded) == (0, 1, 2)
    assert result.changed.smaller_wait_mean_s == 0 < result.unchanged.smaller_wait_mean_s

    with (out := console()).capture() as capture:
        out.print(what_if_table(result))
    assert "What if: spares=0" in capture.get()
    assert ["Swaps", "1", "0"] in [line.split() for line in capture.get().splitlines()]


def test_a_reused_name_is_another_job_even_if_the_first_now_ends_later(ask):
    events = [
        rack("r1"),
        event(0, "job.submitted", job="a", nodes=16),
        event(100, "node.failed", node="r1-n3"),
        event(200, "job.completed", job="a", outcome="failed"),
        event(300, "job.submitted", job="a"),
        event(900, "job.cancelled", job="a"),
    ]
    changed = ask(events, settings=SettingsChange(failure_grace_s=500)).changed
    assert (changed.jobs, changed.ended_otherwise, changed.unfinished) == (2, 2, 0)


def test_reported_checkpoints_bound_the_work_that_a_restart_loses(ask):
    events = [
        rack("r1"),
        rack("r2"),
        event(0, "job.submitted", job="a", nodes=18),
        event(900, "job.checkpointed", job="a"),
        event(1000, "node.failed", node="r1-n3"),
        event(5000, "job.completed", job="a"),
    ]
    result = ask(events)
    assert result.unchanged.minutes_per_fault == pytest.approx((100 + 300) / 60, abs=0.001)
    assert same(result.recorded, result.unchanged)


def test_a_job_that_lost_less_than_is_assumed_still_meets_its_fault(ask):
    events = [
        rack("r1"),
        rack("r2"),
        event(0, "job.submitted", job="a", nodes=18),
        event(1000, "node.failed", node="r1-n3"),
        event(1500, "job.completed", job="a"),
    ]
    result = ask(events)
    assert (result.unchanged.relocations, result.unchanged.gpu_hours_held) == (1, 30)


def test_the_run_ends_where_a_journal_with_jobs_under_way_does(ask):
    result = ask([*QUEUE[:4], event(5400, "clock.ticked")], add_racks=1)
    assert (result.changed.unfinished, result.changed.days) == (1, 0.0625)
    assert (result.unchanged.gpu_hours_useful, result.changed.gpu_hours_useful) == (96, 160)


def test_a_journal_that_starts_from_a_snapshot(tmp_path):
    records = decided(tmp_path, QUEUE)
    state = rebuild(read_journal(save(tmp_path / "whole", records)), Until(seq=4)).state
    tail = save(tmp_path / "tail", records[4:], after_seq=4, snapshot=snapshot.dump(state))
    result = what_if(read_journal(tail), add_racks=1)
    assert same(result.recorded, result.unchanged)
    assert (result.unchanged.wait_max_s, result.changed.wait_max_s, result.changed.succeeded) == (3600, 0, 2)


@pytest.mark.parametrize(
    ("events", "racks", "message"),
    [(QUEUE[:1], 0, "no job was submitted"), (QUEUE, -1, "one must stay"), (QUEUE[1:2], 1, "no rack")],
)
def test_questions_that_cannot_be_answered(ask, events, racks, message):
    with pytest.raises(BadInput, match=message):
        ask(events, add_racks=racks)


def test_nodes_that_another_rack_took_over_are_counted_once(ask):
    moved = event(0, "rack.registered", rack="r2", nodes=[f"r1-n{n}" for n in range(6, 18)])
    job = [event(0, "job.submitted", job="a"), event(3600, "job.completed", job="a")]
    result = ask([rack("r0"), rack("r1"), moved, rack("r3", 12), *job], add_racks=1)
    # The commonest rack has 12 nodes, and r1 is left with 6.
    assert (result.recorded.gpu_hours_healthy, result.changed.gpu_hours_healthy) == (4 * 48, 4 * 60)


def test_jobs_that_are_there_at_the_start_keep_their_users(tmp_path):
    jobs = [event(0, "job.submitted", job=job, nodes=16, user=user) for job, user in ("aa", "bb", "cb")]
    ends = [event(3600 * hour, "job.completed", job=job) for hour, job in enumerate("abc", 1)]
    path = write_lines(tmp_path / "e.jsonl", [rack("r1"), *jobs, event(0, "clock.ticked"), *ends])
    figures = weigh(read_past(read_journal(path), Until(seq=6)), Change()).recorded
    assert figures.user_wait_mean_s == (0 + (3600 + 7200) / 2) / 2
