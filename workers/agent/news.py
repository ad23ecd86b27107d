"""Tells the scheduler that jobs have made progress or saved, as often as the supervisor allows."""

import time
from collections.abc import Sequence
from typing import NoReturn

import anyio
import structlog
from msgspec import structs

from keelrack.events.jetstream.cluster import Cluster
from keelrack.events.jetstream.errors import Refused
from keelrack.events.jetstream.inbox import publish_events
from keelrack.workers.agent import verdicts
from keelrack.workers.agent.client import AgentClient
from keelrack.workers.agent.observations import observations
from keelrack.workers.agent.reporter import SOURCE
from keelrack.workers.following.replica import Replica
from keelrack.workers.runtime import supervisor

_EVERY_S = 0.5
_MOST_CPU = 0.1

_log = structlog.get_logger()


async def pass_on_news(cluster: Cluster, replica: Replica, agents: AgentClient) -> NoReturn:
    """A task of its own, so that it never delays word of a failure."""
    told: dict[int, supervisor.Told] = {}  # for each run, by the generation that placed it
    while True:
        cpu_s, now, news = time.process_time(), time.monotonic(), []
        before, told = told, {}
        for job in verdicts.placed_jobs(replica.state):
            run, ranks = job.stint.placed_generation, observations(job, agents.heard, now)
            last = before.get(run, supervisor.Told())
            due, told[run] = supervisor.news(job.name, ranks, last, now, job.orders.confirmed)
            news += due if job.running else []
        pause_s = max(_EVERY_S, (time.process_time() - cpu_s) / _MOST_CPU)
        if news:
            await publish_news(cluster, news)
        await anyio.sleep(pause_s)


async def publish_news(cluster: Cluster, news: Sequence[supervisor.News]) -> None:
    """Jobs run as well without it, so it does not wait for room in a full inbox."""
    try:
        await publish_events(cluster, [structs.replace(each, source=SOURCE) for each in news])
    except Refused as error:
        _log.warning("progress or a checkpoint went unreported", cause=str(error))
