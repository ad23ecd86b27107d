"""Answers that go on as server-sent events: the feed of jobs' notices, and a job's output."""

import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Annotated, Any

import anyio
from msgspec import Meta, Struct
from sse_starlette import EventSourceResponse, ServerSentEvent
from starlette.exceptions import HTTPException

from keelrack.events.codec import encode
from keelrack.events.errors import KeelrackError
from keelrack.events.jetstream.job_feed import FeedFilter, follow_feed, start_of
from keelrack.events.schema import limits
from keelrack.events.schema.fields import Count, JobId
from keelrack.workers.gateway.calls import Call, Number, read_parameters
from keelrack.workers.runtime.logs import Selection, read_lines

KEEP_ALIVE_S = 10.0

_After = Annotated[Number, Meta(description="The last position that you have, or else the oldest.")]
_Send = Callable[[ServerSentEvent], Awaitable[None]]


class FeedParameters(FeedFilter, frozen=True):
    after: _After | None = None


class LogParameters(Struct, forbid_unknown_fields=True):
    job_id: Annotated[JobId, Meta(description="Only this run of the name.")] | None = None
    rank: Annotated[int, Meta(ge=0, lt=limits.JOB_NODES, description="Only this rank.")] | None = None
    tail: Annotated[Count, Meta(description="Only so many of each rank's last lines.")] | None = None
    follow: Annotated[bool, Meta(description="Go on until the job has ended.")] = False
    all: Annotated[bool, Meta(description="Also the runs before the job last started or moved.")] = False


class LogLine(Struct):
    """A line of output. An event of the type `warning`, `error` or `end` has a `message` instead."""

    rank: int
    node: str
    start: int
    text: str


class LogRemark(Struct):
    message: str


async def feed(call: Call) -> EventSourceResponse:
    """The header wins over `after`, because a browser comes back with the address that it began with."""
    cluster, wanted = call.client.connection, call.parameters(FeedParameters)
    after = wanted.after
    if last_id := call.request.headers.get("last-event-id"):
        after = read_parameters({"after": [last_id]}, FeedParameters).after
    start = await start_of(cluster, after)

    async def pour(send: _Send) -> None:
        """An id with no data is no event. It keeps the connection alive, and the caller's position fresh."""
        await send(_event(id=str(start), retry=1000))
        # The stream just ends if the feed breaks. The caller comes back with its last id, and is told then.
        with suppress(KeelrackError):
            async with follow_feed(cluster, start, wanted) as reader:
                while True:
                    until = time.monotonic() + KEEP_ALIVE_S
                    while (left_s := until - time.monotonic()) > 0:
                        for item in await reader.read(left_s):
                            await send(_event(item, id=str(item.position)))
                            until = time.monotonic() + KEEP_ALIVE_S
                    await send(_event(id=str(reader.position)))

    return _stream(pour, call.closing, ping_s=0)


async def logs(call: Call) -> EventSourceResponse:
    """The nodes check the owner again, since an earlier job of the name may have been another user's."""
    wanted, user = call.parameters(LogParameters), call.request.user
    job = await call.client.job(wanted.job_id or call.job)
    if job.job != call.job:
        raise HTTPException(404, f"the job with the id {job.job_id} is not called {call.job!r}")
    if user is not None and job.user != user:
        raise HTTPException(403, f"job {job.job!r} does not belong to {user!r}, who may not read its output")
    selection = Selection(wanted.rank, wanted.all, wanted.tail, wanted.follow, wanted.job_id)

    async def pour(send: _Send) -> None:
        warnings: list[str] = []

        async def warn() -> None:
            while warnings:
                await send(_event(LogRemark(warnings.pop(0)), event="warning"))

        last = _event(LogRemark("there is no more output"), event="end")
        try:
            lines = read_lines(call.client.connection, job.job, selection, warnings.append, user=user)
            async for log, text in lines:
                await warn()
                await send(_event(LogLine(log.rank, log.node, log.start, text)))
        except KeelrackError as error:
            last = _event(LogRemark(str(error)), event="error")
        await warn()
        await send(last)

    return _stream(pour, call.closing, ping_s=KEEP_ALIVE_S)


def _event(data: Struct | None = None, **fields: Any) -> ServerSentEvent:
    return ServerSentEvent(None if data is None else encode(data).decode(), sep="\n", **fields)


def _stream(
    pour: Callable[[_Send], Awaitable[None]], closing: anyio.Event, ping_s: float
) -> EventSourceResponse:
    """It goes on until `pour` returns, the caller hangs up, or the gateway is `closing`."""
    outlet, events = anyio.create_memory_object_stream[ServerSentEvent]()

    async def run() -> None:
        async def until_poured() -> None:
            await pour(outlet.send)
            tasks.cancel_scope.cancel()

        async with outlet, anyio.create_task_group() as tasks:
            tasks.start_soon(until_poured)
            await closing.wait()
            tasks.cancel_scope.cancel()

    headers = {"X-Content-Type-Options": "nosniff"}
    return EventSourceResponse(events, headers=headers, ping=ping_s, sep="\n", data_sender_callable=run)
