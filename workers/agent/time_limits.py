"""Has ranks warned before their job's time limit.

The executor decides when, since a limit can change with no command. It asks until the agent reports the rank
as warned, and the rank's keeper sends the signal only once.
"""

import math
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import NoReturn

import anyio

from keelrack.core.books.jobs import Job
from keelrack.events import clock
from keelrack.events.errors import KeelrackError
from keelrack.events.jetstream.cluster import Cluster
from keelrack.events.jetstream.queries import ask_status
from keelrack.workers.agent import verdicts
from keelrack.workers.agent.client import AgentClient
from keelrack.workers.agent.protocol import Heard, Warn
from keelrack.workers.following.replica import Replica
from keelrack.workers.runtime.launch import nodes_of
from keelrack.workers.runtime.supervisor import warning_after_s

_EVERY_S = 0.5
_SET_CLOCK_EVERY_S = 300.0
_ANSWER_WAIT_S = 2.0


async def warn_before_limits(cluster: Cluster, replica: Replica, agents: AgentClient) -> NoReturn:
    """Limits are in the journal's time. This machine's clock stands in until the scheduler has told that."""
    journal_offset_s, set_at = clock.wall_offset_s(), -math.inf
    while True:
        await anyio.sleep(_EVERY_S)
        jobs = [job for job in verdicts.placed_jobs(replica.state) if _is_to_be_warned(job)]
        if jobs and clock.steady_s() - set_at > _SET_CLOCK_EVERY_S:
            with anyio.move_on_after(_ANSWER_WAIT_S), suppress(KeelrackError):
                journal_s, set_at = (await ask_status(cluster, 0)).time_ms / 1000, clock.steady_s()
                journal_offset_s = journal_s - set_at
        for job in jobs:
            for node, warn in list(_due(job, agents.heard, clock.steady_s() + journal_offset_s)):
                await agents.warn(node, warn)


def _is_to_be_warned(job: Job) -> bool:
    return bool(job.spec.time_limit_s and job.spec.run and job.spec.run.warn_before_s)


def _due(job: Job, heard: Mapping[str, Heard], journal_s: float) -> Iterator[tuple[str, Warn]]:
    assert job.spec.run is not None and job.spec.time_limit_s is not None
    left_s = job.stint.placed_ms / 1000 + job.spec.time_limit_s - journal_s
    for node in filter(heard.__contains__, nodes_of(job.layout)):
        report, at, *_ = heard[node]
        rank, pulse = report.rank_of(job.name), report.pulse_of(job.name)
        if rank and rank.pid and pulse and rank.generation == job.generation and not rank.warned:
            ran_s = pulse.started_ago_s + time.monotonic() - at
            if ran_s >= (warning_after_s(job.spec.run, left_s + ran_s) or 0):
                yield node, Warn(job.name, rank.pid)
