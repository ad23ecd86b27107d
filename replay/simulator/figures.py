"""Turns a run's ledger into the figures that are printed."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from math import ceil
from statistics import fmean, median
from typing import Annotated, NamedTuple

from msgspec import Struct, structs

from keelrack.events.words import duration
from keelrack.replay.simulator.hardware import usual_racks
from keelrack.replay.simulator.ledger import Ledger, Progress
from keelrack.replay.workloads.scenario import DAY_MS, HOUR_MS, MINUTE_MS, SECOND_MS


def number(value: float) -> str:
    return f"{value:,.0f}" if value == int(value) or abs(value) >= 100 else f"{value:,.1f}"


class Shown(NamedTuple):
    """A figure's row in a table. A `rare` one is left out where it is 0 in every column."""

    label: str
    words: Callable[[float], str] = number
    rare: bool = False
    ends_section: bool = False


class Figures(Struct, frozen=True, kw_only=True):
    """One run, from the first submission to the end. docs/history/planning.md defines each figure.

    A figure is None where there was nothing to measure, such as the wait of a kind of job that never came.
    """

    jobs: Annotated[float, Shown("Jobs")]
    succeeded: Annotated[float, Shown("  succeeded")]
    ended_otherwise: Annotated[float, Shown("  ended otherwise", rare=True)]
    unfinished: Annotated[float, Shown("  unfinished", rare=True)]
    days: Annotated[float, Shown("Days", "{:,.2f}".format, ends_section=True)]
    utilisation: Annotated[float | None, Shown("Utilisation", "{:.1%}".format)]
    goodput: Annotated[float | None, Shown("Goodput while jobs arrive", "{:.1%}".format)]
    gpu_hours_healthy: float
    gpu_hours_held: Annotated[float, Shown("GPU-hours held by jobs")]
    gpu_hours_useful: Annotated[float, Shown("  useful")]
    gpu_hours_lost: Annotated[float, Shown("GPU-hours lost to disruptions")]
    gpu_hours_stalled: Annotated[float, Shown("  standing still")]
    gpu_hours_redone: Annotated[float, Shown("  unsaved work")]
    cost_held: Annotated[float | None, Shown("Cost of GPU-hours held")] = None
    cost_lost: Annotated[float | None, Shown("Cost of GPU-hours lost", ends_section=True)] = None
    wait_mean_s: Annotated[float | None, Shown("Wait, mean", duration)]
    wait_median_s: Annotated[float | None, Shown("  median", duration)]
    wait_p95_s: Annotated[float | None, Shown("  p95", duration)]
    wait_max_s: Annotated[float | None, Shown("  longest", duration)]
    user_wait_mean_s: Annotated[float | None, Shown("Mean over users", duration)]
    rack_scale_wait_mean_s: Annotated[float | None, Shown("Rack-scale jobs, mean", duration)]
    rack_scale_wait_p95_s: Annotated[float | None, Shown("  p95", duration)]
    smaller_wait_mean_s: Annotated[float | None, Shown("Smaller jobs, mean", duration)]
    preemptible_wait_mean_s: Annotated[float | None, Shown("Preemptible jobs, mean", duration)]
    requeued_mean_s: Annotated[float | None, Shown("Back in the queue, mean", duration, ends_section=True)]
    faults: Annotated[float, Shown("Node faults")]
    interruptions: Annotated[float, Shown("Jobs interrupted")]
    minutes_per_fault: Annotated[float | None, Shown("Time lost per fault", lambda m: duration(m * 60))]
    swaps: Annotated[float, Shown("Swaps")]
    relocations: Annotated[float, Shown("Relocations")]
    requeues: Annotated[float, Shown("Requeues")]
    moves: Annotated[float, Shown("Defrag moves")]
    preemptions: Annotated[float, Shown("Preemptions")]
    alarms: Annotated[float, Shown("Policy alarms", rare=True)]
    records: float

    def priced(self, per_gpu_hour: float | None) -> "Figures":
        if per_gpu_hour is None:
            return self
        held, lost = self.gpu_hours_held * per_gpu_hour, self.gpu_hours_lost * per_gpu_hour
        return structs.replace(self, cost_held=round(held, 2), cost_lost=round(lost, 2))


