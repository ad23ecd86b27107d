"""`python -m tests.chaos.takeover`: how long decisions stop after a `kill -9`."""

import json
import random
import re
import statistics
import time
from functools import partial

import anyio
import click

from keelrack.workers.hosting.embedded.binary import find_nats_server
from tests.chaos.options import directory_option, json_option, seed_option, workplace
from tests.chaos.site import running_site, until

_RATE = 30
_LEADS = re.compile(r'"leading"|new stream leader for .*_JOURNAL')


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
    """Time from `kill -9` to a new leader, and to the verdict on an event published right after the kill."""
    with workplace(directory) as place:
        times = anyio.run(_measure, place, target, kills, seed)
    if as_json:
        click.echo(json.dumps(times))
        return
    for name, each in times.items():
        click.echo(f"{name:10} least {min(each)}, median {statistics.median(each):.2f}, most {max(each)}")


async def _measure(directory, target, kills, seed):
    chance, times = random.Random(seed), {"leader_s": [], "verdict_s": []}
    async with running_site(directory, find_nats_server(), seed, _RATE) as site:
        find = site.leading_scheduler if target == "scheduler" else lambda: site.leading_server("JOURNAL")
        peers = site.schedulers if target == "scheduler" else site.servers
        for _ in range(kills):
            await anyio.sleep(chance.uniform(2, 3))  # so that kills fall anywhere between two renewals
            await site.decided()
            victim = await until("a leader", find)
            others = [each for each in peers if each is not victim]
            before, killed_at = _elections(others), time.monotonic()
            victim.kill()
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(_time, partial(_elected, others, before), killed_at, times["leader_s"])
                tasks.start_soon(_time, site.decided, killed_at, times["verdict_s"])
            victim.start()
            await site.all_started()
            await until("every copy of every stream to be current", site.replicated)
    return times


def _elections(daemons):
    """A scheduler says that it leads once it has fenced the journal and sent the open commands again."""
    return sum(len(_LEADS.findall(daemon.output)) for daemon in daemons)


async def _elected(daemons, before):
    async def probe():
        return _elections(daemons) > before

    await until("a new leader", probe)


async def _time(wait, since, times):
    await wait()
    times.append(round(time.monotonic() - since, 2))


if __name__ == "__main__":
    main()
