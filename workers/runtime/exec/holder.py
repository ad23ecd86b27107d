"""The end of `keelrack exec` that agents and the Kubernetes executor share. Each supplies a `Runner`."""

import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Literal

import anyio
import anyio.abc
import msgspec
import structlog

from keelrack.events.errors import KeelrackError, first_error
from keelrack.events.jetstream.cluster import Cluster
from keelrack.events.owners import Forbidden
from keelrack.workers.runtime.answering import answer_users
from keelrack.workers.runtime.exec import protocol
from keelrack.workers.runtime.exec.protocol import PIECE_BYTES, WAIT_S, Close, ExecReply, Open, Read, Write

_MOST_OF_A_USER = 64

_requests: msgspec.msgpack.Decoder[protocol.Request] = msgspec.msgpack.Decoder(protocol.Request)
_log = structlog.get_logger()


class Session:
    """One command. `user` is None for an operator. Iterate over `input` for what the caller sends."""

    def __init__(self, request: Open, user: str | None) -> None:
        self.request, self.user = request, user
        self.heard_at = time.monotonic()
        self.scope = anyio.CancelScope()
        # Both are short, so that a slow reader holds up the writer, as a pipe would.
        self._inlet, self.input = anyio.create_memory_object_stream[Write](4)
        self._outlet, self._output = anyio.create_memory_object_stream[ExecReply](4)
        self._written, self._read, self._last_read = 0, 0, ExecReply()

    def require_owner(self, owner: str | None) -> None:
        """A runner calls this first, with the owner of the run that the rank belongs to."""
        if self.user not in (None, owner):
            raise Forbidden(f"job {self.request.job!r} does not belong to {self.user!r}")

    async def send(self, stream: Literal["stdout", "stderr"], data: bytes) -> None:
        for start in range(0, len(data), PIECE_BYTES):
            piece = data[start : start + PIECE_BYTES]
            await self._outlet.send(
                ExecReply(stdout=piece) if stream == "stdout" else ExecReply(stderr=piece)
            )

    async def run(self, runner: "Runner") -> None:
        """It stays after the command's end, until the caller has heard of it and closed."""
        with self.scope, self._inlet, self.input, self._outlet, self._output:
            try:
                last = ExecReply(exit_code=await runner(self))
            except Exception as raised:  # one command must not end the holder
                if not isinstance(error := first_error(raised), KeelrackError | OSError):
                    _log.exception("a command inside a job broke", job=self.request.job)
                last = ExecReply(error=str(error) or type(error).__name__)
            await self._outlet.send(last)
            await anyio.sleep_forever()

    async def answer(self, request: Write | Read) -> ExecReply:
        with anyio.move_on_after(WAIT_S):
            if isinstance(request, Write):
                if request.number == self._written:
                    await self._inlet.send(request)
                    self._written += 1
                return ExecReply()
            if request.number == self._read:
                self._last_read = await self._output.receive()
                self._read += 1
            return self._last_read if request.number == self._read - 1 >= 0 else ExecReply()
        return ExecReply(busy=True)


Runner = Callable[[Session], Awaitable[int]]
"""Runs a session's command and returns its exit code. It raises to refuse, and is cancelled on a hang-up."""


async def serve_exec(
    cluster: Cluster,
    holder: str,
    runner: Runner,
    *,
    task_status: anyio.abc.TaskStatus[None] = anyio.TASK_STATUS_IGNORED,
) -> None:
    """Answer until cancelled, which ends all commands. `holder` is a node's token, or PODS."""
    sessions: dict[tuple[str | None, str], Session] = {}
    under_way: set[tuple[str | None, str, type]] = set()

    async def answer(user: str | None, request: protocol.Request) -> ExecReply:
        key = user, request.session
        if isinstance(request, Open) and key not in sessions:
            if sum(each == user for each, _ in sessions) >= _MOST_OF_A_USER:
                return ExecReply(error=f"a user may run at most {_MOST_OF_A_USER} commands here at once")
            _log.info("a command is asked for inside a job", job=request.job, rank=request.rank, user=user)
            sessions[key] = Session(request, user)
            tasks.start_soon(sessions[key].run, runner)
        if (session := sessions.get(key)) is None:
            return ExecReply(error="the command was ended, since the connection to it was lost")
        session.heard_at = time.monotonic()
        if isinstance(request, Close):
            sessions.pop(key).scope.cancel()
        if isinstance(request, Open | Close):
            return ExecReply()
        if (turn := (*key, type(request))) in under_way:  # a repeat has overtaken the first
            return ExecReply(busy=True)
        under_way.add(turn)
        try:
            return await session.answer(request)
        finally:
            under_way.remove(turn)

    async def respond(body: bytes, user: str | None) -> bytes | None:
        with suppress(anyio.ClosedResourceError, anyio.BrokenResourceError, anyio.EndOfStream):
            return msgspec.msgpack.encode(await answer(user, _requests.decode(body)))
        return None  # the command was ended meanwhile

    async with anyio.create_task_group() as tasks:
        await tasks.start(
            answer_users, cluster, partial(protocol.exec_subject, cluster.name, holder), respond
        )
        task_status.started()
        while True:
            await anyio.sleep(WAIT_S)
            since = time.monotonic() - protocol.SILENCE_S
            for key in [key for key, session in sessions.items() if session.heard_at < since]:
                sessions.pop(key).scope.cancel()
