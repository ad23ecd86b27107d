"""`python -m tests.chaos.takeover`: how long decisions stop after a `kill -9`. See docs/guarantees.md."""

import json
import random
import statistics
import time

import anyio
import click

from keelrack.workers.embedded.binary import find_nats_server
from tests.chaos.options import directory_option, json_option, seed_option, workplace
from tests.chaos.site import running_site, until

_RATE = 30


@click.command()
@click.option("--kills", type=click.IntRange(1), default=20, show_default=True)
@click.option(
    "--of",
    "target",
    type=click.Choice(["scheduler", "server"]),
    default="scheduler",
    show_default=True,
    help="The leading scheduler, or the NATS server that leads the journal.",
)
@seed_option
@directory_option
@json_option
def main(kills, target, seed, directory, as_json):
    """Time from `kill -9` to the verdict on an event that is published right after it."""
    with workplace(directory) as place:
        times = anyio.run(_measure, place, target, kills, seed)
    figures = {"least_s": min(times), "median_s": round(statistics.median(times), 2), "most_s": max(times)}
    if as_json:
        click.echo(json.dumps({"of": target, **figures, "each_s": times}))
    else:
        click.echo("{} kills: least {} s, median {} s, most {} s".format(kills, *figures.values()))


async def _measure(directory, target, kills, seed):
    chance, times = random.Random(seed), []
    async with running_site(directory, find_nats_server(), seed, _RATE) as site:
        find = site.leading_scheduler if target == "scheduler" else lambda: site.leading_server("JOURNAL")
        for _ in range(kills):
            await anyio.sleep(chance.uniform(2, 3))  # so that kills fall anywhere between two renewals
            await site.decided()
            victim = await until("a leader", find)
            killed_at = time.monotonic()
            victim.kill()
            await site.decided()
            times.append(round(time.monotonic() - killed_at, 2))
            victim.start()
            await site.all_started()
            await until("every copy of every stream to be current", site.replicated)
    return times


if __name__ == "__main__":
    main()
