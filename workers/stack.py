"""The scheduler, an executor and the projector in one process, on their own NATS server or a given one."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import anyio
import anyio.abc

from keelrack.events.errors import KeelrackError
from keelrack.events.jetstream.cluster import Cluster, connect
from keelrack.events.jetstream.endpoint import Endpoint
from keelrack.workers.executor.protocol import OpenExecutor
from keelrack.workers.executor.service import serve_executor
from keelrack.workers.executor.simulated import open_simulated
from keelrack.workers.history import DATABASE
from keelrack.workers.history.projector import run_projector
from keelrack.workers.hosting.embedded.server import EmbeddedServer, embedded_server
from keelrack.workers.scheduler.service import SchedulerOptions, run_scheduler


@asynccontextmanager
async def run_stack(
    directory: Path,
    executor: OpenExecutor | None = open_simulated,
    *,
    endpoint: Endpoint | None = None,
    cluster: str = "default",
    port: int = 0,
    secured: bool = False,
    syncing: Path | None = None,
    options: SchedulerOptions | None = None,
) -> AsyncIterator[Cluster]:
    """Run the services for the length of the block, and give a client's connection to their cluster.

    Without an `endpoint` they get an embedded server on `port`. Whoever can submit a job to a real
    executor can run code, so with one that server always wants a token.
    """
    simulated = executor is open_simulated
    options = options or SchedulerOptions()
    options = replace(options, streams=replace(options.streams, simulated=simulated))
    async with AsyncExitStack() as stack:
        if endpoint is None:
            Endpoint(cluster=cluster)  # a bad name is refused before anything is made
            secured = secured or not (executor is None or simulated)
            server = stack.enter_context(embedded_server(directory, port, secured=secured, syncing=syncing))
            endpoint = Endpoint(server.url, cluster, token=server.token)
            await stack.enter_async_context(running(_watch, server))
        services = await stack.enter_async_context(connect(endpoint, patient=True))
        # They stop in the reverse order, so the projector's last copy has the scheduler's last record.
        await stack.enter_async_context(running(_project, services, directory))
        await stack.enter_async_context(running(run_scheduler, services, options))
        if executor:
            await stack.enter_async_context(running(serve_executor, services, executor))
        yield await stack.enter_async_context(connect(endpoint))


@asynccontextmanager
async def running(service: Callable[..., Awaitable[None]], *args: object) -> AsyncIterator[Any]:
    """Run a service until the block has ended, however it ends, and give what the service started with."""
    scope = anyio.CancelScope()

    async def run(task_status: anyio.abc.TaskStatus[Any]) -> None:
        with scope:
            await service(*args, task_status=task_status)

    async with anyio.create_task_group() as tasks:
        started = await tasks.start(run)
        scope.shield = True
        try:
            yield started
        finally:
            scope.cancel()


async def _project(cluster: Cluster, directory: Path, *, task_status: anyio.abc.TaskStatus[None]) -> None:
    task_status.started()
    await run_projector(cluster, directory / DATABASE, archive=directory / "archive")


async def _watch(server: EmbeddedServer, *, task_status: anyio.abc.TaskStatus[None]) -> None:
    """The services would wait for ever for a server that nobody is going to start again."""
    task_status.started()
    while (code := server.process.poll()) is None:  # noqa: ASYNC110 (a Popen cannot be awaited)
        await anyio.sleep(0.5)
    raise KeelrackError(f"nats-server ended with code {code}; its log is {server.log}")
