"""One reader of the cluster's notices for a whole client, however many calls are waiting to hear."""

import asyncio
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from contextlib import AsyncExitStack, contextmanager, suppress

import anyio
from nats.aio.msg import Msg

from keelrack.events.errors import KeelrackError, Unavailable
from keelrack.events.jetstream.cluster import Cluster
from keelrack.events.jetstream.notices import Heard, decode_notice, follow_notices
from keelrack.events.jetstream.reader import StreamMessage
from keelrack.events.schema import Accepted, Duplicate, JobEnded, JobNotice, Reject


class Listener:
    """The notices that one call waits for."""

    def __init__(self) -> None:
        self.queue: asyncio.Queue[Heard | KeelrackError] = asyncio.Queue()
        self.ends: dict[int, JobEnded] = {}  # by the run's id

    async def next(self, timeout_s: float) -> Heard | None:
        """None if nothing came in time. Raises whatever ended the reader."""
        heard = None
        with anyio.move_on_after(timeout_s):
            heard = await self.queue.get()
        if isinstance(heard, KeelrackError):
            raise heard
        return heard


class NoticeRouter:
    """A verdict goes to those who listen for its `(source, id)`, a job's notice to those for its name.

    The reader is a task of its own and not part of a task group, which would wrap the errors of the
    caller's `async with` block in an ExceptionGroup.
    """

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._listeners: dict[Hashable, list[Listener]] = defaultdict(list)
        self._task: asyncio.Task[None] | None = None
        self._scope = anyio.CancelScope()
        self._opened = asyncio.Event()
        self._error: KeelrackError | None = None
        self._opening = asyncio.Lock()
        self._doubted = False
        self._heard_once: set[tuple[Hashable, int]] = set()  # of a user's verdicts, which come two ways

    async def open(self) -> None:
        """Return once no later notice can be missed."""
        async with self._opening:
            if self._doubted and not self._listeners:
                self._doubted = False
                await self.close()
            if self._task is None or self._task.done():
                self._scope, self._opened, self._error = anyio.CancelScope(), asyncio.Event(), None
                self._task = asyncio.create_task(self._run())
        await self._opened.wait()
        if self._error:
            raise self._error

    def doubt(self) -> None:
        """Start afresh when possible: a restored cluster counts its notices from 1, behind the reader."""
        self._doubted = True

    async def close(self) -> None:
        self._scope.cancel()
        if self._task:
            with anyio.CancelScope(shield=True):
                await self._task

    @contextmanager
    def listen(self, keys: Iterable[Hashable]) -> Iterator[Listener]:
        listener, distinct = Listener(), set(keys)
        for key in distinct:
            self._listeners[key].append(listener)
        try:
            yield listener
        finally:
            for key in distinct:
                self._listeners[key].remove(listener)
                if not self._listeners[key]:
                    del self._listeners[key]

    async def _run(self) -> None:
        error = KeelrackError(f"the client of {self._cluster} is closed")
        heard_live = ("accepted", "reject", "duplicate") if self._cluster.endpoint.owner else ()
        try:
            with self._scope:
                async with AsyncExitStack() as stack:
                    for verdict in heard_live:
                        subject = self._cluster.subject("notices", verdict)
                        await stack.enter_async_context(self._cluster.listening(subject, self._hear_live))
                    notices = await stack.enter_async_context(follow_notices(self._cluster))
                    self._opened.set()
                    while True:
                        with suppress(Unavailable):  # the reader keeps its place through an outage
                            for heard in await notices.read():
                                self._deliver(heard)
        except KeelrackError as raised:
            error = raised
        finally:
            self._error = error
            self._opened.set()
            for listener in {each for listeners in self._listeners.values() for each in listeners}:
                listener.queue.put_nowait(error)

    async def _hear_live(self, message: Msg) -> None:
        """A user reads a mirror of the notices, which can be 20 s late. Their verdicts must not be."""
        live = StreamMessage(0, 0, message.subject, message.data, None)
        if heard := await decode_notice(self._cluster, live, spilled=False):
            self._deliver(heard)

    def _deliver(self, heard: Heard) -> None:
        key: Hashable
        match heard.notice:
            case Accepted() | Reject() | Duplicate():
                key = (heard.source or "", heard.id)
                if (key, heard.seq) in self._heard_once:  # or it would answer a repeat of its event
                    self._heard_once.remove((key, heard.seq))
                    return
                if self._cluster.endpoint.owner and key in self._listeners:
                    self._heard_once.add((key, heard.seq))
            case JobNotice(job=job):
                key = job
            case _:
                return
        for listener in self._listeners.get(key, ()):
            if isinstance(heard.notice, JobEnded):
                listener.ends[heard.notice.job_id] = heard.notice
            listener.queue.put_nowait(heard)
