"""Ranks' output: reads it from the kubelets, and finds it for `keelrack logs`.

Of a rank that died, there is only what its job's record keeps. Kubernetes finds output by the second and not
by the byte. So a position here stands for a second, and for the number of that second's lines that were read.
"""

import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime
from itertools import accumulate
from typing import NamedTuple

import anyio
from msgspec.structs import replace

from keelrack.events.errors import KeelrackError
from keelrack.events.jetstream.queries import ask_runs
from keelrack.workers.kubernetes import hooks, names
from keelrack.workers.kubernetes.api import Api, ApiUnavailable, for_each
from keelrack.workers.kubernetes.context import Context
from keelrack.workers.kubernetes.pods import RankPod
from keelrack.workers.kubernetes.record import JobRecord, Remains
from keelrack.workers.runtime.logs.protocol import PIECE_BYTES, Piece, RankLog, ReadLog

_ANSWER_S = 5  # the API server would wait far longer for the kubelet of a dead node
_LAST_LINES, _LAST_CHARACTERS = 80, 2048
_LINE_CHARACTERS = 32 * 1024
_LINES_A_SECOND = 2**28
_STAMPED = re.compile(r"(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(?:\.\d+)?(?:Z|[+-]\d\d:\d\d)) (.*)", re.DOTALL)


class StampedLine(NamedTuple):
    time_s: float  # when the container runtime took the line, by its node's clock
    text: str


async def read_output(
    api: Api, pod: RankPod, *, since_s: float = 0, tail: int | None = None
) -> list[StampedLine]:
    """Nothing, if the pod is gone or has not started. Kubernetes rounds `since_s` down to a whole second."""
    since = f"{datetime.fromtimestamp(since_s, UTC):%Y-%m-%dT%H:%M:%SZ}" if since_s else None
    with anyio.move_on_after(_ANSWER_S):
        text = await api.log(pod.name, timestamps=True, sinceTime=since, tailLines=tail)
        stamped = filter(None, map(_STAMPED.fullmatch, text.split("\n")))
        return [StampedLine(datetime.fromisoformat(line[1]).timestamp(), line[2]) for line in stamped]
    raise ApiUnavailable(f"the kubelet of pod {pod.name} does not answer")


async def end_of_output(api: Api, pod: RankPod) -> str:
    with suppress(KeelrackError):
        lines = await read_output(api, pod, tail=_LAST_LINES)
        return "".join(f"{line.text}\n" for line in lines)[-_LAST_CHARACTERS:]
    return ""


async def all_answer(api: Api, pods: Iterable[RankPod]) -> bool:
    """Whether these pods' nodes are alive now. Their conditions take most of a minute to show a death."""
    with suppress(KeelrackError):
        await for_each(pods, lambda pod: read_output(api, pod, tail=1))
        return True
    return False


async def find_logs(kube: Context, job: str, user: str | None) -> list[RankLog]:
    return [log for log, _ in await _sources(kube, job, user)]


async def read_log(kube: Context, request: ReadLog, user: str | None) -> Piece:
    sources = {(log.rank, log.since): each for log, each in await _sources(kube, request.job, user)}
    source = sources.get((request.log.rank, request.log.since))
    if isinstance(source, Remains) and not request.position:  # or else it was read while it lived
        words = hooks.without_signs(source.last_words).encode().splitlines(keepends=True)
        return Piece(data=b"".join(words[_first(len(words), request.tail, 0) :]), position=1)
    if not isinstance(source, RankPod):
        return Piece(position=request.position)
    second, known = divmod(request.position, _LINES_A_SECOND)
    # The tail is cut here, since the position must count the lines of its second that came before it.
    lines = await read_output(kube.api, source, since_s=second)
    first = _first(len(lines), request.tail, known)
    texts = [f"{_shortened(line.text)}\n".encode() for line in lines[first:]]
    fitting = sum(size <= PIECE_BYTES for size in accumulate(map(len, texts)))
    if read := lines[: first + fitting]:
        second = int(read[-1].time_s)
        known = sum(line.time_s >= second for line in read)
    data = hooks.without_signs(b"".join(texts[:fitting]).decode()).encode()
    return Piece(data=data, position=second * _LINES_A_SECOND + known, more=fitting < len(texts))


async def _sources(kube: Context, job: str, user: str | None) -> list[tuple[RankLog, RankPod | Remains]]:
    """What this user may read. A dead rank counts only once its pod is gone."""
    if (stored := await kube.store.read(names.key_of(kube.cluster.name, job))) is None:
        return []
    record, owner = stored.record, stored.record.user
    if user is not None and not record.journal:  # a stored record that names no journal names no owner either
        (run,) = await ask_runs(kube.cluster, [(job, record.command.job_id)])
        owner = run.user if run else None
    if user not in (None, owner):
        return []
    # A pod may be left over from another user's job of this name.
    pods = [pod for pod in kube.view.pods(stored.key) if user is None or pod.job_id == record.command.job_id]
    sources: dict[tuple[int, int], RankPod | Remains] = {(pod.rank, pod.generation): pod for pod in pods}
    for dead in record.remains:
        sources.setdefault((dead.rank, dead.born), dead)
    return [(_log_of(record, source, since), source) for (_, since), source in sources.items()]


def _log_of(record: JobRecord, source: RankPod | Remains, since: int) -> RankLog:
    log = RankLog(
        node=source.node,
        epoch=record.journal,
        start=source.restart,
        rank=source.rank,
        ranks=source.ranks,
        since=since,
        written=record.accepted_s,
        in_pod=True,
    )
    if isinstance(source, RankPod):
        is_current = source.job_id == record.command.job_id and source.restart >= record.restart
        return log if is_current else replace(log, written=source.created_s)
    kept = "only the end of its output is kept" if source.last_words else "its output went with it"
    return replace(log, note=f"{source.cause or 'it left its node'}; the pod is gone, and {kept}")


def _first(lines: int, tail: int | None, known: int) -> int:
    return known if tail is None else max(lines - tail, 0)


def _shortened(text: str) -> str:
    """A progress bar's drawings make one long line, of which the end matters."""
    return text if len(text) <= _LINE_CHARACTERS else f"[cut] {text[-_LINE_CHARACTERS:]}"
