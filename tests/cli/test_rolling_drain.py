"""A rack is drained under a replicated HTTP service that runs on real agents."""

import asyncio
import sys
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import httpx
import pytest
from anyio.to_thread import run_sync

from tests.support.agents import Site
from tests.support.command_line import CommandLine
from tests.support.services import eventually

EXAMPLE = Path(__file__).parents[2] / "deploy/examples/replica_service.py"
REPLICAS = {f"web_{index}" for index in range(4)}


@pytest.fixture
async def site(scheduled, tmp_path):
    site = Site(scheduled, tmp_path)
    yield site
    await site.close()


async def most_down_during_a_drain(site, *budget):
    """The most replicas that did not answer at one moment, while all of them moved from r1 to r2."""
    (addresses := site.folder / "addresses").mkdir()
    keelrack, rounds = CommandLine(site.cluster.endpoint.url), []

    async def ask(replica):
        with suppress(OSError, httpx.TransportError):
            return (await http.get((addresses / replica).read_text())).text.split()
        return []

    async def all_answer_from(nodes):
        answers = dict(filter(None, await asyncio.gather(*map(ask, REPLICAS))))
        rounds.append(REPLICAS - answers.keys())
        return not rounds[-1] and set(answers.values()) <= set(nodes)

    await site.open(grace_s=600, r1="abcd", r2="efgh")
    await run_sync(keelrack, "cordon", "r2")
    options = "--name", "web", "--array", "0-3", "--progress", "heartbeat", *budget
    await run_sync(keelrack, "submit", *options, "--", sys.executable, EXAMPLE, addresses)
    async with httpx.AsyncClient(trust_env=False, timeout=60) as http:
        await eventually(lambda: all_answer_from("abcd"))
        await run_sync(keelrack, "uncordon", "r2")
        rounds.clear()
        await asyncio.gather(
            eventually(lambda: all_answer_from("efgh")), run_sync(keelrack, "cordon", "r1", "--drain")
        )
    assert set().union(*rounds) == REPLICAS, "the outage of each replica should have been seen"
    # A round of questions takes time. Whoever misses two in a row was down at the moment between them.
    return max(len(first & second) for first, second in pairwise(rounds))


@pytest.mark.parametrize("budget", [1, 2])
async def test_no_more_replicas_are_down_than_the_budget_allows(site, budget):
    assert await most_down_during_a_drain(site, "--max-disrupted", budget) == budget


async def test_without_a_budget_the_drain_takes_down_more(site):
    assert await most_down_during_a_drain(site) > 2
