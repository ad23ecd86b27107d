"""The client for ordinary programs and notebooks: AsyncClient, on a thread of its own."""

import atexit
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Iterable
from contextlib import ExitStack
from typing import Any, Literal, Self, TypeVar, Unpack

from anyio.from_thread import start_blocking_portal

from keelrack.events.client.arguments import Access
from keelrack.events.client.asynchronous import ANSWER_S, AsyncClient
from keelrack.events.client.filters import FeedFilters, Filters
from keelrack.events.client.results import Receipt
from keelrack.events.errors import KeelrackError
from keelrack.events.schema import Event
from keelrack.events.schema.listing import PAGE_JOBS, FeedItem, JobPage
from keelrack.events.schema.reports import Explanation, JobStatus, Status

T = TypeVar("T")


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

    def submit(self, job: str, **fields: Any) -> Receipt:
        return self._call(lambda: self._client.submit(job, **fields))

    def cancel(self, job: str | int) -> Receipt:
        return self._call(lambda: self._client.cancel(job))

    def send(self, event: Event) -> Receipt:
        return self._call(lambda: self._client.send(event))

    def send_all(self, events: Iterable[Event], *, wait: bool = True) -> list[Receipt]:
        listed = list(events)  # a slow generator must not hold up the connection's thread
        return self._call(lambda: self._client.send_all(listed, wait=wait))

    def wait(
        self, job: str | int, until: Literal["running", "ended"] = "ended", timeout_s: float | None = None
    ) -> JobStatus:
        return self._call(lambda: self._client.wait(job, until, timeout_s))

    def watch(self, job: str | int) -> Generator[JobStatus, None, None]:
        return self._iterate(self._client.watch(job))

    def job(self, job: str | int) -> JobStatus:
        return self._call(lambda: self._client.job(job))

    def jobs(
        self, *, before: int | None = None, limit: int = PAGE_JOBS, **wanted: Unpack[Filters]
    ) -> JobPage:
        return self._call(lambda: self._client.jobs(before=before, limit=limit, **wanted))

    def explain(self, job: str | int) -> Explanation:
        return self._call(lambda: self._client.explain(job))

    def feed(
        self, after: int | None = None, **wanted: Unpack[FeedFilters]
    ) -> Generator[FeedItem, None, None]:
        return self._iterate(self._client.feed(after, **wanted))

    def position(self) -> int:
        return self._call(self._client.position)

    def dry_run(self, job: str, **fields: Any) -> Explanation:
        return self._call(lambda: self._client.dry_run(job, **fields))

    def status(self, most_waiting: int = 200) -> Status:
        return self._call(lambda: self._client.status(most_waiting))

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

        async def run() -> T:
            return await call()

        future = self._portal.start_task_soon(run)
        try:
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C, the call would otherwise keep the thread from ending
