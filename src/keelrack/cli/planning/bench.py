"""`keelrack bench`: measures speed and memory on this machine, beside the project's targets."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from statistics import median

import anyio
import click
from msgspec import structs
from rich.table import Table

from keelrack.cli.common.output import console, json_option, print_json
from keelrack.cli.common.values import Seconds
from keelrack.replay.bench import journal, memory, reducer
from keelrack.replay.bench.figures import Figure

_SILENCE_S, _QUICK_SILENCE_S = 20, 3  # the former as for `keelrack executor`


def _on_a_cluster(part: str, quick: bool, silence_s: float = _SILENCE_S) -> list[Figure]:
    # Imported late, so that the other parts are timed in a process that holds little else.
    from keelrack.workers.bench import services, training
    from keelrack.workers.hosting.service import configure_logs

    configure_logs("error", "text")
    with tempfile.TemporaryDirectory(prefix="keelrack-bench-") as scratch:
        if part == "recovery":
            return anyio.run(training.recovery, Path(scratch), quick, silence_s)
        return anyio.run(training.copies if part == "copies" else services.measure, Path(scratch), quick)


def _start_up(quick: bool) -> Iterable[Figure]:
    seconds = []
    for _ in range(3 if quick else 15):
        began = time.perf_counter()
        subprocess.run([sys.executable, "-m", "keelrack", "--help"], check=True, capture_output=True)
        seconds.append(time.perf_counter() - began)
    return [Figure("keelrack --help, median", median(seconds), "s", at_most=0.3)]


_PARTS: dict[str, Callable[[bool], Iterable[Figure]]] = {
    "placement": reducer.placement,
    "queue": reducer.long_queue,
    "teams": reducer.many_teams,
    "defrag": reducer.defrag,
    "services": partial(_on_a_cluster, "services"),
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
    help=f"recovery: how long a node may be silent.  [default: {_SILENCE_S}, or {_QUICK_SILENCE_S} if quick]",
)
@json_option
def bench(parts: tuple[str, ...], quick: bool, silence_grace: float | None, as_json: bool) -> None:
    """Measure speed and memory on synthetic clusters: the parts named, or all but those that need PyTorch.

    Those are `recovery`, which freezes a node under a real training job and times the way back, and `copies`,
    which measures what it costs a job to be ready for that.
    The services run on a loopback server of their own. A missed target does not change the exit code.
    """
    silence_s = silence_grace or (_QUICK_SILENCE_S if quick else _SILENCE_S)
    figures: list[Figure] = []
    for part in parts or _PARTS:
        click.echo(f"Measuring {part}...", err=True)
        figures += _PARTS[part](quick) if part in _PARTS else _on_a_cluster(part, quick, silence_s)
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
