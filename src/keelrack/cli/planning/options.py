"""Options and the progress bar that the planning commands share."""

import click
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from keelrack.cli.common.output import console
from keelrack.events.errors import BadInput
from keelrack.events.schema import limits

RACKS = click.IntRange(1, limits.CLUSTER_RACKS)
RACK_SIZE = click.IntRange(1, limits.RACK_NODES)


def check_fleet(racks: int, rack_size: int) -> None:
    if racks * rack_size > limits.CLUSTER_NODES:
        raise BadInput(f"{racks:,} racks of {rack_size} are over the limit of {limits.CLUSTER_NODES:,} nodes")


def progress_bar() -> Progress:
    """On standard error, and only if that is a terminal."""
    terminal = console(stderr=True)
    return Progress(
        "{task.description}",
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        console=terminal,
        transient=True,
        redirect_stdout=False,
        disable=not terminal.is_terminal,
    )
