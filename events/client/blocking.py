"""The client for ordinary programs and notebooks: AsyncClient, on a thread of its own."""

import atexit
import functools
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Iterable
from contextlib import ExitStack
from typing import Concatenate, ParamSpec, Self, TypeVar, Unpack

from anyio.from_thread import start_blocking_portal

from keelrack.events.client.arguments import Access, FeedFilters
from keelrack.events.client.asynchronous import ANSWER_S, AsyncClient
from keelrack.events.client.results import Receipt
from keelrack.events.errors import KeelrackError
from keelrack.events.schema import Event
from keelrack.events.schema.listing import FeedItem
from keelrack.events.schema.reports import JobStatus

P = ParamSpec("P")
T = TypeVar("T")


def _blocking(
    method: Callable[Concatenate[AsyncClient, P], Awaitable[T]],
) -> Callable[Concatenate["Client", P], T]:
    @functools.wraps(method)
    def call(self: "Client", /, *args: P.args, **named: P.kwargs) -> T:
        return self._call(lambda: method(self._client, *args, **named))

    return call


class Client:
    """Connects at once; use it in `with`, or call `close`. Any number of threads may share one.

    Arguments and methods are those of AsyncClient, which describes them.
    """

    def __init__(
        self,
        url: str | None = None,
        cluster: str | None = None,
        *,
        source: str | None = None,
        answer_s: float = ANSWER_S,
        **access: Unpack[Access],
    ) -> None:
        client = AsyncClient(url, cluster, source=source, answer_s=answer_s, **access)
        with ExitStack() as stack:
            self._portal = stack.enter_context(start_blocking_portal())
            self._client = stack.enter_context(self._portal.wrap_async_context_manager(client))
            self._stack: ExitStack | None = stack.pop_all()
        atexit.register(self.close)  # later than that, the thread is frozen and could not be joined

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        stack, self._stack = self._stack, None
        if stack:
            atexit.unregister(self.close)
            stack.close()

    submit = _blocking(AsyncClient.submit)
    cancel = _blocking(AsyncClient.cancel)
    send = _blocking(AsyncClient.send)
    wait = _blocking(AsyncClient.wait)
    job = _blocking(AsyncClient.job)
    jobs = _blocking(AsyncClient.jobs)
    explain = _blocking(AsyncClient.explain)
    position = _blocking(AsyncClient.position)
    dry_run = _blocking(AsyncClient.dry_run)
    status = _blocking(AsyncClient.status)

    def send_all(self, events: Iterable[Event], *, wait: bool = True) -> list[Receipt]:
        listed = list(events)  # a slow generator must not hold up the connection's thread
        return self._call(lambda: self._client.send_all(listed, wait=wait))

    def watch(self, job: str | int) -> Generator[JobStatus, None, None]:
        return self._iterate(self._client.watch(job))

    def feed(
        self, after: int | None = None, **wanted: Unpack[FeedFilters]
    ) -> Generator[FeedItem, None, None]:
        return self._iterate(self._client.feed(after, **wanted))

    def _iterate(self, items: AsyncGenerator[T, None]) -> Generator[T, None, None]:
        try:
            while item := self._call(lambda: anext(items, None)):
                yield item
        except GeneratorExit:
            if self._stack:
                self._call(items.aclose)
            raise

    def _call(self, call: Callable[[], Awaitable[T]]) -> T:
        if self._stack is None:
            raise KeelrackError("the client is closed")
        future = self._portal.start_task_soon(call)
        try:
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C, the call would otherwise keep the thread from ending
