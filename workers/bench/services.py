"""Measures the services on a real NATS server, each in a process of its own as in a deployment.

The benchmark plays the publisher and, while it times swaps, the worker. All work is synthetic.
"""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from statistics import median, quantiles

import anyio
import anyio.abc
import psutil

from keelrack.events import schema
from keelrack.events.codec import encode
from keelrack.events.errors import KeelrackError
from keelrack.events.jetstream.cluster import Cluster, connect
from keelrack.events.jetstream.commands import CommandQueue, open_queue
from keelrack.events.jetstream.endpoint import Endpoint
from keelrack.events.jetstream.inbox import publish_event, publish_events
from keelrack.events.jetstream.journal import last_head
from keelrack.events.jetstream.queries import ask_job
from keelrack.events.jetstream.streams import wait_for_cluster
from keelrack.events.schema import Command, JobCompleted, JobSubmitted, NodeFailed
from keelrack.replay.bench.figures import Figure
from keelrack.workers.bench.nodes import own_environment, python
from keelrack.workers.bench.trial import projected
from keelrack.workers.history import DATABASE
from keelrack.workers.hosting.embedded.server import embedded_server, start_tethered, stop_tethered

_RACKS = 128
_WATCHED = "watched"
_LOAD_PER_S = 1_000
_WAVE_JOBS = 500
_TIMEOUT_S = 900


async def measure(scratch: Path, quick: bool) -> list[Figure]:
    with anyio.move_on_after(_TIMEOUT_S):
        async with _cluster(scratch / "swaps") as (cluster, _):
            figures = await _swaps(cluster, *((100, 3, 4_000) if quick else (1_000, 20, 40_000)))
        folder = scratch / "sustained"
        async with _cluster(folder, ["executor"], ["projector", "--db", DATABASE]) as (cluster, scheduler):
            return figures + await _sustained(cluster, folder / DATABASE, scheduler, 10 if quick else 100)
    raise KeelrackError(f"the services did not get through the benchmark in {_TIMEOUT_S} s")


@asynccontextmanager
async def _cluster(folder: Path, *services: list[str]) -> AsyncIterator[tuple[Cluster, psutil.Process]]:
    """Start a server, a scheduler with its racks, and more `services`. Also give the scheduler's process."""

    def start(args: list[str]) -> psutil.Process:
        argv = python("keelrack", *args, "--url", server.url, "--log-level", "error")
        stack.callback(stop_tethered, process := start_tethered([*argv], folder, 2, env=own_environment()))
        return psutil.Process(process.pid)

    async with AsyncExitStack() as stack:
        server = stack.enter_context(embedded_server(folder))
        cluster = await stack.enter_async_context(connect(Endpoint(server.url), patient=True))
        scheduler = start(["scheduler", "--simulated"])
        await wait_for_cluster(cluster, "EVENTS")
        settings = schema.SettingsChange(quarantine_failures=0)  # the same few nodes fail over and over
        await publish_event(cluster, schema.PolicyChanged(settings=settings))
        for rack in range(_RACKS):
            nodes = tuple(f"r{rack}-n{node}" for node in range(18))
            await publish_event(cluster, schema.RackRegistered(rack=f"r{rack}", nodes=nodes))
        for args in services:
            start(args)
        yield cluster, scheduler


class _Worker:
    """Confirms every command, and hands on the watched job's with the time that each came."""

    def __init__(self, cluster: Cluster) -> None:
        self.watched: asyncio.Queue[tuple[Command, float]] = asyncio.Queue()
        self.started: list[str] = []
        self._cluster = cluster

    async def run(self, queue: CommandQueue, tasks: anyio.abc.TaskGroup) -> None:
        while True:
            deliveries, came_at = await queue.take(), time.perf_counter()
            commands = [await delivery.command() for delivery in deliveries]
            tasks.start_soon(self._confirm, commands, came_at)
            for delivery in deliveries:
                await delivery.done()

    async def _confirm(self, commands: list[Command], came_at: float) -> None:
        confirmations = (schema.CommandSucceeded(job=c.job, generation=c.generation) for c in commands)
        await publish_events(self._cluster, confirmations)
        for command in commands:
            if command.job == _WATCHED:
                self.watched.put_nowait((command, came_at))
            elif command.slices:
                self.started.append(command.job)


