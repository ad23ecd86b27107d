"""Options and the progress bar that the planning commands share."""

from math import isfinite
from typing import TYPE_CHECKING, Any

import click

from keelrack.cli.output import console
from keelrack.events.errors import BadInput
from keelrack.events.schema import limits

if TYPE_CHECKING:
    from rich.progress import Progress

RACKS = click.IntRange(1, limits.CLUSTER_RACKS)
RACK_SIZE = click.IntRange(1, limits.RACK_NODES)


class Number(click.FloatRange):
    """A range that also refuses nan, which compares as being inside any."""

    name = "number"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        if not isfinite(number := super().convert(value, param, ctx)):
            self.fail(f"{value} is not a finite number.", param, ctx)
        return float(number)


def share(given: str | float) -> float:
    """An option's type: 0.02 or 2%."""
    text = str(given).strip()
    try:
        value = float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        value = -1
    if not 0 <= value <= 1:
        raise click.BadParameter(f"{text!r} is not a share from 0 to 1; write two percent as 0.02 or 2%.")
    return value


def check_fleet(racks: int, rack_size: int) -> None:
    if racks * rack_size > limits.CLUSTER_NODES:
        raise BadInput(f"{racks:,} racks of {rack_size} are over the limit of {limits.CLUSTER_NODES:,} nodes")


def progress_bar() -> "Progress":
    """On standard error, and only if that is a terminal."""
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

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
