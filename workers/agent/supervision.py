"""Puts the supervisor's questions about running jobs: are they over, is there news, is a warning due?

The executor times the warning before a time limit, since a limit can change with no command. It asks until
the agent reports the rank as warned, and the rank's keeper sends the signal only once.
"""

import math
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

import anyio
import structlog
from msgspec import structs

from keelrack.core.books.jobs import Job
from keelrack.events import clock
from keelrack.events.errors import KeelrackError, Refused
from keelrack.events.jetstream.inbox import publish_events
from keelrack.events.jetstream.queries import ask_status
from keelrack.events.schema import JobCompleted, LayoutCommand
from keelrack.workers.agent.findings import SOURCE
from keelrack.workers.agent.protocol import Ping
from keelrack.workers.agent.view import ClusterView
from keelrack.workers.runtime import supervisor

_EVERY_S = 0.5
_MOST_CPU = 0.1
_SET_CLOCK_EVERY_S = 300.0
_ANSWER_WAIT_S = 2.0

_log = structlog.get_logger()


def may_end(job: Job) -> bool:
    """Whether the scheduler would take a report of the job's end."""
    return job.running and not job.unconfirmed and job.trouble.failing_ms is None


def ending_of(view: ClusterView, job: Job, now: float | None = None) -> JobCompleted | None:
    """The report that a job has ended by itself, if it has. With `now`, as if nothing had happened since."""
    if not may_end(job):
        return None
    assert isinstance(job.orders.command, LayoutCommand)
    ranks = view.observations(job, now)
    first = view.heard.get(ranks[0].node)
    return supervisor.ending(
        job.orders.command,
        ranks,
        commanded_ago_s=min(rank.started_ago_s for rank in ranks),
        retries_left=job.spec.retries - job.retries_used,
        swap_grace_s=first.report.swap_grace_s if first else 0,
    )


async def pass_on_news(view: ClusterView) -> NoReturn:
    """A task of its own, so that it never delays word of a failure."""
    told: dict[int, supervisor.Told] = {}  # for each run, by the generation that placed it
    while True:
        cpu_s, now, news = time.process_time(), time.monotonic(), []
        before, told = told, {}
        for job in view.placed_jobs():
            run, ranks = job.placement.placed_generation, view.observations(job, now)
            last = before.get(run, supervisor.Told())
            due, told[run] = supervisor.news(job.name, ranks, last, now, job.orders.confirmed)
            news += due if job.running else []
        pause_s = max(_EVERY_S, (time.process_time() - cpu_s) / _MOST_CPU)
        if news:
            await publish_news(view, news)
        await anyio.sleep(pause_s)


async def publish_news(view: ClusterView, news: Sequence[supervisor.News]) -> None:
    """Jobs run as well without it, so it does not wait for room in a full inbox."""
    try:
        await publish_events(view.cluster, [structs.replace(each, source=SOURCE) for each in news])
    except Refused as error:
        _log.warning("progress or a checkpoint went unreported", cause=str(error))


async def warn_before_limits(view: ClusterView) -> NoReturn:
    """Limits are in the journal's time. This machine's clock stands in until the scheduler has told that."""
    journal_offset_s, set_at = clock.wall_offset_s(), -math.inf
    while True:
        await anyio.sleep(_EVERY_S)
        jobs = list(filter(_is_to_be_warned, view.placed_jobs()))
        if jobs and clock.steady_s() - set_at > _SET_CLOCK_EVERY_S:
            with anyio.move_on_after(_ANSWER_WAIT_S), suppress(KeelrackError):
                journal_s, set_at = (await ask_status(view.cluster, 0)).time_ms / 1000, clock.steady_s()
                journal_offset_s = journal_s - set_at
        for job in jobs:
            await _warn_if_due(view, job, clock.steady_s() + journal_offset_s)


def _is_to_be_warned(job: Job) -> bool:
    return bool(job.spec.time_limit_s and job.spec.run and job.spec.run.warn_before_s)


async def _warn_if_due(view: ClusterView, job: Job, journal_s: float) -> None:
    assert job.spec.run is not None and job.spec.time_limit_s is not None
    left_s = job.placement.placed_ms / 1000 + job.spec.time_limit_s - journal_s
    for node, rank in view.ranks_of(job).items():
        if rank and rank.pid and rank.pulse and rank.generation == job.generation and not rank.warned:
            ran_s = rank.pulse.started_ago_s + time.monotonic() - view.heard[node].at
            if ran_s >= (supervisor.warning_after_s(job.spec.run, left_s + ran_s) or 0):
                await view.agents.send(node, Ping(warn=(job.name, rank.pid)))
