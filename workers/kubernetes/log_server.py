"""Answers readers of output from the pods, and from what a job's record keeps of ranks that died.

Kubernetes finds output by the second and not by the byte. So a position here stands for a second, and for
the number of that second's lines that have been read.
"""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from itertools import accumulate

import anyio
import msgspec
import nats.errors
import structlog
from msgspec.structs import replace
from nats.aio.msg import Msg

from keelrack.events.codec import encode
from keelrack.events.errors import KeelrackError
from keelrack.events.jetstream.cluster import Cluster
from keelrack.events.jetstream.log_requests import asker_of, goes_to_an_inbox
from keelrack.events.jetstream.queries import ask_runs
from keelrack.workers.kubernetes import hooks, names
from keelrack.workers.kubernetes.api import Api
from keelrack.workers.kubernetes.output import read_output
from keelrack.workers.kubernetes.pods import RankPod
from keelrack.workers.kubernetes.record import JobRecord, Remains
from keelrack.workers.kubernetes.store import Store
from keelrack.workers.kubernetes.view import View
from keelrack.workers.runtime.logs import protocol
from keelrack.workers.runtime.logs.protocol import FindLogs, Log, Piece, ReadLog

_REQUESTS_AT_ONCE = 8
_LINE_CHARACTERS = 32 * 1024
_LINES_A_SECOND = 2**28

log = structlog.get_logger()


class LogServer:
    def __init__(self, api: Api, cluster: Cluster, view: View, store: Store) -> None:
        self._api, self._cluster, self._view, self._store = api, cluster, view, store

    async def run(self) -> None:
        name = self._cluster.name
        async with anyio.create_task_group() as tasks:
            for user in (None, "*"):
                tasks.start_soon(self._serve, protocol.find_subject(name, user), self._find)
                tasks.start_soon(self._serve, protocol.read_subject(name, protocol.PODS, user), self._read)

    async def _serve(self, subject: str, handle: Callable[[Msg], Awaitable[bytes | None]]) -> None:
        room = anyio.Semaphore(_REQUESTS_AT_ONCE)

        async def answer(message: Msg) -> None:
            try:
                async with room:
                    reply = await handle(message)
            except (KeelrackError, ValueError, OverflowError, RecursionError, msgspec.DecodeError) as error:
                log.warning("could not answer a request", subject=subject, cause=repr(error))
                return
            if reply:
                with suppress(nats.errors.Error):
                    await message.respond(reply)

        requests = await self._cluster.nc.subscribe(subject, queue="executors")
        try:
            async with anyio.create_task_group() as tasks:
                async for message in requests.messages:
                    if goes_to_an_inbox(message):
                        tasks.start_soon(answer, message)
        finally:
            with anyio.move_on_after(1, shield=True), suppress(nats.errors.Error):
                await requests.unsubscribe()

    async def _find(self, message: Msg) -> bytes | None:
        job = msgspec.json.decode(message.data, type=FindLogs).job
        record, sources = await self._sources(job, asker_of(message))
        return encode([_log_of(record, source) for source in sources.values()]) if record else None

    async def _read(self, message: Msg) -> bytes:
        request = msgspec.json.decode(message.data, type=ReadLog)
        try:
            _, sources = await self._sources(request.job, asker_of(message))
            source = sources.get((request.log.rank, request.log.since))
            piece = Piece(position=request.position)
            if isinstance(source, RankPod):
                piece = await self._read_pod(source.name, request)
            elif source and not request.position:  # or else it was read while it lived
                words = hooks.without_signs(source.last_words).encode().splitlines(keepends=True)
                piece = Piece(data=b"".join(words[_first(len(words), request.tail, 0) :]), position=1)
        except KeelrackError as error:
            piece = Piece(error=f"the output cannot be read: {error}")
        return msgspec.msgpack.encode(piece)

    async def _sources(
        self, job: str, user: str | None
    ) -> tuple[JobRecord | None, dict[tuple[int, int], RankPod | Remains]]:
        """What this user may read of the job, by rank and the generation at which it started."""
        stored = await self._store.read(key := names.key_of(self._cluster.name, job))
        if stored is None or (user is not None and user != await self._owner(stored.record)):
            return None, {}
        record = stored.record
        # A pod may be left over from another user's job of this name.
        pods = (pod for pod in self._view.pods(key) if user is None or pod.job_id == record.command.job_id)
        sources: dict[tuple[int, int], RankPod | Remains] = {
            (dead.rank, dead.born): dead for dead in record.remains
        }
        return record, sources | {(pod.rank, pod.generation): pod for pod in pods}

    async def _owner(self, record: JobRecord) -> str | None:
        if record.journal:
            return record.user
        # A stored record that names no journal names no owner either.
        (run,) = await ask_runs(self._cluster, [(record.command.job, record.command.job_id)])
        return run.user if run else None

    async def _read_pod(self, pod: str, request: ReadLog) -> Piece:
        second, known = divmod(request.position, _LINES_A_SECOND)
        # The tail is cut here, since the position must count the lines of its second that came before it.
        lines = await read_output(self._api, pod, since_s=second or None)
        first = _first(len(lines), request.tail, known)
        texts = [f"{_shortened(line.text)}\n".encode() for line in lines[first:]]
        fitting = sum(size <= protocol.PIECE_BYTES for size in accumulate(map(len, texts)))
        if read := lines[: first + fitting]:
            second = int(read[-1].time_s)
            known = sum(line.time_s >= second for line in read)
        data = hooks.without_signs(b"".join(texts[:fitting]).decode()).encode()
        return Piece(data=data, position=second * _LINES_A_SECOND + known, more=fitting < len(texts))


def _log_of(record: JobRecord, source: RankPod | Remains) -> Log:
    found = Log(
        node=source.node,
        epoch=record.journal,
        start=source.restart,
        rank=source.rank,
        ranks=source.ranks,
        since=source.born if isinstance(source, Remains) else source.generation,
        written=record.accepted_s,
        in_pod=True,
    )
    if isinstance(source, RankPod):
        is_current = source.job_id == record.command.job_id and source.restart >= record.restart
        return found if is_current else replace(found, written=source.created_s)
    kept = "only the end of its output is kept" if source.last_words else "its output went with it"
    return replace(found, note=f"{source.cause or 'it left its node'}; the pod is gone, and {kept}")


def _first(lines: int, tail: int | None, known: int) -> int:
    return known if tail is None else max(lines - tail, 0)


def _shortened(text: str) -> str:
    """A progress bar's drawings make one long line, of which the end matters."""
    return text if len(text) <= _LINE_CHARACTERS else f"[cut] {text[-_LINE_CHARACTERS:]}"
