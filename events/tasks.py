"""What asynchronous code everywhere needs: trying again, tasks beside a block, and cleaning up."""

import math
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any, TypeVar

import anyio
import nats.errors
from tenacity import AsyncRetrying, retry_if_exception_type, stop_after_delay, wait_fixed

from keelrack.events.errors import KeelrackError

T = TypeVar("T")


async def keep_trying(
    attempt: Callable[[], Awaitable[T]],
    errors: type[Exception] | tuple[type[Exception], ...],
    *,
    every_s: float,
    for_s: float = math.inf,
    tell: Callable[[Any], None] = lambda error: None,
) -> T:
    """Call `attempt` until it raises none of `errors`, and `tell` each. After `for_s`, the last is raised."""

    async def once() -> T:  # tenacity would not await what a lambda returns
        return await attempt()

    return await AsyncRetrying(
        sleep=anyio.sleep,
        retry=retry_if_exception_type(errors),
        wait=wait_fixed(every_s),
        stop=stop_after_delay(for_s),
        before_sleep=lambda call: tell(call.outcome and call.outcome.exception()),
        reraise=True,
    )(once)


@asynccontextmanager
async def beside(*chores: Callable[[], Coroutine[Any, Any, object]]) -> AsyncIterator[None]:
    """Run the chores until the block ends. An error ends them all, and if it is alone is in no group."""
    try:
        async with anyio.create_task_group() as tasks:
            for chore in chores:
                tasks.start_soon(chore)
            yield
            tasks.cancel_scope.cancel()
    except ExceptionGroup as group:
        if len(group.exceptions) == 1:
            raise group.exceptions[0] from group.exceptions[0].__cause__
        raise


@contextmanager
def last_words(limit_s: float = 1.0) -> Iterator[None]:
    """For a courtesy on the way out. It gets a moment even after a cancellation, and NATS may fail it."""
    with anyio.move_on_after(limit_s, shield=True), suppress(OSError, nats.errors.Error, KeelrackError):
        yield
