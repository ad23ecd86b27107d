"""Shows the figures of several runs side by side."""

from collections.abc import Mapping
from typing import get_args

from rich import box
from rich.console import Group
from rich.table import Table
from rich.text import Text

from keelrack.events.words import duration
from keelrack.replay.simulator.compare import LargeJob
from keelrack.replay.simulator.figures import Figures, number
from keelrack.replay.whatif.weighing import WhatIf
from keelrack.replay.workloads.scenario import MINUTE_MS, SECOND_MS, Costs


def _table(columns: Mapping[str, object]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    table.add_column(overflow="fold")
    for title in columns:
        table.add_column(Text(title), justify="right", overflow="fold")
    return table


def figures_table(columns: Mapping[str, Figures]) -> Table:
    """Rows with nothing to show in any column are left out."""
    table = _table(columns)
    for name, hint in Figures.__annotations__.items():
        for row in get_args(hint)[1:]:
            values = [getattr(figures, name) for figures in columns.values()]
            if any(values) if row.rare else any(value is not None for value in values):
                table.add_row(row.label, *("-" if value is None else row.words(value) for value in values))
            if row.ends_section:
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
    table.add_row("GPU-hours", *(number(job.gpu_hours) for job in jobs))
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
