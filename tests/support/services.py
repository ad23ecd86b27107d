"""Running services inside a test's event loop, and waiting for what they do."""

import asyncio
import inspect
from contextlib import asynccontextmanager

import anyio

from keelrack.events.jetstream.journal import follow_journal
from tests.support.processes import PATIENCE_S


@asynccontextmanager
async def background(service, *args):
    """Run `service(*args, task_status=...)` for the length of the block, and give what it started with.

    It gets a task of its own, because pytest-asyncio enters and leaves a fixture in different tasks.
    """
    started = asyncio.get_running_loop().create_future()
    leave = asyncio.Event()

    async def host():
        async with anyio.create_task_group() as tasks:
            started.set_result(await tasks.start(service, *args))
            await leave.wait()
            tasks.cancel_scope.cancel()

    task = asyncio.create_task(host())
    await asyncio.wait([started, task], return_when=asyncio.FIRST_COMPLETED)
    try:
        yield started.result() if started.done() else await task
    finally:
        leave.set()
        await task


async def eventually(probe, timeout_s=PATIENCE_S):
    """Call `probe`, plain or async, until it gives something true, and return that."""
    with anyio.fail_after(timeout_s):
        while True:
            result = probe()
            if result := await result if inspect.isawaitable(result) else result:
                return result
            await anyio.sleep(0.03)


async def journal_records(cluster):
    async with follow_journal(cluster) as journal:
        return [record async for entry in journal.backlog() for record in entry.records()]
