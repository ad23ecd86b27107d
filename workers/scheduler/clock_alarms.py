"""Telling operators of a clock that is wrong. These alarms are notices, and no part of the journal."""

import socket
from collections.abc import Callable
from typing import NoReturn

import anyio

from keelrack.events import clock
from keelrack.events.jetstream.cluster import Cluster
from keelrack.workers.scheduler import metrics
from keelrack.workers.scheduler.outbox import send_alarm
from keelrack.workers.scheduler.timekeeping import JournalClock

_LOOK_S = 1.0
_FAR_S = 2 * clock.STEP_S
_ADVICE = "No job is affected. See KeelrackClockWrong in docs/runbook.md."


async def report_steps(cluster: Cluster, seq: Callable[[], int]) -> NoReturn:
    """For every scheduler, leading or not."""
    told = clock.wall.steps
    while True:
        await anyio.sleep(_LOOK_S / 2)
        clock.wall.look()
        if told != clock.wall.steps:
            told, whose = clock.wall.steps, f"the clock of the scheduler on {socket.gethostname()}"
            await send_alarm(
                cluster, f"{whose} stepped by {clock.wall.last_step_s:+,.0f} s. {_ADVICE}", seq()
            )


async def report_offsets(cluster: Cluster, journal: JournalClock, seq: Callable[[], int]) -> NoReturn:
    """For the leader: one alarm each time that a clock and the journal's time come apart."""
    names = {"scheduler": "the leading scheduler", "nats": "the NATS server"}
    apart: set[str] = set()
    try:
        while True:
            for whose, ahead_s in (await journal.compare()).items():
                metrics.CLOCK_OFFSET.labels(whose).set(ahead_s)
                if abs(ahead_s) <= clock.STEP_S:
                    apart.discard(whose)
                elif abs(ahead_s) > _FAR_S and whose not in apart:
                    apart.add(whose)
                    gap = f"{abs(ahead_s):,.0f} s {'ahead of' if ahead_s > 0 else 'behind'}"
                    reason = f"the clock of {names[whose]} is {gap} the journal's time, which runs on evenly"
                    await send_alarm(cluster, f"{reason}. See KeelrackClockWrong in docs/runbook.md.", seq())
            await anyio.sleep(_LOOK_S)
    finally:
        metrics.CLOCK_OFFSET.clear()
