"""Answers `keelrack exec` by way of Kubernetes' own exec.

That is a WebSocket on which the first byte of each message names a channel. It has two flaws to work round:

- The API server closes it as soon as the process ends. If anything of ours is unread by then, TCP resets the
  connection, and the last output and the exit code are lost. So the process is a shell that outlives the
  command and tells of its end. The shell then reads until we close the input. A terminal's input cannot be
  closed, so there the shell waits to be killed, and we take the exit code from what it told.
- A command runs on after a hang-up. So each carries a mark, and a second one ends whatever has that mark.
"""

import shlex
from contextlib import suppress

import anyio
import anyio.abc
import msgspec
from httpx2.websockets import AsyncWebSocketSession
from lightkube.models.meta_v1 import Status

from keelrack.events.errors import KeelrackError
from keelrack.events.tasks import last_words
from keelrack.workers.kubernetes import names
from keelrack.workers.kubernetes.api import SOCKET_ERRORS
from keelrack.workers.kubernetes.context import Context
from keelrack.workers.runtime.exec.holder import Session
from keelrack.workers.runtime.exec.protocol import TerminalSize

_STDIN, _STDOUT, _STDERR, _STATUS, _RESIZE, _CLOSE = (bytes([each]) for each in (0, 1, 2, 3, 4, 255))
_END_S = 10
_PING_S = 20
_TOLD_BYTES = 36  # a separator, the session's 32 digits, and 3 for the exit code

# The mark can be seen only in a process that was started with it, so this shell gives way to the next. That
# one has its script in a variable: `pgrep -f` and `pkill -f` would find the command's words among arguments.
_START = """\
export "$1" KEELRACK_SCRIPT="$3"
[ -z "$2" ] || export TERM="$2"
exec /bin/sh -c 'eval "$KEELRACK_SCRIPT"' sh
"""
# Ctrl-C and `kill 0` are for the command alone. The shell's own remarks, such as "Killed", are no output.
_OUTLIVE = """\
unset KEELRACK_SCRIPT
trap : INT QUIT TERM USR1 USR2
exec 3>&2 2>/dev/null
(exec "$@" 2>&3 3>&-)
code=$?
printf '\\036%s%03d' "$KEELRACK_EXEC" "$code" >&3
if [ -t 0 ]; then sleep 600; else cat >/dev/null; fi
exit "$code"
"""
_END_ALL = """\
for file in $(grep -alsF "$1" /proc/[0-9]*/environ); do
  process=${file%/environ}
  kill -s KILL "${process#/proc/}"
done
"""


async def run_in_pod(kube: Context, session: Session) -> int:
    request, pod = session.request, await _pod_of(kube, session)
    mark, tty = f"KEELRACK_EXEC={request.session}", request.size is not None
    command = _shell(_START, mark, request.term * tty, f"set -- {shlex.join(request.command)}\n{_OUTLIVE}")
    async with kube.exec_api.exec(pod, command, stdin=True, stderr=not tty, tty=tty) as socket:
        try:
            async with anyio.create_task_group() as tasks:
                code = await _Relay(session, socket).run(tasks)
                tasks.cancel_scope.cancel()
        finally:  # before the socket is closed, which waits for as long as a command leaves its input unread
            with last_words(_END_S):
                async with kube.exec_api.exec(pod, _shell(_END_ALL, mark)) as ending:
                    while (await ending.receive_bytes())[:1] != _STATUS:
                        pass
    return code


async def _pod_of(kube: Context, session: Session) -> str:
    request = session.request
    stored = await kube.store.read(key := names.key_of(kube.cluster.name, request.job))
    record = stored and stored.record
    if record and record.command.job_id == request.job_id and record.is_in(await kube.scheduler.journal()):
        session.require_owner(record.user)
        for pod in filter(record.wants, kube.view.pods(key)):
            if pod.rank == request.rank and pod.state == "running":
                return pod.name
    raise KeelrackError(f"rank {request.rank} of job {request.job!r} has no pod that runs")


class _Relay:
    def __init__(self, session: Session, socket: AsyncWebSocketSession) -> None:
        self._session, self._socket, self._input_is_open = session, socket, True

    async def run(self, tasks: anyio.abc.TaskGroup) -> int:
        tasks.start_soon(self._feed)
        request, held = self._session.request, b""
        sign, told_on = f"\x1e{request.session}".encode(), _STDOUT if request.size else _STDERR
        while (message := await self._receive(tasks))[:1] != _STATUS:
            channel, data = message[:1], message[1:]
            if channel == told_on:
                data, held = split_at_sign(held + data, sign)
            await self._session.send("stdout" if channel == _STDOUT else "stderr", data)
            if len(held) >= _TOLD_BYTES:
                if request.size:
                    return int(held[len(sign) : _TOLD_BYTES])
                tasks.start_soon(self._send, _CLOSE + _STDIN)
                held = held[_TOLD_BYTES:]
        await self._session.send("stdout" if request.size else "stderr", held)
        return _exit_code(message[1:])

    async def _receive(self, tasks: anyio.abc.TaskGroup) -> bytes:
        """Pings only when all has been read, since a server that has already closed answers with a reset."""
        while True:
            with suppress(TimeoutError):
                return await self._socket.receive_bytes(_PING_S)
            tasks.start_soon(self._ping)

    async def _ping(self) -> None:
        with suppress(*SOCKET_ERRORS):
            await self._socket.ping()

    async def _feed(self) -> None:
        await self._resize(self._session.request.size)
        async for each in self._session.input:
            await self._resize(each.size)
            if each.data:
                await self._send(_STDIN + each.data)
            if each.last and not self._session.request.size:
                await self._send(_CLOSE + _STDIN)

    async def _resize(self, size: TerminalSize | None) -> None:
        if size:
            await self._send(_RESIZE + msgspec.json.encode({"Width": size.columns, "Height": size.rows}))

    async def _send(self, message: bytes) -> None:
        if self._input_is_open:
            self._input_is_open = message != _CLOSE + _STDIN
            with suppress(*SOCKET_ERRORS):  # reading tells of a lost connection
                await self._socket.send_bytes(message)


def split_at_sign(data: bytes, sign: bytes) -> tuple[bytes, bytes]:
    """The output, and the rest from where the sign begins. The sign's end may be in the next message."""
    if (at := data.find(sign)) < 0:
        at = data.rfind(sign[:1])
    return (data[:at], data[at:]) if at >= 0 and sign.startswith(data[at : at + len(sign)]) else (data, b"")


def _shell(script: str, *arguments: str) -> list[str]:
    return ["/bin/sh", "-c", script, "keelrack", *arguments]


def _exit_code(report: bytes) -> int:
    status = msgspec.json.decode(report, type=Status)
    if status.status == "Success":
        return 0
    for cause in (status.details and status.details.causes) or ():
        if cause.reason == "ExitCode" and cause.message:
            return int(cause.message)
    raise KeelrackError(f"Kubernetes could not run the command: {status.message}")
