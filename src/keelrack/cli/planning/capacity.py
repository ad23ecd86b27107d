"""`keelrack capacity`: usable nodes by slice size and unavailability."""

from pathlib import Path

import click
import msgspec
from rich import box
from rich.table import Table

from keelrack.cli.common.degrees import degree_options
from keelrack.cli.common.output import console, json_option, print_json
from keelrack.cli.common.values import Number, share
from keelrack.cli.planning.options import RACK_SIZE, RACKS, check_fleet, progress_bar
from keelrack.events.errors import BadInput
from keelrack.events.schema import limits
from keelrack.events.words import count
from keelrack.replay.capacity import model
from keelrack.replay.capacity.chart import chart as draw
from keelrack.replay.capacity.measured import Measured, measure_fleet
from keelrack.replay.capacity.parallelism import Degrees
from keelrack.replay.capacity.trial import Simulated, summarise, trial
from keelrack.replay.journal.files import read_journal
from keelrack.replay.workloads.scenario import UniformFleet
from keelrack.workers.intake.racks import NVL72_GPUS_PER_NODE

_MOST_ROWS = 24


@click.command()
@click.option("--racks", type=RACKS, help="How many racks.  [default: 128]")
@click.option("--rack-size", type=RACK_SIZE, help="Nodes in a rack.  [default: 18]")
@click.option("--unavailable", type=share, help="Share of nodes that are down: 0.02 or 2%.  [default: 2%]")
@click.option("--slice-size", type=RACK_SIZE, help="Nodes in a slice.  [default: the best]")
@click.option(
    "--min-slice-size",
    type=RACK_SIZE,
    help="The smallest slice that your jobs could use.  [default: the largest power of two in half a rack]",
)
@degree_options
@click.option(
    "--gpus-per-node",
    type=click.IntRange(1, limits.NODE_GPUS),
    default=NVL72_GPUS_PER_NODE,
    show_default=True,
    help="For --tp, --ep and --pp.",
)
@click.option(
    "--node-mtbi-days",
    type=Number(0, min_open=True),
    help=f"Mean time between one node's interruptions.  [default: {model.NODE_MTBI_DAYS:g}]",
)
@click.option("--journal", metavar="FILE", help="Measure from a journal whatever is not given above.")
@click.option("--simulate", is_flag=True, help="Check the figure against the reducer, and measure lending.")
@click.option(
    "--trials", type=click.IntRange(1, 100_000), default=20, show_default=True, help="For --simulate."
)
@click.option("--seed", type=int, default=1, show_default=True, help="For --simulate.")
@click.option("--chart", type=click.Path(dir_okay=False, path_type=Path), help="Write an SVG chart here.")
@json_option
def capacity(
    racks: int | None,
    rack_size: int | None,
    unavailable: float | None,
    slice_size: int | None,
    min_slice_size: int | None,
    degrees: Degrees | None,
    gpus_per_node: int,
    node_mtbi_days: float | None,
    journal: str | None,
    simulate: bool,
    trials: int,
    seed: int,
    chart: Path | None,
    as_json: bool,
) -> None:
    """Work out usable nodes by slice size and unavailability.

    A slice needs all its nodes healthy in one rack, so a rack's other healthy nodes are left over.
    """
    if chart and chart.suffix.lower() != ".svg":
        raise BadInput(f"--chart writes SVG, so the file's name must end in .svg: {chart}")
    measured = measure_fleet(read_journal(journal)) if journal else None
    racks = racks or (measured.racks if measured else 128)
    rack_size = rack_size or (measured.rack_size if measured else 18)
    if unavailable is None:
        unavailable = measured.unavailable if measured else model.UNAVAILABLE
    least = degrees.slice_size(gpus_per_node, rack_size) if degrees else 1
    for option, size in (("--slice-size", slice_size), ("--min-slice-size", min_slice_size)):
        if size and size > rack_size:
            raise BadInput(f"{option} {size} does not fit in a rack of {rack_size} nodes; see --rack-size")
        if size and size % least:
            raise BadInput(f"{option} {size} would cut a group in two; give a multiple of {least}")
    if degrees:
        slice_size, min_slice_size = slice_size or least, min_slice_size or least
    plan = model.capacity(
        racks,
        rack_size,
        unavailable,
        slice_size=slice_size,
        min_slice_size=min_slice_size,
        multiple_of=least,
        node_mtbi_days=node_mtbi_days or (measured.node_mtbi_days if measured else model.NODE_MTBI_DAYS),
    )
    simulated = _simulate(plan, range(seed, seed + trials)) if simulate else None
    if chart:
        chart.write_text(draw(plan), encoding="utf-8")
    replica = degrees.replica_nodes(gpus_per_node) if degrees else None
    if as_json:
        more = {"measured": measured, "simulated": simulated}
        print_json(msgspec.structs.asdict(plan) | more | ({"replica_nodes": replica} if replica else {}))
        return
    if replica:
        click.echo(
            f"Tensor and expert groups stay on one rack in slices of {count(least, 'node')}, or a multiple. "
            f"A job takes a multiple of {count(replica, 'node')}."
        )
    _show(plan, measured, simulated, least)


