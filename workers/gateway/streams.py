"""Answers that go on as server-sent events: the feed of jobs' notices, and a job's output."""

import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Annotated

import anyio
from msgspec import Meta, Struct
from sse_starlette import EventSourceResponse, ServerSentEvent
from starlette.exceptions import HTTPException

from keelrack.events.codec import encode
from keelrack.events.errors import KeelrackError
from keelrack.events.jetstream.errors import FeedGap
from keelrack.events.jetstream.job_feed import FeedFilter, follow_feed, start_of
from keelrack.workers.gateway.calls import Call, Number, read_parameters

KEEP_ALIVE_S = 10.0

_Send = Callable[[ServerSentEvent], Awaitable[None]]


class FeedParameters(FeedFilter, frozen=True):
    after: (
        Annotated[Number, Meta(description="The last position that you have, or else the oldest.")] | None
    ) = None


async def feed(call: Call) -> tuple[int, object]:
    """The header wins over `after`, because a browser comes back with the address that it began with."""
    cluster, wanted = call.client.connection, call.parameters(FeedParameters)
    after = wanted.after
    if last_id := call.request.headers.get("last-event-id"):
        after = read_parameters({"after": [last_id]}, FeedParameters).after
    try:
        start = await start_of(cluster, after)
    except FeedGap as error:
        raise HTTPException(410, str(error)) from None

    async def pour(send: _Send) -> None:
        """An id with no data is no event. It keeps the connection alive, and the caller's position fresh."""
        await send(_event(id=start, retry=1000))
        # The stream just ends if the feed breaks. The caller comes back with its last id, and is told then.
        with suppress(KeelrackError):
            async with follow_feed(cluster, start, wanted) as reader:
                while True:
                    until = time.monotonic() + KEEP_ALIVE_S
                    while (left_s := until - time.monotonic()) > 0:
                        for item in await reader.read(left_s):
                            await send(_event(item, id=item.position))
                            until = time.monotonic() + KEEP_ALIVE_S
                    await send(_event(id=reader.position))

    return 200, _stream(pour, call.closing, ping_s=0)


def _event(
    data: Struct | None = None, *, id: int | None = None, event: str | None = None, retry: int | None = None
) -> ServerSentEvent:
    text = None if data is None else encode(data).decode()
    return ServerSentEvent(text, id=None if id is None else str(id), event=event, retry=retry, sep="\n")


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
