"""An executor that starts nothing and confirms every command, for trying Keelrack out.

A job runs until it is cancelled, reaches its time limit or is completed by an event. One whose
command is `sleep N` succeeds N seconds after its latest start.
"""

import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import anyio
import anyio.abc

from keelrack.events.jetstream.cluster import Cluster
from keelrack.events.jetstream.streams import not_simulated, wait_for_cluster
from keelrack.events.schema import Command, JobCompleted, Stop
from keelrack.workers.executor.protocol import Executor, Progress
from keelrack.workers.executor.reports import report

_SLEEP = re.compile(r"sleep (\d{1,9}(?:\.\d+)?)([smhd]?)")
_UNIT_S = {"": 1, "s": 1, "m": 60, "h": 3_600, "d": 86_400}


@dataclass
class _Sleeper:
    generation: int
    scope: anyio.CancelScope = field(default_factory=anyio.CancelScope)


def _runs_on(command: Command) -> bool:
    return not isinstance(command, Stop) and command.restart_generation < command.generation


class _Simulated:
    def __init__(self, cluster: Cluster, tasks: anyio.abc.TaskGroup) -> None:
        self._cluster = cluster
        self._tasks = tasks
        self._sleepers: dict[str, _Sleeper] = {}

    async def execute(self, command: Command, progress: Progress) -> None:
        if sleeper := self._sleepers.get(command.job):
            if command.generation <= sleeper.generation or _runs_on(command):
                sleeper.generation = max(sleeper.generation, command.generation)
                return
            self._sleepers.pop(command.job).scope.cancel()
        if isinstance(command, Stop) or command.run is None:
            return
        if sleep := _SLEEP.fullmatch(" ".join(command.run.command)):
            sleeper = self._sleepers[command.job] = _Sleeper(command.generation)
            self._tasks.start_soon(self._sleep, command.job, sleeper, float(sleep[1]) * _UNIT_S[sleep[2]])

    async def _sleep(self, job: str, sleeper: _Sleeper, seconds: float) -> None:
        with sleeper.scope:
            await anyio.sleep(seconds)
            if self._sleepers.get(job) is sleeper:
                del self._sleepers[job]
                await report(self._cluster, JobCompleted(job=job, generation=sleeper.generation))


@asynccontextmanager
async def open_simulated(cluster: Cluster) -> AsyncIterator[Executor]:
    if not (await wait_for_cluster(cluster, "COMMANDS")).simulated:
        raise not_simulated(cluster)
    async with anyio.create_task_group() as tasks:
        yield _Simulated(cluster, tasks)
        tasks.cancel_scope.cancel()
