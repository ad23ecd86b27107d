"""A lease chooses the one process that does a job. It gives liveness; safety needs a fence as well.

The holder renews it twice a second. Another process takes it after watching it stand still for
LEASE_S by its own clock, so no two machines' clocks are ever compared.
"""

import asyncio
import math
import os
import socket
import time
import uuid
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import NamedTuple

import anyio
from nats.js.api import RawStreamMsg

from keelrack.events import clock
from keelrack.events.errors import Fenced
from keelrack.events.jetstream.cluster import Cluster
from keelrack.events.jetstream.notes import read_note, replace_note
from keelrack.events.tasks import beside, last_words

SCHEDULER_LEASE = "scheduler"
LEASE_S = 2.5
_RENEW_S = 0.5
_WATCH_S = 0.2
_WRITE_TIMEOUT_S = 1.0
_FREE = b"free"
_MARK_HEADER = "Keelrack-Note"


class FoundMark(NamedTuple):
    """The last holder's mark, and `clock.wall_offset_s` at the moment when this process first read it."""

    mark: str
    wall_offset_s: float


class Lease:
    """`lapses` counts the times that this holder was out of touch for so long that it may have lost it.

    A holder leaves a mark for the next by setting `write_mark`. Until then it passes on the one it `found`.
    """

    def __init__(self, cluster: Cluster, name: str) -> None:
        self.lapses = 0
        self.found = FoundMark("", clock.wall_offset_s())
        self.write_mark: Callable[[], str] | None = None
        self._cluster = cluster
        self._name = name
        self._me = f"{socket.gethostname()} {os.getpid()} {uuid.uuid4().hex}".encode()
        self._revision = 0
        self._written_between_s = (-math.inf, math.inf)  # on the steady clock
        self._valid_until = -math.inf
        self._renewed = asyncio.Event()

    @property
    def held(self) -> bool:
        """Nobody who keeps the rules can have taken the lease yet."""
        return time.monotonic() < self._valid_until

    async def confirm(self) -> None:
        """Return when `held` is true. If the lease is lost instead, `hold` cancels this."""
        while not self.held:
            self._renewed.clear()
            await self._renewed.wait()

    async def acquire(self, *, seize: bool = False, on_wait: Callable[[], None] | None = None) -> None:
        """Wait until the lease is free or stale and take it; with `seize`, take it from its holder.

        `on_wait` is called once, if the lease turns out to be another's.
        """
        seen, seen_since = -1, 0.0
        while not self.held:
            asked_at = time.monotonic()
            revision, holder, mark = await self._read()
            now = time.monotonic()
            if mark != self.found.mark or not mark:
                self.found = FoundMark(mark, clock.wall_offset_s())
            if revision != seen or now - asked_at > LEASE_S:  # after an outage the holder gets its chance
                seen, seen_since = revision, now
            ours_to_take = seize or holder in (_FREE, self._me) or now - seen_since >= LEASE_S
            if on_wait and not ours_to_take:
                on_wait()
                on_wait = None
            if not (ours_to_take and await self._write(revision, self._me)):
                await anyio.sleep(_WATCH_S)

    async def server_offset_s(self) -> float:
        """What to add to `clock.steady_s` to get the server's time, to within half a second. For a holder."""
        while True:
            await self.confirm()
            revision, (sent_s, stored_s) = self._revision, self._written_between_s
            last = await self._last()
            if last and last.time and last.seq == revision and stored_s - sent_s <= _WRITE_TIMEOUT_S:
                return last.time.timestamp() - (sent_s + stored_s) / 2
            self._renewed.clear()
            await self._renewed.wait()

    @asynccontextmanager
    async def hold(self, *, seize: bool = False) -> AsyncIterator[None]:
        """Acquire the lease and keep it. If it is lost, the block is cancelled and Fenced is raised."""
        await self.acquire(seize=seize)
        try:
            async with beside(self._keep):
                yield
        finally:
            await self._release()
            self.write_mark = None

    async def _keep(self) -> None:
        while True:
            await anyio.sleep(_RENEW_S)
            while not await self._write(self._revision, self._me):
                revision, holder, _ = await self._read()
                if holder != self._me:
                    self._valid_until = -math.inf
                    raise Fenced(f"another process holds the {self._name} lease of {self._cluster}")
                self._revision, self._written_between_s = revision, (-math.inf, math.inf)
                await anyio.sleep(0.05)

    async def _release(self) -> None:
        """Spare the next holder its wait."""
        self._valid_until = -math.inf
        with last_words(_WRITE_TIMEOUT_S):
            if self._cluster.nc.is_connected:
                revision, holder, _ = await self._read()
                if holder == self._me:
                    await self._write(revision, _FREE)

    async def _read(self) -> tuple[int, bytes, str]:
        """The revision, the holder and the mark."""
        if (last := await self._last()) is None:
            return 0, _FREE, ""
        return last.seq or 0, last.data or _FREE, (last.headers or {}).get(_MARK_HEADER, "")

    async def _last(self) -> RawStreamMsg | None:
        return await self._cluster.retry("read the lease", lambda: read_note(self._cluster, self._name))

    async def _write(self, revision: int, holder: bytes) -> bool:
        async def attempt() -> bool:
            sent_at, sent_s = time.monotonic(), clock.steady_s()
            mark = self.write_mark() if self.write_mark else self.found.mark
            headers = {_MARK_HEADER: mark} if mark else None
            written = await replace_note(
                self._cluster, self._name, revision, holder, headers, _WRITE_TIMEOUT_S
            )
            if written and holder == self._me:
                self.lapses += not self.held
                self._revision, self._valid_until = written, sent_at + LEASE_S
                self._written_between_s = (sent_s, clock.steady_s())
                self._renewed.set()
            return bool(written)

        return await self._cluster.retry("write the lease", attempt)
