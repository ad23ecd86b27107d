"""The journal's time. It moves by the time that really passes, whatever any wall clock does.

While a scheduler leads, its steady clock says how much has passed. With every renewal of the lease it
leaves a mark: the journal's time, and what its own wall clock and the NATS server's showed just then. The
next leader thus has two measures of the gap, and takes the shorter, since counting too little stops no job.
"""

import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import NoReturn

import anyio
import msgspec

from keelrack.events import clock
from keelrack.events.clock import STEP_S
from keelrack.events.jetstream.lease import Lease
from keelrack.workers.scheduler import metrics

_CATCH_UP_PACE = 0.5  # of a journal that is ahead of a clock which the operator vouches for
_LOOK_S = 1.0
_WHOSE = {"scheduler": "the leading scheduler", "nats": "the NATS server"}
_ADVICE = "See KeelrackClockWrong in docs/operating/runbook.md."


class ClockMark(msgspec.Struct, frozen=True):
    """One moment by three clocks, in seconds since 1970."""

    journal_s: float
    wall_s: float
    server_s: float


def time_after(mark: ClockMark, wall_s: float, server_s: float) -> float:
    """The journal's time when those two clocks show these times. One that ran backwards is not asked."""
    gaps = [gap for gap in (wall_s - mark.wall_s, server_s - mark.server_s) if gap > -STEP_S]
    return mark.journal_s + max(0.0, min(gaps, default=0.0))


class JournalClock:
    """For one term of office. It keeps to the wall clock for as long as the two agree.

    Given the offset of a clock that an operator trusts, it goes to that clock's time: forward at once,
    and back by running slowly.
    """

    def __init__(
        self, lease: Lease, last_ms: int, server_offset_s: float, *, trusted_offset_s: float | None = None
    ) -> None:
        self._lease = lease
        self._server_offset_s = server_offset_s
        self._last_ms = last_ms
        self._read_at_s = now_s = clock.steady_s()
        # A journal that no lease speaks for was written by clocks that are taken to have been right.
        mark = ClockMark(last_ms / 1000, last_ms / 1000, last_ms / 1000)
        with suppress(msgspec.DecodeError):
            mark = msgspec.json.decode(lease.found.mark, type=ClockMark)
        # The wall clock is read as it stood when the mark was first seen, so a later step counts for nothing.
        time_s = time_after(mark, now_s + lease.found.wall_offset_s, now_s + server_offset_s)
        self._offset_s = max(time_s, last_ms / 1000) - now_s
        self._goal_s = trusted_offset_s
        lease.write_mark = self._mark

    def now_ms(self) -> int:
        wall_offset_s, now_s = clock.wall_offset_s(), clock.steady_s()
        if self._goal_s is not None:
            slowed_s = self._offset_s - (1 - _CATCH_UP_PACE) * (now_s - self._read_at_s)
            self._offset_s = max(self._goal_s, slowed_s)
            if self._offset_s == self._goal_s:
                self._goal_s = None
        self._read_at_s = now_s
        if abs(wall_offset_s - self._offset_s) <= STEP_S:
            self._offset_s = wall_offset_s
        self._last_ms = max(self._last_ms, round((now_s + self._offset_s) * 1000))
        return self._last_ms

    def server_s(self) -> float:
        """What the NATS server's clock shows now."""
        return clock.steady_s() + self._server_offset_s

    async def report_offsets(self, alarm: Callable[[str], Awaitable[None]]) -> NoReturn:
        """One alarm each time that another clock and the journal's time come apart."""
        apart: set[str] = set()
        try:
            while True:
                self._server_offset_s = await self._lease.server_offset_s()
                mark = self._read()
                for whose, time_s in (("scheduler", mark.wall_s), ("nats", mark.server_s)):
                    metrics.CLOCK_OFFSET.labels(whose).set(ahead_s := time_s - mark.journal_s)
                    if abs(ahead_s) <= STEP_S:
                        apart.discard(whose)
                    elif abs(ahead_s) > 2 * STEP_S and whose not in apart:
                        apart.add(whose)
                        gap = f"{abs(ahead_s):,.0f} s {'ahead of' if ahead_s > 0 else 'behind'}"
                        reason = f"the clock of {_WHOSE[whose]} is {gap} the journal's time"
                        await alarm(f"{reason}, which runs on evenly. {_ADVICE}")
                await anyio.sleep(_LOOK_S)
        finally:
            metrics.CLOCK_OFFSET.clear()

    def _read(self) -> ClockMark:
        journal_s = self.now_ms() / 1000
        now_s = self._read_at_s
        return ClockMark(journal_s, now_s + clock.wall_offset_s(), now_s + self._server_offset_s)

    def _mark(self) -> str:
        return msgspec.json.encode(self._read()).decode()


async def report_steps(alarm: Callable[[str], Awaitable[None]]) -> NoReturn:
    """For every scheduler, leading or not."""
    told = clock.wall.steps
    while True:
        await anyio.sleep(_LOOK_S / 2)
        clock.wall.look()
        if told != clock.wall.steps:
            told, whose = clock.wall.steps, f"the clock of the scheduler on {socket.gethostname()}"
            await alarm(f"{whose} stepped by {clock.wall.last_step_s:+,.0f} s. No job is affected. {_ADVICE}")
