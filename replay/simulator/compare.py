"""Runs one scenario under Keelrack's policy or a model of another rule."""

from collections.abc import Callable
from random import Random

from msgspec import Struct, structs

from keelrack.events.schema import JobSubmitted, PolicyChanged, Record, SettingsChange
from keelrack.replay.journal.decide import Decider
from keelrack.replay.simulator.baselines import RULES, SCATTER_PENALTY, Model
from keelrack.replay.simulator.engine import Simulation
from keelrack.replay.simulator.ledger import Ledger
from keelrack.replay.workloads.scenario import (
    DAY_MS,
    HOUR_MS,
    SECOND_MS,
    START_MS,
    Arrival,
    Costs,
    Scenario,
    UniformFleet,
    Work,
    assemble,
)

KEELRACK = "keelrack"


def run(
    scenario: Scenario,
    rule: str = KEELRACK,
    *,
    settings: SettingsChange | None = None,
    scatter_penalty: float = SCATTER_PENALTY,
    watch: Callable[[Record, Ledger], None] | None = None,
) -> Ledger:
    """`rule` is "keelrack" or a key of RULES."""
    if settings is not None:
        change = (scenario.events[0][0], PolicyChanged(settings=settings))
        scenario = structs.replace(scenario, events=(change, *scenario.events))
    if rule == KEELRACK:
        return Simulation(scenario, Decider(), Ledger(Costs()), watch).play()
    model = Model(RULES[rule], scatter_penalty)
    return Simulation(scenario, model, Ledger(Costs(), model.slowdown), watch).play()


class LargeJob(Struct, frozen=True, kw_only=True):
    """How the 128-node job fared. `step_time` is relative to a rack-local layout."""

    racks: int
    step_time: float
    wait_s: float
    jobs_moved: int
    hours: float
    gpu_hours: float


def large_job(rule: str, scatter_penalty: float = SCATTER_PENALTY) -> LargeJob:
    """A day's work on 128 nodes comes to 16 racks on which one-node jobs have left random gaps."""
    fleet = UniformFleet(16)
    nodes = fleet.racks * fleet.rack_size
    staying = set(Random(0).sample(range(nodes), nodes * 2 // 5))
    arrivals = [
        Arrival(
            START_MS,
            JobSubmitted(job=f"small-{number}", movable=True),
            Work(2 * DAY_MS if number in staying else HOUR_MS),
        )
        for number in range(nodes)
    ]
    arrivals.append(Arrival(START_MS + 2 * HOUR_MS, JobSubmitted(job="large", nodes=128), Work(DAY_MS)))
    ledger = run(assemble(fleet, arrivals, []), rule, scatter_penalty=scatter_penalty)
    job = ledger.jobs[-1]
    placed_ms, ended_ms = job.first_placed_ms or ledger.now_ms, job.ended_ms or ledger.now_ms
    return LargeJob(
        racks=job.most_racks,
        step_time=job.slowdown,
        wait_s=(placed_ms - job.submitted_ms) / SECOND_MS,
        jobs_moved=ledger.counts["defrag"],
        hours=round((ended_ms - job.submitted_ms) / HOUR_MS, 2),
        gpu_hours=round((ended_ms - placed_ms) * job.gpus / HOUR_MS, 2),
    )