def _simulate(plan: model.Capacity, seeds: range) -> Simulated:
    check_fleet(plan.racks, plan.rack_size)
    fleet = UniformFleet(plan.racks, plan.rack_size)
    with progress_bar() as bar:
        shown = bar.track(seeds, description="Trials")
        return summarise(trial(fleet, plan.slice_size, plan.unavailable, seed) for seed in shown)


def _show(plan: model.Capacity, measured: Measured | None, simulated: Simulated | None, least: int) -> None:
    if measured:
        rough = " So few faults give only a rough rate." if measured.faults < 30 else ""
        click.echo(
            f"Measured: {measured.faults:,} faults in {measured.node_days:,.0f} node-days, with "
            f"{measured.unavailable:.2%} of nodes down on average.{rough}"
        )
    click.echo(
        f"{plan.usable_nodes:,.0f} of {plan.nodes:,} nodes are usable in {plan.slice_size}-node slices, "
        f"with {plan.unavailable * 100:.3g}% unavailable.\n"
        f"Lending the rest to preemptible jobs can raise that to {plan.healthy_nodes:,.0f}.\n"
    )
    _show_sizes(plan)
    until = plan.best_slice_size_until
    ranked = "power of two" if least.bit_count() == 1 else f"of {least}, {2 * least}, {4 * least} and so on"
    click.echo(
        f"\nBest slice size: {plan.best_slice_size}"
        + (f", until {until:.1%} of nodes are unavailable" if until else "")
        + f". It is the largest {ranked}, from {plan.min_slice_size} up,\n"
        f"within {model.TOLERANCE:.0%} of the most usable nodes. "
        f"If jobs can take any size, it is {plan.best_of_any_size}."
    )
    if plan.node_mtbi_days and plan.rack_mtbi_days and plan.cluster_mtbi_hours:
        click.echo(
            f"Time between interruptions: {plan.node_mtbi_days:,.0f} days a node, "
            f"{plan.rack_mtbi_days:,.1f} days a rack, {plan.cluster_mtbi_hours:,.1f} hours for the cluster."
        )
    if simulated:
        error = "" if simulated.standard_error is None else f" (standard error {simulated.standard_error:g})"
        click.echo(
            f"\nThe reducer, over {simulated.trials} draws of failed nodes:\n"
            f"  in slices     {simulated.usable_nodes:,.1f}{error}; "
            f"{simulated.short} draws fell short of what was possible\n"
            f"  with lending  {simulated.with_lending:,.1f} of {simulated.healthy_nodes:,.1f} healthy"
        )


def _show_sizes(plan: model.Capacity) -> None:
    out = console()
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for title in ("Slice", "Usable", "Share"):
        table.add_column(title, justify="right")
    table.add_column(no_wrap=True)
    named = plan.slice_size, plan.best_slice_size, plan.best_of_any_size
    block = "#" if out.options.ascii_only else "█"
    for row in reversed(plan.slice_sizes):
        size, part = row.slice_size, row.usable_nodes / plan.nodes
        if (
            plan.rack_size <= _MOST_ROWS
            or size in named
            or size.bit_count() == 1
            or plan.rack_size % size == 0
        ):
            bar = block * round(40 * part) + (" <" if size == plan.slice_size else "")
            table.add_row(str(size), f"{row.usable_nodes:,.0f}", f"{part:.1%}", bar)
    out.print(table)
