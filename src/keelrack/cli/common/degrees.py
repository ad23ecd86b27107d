"""The options `--tp`, `--ep` and `--pp`, which `submit` and `capacity` share."""

import click

from keelrack.cli.common.options import passed_as
from keelrack.replay.capacity.parallelism import Degrees

_DEGREE = click.IntRange(1, 1 << 20)


@passed_as("degrees")
@click.option("--tp", type=_DEGREE, metavar="N", help="GPUs in a tensor-parallel group, all in one rack.")
@click.option("--ep", type=_DEGREE, metavar="N", help="GPUs in an expert-parallel group, all in one rack.")
@click.option("--pp", type=_DEGREE, metavar="N", help="Pipeline stages, which may be on different racks.")
def degree_options(tp: int | None, ep: int | None, pp: int | None) -> Degrees | None:
    return Degrees(tp or 1, ep or 1, pp or 1) if tp or ep or pp else None
