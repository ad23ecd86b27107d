"""Answers `keelrack exec` by way of Kubernetes' own exec.

That is a WebSocket on which the first byte of each message names a channel. Kubernetes lets a command run on
after a hang-up, so each command carries a mark, and a second one ends whatever still has that mark.
"""

from contextlib import suppress

import anyio
import msgspec
from httpx2.websockets import AsyncWebSocketSession
from lightkube.models.meta_v1 import Status

from keelrack.events.errors import KeelrackError
from keelrack.events.jetstream.cluster import Cluster
from keelrack.workers.kubernetes import names
from keelrack.workers.kubernetes.api import SOCKET_ERRORS, Api
from keelrack.workers.kubernetes.pods import CONTAINER
from keelrack.workers.kubernetes.scheduler_link import SchedulerLink
from keelrack.workers.kubernetes.store import Store
from keelrack.workers.kubernetes.view import View
from keelrack.workers.runtime.exec.holder import Session, serve_exec
from keelrack.workers.runtime.exec.protocol import Size
from keelrack.workers.runtime.logs.protocol import PODS

_STDIN, _STDOUT, _STDERR, _STATUS, _RESIZE, _CLOSE = (bytes([each]) for each in (0, 1, 2, 3, 4, 255))
_END_S = 10

_START = 'export "$1"; [ -z "$2" ] || export TERM="$2"; shift 2; exec "$@"'
_END_ALL = """\
for file in $(grep -alsF "$1" /proc/[0-9]*/environ); do
  process=${file%/environ}
  kill -s KILL "${process#/proc/}"
done
"""


class ExecServer:
    """Give it an `api` of its own, or open shells would use up the connections that repairs need."""

    def __init__(
        self, api: Api, cluster: Cluster, view: View, store: Store, scheduler: SchedulerLink
    ) -> None:
        self._api, self._cluster, self._view, self._store, self._scheduler = (
            api,
            cluster,
            view,
            store,
            scheduler,
        )

    async def run(self) -> None:
        """Only one executor may do this at a time, or each would start the command."""
        await serve_exec(self._cluster, PODS, self._run_command)

    async def _run_command(self, session: Session) -> int:
        request, pod = session.request, await self._pod_of(session)
        mark, has_terminal = f"KEELRACK_EXEC={request.session}", request.size is not None
        command = ["/bin/sh", "-c", _START, "keelrack", mark, request.term * has_terminal, *request.command]
        streams = {"stdin": True, "stdout": True, "stderr": not has_terminal, "tty": has_terminal}
        try:
            async with (
                self._api.exec(pod, container=CONTAINER, command=command, **streams) as socket,
                anyio.create_task_group() as tasks,
            ):
                tasks.start_soon(_feed, session, socket)
                while (message := await socket.receive_bytes())[:1] != _STATUS:
                    if message[:1] in (_STDOUT, _STDERR):
                        await session.send("stdout" if message[:1] == _STDOUT else "stderr", message[1:])
                tasks.cancel_scope.cancel()
        finally:
            with anyio.move_on_after(_END_S, shield=True), suppress(KeelrackError):
                await self._end_all(pod, mark)
        return _exit_code(message[1:])

    async def _pod_of(self, session: Session) -> str:
        request = session.request
        stored = await self._store.read(key := names.key_of(self._cluster.name, request.job))
        record = stored and stored.record
        if (
            record
            and record.command.job_id == request.job_id
            and record.is_in(await self._scheduler.journal())
        ):
            session.require_owner(record.user)
            wanted = set(record.pod_names(key))
            for pod in self._view.pods(key):
                if pod.rank == request.rank and pod.name in wanted and pod.state == "running":
                    return pod.name
        raise KeelrackError(f"rank {request.rank} of job {request.job!r} has no pod that runs")

    async def _end_all(self, pod: str, mark: str) -> None:
        command = ["/bin/sh", "-c", _END_ALL, "keelrack", mark]
        async with self._api.exec(pod, container=CONTAINER, command=command, stdout=True) as socket:
            while (await socket.receive_bytes())[:1] != _STATUS:
                pass


async def _feed(session: Session, socket: AsyncWebSocketSession) -> None:
    async def resize(size: Size | None) -> None:
        if size:
            await socket.send_bytes(
                _RESIZE + msgspec.json.encode({"Width": size.columns, "Height": size.rows})
            )

    # The command may have ended with input unread. If the connection is lost, reading tells of that.
    with suppress(*SOCKET_ERRORS):
        await resize(session.request.size)
        async for each in session.input:
            await resize(each.size)
            if each.data:
                await socket.send_bytes(_STDIN + each.data)
            if each.last and not session.request.size:
                await socket.send_bytes(_CLOSE + _STDIN)
                return


def _exit_code(report: bytes) -> int:
    status = msgspec.json.decode(report, type=Status)
    if status.status == "Success":
        return 0
    for cause in (status.details and status.details.causes) or ():
        if cause.reason == "ExitCode" and cause.message:
            return int(cause.message)
    raise KeelrackError(f"Kubernetes could not run the command: {status.message}")
