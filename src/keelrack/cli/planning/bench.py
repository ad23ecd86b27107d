"""`keelrack bench`: measures speed and memory on this machine, beside the project's targets."""

import subprocess
import sys
import time
from collections.abc import Iterable
from statistics import median

import anyio
import click
from msgspec import structs
from rich.table import Table

from keelrack.cli.common.numbers import Seconds
from keelrack.cli.common.output import console, json_option, print_json
from keelrack.replay.bench import journal, memory, reducer
from keelrack.replay.bench.figures import Figure

_GRACE_S = 20  # as for `keelrack executor`
_QUICK_GRACE_S = 3


def _services(quick: bool) -> Iterable[Figure]:
    from keelrack.workers.bench.services import measure

    return anyio.run(measure, quick)


def _copies(quick: bool) -> Iterable[Figure]:
    from keelrack.workers.bench.copies import measure

    return anyio.run(measure, quick)


def _recovery(silence_s: float) -> Iterable[Figure]:
    from keelrack.workers.bench.recovery import measure

    return anyio.run(measure, silence_s)


def _start_up(quick: bool) -> Iterable[Figure]:
    seconds = []
    for _ in range(3 if quick else 15):
        began = time.perf_counter()
        subprocess.run([sys.executable, "-m", "keelrack", "--help"], check=True, capture_output=True)
        seconds.append(time.perf_counter() - began)
    return [Figure("keelrack --help, median", median(seconds), "s", at_most=0.3)]


_PARTS = {
    "placement": reducer.placement,
    "queue": reducer.long_queue,
    "teams": reducer.many_teams,
    "defrag": reducer.defrag,
    "services": _services,
    "rebuild": journal.rebuilding,
    "memory": memory.memory,
    "startup": _start_up,
}


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice([*_PARTS, "recovery", "copies"]))
@click.option("--quick", is_flag=True, help="Smaller clusters and fewer rounds.")
@click.option(
    "--silence-grace",
    type=Seconds(min=0.5),
    help=f"recovery: how long a node may be silent.  [default: {_GRACE_S}, or {_QUICK_GRACE_S} if quick]",
)
@json_option
def bench(parts: tuple[str, ...], quick: bool, silence_grace: float | None, as_json: bool) -> None:
    """Measure speed and memory on synthetic clusters: the parts named, or all but those that need PyTorch.

    Those are `recovery`, which freezes a node under a real training job and times the way back, and `copies`,
    which measures what it costs a job to be ready for that.
    The services run on a loopback server of their own. A missed target does not change the exit code.
    """
    figures: list[Figure] = []
    for part in parts or _PARTS:
        click.echo(f"Measuring {part}...", err=True)
        if part == "recovery":
            figures += _recovery(silence_grace or (_QUICK_GRACE_S if quick else _GRACE_S))
        elif part == "copies":
            figures += _copies(quick)
        else:
            figures += _PARTS[part](quick)
    if as_json:
        print_json([structs.asdict(figure) | {"met": figure.met} for figure in figures])
        return
    table = Table("Figure", "Measured", "Target", "", box=None)
    for figure in figures:
        bounds = (("at most", figure.at_most), ("at least", figure.at_least))
        target = ", ".join(f"{words} {_number(bound)}" for words, bound in bounds if bound is not None)
        verdict = {True: "met", False: "MISSED", None: ""}[figure.met]
        table.add_row(figure.name, f"{_number(figure.value)} {figure.unit}", target, verdict)
    console().print(table)


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
