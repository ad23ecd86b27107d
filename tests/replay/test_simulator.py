"""The simulator's workers and figures, against answers worked out on paper, and the models' rules."""

from collections import Counter
from datetime import UTC, datetime, timedelta

import pytest
from msgspec.structs import replace

from keelrack.events.schema import (
    BaseCommand,
    CommandSucceeded,
    JobCheckpointed,
    JobEnded,
    JobSubmitted,
    JobUpdated,
    MaintenancePlanned,
    NodeCordoned,
    NodeFailed,
    RackRegistered,
    SettingsChange,
)
from keelrack.replay.journal.decide import Decider
from keelrack.replay.simulator.baselines import RULES
from keelrack.replay.simulator.compare import large_job, run
from keelrack.replay.simulator.fair_share import FairShare
from keelrack.replay.simulator.figures import average, measure
from keelrack.replay.simulator.hardware import is_up
from keelrack.replay.simulator.ledger import Ledger
from keelrack.replay.workloads.scenario import (
    DAY_MS,
    HOUR_MS,
    START_MS,
    Arrival,
    Costs,
    Outage,
    UniformFleet,
    Work,
    assemble,
)
from keelrack.replay.workloads.synthetic import synthetic_jobs, synthetic_outages
from keelrack.replay.workloads.workload import Workload

EVERY_RULE = ["keelrack", *RULES]


def job(name, nodes, run_s, at_s=0, **fields):
    spec = JobSubmitted(job=name, nodes=nodes, checkpoint_interval_s=1800, **fields)
    return Arrival(START_MS + at_s * 1000, spec, Work(run_s * 1000))


def down(node, at_s, until_s=None):
    return Outage(node, at_s * 1000, until_s and until_s * 1000)


def simulate(rule, racks, jobs, outages=(), **options):
    return run(assemble(UniformFleet(racks), jobs, list(outages)), rule, **options)


def seconds(ledger, field):
    return {each.spec.job: (getattr(each, field) - START_MS) / 1000 for each in ledger.jobs}


@pytest.mark.parametrize("rule", EVERY_RULE)
def test_two_jobs_take_turns_on_one_rack(rule):
    figures = measure(simulate(rule, 1, [job("a", 16, 3570), job("b", 16, 3570)]))
    assert (figures.succeeded, figures.wait_mean_s, figures.wait_max_s) == (2, 1800, 3600)
    assert (figures.gpu_hours_healthy, figures.gpu_hours_held, figures.utilisation) == (144, 128, 0.8889)
    assert figures.gpu_hours_useful == pytest.approx(128 - 2 * 64 * 30 / 3600, abs=0.01)
    assert figures.gpu_hours_lost == 0  # a first start is no disruption
    assert figures.priced(2.5).cost_held == 320


@pytest.mark.parametrize(
    ("rule", "lost_s", "swaps", "requeues"),
    [
        ("keelrack", 30 + 300 + 200, 1, 0),  # a job that states no recovery restarts, as on a real cluster
        ("kueue", 30 + 300 + 200, 1, 0),
        ("slurm", 30 + 30 + 300 + 200, 0, 1),  # the stop, the place, the restart, the work since 1,800 s
        ("naive", 30 + 30 + 300 + 200, 0, 1),
    ],
)
def test_what_a_fault_costs(rule, lost_s, swaps, requeues):
    ledger = simulate(rule, 1, [job("a", 16, 7200)], [down("r01-n05", 2030)])
    figures = measure(ledger)
    assert seconds(ledger, "ended_ms") == {"a": 30 + 7200 + lost_s}
    assert figures.minutes_per_fault == pytest.approx(lost_s / 60, abs=0.001)
    assert (figures.faults, figures.interruptions, figures.swaps, figures.requeues) == (1, 1, swaps, requeues)
    assert figures.gpu_hours_useful == 128


