"""SQL and the simulator count waste and delay alike, on seeded runs in which much goes wrong."""

from random import Random

import pytest
from msgspec.structs import replace
from pytest import approx

from keelrack.core import apply, initial_state, snapshot
from keelrack.events.schema import (
    JobCancelled,
    JobSubmitted,
    NodeCordoned,
    NodeUncordoned,
    SettingsChange,
)
from keelrack.replay.simulator.compare import run
from keelrack.replay.simulator.figures import measure
from keelrack.replay.simulator.ledger import Ledger
from keelrack.replay.workloads.scenario import (
    HOUR_MS,
    MINUTE_MS,
    START_MS,
    Arrival,
    Costs,
    Outage,
    UniformFleet,
    Work,
    assemble,
)
from tests.workers.history.paper import database_of, rows

FLEET = UniformFleet(4, rack_size=6)
DAY_MINUTES = 24 * 60
IN_SQL = """
    SELECT
        sum(lost_gpu_hours), sum(stalled_gpus * lost_work_s) / 3600,
        (SELECT sum(queued_s) FROM losses) / (SELECT count(*) FROM jobs)
    FROM disruption_costs
"""


def any_job(rng, number):
    size = rng.choice([{"gpus": 2}, {}, {"nodes": 2}, {"nodes": 4}, {"nodes": 8, "slice_size": 4}])
    job = JobSubmitted(
        job=f"j{number}",
        priority=rng.randrange(3),
        preemptible=rng.random() < 0.4,
        movable=True,
        recovery=rng.choice([None, "hot", "restart", "slice"]),
        retries=rng.randrange(2),
        checkpoint_interval_s=rng.choice([None, 600, 1800]),
        time_limit_s=rng.choice([None, 4 * 3600]),
        **size,
    )
    minutes = rng.randrange(20, 300)
    saves = range(17 * MINUTE_MS, minutes * MINUTE_MS, 47 * MINUTE_MS) if rng.random() < 0.3 else ()
    work = Work(minutes * MINUTE_MS, fails=rng.random() < 0.15, checkpoints_ms=tuple(saves))
    return Arrival(START_MS + number * 20 * MINUTE_MS, job, work)


def bad_day(seed):
    rng, outages, levers = Random(seed), [], []
    for _ in range(25):
        at_ms, first = rng.randrange(DAY_MINUTES * MINUTE_MS), rng.randrange(24)
        for node in FLEET.nodes()[first : first + rng.choice([1, 1, 1, 3])]:
            at_ms += rng.choice([0, 1000, 45_000])
            outages.append(Outage(node, at_ms, at_ms + rng.randrange(2 * HOUR_MS), rng.choice("fg")))
    for _ in range(6):
        at_ms, node = START_MS + rng.randrange(DAY_MINUTES) * MINUTE_MS, rng.choice(FLEET.nodes())
        levers += [(at_ms, NodeCordoned(node=node, drain=True)), (at_ms + HOUR_MS, NodeUncordoned(node=node))]
        levers.append((at_ms, JobCancelled(job=f"j{rng.randrange(60)}")))
    scenario = assemble(FLEET, [any_job(rng, number) for number in range(60)], outages)
    events = tuple(sorted([*scenario.events, *levers], key=lambda each: each[0]))
    # Every other run is cut off with jobs under way.
    return replace(scenario, events=events, drain=seed % 2 == 0, end_ms=START_MS + 20 * HOUR_MS * (seed % 2))


def followed(ledger, records):
    for record in records:
        ledger.observe(record, record.time_ms, apply(ledger.state, record))
    ledger.close(records[-1].time_ms)  # a history ends with its last record
    return ledger


@pytest.fixture(scope="module", params=[0, 1, 2, 5])
def day(request, tmp_path_factory):
    records, settings = [], SettingsChange(slice_size=4, spares=1, min_run_s=0)
    run(bad_day(request.param), settings=settings, watch=lambda record, _: records.append(record))
    return records, followed(Ledger(Costs()), records), database_of(records, tmp_path_factory.mktemp("day"))


def assert_same_waste(ledger, database):
    figures, ((lost, redone, requeued_s),) = measure(ledger), rows(database, IN_SQL)
    assert lost > redone > 0 < requeued_s
    assert (figures.gpu_hours_lost, figures.gpu_hours_redone) == approx((lost, redone), abs=0.006)
    assert figures.requeued_mean_s == approx(requeued_s, abs=0.001)


def test_waste_and_delay_are_the_same_in_sql(day):
    _, ledger, database = day
    assert_same_waste(ledger, database)
    figures = measure(ledger)
    assert rows(database, "SELECT avg(wait_s), max(wait_s), avg(requeued_s) FROM waits") == [
        approx((figures.wait_mean_s, figures.wait_max_s, figures.requeued_mean_s), abs=0.001)
    ]
    assert rows(database, "SELECT count(*) FROM outages") == [(figures.faults,)]


def test_they_are_the_same_in_an_excerpt(day, tmp_path):
    records, _, _ = day
    cut, state, ledger = len(records) // 3, initial_state(), Ledger(Costs())
    for record in records[:cut]:
        state = apply(state, record)
    ledger.adopt(state)
    followed(ledger, records[cut:])
    database = database_of(records[cut:], tmp_path, after_seq=cut, snapshot=snapshot.dump(state))
    assert_same_waste(ledger, database)
    assert rows(database, "SELECT count(*) FROM outages") == [(measure(ledger).faults,)]


def test_the_states_add_up_to_the_fleet(day):
    _, ledger, database = day
    healthy = "SELECT sum(gpu_ms), sum(gpu_ms) FILTER (state <> 'down') FROM gpu_hours"
    assert rows(database, healthy) == [
        (24 * 4 * (ledger.now_ms - START_MS), ledger.hardware.healthy_gpus.between(START_MS, ledger.now_ms))
    ]


def test_every_moment_in_the_queue_has_one_cause(day):
    by_job = (
        "SELECT job_id, round(sum(span_s(valid_from, valid_to)), 3) FROM {} GROUP BY job_id ORDER BY job_id"
    )
    with_causes = rows(day[2], by_job.format("wait_history"))
    assert with_causes == rows(day[2], by_job.format("job_history WHERE state = 'waiting'")) != []


def test_no_job_wastes_more_than_it_held(day):
    too_much = """
        SELECT job_id, lost, held
        FROM (SELECT job_id, sum(lost_gpu_hours) AS lost FROM disruption_costs GROUP BY job_id)
        JOIN (
            SELECT job_id, any_value(gpus) * sum(span_s(valid_from, valid_to)) / 3600 AS held
            FROM job_history JOIN jobs USING (job_id) WHERE job_history.state <> 'waiting' GROUP BY job_id
        ) USING (job_id)
        WHERE lost > held + 1e-6
    """
    assert rows(day[2], too_much) == []
