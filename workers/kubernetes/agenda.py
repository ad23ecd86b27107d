"""Which jobs want a look, and when. One task at a time attends to a job, however often it is woken."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

import anyio

# A job's pods tend to change together, and one pass can take them all in.
_GATHER_S, _LONGEST_GATHER_S = 0.05, 2


class Wakeup(asyncio.Event):
    async def wait_and_clear(self, timeout_s: float, busy_s: float = 0) -> None:
        """More news gathers for as long as the caller was busy, so that no stream of it takes all the CPU."""
        with anyio.move_on_after(timeout_s):
            await self.wait()
        await anyio.sleep(min(max(_GATHER_S, busy_s), _LONGEST_GATHER_S))
        self.clear()


class JobAgenda:
    def __init__(self) -> None:
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._due: asyncio.Queue[str] = asyncio.Queue()
        self._attended: dict[str, list[Wakeup]] = {}
        self._missed: set[str] = set()

    def wake(self, key: str, delay_s: float = 0) -> None:
        if key in self._attended and delay_s <= 0:
            self._missed.add(key)
            for wakeup in self._attended[key]:
                wakeup.set()
            return
        loop = asyncio.get_running_loop()
        at = loop.time() + max(delay_s, 2 * _GATHER_S)
        if timer := self._timers.get(key):
            if timer.when() <= at:
                return
            timer.cancel()
        self._timers[key] = loop.call_at(at, self._due.put_nowait, key)

    @contextmanager
    def attending(self, key: str) -> Iterator[Wakeup]:
        """Within this block, the job's news sets the wakeup and `work` leaves the job alone."""
        self._attended.setdefault(key, []).append(wakeup := Wakeup())
        try:
            yield wakeup
        finally:
            self._attended[key].remove(wakeup)
            if not self._attended[key]:
                del self._attended[key]
                if key in self._missed:
                    self._missed.remove(key)
                    self.wake(key)

    async def work(self, attend: Callable[[str], Awaitable[float | None]]) -> NoReturn:
        """Several tasks may do this. `attend` returns how soon the job wants another look, if it does."""
        while True:
            del self._timers[key := await self._due.get()]
            if key in self._attended:
                self._missed.add(key)
                continue
            with self.attending(key):
                if (again_s := await attend(key)) is not None:
                    self.wake(key, again_s)
