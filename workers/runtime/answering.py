"""How agents and the Kubernetes executor answer users' requests, for output and for `keelrack exec`.

A user asks on a subject that ends in their name, and NATS permissions keep them to those. So the subject
tells who asks. An operator asks on one that has no name, and is the user None.
"""

from collections.abc import Awaitable, Callable
from functools import partial

import anyio
import anyio.abc
import msgspec
import nats.errors
import structlog
from nats.aio.msg import Msg

from keelrack.events.codec import encode
from keelrack.events.errors import KeelrackError
from keelrack.events.jetstream.cluster import Cluster
from keelrack.events.jetstream.queries import asker_of, goes_to_an_inbox
from keelrack.workers.runtime.logs.protocol import (
    PODS,
    FindLogs,
    Piece,
    RankLog,
    ReadLog,
    find_subject,
    read_subject,
)

_READS_AT_ONCE = 8
_UNANSWERABLE = (msgspec.DecodeError, ValueError, OverflowError, RecursionError, KeelrackError, OSError)

_log = structlog.get_logger()


async def answer_users(
    cluster: Cluster,
    subject_of: Callable[[str | None], str],
    answer: Callable[[bytes, str | None], Awaitable[bytes | None]],
    queue: str = "",
    *,
    task_status: anyio.abc.TaskStatus[None],
) -> None:
    """Answer until cancelled, each request in a task of its own. `answer` gets its body and its user."""

    async def respond(message: Msg) -> None:
        try:
            if (reply := await answer(message.data, asker_of(message))) is not None:
                await cluster.nc.publish(message.reply, reply)
        except (*_UNANSWERABLE, nats.errors.Error) as error:
            _log.warning("could not answer a request", subject=message.subject, cause=repr(error))

    async def receive(message: Msg) -> None:
        if goes_to_an_inbox(message):
            tasks.start_soon(respond, message)

    async with (
        anyio.create_task_group() as tasks,
        cluster.listening(subject_of(None), receive, queue=queue),
        cluster.listening(subject_of("*"), receive, queue=queue),
    ):
        task_status.started()
        await anyio.sleep_forever()


async def serve_logs(
    cluster: Cluster,
    holder: str,
    find: Callable[[str, str | None], Awaitable[list[RankLog]]],
    read: Callable[[ReadLog, str | None], Awaitable[Piece]],
    *,
    task_status: anyio.abc.TaskStatus[None] = anyio.TASK_STATUS_IGNORED,
) -> None:
    """`holder` is a node's token, or PODS. `find` gets a job's name, and both get the user who asks."""
    queue = "executors" if holder == PODS else ""  # each of those has every pod's output, so one answers
    finding, reading = anyio.Semaphore(_READS_AT_ONCE), anyio.Semaphore(_READS_AT_ONCE)

    async def answer_find(body: bytes, user: str | None) -> bytes | None:
        async with finding:
            logs = await find(msgspec.json.decode(body, type=FindLogs).job, user)
        return encode(logs) if logs else None

    async def answer_read(body: bytes, user: str | None) -> bytes:
        try:
            async with reading:
                piece = await read(msgspec.json.decode(body, type=ReadLog), user)
        except KeelrackError as error:
            piece = Piece(error=f"the output cannot be read: {error}")
        return msgspec.msgpack.encode(piece)

    async with anyio.create_task_group() as tasks:
        await tasks.start(answer_users, cluster, partial(find_subject, cluster.name), answer_find, queue)
        await tasks.start(
            answer_users, cluster, partial(read_subject, cluster.name, holder), answer_read, queue
        )
        task_status.started()