@pytest.mark.parametrize("rule", ["keelrack", "kueue"])
@pytest.mark.parametrize(
    ("recovery", "nodes", "lost_s"),
    [
        ("hot", 32, 30 + 60),
        ("restart", 32, 30 + 300 + 200),
        ("slice", 32, (30 + 300) / 2),  # the other slice runs on
        ("slice", 16, 30 + 300 + 200),  # no peer has its state
        ("hot", 1, 30 + 300 + 200),
    ],
)
def test_what_a_swap_costs_under_each_recovery(rule, recovery, nodes, lost_s):
    racks = -(-nodes // 16)
    ledger = simulate(rule, racks, [job("a", nodes, 7200, recovery=recovery)], [down("r01-n01", 2030)])
    assert seconds(ledger, "ended_ms") == {"a": 30 + 7200 + lost_s}
    assert measure(ledger).minutes_per_fault == pytest.approx(lost_s / 60, abs=0.001)
    assert measure(ledger).gpu_hours_useful == nodes * 8


def recorded(*timed):
    """The ledger of a journal in which a job of two nodes starts at second 0, and then this happens."""
    ledger, decider = Ledger(Costs()), Decider()
    opening = [
        *UniformFleet(1).registrations(),
        JobSubmitted(job="a", nodes=2, checkpoint_interval_s=1800),
        CommandSucceeded(job="a", generation=1),
    ]
    for at_s, event in [*((0, event) for event in opening), *timed]:
        ledger.observe(decider.decide(event, START_MS + at_s * 1000), decider.now_ms, decider.state)
    ledger.close(ledger.now_ms)
    return ledger.jobs[0]


@pytest.mark.parametrize(("restarted", "undone_s"), [(None, 200), (False, 0), (True, 200)])
def test_a_worker_says_whether_a_swap_restarted_the_job(restarted, undone_s):
    confirmed = CommandSucceeded(job="a", generation=2, restarted=restarted)
    assert recorded((2000, NodeFailed(node="r01-n01")), (2010, confirmed)).undone_ms == undone_s * 1000


def test_a_job_that_saves_as_it_is_moved_loses_no_work():
    drain, saved = NodeCordoned(rack="r01", drain=True), JobCheckpointed(job="a")
    other = RackRegistered(rack="r02", nodes=("m1", "m2", "m3", "m4"))
    assert recorded((1, other), (2000, drain)).undone_ms == 200_000
    progress = recorded((1, other), (2000, drain), (2005, saved))
    assert (progress.undone_ms, progress.done_ms) == (0, 2_000_000)


def test_a_retry_is_a_requeue_and_not_an_end():
    crashing = Arrival(START_MS, JobSubmitted(job="a", retries=2), Work(600_000, fails=True))
    ledger = simulate("keelrack", 1, [crashing])
    assert (measure(ledger).requeues, ledger.jobs[0].outcome) == (2, "failed")
    assert ledger.jobs[0].undone_ms == 2 * 600_000


def test_a_job_that_fails_for_good_has_lost_the_work_since_its_last_checkpoint():
    spec = JobSubmitted(job="a", checkpoint_interval_s=3600)
    figures = measure(simulate("keelrack", 1, [Arrival(START_MS, spec, Work(7_170_000, fails=True))]))
    assert figures.gpu_hours_useful == 4
    # The minute of grace passes the next multiple of the interval, at which a crashed job saves nothing.
    assert figures.gpu_hours_lost == pytest.approx(4 * (3570 + 60 + 30) / 3600, abs=0.01)


def test_a_hot_job_that_is_moved_in_part_loses_no_work():
    scenario = assemble(UniformFleet(3), [job("a", 32, 7200, recovery="hot")], [])
    drain = (START_MS + 2_030_000, NodeCordoned(rack="r01", drain=True))
    ledger = run(replace(scenario, events=(*scenario.events, drain)))
    assert (measure(ledger).relocations, measure(ledger).gpu_hours_redone) == (1, 0)
    assert seconds(ledger, "ended_ms") == {"a": 30 + 7200 + 30 + 60}


def test_waits_leave_out_holds_and_dependencies_and_their_median_lies_in_the_middle():
    jobs = [job("a", 16, 3570), job("b", 16, 570, after=("a",)), job("c", 1, 60, held=True), job("d", 16, 60)]
    scenario = assemble(UniformFleet(1), jobs, [])
    release = (START_MS + 9_000_000, JobUpdated(job="c", held=False))
    figures = measure(
        run(replace(scenario, events=(*scenario.events, release)), settings=SettingsChange(order="fifo"))
    )
    assert (figures.wait_max_s, figures.wait_mean_s) == (4200, 1050)  # only d waited for the cluster
    assert measure(simulate("kueue", 1, [job("a", 16, 3570), job("b", 16, 60)])).wait_median_s == 1800


def test_waits_leave_out_the_time_behind_a_groups_max_running():
    array = [job(f"t{n}", 2, 570, at_s=1, group="array", max_running=2) for n in range(5)]
    ledger = simulate("keelrack", 1, [job("big", 18, 971), *array])
    assert seconds(ledger, "first_placed_ms")["t4"] == 1001 + 2 * 600
    assert [each.wait_ms for each in ledger.jobs] == [0, *[1_000_000] * 5]  # for the big job alone


def test_a_reboot_during_maintenance_is_no_fault():
    scenario = assemble(
        UniformFleet(1), [job("a", 1, 7200)], [down("r01-n18", 100, 200), down("r01-n18", 4000, 4100)]
    )
    starts = datetime.fromtimestamp(START_MS / 1000, UTC)
    plan = MaintenancePlanned(name="m", node="r01-n18", starts=starts, ends=starts + timedelta(hours=1))
    events = (scenario.events[0], (START_MS, plan), *scenario.events[1:])
    assert measure(run(replace(scenario, events=events))).faults == 1


@pytest.mark.parametrize(("rule", "first"), [("slurm", "older"), ("slurm-fair", "newer")])
def test_under_fair_share_a_user_who_has_had_little_goes_first(rule, first):
    jobs = [
        job("a", 16, 3570, user="ann"),
        job("older", 16, 60, 1, user="ann"),
        job("newer", 16, 60, 2, user="bo"),
    ]
    assert seconds(simulate(rule, 1, jobs), "first_placed_ms")[first] == 3600


def test_fair_share_halves_a_users_use_in_a_week():
    shares = FairShare()
    for user, at_ms in ("ann", 0), ("bo", 7 * DAY_MS):
        shares.change(user, 4, at_ms)
        shares.change(user, -4, at_ms + HOUR_MS)
    now_ms = 8 * DAY_MS
    expected = [10_000 * 0.5 ** (2 / 3), 10_000 * 0.5 ** (4 / 3), 10_000]
    assert [shares.priority(user, now_ms, now_ms) for user in ("ann", "bo", "cy")] == pytest.approx(expected)
    assert shares.priority("cy", 0, now_ms) == 11_000


def test_a_rack_that_loses_power_interrupts_its_job_once():
    outages = [down(f"r01-n{node:02}", 2000 + node, 3000) for node in range(1, 19)]
    figures = measure(simulate("keelrack", 1, [job("a", 16, 7200)], outages))
    assert (figures.faults, figures.interruptions) == (18, 1)


def test_a_workload_can_state_every_jobs_recovery():
    events = Workload(UniformFleet(2), days=1, recovery="restart").scenario(1).events
    assert {event.recovery for _, event in events if isinstance(event, JobSubmitted)} == {"restart"}


def test_keelrack_relocates_where_the_kueue_model_requeues():
    jobs, outages = [job("a", 18, 7200)], [down("r01-n05", 2030)]
    ours, theirs = (measure(simulate(rule, 2, jobs, outages)) for rule in ("keelrack", "kueue"))
    assert (ours.relocations, ours.requeues, theirs.relocations, theirs.requeues) == (1, 0, 0, 1)


@pytest.mark.parametrize("rule", EVERY_RULE)
def test_small_jobs_share_nodes(rule):
    figures = measure(simulate(rule, 1, [job(f"j{n}", 1, 600, gpus=2) for n in range(36)]))
    assert (figures.succeeded, figures.wait_max_s) == (36, 0)


@pytest.mark.parametrize("rule", EVERY_RULE)
def test_a_time_limit_ends_a_job(rule):
    ledger = simulate(rule, 1, [job("a", 1, 7200, time_limit_s=600)])
    assert (ledger.jobs[0].outcome, seconds(ledger, "ended_ms")) == ("time_limit", {"a": 630})


@pytest.mark.parametrize("rule", EVERY_RULE)
def test_a_job_too_large_for_the_fleet_does_not_hold_up_the_run(rule):
    ledger = simulate(rule, 1, [job("huge", 64, 60), job("a", 1, 60)], [down("r01-n18", 10**6)])
    assert (list(ledger.live), ledger.now_ms) == (["huge"], START_MS + 90_000)


def test_a_paused_scheduler_ends_the_run():
    figures = measure(simulate("keelrack", 1, [job("a", 1, 60)], settings=SettingsChange(paused=True)))
    assert (figures.jobs, figures.unfinished) == (1, 1)


def test_only_the_slurm_model_reserves_and_backfills():
    jobs = [
        job("first", 10, 3570, time_limit_s=4000),
        job("big", 18, 570, at_s=1, time_limit_s=1000),
        job("long", 4, 8970, at_s=2, time_limit_s=10_000),
        job("short", 4, 570, at_s=3, time_limit_s=1000),
    ]
    assert seconds(simulate("slurm", 1, jobs), "first_placed_ms") == {
        "first": 0,
        "big": 3600,
        "long": 4200,
        "short": 3,
    }
    assert seconds(simulate("kueue", 1, jobs), "first_placed_ms")["big"] == 9002


@pytest.mark.parametrize(("rule", "preemptions"), [("kueue", 2), ("slurm", 2), ("naive", 0)])
def test_the_models_preempt_no_more_than_they_must(rule, preemptions):
    fillers = [job(f"f{n}", 1, 7200, preemptible=True) for n in range(22)]
    ledger = simulate(rule, 2, [*fillers, job("big", 16, 600, at_s=100, priority=1)])
    assert measure(ledger).preemptions == preemptions


def test_the_models_choose_the_tightest_rack_and_naive_scatters():
    jobs = [job("a", 10, 600), job("b", 12, 1000), job("c", 6, 600)]
    layouts = {}

    def watch(record, _):
        layouts.update({each.job: each.slices for each in record.decisions if isinstance(each, BaseCommand)})

    simulate("kueue", 2, jobs, watch=watch)
    assert [layouts[name][0].rack for name in "abc"] == ["r01", "r02", "r02"]
    assert seconds(simulate("naive", 2, jobs, watch=watch), "ended_ms")["b"] == 30 + 1144
    assert [len(part.nodes) for part in layouts["b"]] == [8, 4]


@pytest.mark.parametrize("time_limits", [True, False])
@pytest.mark.parametrize("rule", EVERY_RULE)
def test_every_rule_does_the_same_work_and_books_no_node_twice(rule, time_limits):
    scenario = Workload(UniformFleet(4), days=3, time_limits=time_limits).scenario(seed=3)
    owners, newest = {}, {}

    def watch(record, ledger):
        leave = [each.job for each in record.decisions if isinstance(each, JobEnded)]
        if (
            isinstance(event := record.event, CommandSucceeded)
            and event.generation == newest[event.job].generation
        ):
            for node in newest[event.job].leaving:
                owners.pop(node, None)
        for node in [node for node, name in owners.items() if name in leave]:
            del owners[node]
        for command in (each for each in record.decisions if isinstance(each, BaseCommand)):
            newest[command.job] = command
            for node in (node for part in command.slices for node in part.nodes):
                assert node in owners or is_up(ledger.state, node)
                assert owners.setdefault(node, command.job) == command.job

    figures = measure(run(scenario, rule, watch=watch))
    jobs = [event for _, event in scenario.events if isinstance(event, JobSubmitted)]
    work_hours = sum(each.nodes * 4 * scenario.work[each.job].run_ms for each in jobs) / HOUR_MS
    assert (figures.succeeded, figures.alarms) == (len(jobs), 0)
    assert figures.gpu_hours_useful == pytest.approx(work_hours, abs=0.1)
    assert {each.time_limit_s is not None for each in jobs} == {time_limits}


def test_the_large_job_lands_on_eight_racks_and_naive_pays_the_stated_penalty():
    ours, naive = large_job("keelrack"), large_job("naive", scatter_penalty=0.5)
    assert (ours.racks, ours.step_time) == (8, 1)
    assert naive.racks > 8
    assert naive.hours == pytest.approx(36, abs=0.1)


def test_synthetic_jobs_offer_the_load_asked_for():
    fleet = UniformFleet(32)
    arrivals = synthetic_jobs(fleet, days=100, seed=1, load=0.8)
    shares = Counter()
    for each in arrivals:
        shares[each.job.priority] += each.job.nodes * each.work.run_ms / (576 * 100 * DAY_MS * 0.8)
    assert shares == pytest.approx({2: 0.45, 1: 0.30, 0: 0.25}, rel=0.15)
    assert max(each.job.nodes for each in arrivals) == 128
    assert (
        synthetic_jobs(fleet, 1, seed=1)
        == synthetic_jobs(fleet, 1, seed=1)
        != synthetic_jobs(fleet, 1, seed=2)
    )


def test_synthetic_faults_keep_about_two_percent_down_from_the_first_day():
    outages = synthetic_outages(UniformFleet(500), days=1, seed=1)
    assert 0.015 < sum(each.start_ms <= 0 for each in outages) / 9000 < 0.03


def test_an_average_leaves_out_runs_that_lack_the_figure():
    small, large = (measure(simulate("kueue", 1, [job("a", n, 570), job("b", n, 570)])) for n in (1, 16))
    mean = average([small, large])
    assert (mean.wait_mean_s, mean.rack_scale_wait_mean_s, mean.minutes_per_fault) == (150, 300, None)
