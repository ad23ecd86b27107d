"""One query for all the jobs that a client's calls want to know about at the moment."""

import asyncio
from copy import copy

import anyio

from keelrack.events.errors import KeelrackError
from keelrack.events.jetstream.cluster import Cluster
from keelrack.events.jetstream.queries import MOST_RUNS, RunKey, ask_runs
from keelrack.events.schema.reports import JobStatus


class _Round:
    def __init__(self) -> None:
        self.runs: list[RunKey] = []
        self.answers: list[JobStatus | None] | KeelrackError | None = None


class Lookups:
    """One query is under way at a time. Whoever asks meanwhile joins the next, so no answer is stale.

    One caller of a round asks for all, and another does if that one is cancelled. A thousand waiting calls
    then cost the scheduler about as much as one.
    """

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._idle = asyncio.Event()
        self._idle.set()
        self._next = _Round()

    async def status(self, run: RunKey) -> JobStatus | None:
        if len(self._next.runs) >= MOST_RUNS:
            self._next = _Round()
        own, place = self._next, len(self._next.runs)
        own.runs.append(run)
        await anyio.lowlevel.checkpoint()  # so that calls which are made together join one round
        while own.answers is None:
            await (self._ask(own) if self._idle.is_set() else self._idle.wait())
        if isinstance(own.answers, KeelrackError):
            raise copy(own.answers)  # or all callers would share a traceback
        return own.answers[place]

    async def _ask(self, asked: _Round) -> None:
        self._idle.clear()
        if asked is self._next:
            self._next = _Round()
        try:
            asked.answers = await ask_runs(self._cluster, asked.runs)
        except KeelrackError as error:
            asked.answers = error
        finally:
            self._idle.set()
