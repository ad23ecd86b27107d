"""Which jobs want a look, and when. One task at a time attends to a job, however often it is woken."""

import heapq
import math
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager

import anyio

# A job's pods tend to change together, and one pass can take them all in.
_GATHER_S = 0.1
_JOBS_AT_ONCE = 8


class Wakeup:
    """An event that stays set until somebody has waited for it, and can then be set again."""

    def __init__(self) -> None:
        self._event = anyio.Event()

    def set(self) -> None:
        self._event.set()

    async def wait(self, timeout_s: float, gather_s: float = _GATHER_S) -> bool:
        """Whether it was set. Calls of `set` that follow within `gather_s` count as the same one."""
        with anyio.move_on_after(timeout_s):
            await self._event.wait()
        if not self._event.is_set():
            return False
        await anyio.sleep(gather_s)
        self._event = anyio.Event()
        return True


class Agenda:
    def __init__(self) -> None:
        self._due: dict[str, float] = {}
        self._order: list[tuple[float, str]] = []  # may hold times that have since been brought forward
        self._attended: dict[str, list[Wakeup]] = {}
        self._missed: set[str] = set()
        self._changed = Wakeup()

    def wake(self, key: str, delay_s: float = 0) -> None:
        if key in self._attended and delay_s <= 0:
            self._missed.add(key)
            for wakeup in self._attended[key]:
                wakeup.set()
        elif (at := anyio.current_time() + max(delay_s, _GATHER_S)) < self._due.get(key, math.inf):
            self._due[key] = at
            heapq.heappush(self._order, (at, key))
            self._changed.set()

    @contextmanager
    def attending(self, key: str) -> Iterator[Wakeup]:
        """Within this block, the job's news sets the wakeup and `run` leaves the job alone."""
        wakeup = Wakeup()
        self._attended.setdefault(key, []).append(wakeup)
        try:
            yield wakeup
        finally:
            self._attended[key].remove(wakeup)
            if not self._attended[key]:
                del self._attended[key]
                if key in self._missed:
                    self._missed.remove(key)
                    self.wake(key)

    async def run(self, attend: Callable[[str], Awaitable[float | None]]) -> None:
        """`attend` returns the time until the job wants another look, if it does."""
        turns = anyio.Semaphore(_JOBS_AT_ONCE)

        async def visit(key: str) -> None:
            if key in self._attended:
                self._missed.add(key)
                return
            with self.attending(key):
                async with turns:
                    again_s = await attend(key)
            if again_s is not None:
                self.wake(key, again_s)

        async with anyio.create_task_group() as visits:
            while True:
                while self._order and self._order[0][0] <= anyio.current_time():
                    at, key = heapq.heappop(self._order)
                    if self._due.get(key) == at:
                        del self._due[key]
                        visits.start_soon(visit, key)
                next_s = self._order[0][0] if self._order else math.inf
                await self._changed.wait(next_s - anyio.current_time(), gather_s=0)
