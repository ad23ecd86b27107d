"""The caller's end of `keelrack exec`."""

import time
from collections.abc import AsyncIterable, Awaitable, Callable
from contextlib import suppress
from itertools import count

import anyio
import msgspec
import nats.errors
from msgspec.structs import replace

from keelrack.events.errors import KeelrackError
from keelrack.events.jetstream.cluster import Cluster
from keelrack.events.tasks import beside, last_words
from keelrack.workers.runtime.exec import protocol
from keelrack.workers.runtime.exec.protocol import (
    SILENCE_S,
    WAIT_S,
    Close,
    ExecReply,
    Open,
    Read,
    Request,
    Write,
)
from keelrack.workers.runtime.logs.protocol import PODS, node_token

_ANSWER_S = 4 * WAIT_S


async def run_inside(
    cluster: Cluster,
    node: str,
    request: Open,
    typed: AsyncIterable[Write],
    show: Callable[[ExecReply], Awaitable[None]],
) -> int:
    """Run the command beside the rank on that node, and return its exit code. `typed` needs no numbers."""
    subject = await _open(cluster, node, request)

    async def write() -> None:
        numbers = count()
        with suppress(KeelrackError):  # reading tells of it too
            async for each in typed:
                await _insist(cluster, subject, replace(each, number=next(numbers)))

    async def keep_alive() -> None:
        """Nothing is read while `show` waits, and a `Read` that is out of turn takes nothing."""
        while True:
            await anyio.sleep(SILENCE_S / 6)
            await _ask(cluster, subject, Read(session=request.session, number=-1))

    try:
        async with beside(keep_alive, write):
            for number in count():
                answer = await _insist(cluster, subject, Read(session=request.session, number=number))
                if answer.exit_code is not None:
                    break
                await show(answer)
    finally:
        with last_words(WAIT_S):
            await _ask(cluster, subject, Close(session=request.session))
    return answer.exit_code or 0


async def _open(cluster: Cluster, node: str, request: Open) -> str:
    """The subject of the rank's holder, which is the node's agent or else the Kubernetes executor."""
    started = time.monotonic()
    for holder in node_token(node), PODS:
        subject = protocol.exec_subject(cluster.name, holder, cluster.endpoint.owner)
        if await _ask(cluster, subject, request):
            return subject
        cluster.check_access(started)
    raise KeelrackError(f"neither an agent of node {node} nor a Kubernetes executor answers")


async def _insist(cluster: Cluster, subject: str, request: Request) -> ExecReply:
    heard_at = time.monotonic()
    while (answer := await _ask(cluster, subject, request)) is None or answer.busy:
        if answer:
            heard_at = time.monotonic()
        elif time.monotonic() - heard_at > SILENCE_S:
            raise KeelrackError("the connection to the command was lost, which ends it")
        await anyio.sleep(0.05)
    return answer


async def _ask(cluster: Cluster, subject: str, request: Request) -> ExecReply | None:
    try:
        reply = await cluster.nc.request(subject, msgspec.msgpack.encode(request), timeout=_ANSWER_S)
    except (TimeoutError, OSError, nats.errors.Error):
        return None
    if (answer := msgspec.msgpack.decode(reply.data, type=ExecReply)).error is not None:
        raise KeelrackError(answer.error)
    return answer
