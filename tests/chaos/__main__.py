"""`python -m tests.chaos`: the long chaos run. docs/reference/figures.md describes it."""

import json
import sys
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import anyio
import click

from keelrack.workers.hosting.embedded.binary import find_nats_server
from tests.chaos.faults import plan
from tests.chaos.options import directory_option, json_option, seed_option, workplace
from tests.chaos.run import run_chaos

_BREACHES_SHOWN = 5


@click.command()
@click.option("--faults", type=click.IntRange(0), default=100, show_default=True)
@click.option(
    "--share",
    type=(click.IntRange(1), click.IntRange(1)),
    default=(1, 1),
    metavar="I N",
    help="Take every Nth round, from the Ith on. A run mostly waits, so the N shares can go side by side.",
)
@click.option("--rate", type=click.IntRange(1), default=30, show_default=True, help="Events a second.")
@click.option(
    "--referee",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A Python program that is given the journal file, and must exit with 0.",
)
@seed_option
@directory_option
@json_option
def main(faults, share, rate, referee, seed, directory, as_json):
    """Kill, freeze and cut off the parts of a loopback deployment, step their clocks, and check the result.

    KEELRACK_NATS_SERVER chooses the server. The exit code is 0 only if every check held.
    """
    with workplace(directory) as place:
        options = {"seed": seed, "rate": rate, "referee": referee, "say": _say}
        rounds = plan(seed, faults)[share[0] - 1 :: share[1]]
        result = anyio.run(partial(run_chaos, place, find_nats_server(), rounds, **options))
        click.echo(json.dumps(result, indent=2) if as_json else "\n".join(_lines(result)))
        if any(result["breaches"].values()):
            sys.exit(1)


def _say(line):
    click.echo(f"{datetime.now(UTC):%H:%M:%S} {line}", err=True)


def _lines(result):
    for name, value in result.items():
        if name != "breaches":
            text = ", ".join(f"{n} {key}" for key, n in value.items()) if isinstance(value, dict) else value
            yield f"{name.replace('_', ' '):28} {text}"
    for check, breaches in result["breaches"].items():
        yield f"FAILED  {check} ({len(breaches)})" if breaches else f"ok      {check}"
        yield from (f"          {each}" for each in breaches[:_BREACHES_SHOWN])


if __name__ == "__main__":
    main()
