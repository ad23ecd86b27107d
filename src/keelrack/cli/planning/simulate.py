"""`keelrack simulate`: runs the reducer, and models of other rules, against a workload in virtual time."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from typing import get_args

import click
import msgspec
from click.core import ParameterSource

from keelrack.cli.common.output import console, json_option, print_json, wants_json
from keelrack.cli.common.values import Number, set_option, share
from keelrack.cli.planning.options import RACK_SIZE, RACKS, check_fleet, progress_bar
from keelrack.cli.planning.sweep import rack_steps, sweep
from keelrack.events.errors import BadInput
from keelrack.events.schema import Record, SettingsChange, limits
from keelrack.events.schema.fields import Recovery
from keelrack.replay import tables
from keelrack.replay.journal.files import JournalWriter, write_journal
from keelrack.replay.simulator.baselines import RULES, SCATTER_PENALTY
from keelrack.replay.simulator.compare import KEELRACK, large_job, run
from keelrack.replay.simulator.figures import Figures, average, measure
from keelrack.replay.simulator.ledger import Ledger
from keelrack.replay.stories.sentences import describe_settings
from keelrack.replay.workloads.scenario import Costs, Scenario, UniformFleet
from keelrack.replay.workloads.traces.faults import read_faults
from keelrack.replay.workloads.traces.jobs import read_jobs
from keelrack.replay.workloads.workload import Workload

_PLAIN_PROGRESS_S = 5
_DEFAULTS = "defaults"
_GO_WITH_RECORDED = ("recorded", "add_racks", "settings", "price", "as_json")


@click.command()
@click.option("--racks", type=RACKS, default=16, show_default=True, help="How many racks.")
@click.option("--rack-size", type=RACK_SIZE, default=18, show_default=True, help="Nodes in a rack.")
@click.option("--gpus-per-node", type=click.IntRange(1, limits.NODE_GPUS), default=4, show_default=True)
@click.option(
    "--jobs",
    metavar="FILE",
    multiple=True,
    help="A job log, such as `sacct -P` output. May be repeated.  [default: synthetic jobs]",
)
@click.option(
    "--log-node-gpus",
    type=Number(0, 1024, min_open=True),
    help="GPUs in a node of a log that gives only nodes.  [default: --gpus-per-node]",
)
@click.option(
    "--faults",
    metavar="FILE",
    help="An InfiniteHBD fault trace.  [default: synthetic faults with synthetic jobs, else none]",
)
@click.option(
    "--fault-servers",
    type=click.IntRange(1, limits.CLUSTER_NODES),
    help="How many servers the fault trace watched, counting those that never failed.",
)
@click.option(
    "--days",
    type=Number(0, 3660, min_open=True),
    help="Days of synthetic arrivals.  [default: 7, or 2 on over 32 racks]",
)
@click.option(
    "--load", type=Number(0, 10, min_open=True), help="Synthetic demand over capacity.  [default: 1]"
)
@click.option("--no-time-limits", is_flag=True, help="No job states a time limit.")
@click.option(
    "--recovery",
    type=click.Choice(get_args(Recovery), case_sensitive=False),
    help="Every job's recovery. With hot, a swap loses no work.  [default: restart, as on a real cluster]",
)
@click.option(
    "--seed", type=int, default=1, show_default=True, help="Draws the workload and deals the faults."
)
@click.option(
    "--runs", type=click.IntRange(1, 1000), default=1, help="Average over this many seeds in a row."
)
@set_option
@click.option(
    "--compare",
    is_flag=True,
    help="Also run models of other rules: naive, Kueue's, and Slurm's with and without fair share.",
)
@click.option(
    "--scatter-penalty",
    type=share,
    default=SCATTER_PENALTY,
    help=f"How much slower a job steps if a slice crosses racks.  [default: {SCATTER_PENALTY:.1%}]",
)
@click.option("--price", type=Number(0, 1e9), help="The price of a GPU-hour, to show costs.")
@click.option("--journal", metavar="OUT", help="Write Keelrack's journal here; gzipped if it ends in .gz.")
@click.option("--recorded", metavar="JOURNAL", help="Run the jobs, racks and faults of this journal again.")
@click.option(
    "--add-racks",
    type=rack_steps,
    metavar="N,N,...",
    help="With --recorded: one run for each number of added racks. Negative numbers take racks away.",
)
@json_option
def simulate(
    racks: int,
    rack_size: int,
    gpus_per_node: int,
    jobs: tuple[str, ...],
    log_node_gpus: float | None,
    faults: str | None,
    fault_servers: int | None,
    days: float | None,
    load: float | None,
    no_time_limits: bool,
    recovery: Recovery | None,
    seed: int,
    runs: int,
    settings: SettingsChange | None,
    compare: bool,
    scatter_penalty: float,
    price: float | None,
    journal: str | None,
    recorded: str | None,
    add_racks: tuple[int, ...] | None,
    as_json: bool,
) -> None:
    """Run the reducer against a workload in virtual time, until every job has ended.

    \b
      keelrack simulate --racks 32 --compare
      keelrack simulate --recorded march.jsonl --add-racks 2,4,8
    """
    if recorded is not None:
        _refuse_other_workloads()
        sweep(recorded, add_racks or (0,), settings, price)
        return
    if add_racks:
        raise click.UsageError("--add-racks goes with --recorded. For other workloads, give --racks.")
    check_fleet(racks, rack_size)
    if jobs and (days or load):
        raise click.UsageError("--days and --load shape the synthetic jobs, and do not go with --jobs.")
    if log_node_gpus and not jobs:
        raise click.UsageError("--log-node-gpus goes with --jobs.")
    if fault_servers and faults is None:
        raise click.UsageError("--fault-servers goes with --faults.")
    if journal is not None:
        _check_journal(journal, runs, [*jobs, *filter(None, [faults])])
    workload = Workload(
        UniformFleet(racks, rack_size, gpus_per_node),
        read_jobs(jobs, gpus_per_node, log_node_gpus) if jobs else None,
        None if faults is None else read_faults(faults, fault_servers),
        days=days or (7 if racks <= 32 else 2),
        load=load or 1,
        time_limits=not no_time_limits,
        recovery=recovery,
    )
    columns = [KEELRACK, *[_DEFAULTS] * bool(settings), *RULES] if compare else [KEELRACK]
    results: dict[str, list[Figures]] = {column: [] for column in columns}
    all_runs = runs * len(columns)
    with ExitStack() as stack:
        writer = None if journal is None else stack.enter_context(write_journal(journal))
        turns = count(1)
        for scenario in map(workload.scenario, range(seed, seed + runs)):
            for column in columns:
                title = f"{column}, run {next(turns)} of {all_runs}" if all_runs > 1 else column
                with _watching(title, scenario, writer if column == KEELRACK else None) as watch:
                    ledger = run(
                        scenario,
                        column if column in RULES else KEELRACK,
                        settings=None if column == _DEFAULTS else settings,
                        scatter_penalty=scatter_penalty,
                        watch=watch,
                    )
                if all_runs > 1 and not console(stderr=True).is_terminal:
                    click.echo(f"{title}: done", err=True)
                _warn_of_leftovers(column, ledger)
                results[column].append(measure(ledger).priced(price))
    figures = {column: average(each) for column, each in results.items()}
    _report(workload, range(seed, seed + runs), settings, scatter_penalty, figures)


def _refuse_other_workloads() -> None:
    context = click.get_current_context()
    for option in context.command.params:
        given = context.get_parameter_source(option.name or "") is ParameterSource.COMMANDLINE
        if given and option.name not in _GO_WITH_RECORDED:
            raise click.UsageError(
                f"{option.opts[0]} does not go with --recorded, which takes the jobs, racks and faults "
                "from the journal. Change those with --add-racks and --set."
            )


def _check_journal(journal: str, runs: int, inputs: list[str]) -> None:
    if runs > 1:
        raise click.UsageError("--journal records one run, and does not go with --runs.")
    if journal in ("", "-"):
        raise click.UsageError("--journal needs a file's name: the figures go to standard output.")
    if os.path.realpath(journal) in map(os.path.realpath, inputs):
        raise BadInput(f"--journal would overwrite the trace {journal}; choose another name")


@contextmanager
def _watching(
    title: str, scenario: Scenario, writer: JournalWriter | None
) -> Iterator[Callable[[Record, Ledger], None]]:
    """Show progress: a bar on a terminal, or else a line now and then."""
    total, shown_at = len(scenario.work), time.monotonic()
    with progress_bar() as bar:
        task = bar.add_task(f"{title}: jobs ended", total=total)

        def watch(record: Record, ledger: Ledger) -> None:
            nonlocal shown_at
            if writer:
                writer.write(record)
            if record.seq % 256:
                return
            bar.update(task, completed=(ended := len(ledger.jobs) - len(ledger.live)))
            if bar.disable and time.monotonic() - shown_at > _PLAIN_PROGRESS_S:
                click.echo(f"{title}: {ended:,} of {total:,} jobs ended by {record.time[:10]}", err=True)
                shown_at = time.monotonic()

        yield watch


def _warn_of_leftovers(column: str, ledger: Ledger) -> None:
    if ledger.live:
        name, job = next(iter(ledger.live.items()))
        never = ledger.state.jobs[name].wait.unplaceable
        cause = "the racks could never hold it" if never else "no room ever came"
        click.echo(
            f"keelrack: warning: under {column}, {len(ledger.live):,} of the jobs never ended. "
            f"The first is {name!r}, of {job.spec.nodes} nodes: {cause}.",
            err=True,
        )


def _report(
    workload: Workload,
    seeds: range,
    settings: SettingsChange | None,
    scatter_penalty: float,
    figures: dict[str, Figures],
) -> None:
    compared = len(figures) > 1
    large = {rule: large_job(rule, scatter_penalty) for rule in (KEELRACK, "naive") if compared}
    if wants_json():
        inputs: dict[str, object] = msgspec.structs.asdict(workload.fleet) | {
            "workload": workload.describe(),
            "seeds": list(seeds),
            "settings": settings or {},
            "costs": Costs(),
        }
        if compared:
            inputs["scatter_penalty"] = scatter_penalty
            print_json({"inputs": inputs, "rules": figures, "models": list(RULES), "large_job": large})
        else:
            print_json({"inputs": inputs} | msgspec.structs.asdict(figures[KEELRACK]))
        return
    out = console()
    drawn = f"Seed {seeds[0]}" if len(seeds) == 1 else f"Means over seeds {seeds[0]} to {seeds[-1]}"
    changes = [f"Set: {', '.join(describe_settings(settings))}"] if settings else []
    click.echo("\n".join([*workload.describe(), drawn, *changes, ""]))
    out.print(
        tables.figures_table({f"{name}{'*' * (name in RULES)}": each for name, each in figures.items()})
    )
    out.print()
    if compared:
        out.print("* Models of those rules, not the schedulers themselves.")
    if _DEFAULTS in figures:
        out.print(f'"{_DEFAULTS}" is Keelrack without the settings above.')
    out.print(tables.describe_costs(Costs()))
    if compared:
        out.print(
            "\nOne 128-node job with a day's work, on 16 racks that small jobs have fragmented. That a "
            f"scattered job steps {scatter_penalty:.1%} slower is an input,"
            " not a result (--scatter-penalty).\n"
        )
        out.print(tables.large_job_table(large))
