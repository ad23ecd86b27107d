"""Shows the figures of several runs side by side."""

from collections.abc import Callable, Mapping

from rich import box
from rich.console import Group
from rich.table import Table
from rich.text import Text

from keelrack.events.words import duration
from keelrack.replay.simulator.compare import LargeJob
from keelrack.replay.simulator.figures import Figures
from keelrack.replay.whatif.weighing import WhatIf
from keelrack.replay.workloads.scenario import MINUTE_MS, SECOND_MS, Costs


def _number(value: float) -> str:
    return f"{value:,.0f}" if value == int(value) or abs(value) >= 100 else f"{value:,.1f}"


_percent = "{:.1%}".format
_Row = tuple[str, str, Callable[[float], str]]
_SECTIONS: tuple[tuple[_Row, ...], ...] = (
    (
        ("Jobs", "jobs", _number),
        ("  succeeded", "succeeded", _number),
        ("  ended otherwise", "ended_otherwise", _number),
        ("  unfinished", "unfinished", _number),
        ("Days", "days", "{:,.2f}".format),
    ),
    (
        ("Utilisation", "utilisation", _percent),
        ("Goodput while jobs arrive", "goodput", _percent),
        ("GPU-hours held by jobs", "gpu_hours_held", _number),
        ("  useful", "gpu_hours_useful", _number),
        ("GPU-hours lost to disruptions", "gpu_hours_lost", _number),
        ("  standing still", "gpu_hours_stalled", _number),
        ("  unsaved work", "gpu_hours_redone", _number),
        ("Cost of GPU-hours held", "cost_held", _number),
        ("Cost of GPU-hours lost", "cost_lost", _number),
    ),
    (
        ("Wait, mean", "wait_mean_s", duration),
        ("  median", "wait_median_s", duration),
        ("  p95", "wait_p95_s", duration),
        ("  longest", "wait_max_s", duration),
        ("Mean over users", "user_wait_mean_s", duration),
        ("Rack-scale jobs, mean", "rack_scale_wait_mean_s", duration),
        ("  p95", "rack_scale_wait_p95_s", duration),
        ("Smaller jobs, mean", "smaller_wait_mean_s", duration),
        ("Preemptible jobs, mean", "preemptible_wait_mean_s", duration),
        ("Back in the queue, mean", "requeued_mean_s", duration),
    ),
    (
        ("Node faults", "faults", _number),
        ("Jobs interrupted", "interruptions", _number),
        ("Time lost per fault", "minutes_per_fault", lambda minutes: duration(minutes * 60)),
        ("Swaps", "swaps", _number),
        ("Relocations", "relocations", _number),
        ("Requeues", "requeues", _number),
        ("Defrag moves", "moves", _number),
        ("Preemptions", "preemptions", _number),
        ("Policy alarms", "alarms", _number),
    ),
)
_ONLY_IF_ANY = ("ended_otherwise", "unfinished", "alarms")


def _table(columns: Mapping[str, object]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    table.add_column(overflow="fold")
    for title in columns:
        table.add_column(Text(title), justify="right", overflow="fold")
    return table


def figures_table(columns: Mapping[str, Figures]) -> Table:
    """Rows with nothing to show in any column are left out."""
    table = _table(columns)
    for section in _SECTIONS:
        for label, name, show in section:
            values = [getattr(figures, name) for figures in columns.values()]
            if any(values) if name in _ONLY_IF_ANY else any(value is not None for value in values):
                table.add_row(label, *("-" if value is None else show(value) for value in values))
        table.add_section()
    return table


def large_job_table(columns: Mapping[str, LargeJob]) -> Table:
    table = _table(columns)
    jobs = columns.values()
    table.add_row("Racks", *(str(job.racks) for job in jobs))
    table.add_row("Step time", *(f"{job.step_time - 1:+.1%}" for job in jobs))
    table.add_row("Small jobs moved", *(str(job.jobs_moved) for job in jobs))
    table.add_row("Wait", *(duration(job.wait_s) for job in jobs))
    table.add_row("Done after", *(duration(job.hours * 3600) for job in jobs))
    table.add_row("GPU-hours", *(_number(job.gpu_hours) for job in jobs))
    return table


def describe_costs(costs: Costs) -> str:
    return (
        f"Assumed: a command is confirmed after {costs.confirm_ms / SECOND_MS:g} s; a swap costs "
        f"{costs.swap_ms / SECOND_MS:g} s more; a restart costs {costs.restart_ms / SECOND_MS:g} s and the "
        f"work since the last checkpoint (every {costs.checkpoint_ms / MINUTE_MS:g} min for synthetic jobs "
        "and traces)."
    )


def what_if_table(result: WhatIf) -> Group:
    """The past under today's policy gets a column only where it is not the recorded past."""
    changes = result.change.in_words()
    columns = {"recorded": result.recorded}
    if result.departs_at is not None or not changes:
        columns["unchanged"] = result.unchanged
    if changes:
        columns["what if"] = result.changed
    if result.departs_at is None:
        verdict = "With nothing changed, today's policy reproduces every recorded command."
    else:
        verdict = (
            f"With nothing changed, today's policy gives other commands from record {result.departs_at} on; "
            f"--compare shows them.{' So compare the last two columns.' if changes else ''}"
        )
    if changes or result.departs_at is not None:
        verdict += f" A job whose commands change is simulated from there. {describe_costs(result.costs)}"
    return Group(
        Text(f"What if: {', '.join(changes) or 'nothing is changed'}\n"),
        figures_table(columns),
        Text(f"\n{verdict}"),
    )