async def _swaps(cluster: Cluster, times: int, load_s: float, flood: int) -> list[Figure]:
    await cluster.js.add_stream(name="BARE", subjects=["bare"])
    worker = _Worker(cluster)
    async with open_queue(cluster) as queue, anyio.create_task_group() as tasks:
        tasks.start_soon(worker.run, queue, tasks)
        await publish_event(cluster, JobSubmitted(job=_WATCHED, nodes=16))
        node = (await worker.watched.get())[0].slices[0].nodes[0]

        async def swap_ms() -> float:
            nonlocal node
            await anyio.sleep(0.005)
            began = time.perf_counter()
            await cluster.js.publish(cluster.subject("events", "node.failed"), encode(NodeFailed(node=node)))
            swap, came_at = await worker.watched.get()
            await publish_event(cluster, schema.NodeRecovered(node=node))
            node = swap.slices[0].nodes[0]
            return (came_at - began) * 1e3

        async def bare_ms() -> float:
            await anyio.sleep(0.005)
            began = time.perf_counter()
            for _ in range(3):
                await cluster.js.publish("bare", encode(NodeFailed(node=node)))
            return (time.perf_counter() - began) * 1e3

        pairs = [(await bare_ms(), await swap_ms()) for _ in range(times)]
        bare, idle = map(median, zip(*pairs, strict=True))
        first, began = await _last_seq(cluster), time.perf_counter()
        tasks.start_soon(_load, cluster, worker, load_s)
        loaded: list[float] = []
        while len(loaded) < 2 or time.perf_counter() - began < load_s:
            loaded.append(await swap_ms())
        rate = (await _last_seq(cluster) - first) / (time.perf_counter() - began)
        sweep = (JobSubmitted(job=f"sweep{n}", gpus=1, user="sweeper") for n in range(flood))
        flooding, flooded = asyncio.ensure_future(publish_events(cluster, sweep)), [await swap_ms()]
        while not flooding.done():
            flooded.append(await swap_ms())
        await flooding
        flooded += [await swap_ms() for _ in range(10)]
        tasks.cancel_scope.cancel()
    p99, longest = quantiles(loaded, n=100, method="inclusive")[98], max(flooded)
    return [
        Figure("Three bare acknowledged publishes, median", bare, "ms"),
        Figure("node.failed published to swap received, idle, median", idle, "ms", at_most=3 * bare),
        Figure("The same under 1,000 events/s, p99", p99, "ms", at_most=50),
        Figure("That load, as the journal counts it", rate, "events/s", at_least=_LOAD_PER_S),
        Figure(f"A swap in and behind a flood of {flood:,} submissions, the longest", longest, "ms", 1_000),
    ]


async def _load(cluster: Cluster, worker: _Worker, seconds: float) -> None:
    """Jobs are submitted, confirmed and completed: three events each, at a steady rate."""
    began, submitted = time.perf_counter(), 0
    while (elapsed_s := time.perf_counter() - began) < seconds:
        due = int(elapsed_s * _LOAD_PER_S / 3 * 1.05)  # a little over, for the events still on their way
        events: list[schema.Event] = [JobSubmitted(job=f"j{n}") for n in range(submitted, due)]
        events += [JobCompleted(job=job) for job in worker.started]
        submitted, worker.started = due, []
        await publish_events(cluster, events)
        await anyio.sleep(0.003)


async def _sustained(cluster: Cluster, database: Path, scheduler: psutil.Process, waves: int) -> list[Figure]:
    """The clock stops when the projector's published copy has the last record."""

    def jobs(wave: int) -> list[str]:
        return [f"j{wave}-{n}" for n in range(_WAVE_JOBS)] if 0 <= wave < waves else []

    async def running(job: str) -> None:
        while (status := await ask_job(cluster, job)) is None or status.state != "running":  # noqa: ASYNC110
            await anyio.sleep(0.005)

    await publish_event(cluster, JobSubmitted(job=_WATCHED))
    await running(_WATCHED)
    await projected(database, first := await _last_seq(cluster))
    began, cpu_s = time.perf_counter(), sum(scheduler.cpu_times()[:2])
    for wave in range(waves + 2):
        # A wave ends two waves later, so that the services never wait for the publisher.
        submissions = (JobSubmitted(job=job, nodes=1 + n % 2) for n, job in enumerate(jobs(wave)))
        await publish_events(cluster, submissions)
        if ending := jobs(wave - 2):
            await running(ending[-1])
            await publish_events(cluster, (JobCompleted(job=job) for job in ending))
    await running(_WATCHED)  # a query waits for the inbox's backlog
    last, journaled_at = await _last_seq(cluster), time.perf_counter()
    cpu_s = sum(scheduler.cpu_times()[:2]) - cpu_s
    await projected(database, last, _TIMEOUT_S)
    events, ended = last - first, time.perf_counter()
    rate = events / (ended - began)
    return [
        Figure("Sustained through NATS, journal, commands and history", rate, "events/s", at_least=5_000),
        Figure("The history's lag at the end of that", ended - journaled_at, "s"),
        Figure("The scheduler's CPU time for each of those events", cpu_s / events * 1e6, "µs"),
    ]


async def _last_seq(cluster: Cluster) -> int:
    head = await last_head(cluster)
    return head.last if head else 0
