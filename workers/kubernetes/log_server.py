"""Answers `keelrack logs` from the pods' output, and from what a job's record keeps of ranks that died."""

from contextlib import suppress
from itertools import accumulate

import anyio
import msgspec
import nats.errors
from nats.aio.msg import Msg

from keelrack.events.errors import KeelrackError
from keelrack.events.jetstream.cluster import Cluster
from keelrack.events.jetstream.log_requests import asker_of, goes_to_an_inbox
from keelrack.events.jetstream.queries import ask_runs
from keelrack.workers.kubernetes import hooks, names
from keelrack.workers.kubernetes.api import Api
from keelrack.workers.kubernetes.logs import Position, Reply, Request, Source, subject
from keelrack.workers.kubernetes.output import OutputLine, read_output
from keelrack.workers.kubernetes.pods import RankPod
from keelrack.workers.kubernetes.reconcile import Reconciler
from keelrack.workers.kubernetes.record import JobRecord

_REQUESTS_AT_ONCE = 8
_REPLY_CHARACTERS = 128 * 1024  # at four bytes each, half of the message that NATS allows by default
_LINE_CHARACTERS = 32 * 1024


class LogServer:
    def __init__(self, api: Api, cluster: Cluster, reconciler: Reconciler) -> None:
        self._api, self._cluster, self._reconciler = api, cluster, reconciler

    async def run(self) -> None:
        room = anyio.Semaphore(_REQUESTS_AT_ONCE)
        async with anyio.create_task_group() as tasks:
            for readers in (None, "*"):
                tasks.start_soon(self._serve, subject(self._cluster.name, readers), room)

    async def _serve(self, asked_on: str, room: anyio.Semaphore) -> None:
        requests = await self._cluster.nc.subscribe(asked_on, queue="executors")
        try:
            async with anyio.create_task_group() as tasks:
                async for message in requests.messages:
                    if goes_to_an_inbox(message):
                        tasks.start_soon(self._answer, message, room)
        finally:
            with anyio.move_on_after(1, shield=True), suppress(nats.errors.Error):
                await requests.unsubscribe()

    async def _answer(self, message: Msg, room: anyio.Semaphore) -> None:
        reply = Reply()
        try:
            if message.data:  # an empty message only asks whether an executor is here
                request = msgspec.json.decode(message.data, type=Request)
                async with room:
                    reply = await self._reply(request, asker_of(message))
        except (KeelrackError, ValueError, OverflowError, RecursionError, msgspec.DecodeError) as error:
            reply = Reply(error=f"the output cannot be read: {error}")
        with suppress(nats.errors.Error):
            await message.respond(msgspec.msgpack.encode(reply))

    async def _reply(self, request: Request, user: str | None) -> Reply:
        key, source = names.key_of(self._cluster.name, request.job), request.source
        if (stored := await self._reconciler.store.read(key)) is None:
            return Reply()
        record = stored.record
        if user is not None:
            (run,) = await ask_runs(self._cluster, [(request.job, record.command.job_id)])
            if run is None or run.user != user or not record.command.job_id:
                return Reply(error=f"the latest pods of job {request.job!r} do not belong to {user!r}")

        def may_read(pod: str) -> bool:
            """A pod that the record does not name may be left over from another user's job of this name."""
            return user is None or pod in record.pod_names(key)

        if source is None:
            return self._list(
                record, [pod for pod in await self._reconciler.pods(stored) if may_read(pod.name)]
            )
        if source.pod and not may_read(source.pod):
            return Reply(error=f"{source.pod!r} is no longer a pod of this job")
        return await self._read(key, record, source, request)

    def _list(self, record: JobRecord, pods: list[RankPod]) -> Reply:
        ranks = len(record.starts) or 1 + max((pod.rank for pod in pods), default=0)
        sources = {}
        for dead in record.remains:
            kept = "only the end of its output is kept" if dead.last_words else "its output went with it"
            note = f"{dead.cause or 'it left its node'}; the pod is gone, and {kept}"
            sources[dead.uid] = Source(dead.uid, dead.rank, dead.ranks, dead.node, dead.generation, note=note)
        for pod in pods:
            sources[pod.uid] = Source(pod.uid, pod.rank, ranks, pod.node, pod.generation, pod.name)
        return Reply(sources=tuple(sorted(sources.values(), key=lambda each: (each.rank, each.start))))

    async def _read(self, key: str, record: JobRecord, source: Source, request: Request) -> Reply:
        if not source.pod:
            words = "".join(dead.last_words for dead in record.remains if dead.uid == source.uid).splitlines()
            first = 0 if request.tail is None else max(len(words) - request.tail, 0)
            return Reply(lines=_own(words[first:]))
        if not source.pod.startswith(f"{key}-r") or not source.pod.replace("-", "").isalnum():
            return Reply(error=f"{source.pod!r} is no pod of this job")
        after = request.after
        # The tail is cut here, since the position must count the lines of its second that came before it.
        lines = await read_output(self._api, source.pod, since_s=after.second or None)
        first = after.lines if request.tail is None else max(len(lines) - request.tail, 0)
        texts = [_shortened(line.text) for line in lines[first:]]
        fitting = sum(size <= _REPLY_CHARACTERS for size in accumulate(len(text) + 1 for text in texts))
        position = _position(lines[: first + fitting]) or after
        return Reply(lines=_own(texts[:fitting]), after=position, more=fitting < len(texts))


def _own(lines: list[str]) -> tuple[str, ...]:
    output = hooks.without_signs("".join(f"{line}\n" for line in lines))
    return tuple(output.removesuffix("\n").split("\n")) if output else ()


def _shortened(text: str) -> str:
    """A progress bar's drawings make one long line, of which the end matters."""
    return text if len(text) <= _LINE_CHARACTERS else f"[cut] {text[-_LINE_CHARACTERS:]}"


def _position(read: list[OutputLine]) -> Position | None:
    if not read:
        return None
    second = int(read[-1].time_s)
    return Position(second, sum(line.time_s >= second for line in read))