def measure(ledger: Ledger, like: Ledger | None = None) -> Figures:
    """To compare runs over the same hours, give the one whose first and last submissions are to count."""
    end_ms, arrivals = ledger.now_ms, (like or ledger).jobs
    start_ms, last_ms = (arrivals[at].submitted_ms if arrivals else end_ms for at in (0, -1))
    # Once jobs stop arriving the cluster empties under any rule, which says nothing about the rule.
    busy = start_ms, last_ms if last_ms > start_ms else end_ms
    supply, demand = ledger.hardware.healthy_gpus, ledger.hardware.held_gpus
    healthy, held, useful = (area.between(start_ms, end_ms) for area in (supply, demand, ledger.useful))

    def waits(jobs: Sequence[Progress]) -> list[float]:
        """A job that never started has waited until it ended or the run did: starving it must not pay."""
        return sorted(job.wait_ms / SECOND_MS for job in jobs)

    usual = usual_racks(ledger.state)
    half_rack = len(usual[0].nodes) / 2 if usual else 0
    regular = [job for job in ledger.jobs if not job.spec.preemptible]
    everyone = waits(ledger.jobs)
    rack_scale = waits([job for job in regular if job.spec.nodes > half_rack])
    by_user: defaultdict[str | None, list[Progress]] = defaultdict(list)
    for job in ledger.jobs:
        by_user[job.spec.user].append(job)
    succeeded = sum(job.outcome == "succeeded" for job in ledger.jobs)
    counts, rows = ledger.counts, ledger.disruptions.values()
    stalled = sum(row.stalled_gpu_s(end_ms) for row in rows) / 3600
    redone = sum(row.redone_gpu_s() for row in rows) / 3600
    return Figures(
        jobs=len(ledger.jobs),
        succeeded=succeeded,
        ended_otherwise=len(ledger.jobs) - len(ledger.live) - succeeded,
        unfinished=len(ledger.live),
        days=round((end_ms - start_ms) / DAY_MS, 4),
        utilisation=_ratio(held, healthy),
        goodput=_ratio(ledger.useful.between(*busy), supply.between(*busy)),
        gpu_hours_healthy=round(healthy / HOUR_MS, 2),
        gpu_hours_held=round(held / HOUR_MS, 2),
        gpu_hours_useful=round(useful / HOUR_MS, 2),
        gpu_hours_lost=round(stalled + redone, 2),
        gpu_hours_stalled=round(stalled, 2),
        gpu_hours_redone=round(redone, 2),
        requeued_mean_s=_ratio(sum(job.requeued_ms for job in ledger.jobs) / SECOND_MS, len(ledger.jobs)),
        wait_mean_s=_mean(everyone),
        wait_median_s=round(median(everyone), 4) if everyone else None,
        wait_p95_s=_percentile(everyone, 0.95),
        wait_max_s=_percentile(everyone, 1),
        user_wait_mean_s=_mean([fmean(waits(jobs)) for jobs in by_user.values()] if len(by_user) > 1 else []),
        rack_scale_wait_mean_s=_mean(rack_scale),
        rack_scale_wait_p95_s=_percentile(rack_scale, 0.95),
        smaller_wait_mean_s=_mean(waits([job for job in regular if job.spec.nodes <= half_rack])),
        preemptible_wait_mean_s=_mean(waits([job for job in ledger.jobs if job.spec.preemptible])),
        faults=ledger.hardware.outages,
        interruptions=counts["interruptions"],
        minutes_per_fault=_ratio(ledger.fault_gpu_ms / MINUTE_MS, ledger.hit_gpus),
        swaps=counts["swap"],
        relocations=counts["relocate"],
        requeues=counts["no_capacity"] + counts["command_failed"] + counts["retry"],
        moves=counts["defrag"],
        preemptions=counts["preempted"],
        alarms=counts["alarm"],
        records=counts["records"],
    )


def average(runs: Sequence[Figures]) -> Figures:
    """Each figure's mean over the runs that have it."""
    if len(runs) == 1:
        return runs[0]
    means = {
        name: _mean([value for run in runs if (value := getattr(run, name)) is not None])
        for name in Figures.__struct_fields__
    }
    return structs.replace(runs[0], **means)


def _ratio(part: float, whole: float) -> float | None:
    return round(part / whole, 4) if whole else None


def _mean(values: Sequence[float]) -> float | None:
    return round(fmean(values), 4) if values else None


def _percentile(ordered: Sequence[float], share: float) -> float | None:
    return ordered[ceil(share * len(ordered)) - 1] if ordered else None
