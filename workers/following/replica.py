"""A copy of the cluster's state, kept current by following the journal."""

import math
from contextlib import AsyncExitStack
from typing import NoReturn, Self

import anyio
import structlog

from keelrack.core import State, initial_state
from keelrack.core.rebuilding import apply_all
from keelrack.events.errors import JournalGap
from keelrack.events.jetstream.cluster import Cluster
from keelrack.events.jetstream.journal import JournalEntry, JournalReader, follow_journal, head_at
from keelrack.events.jetstream.streams import Description, describe
from keelrack.events.schema import Record
from keelrack.workers.following.checkpoints import Checkpoint, newest_checkpoint

log = structlog.get_logger()


class Replica:
    """Use it with `async with`. It starts from the newest snapshot, and again if the journal has moved
    from under it. `unsent` are the records whose commands and notices may not have gone out.

    `description` is that of the journal which `state` comes from, once there has been a call to catch up
    or advance. A restore changes it under a follower that stays connected.
    """

    description: Description

    def __init__(self, cluster: Cluster, start: Checkpoint | None = None) -> None:
        self.checkpoint = start or Checkpoint(initial_state())
        self.unsent: list[Record] = []
        self._cluster = cluster
        self._loaded = start is not None
        self._disconnects = cluster.disconnects
        self._journal: JournalReader | None = None
        self._stack = AsyncExitStack()

    @property
    def state(self) -> State:
        return self.checkpoint.state

    @property
    def seq(self) -> int:
        return self.checkpoint.seq

    @property
    def position(self) -> int:
        """The last message read, which may be part of an entry that was never finished."""
        return self._journal.position if self._journal else self.checkpoint.position

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def catch_up(self) -> None:
        """Apply everything that the journal holds now."""
        while True:
            try:
                async for entry in (await self._open()).backlog():
                    await self._apply(entry)
                return
            except JournalGap as gap:
                await self._start_over(str(gap))

    async def advance(self, timeout_s: float = math.inf) -> None:
        """Apply the next entries, if any come in time."""
        try:
            # In stretches of a second, so that a reconnect is followed by a check of the journal.
            for entry in await (await self._open()).read(min(timeout_s, 1.0)):
                await self._apply(entry)
        except JournalGap as gap:
            await self._start_over(str(gap))

    async def follow(self) -> NoReturn:
        while True:
            await self.advance()

    async def _open(self) -> JournalReader:
        if self._journal and self._disconnects == self._cluster.disconnects:
            return self._journal
        await self.close()
        self._disconnects = self._cluster.disconnects
        if self._loaded and (head := self.checkpoint.head):
            stored = await head_at(self._cluster, self.checkpoint.position)
            if stored is None or stored.write != head.write:
                await self._start_over(f"the entry that ends with record {self.seq} is gone")
        description = await describe(self._cluster)
        if not self._loaded:
            self.checkpoint, self.unsent, self._loaded = await newest_checkpoint(self._cluster), [], True
            log.debug("state loaded", seq=self.seq)
        self.description = description  # with no await between, so that the two always belong together
        following = follow_journal(self._cluster, self.seq, position=self.checkpoint.position)
        self._journal = await self._stack.enter_async_context(following)
        return self._journal

    async def _apply(self, entry: JournalEntry) -> None:
        try:
            if entry.head.restoring and not entry.head.count:  # the first entry of a restore
                if self.seq:
                    raise JournalGap(f"the journal of {self._cluster} was replaced by a restore")
                self.description = await describe(self._cluster)
            records = entry.records()
            state = apply_all(self.state, records)
            self.checkpoint = Checkpoint(state, entry.head.last, entry.position, entry.head)
            self.unsent = [record for record in (*self.unsent, *records) if record.seq > entry.head.sent]
            await anyio.lowlevel.checkpoint()
        except anyio.get_cancelled_exc_class():
            self._journal = None  # it has handed out entries that will not be applied now
            raise

    async def _start_over(self, cause: str) -> None:
        log.warning("loading the state again", cause=cause)
        self._loaded = False
        await self.close()
        await anyio.sleep(0.1)

    async def close(self) -> None:
        self._journal = None
        await self._stack.aclose()
