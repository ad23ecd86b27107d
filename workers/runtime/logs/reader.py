"""Fetches a job's output from the agents or the Kubernetes executor that hold it.

Holders know a job only by its name, and offer the logs of every run that ever had that name. So the reader
asks the scheduler about the job, and chooses among the logs by their generations and their times.
"""

import time
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import anyio
import msgspec
import nats.errors

from keelrack.events.codec import encode
from keelrack.events.errors import KeelrackError, NoLeader
from keelrack.events.jetstream.cluster import Cluster
from keelrack.events.jetstream.queries import ask_job, ask_runs
from keelrack.events.jetstream.streams import describe
from keelrack.events.schema.reports import JobStatus
from keelrack.workers.runtime.logs import protocol
from keelrack.workers.runtime.logs.omissions import missing_ranks, omissions
from keelrack.workers.runtime.logs.protocol import FindLogs, Piece, RankLog, ReadLog

_FIND_WAIT_S = 2.0
_STRAGGLER_WAIT_S = 0.3
_READ_WAIT_S = 10.0  # an executor gives a kubelet half of that
_FOLLOW_PAUSE_S = 0.5

_logs = msgspec.json.Decoder(list[RankLog])
_pieces = msgspec.msgpack.Decoder(Piece)


class LogLine(NamedTuple):
    log: RankLog
    text: str


@dataclass(frozen=True)
class Selection:
    """`earlier` adds the runs before the job last started, and earlier jobs of its name.

    With `job_id`, only that job of the name counts.
    """

    rank: int | None = None
    earlier: bool = False
    tail: int | None = None
    follow: bool = False
    job_id: int | None = None


async def read_lines(
    cluster: Cluster, job: str, selection: Selection, warn: Callable[[str], None], *, user: str | None = None
) -> AsyncIterator[LogLine]:
    """The output rank by rank; when following, then as it comes until the job has ended.

    A trusted connection reads as `user` if one is given, and so finds only that user's runs.
    """
    search, status = _Search(cluster, job, cluster.endpoint.owner or user, selection), None
    try:
        status = await search.status()
    except NoLeader:  # logs matter most when things are broken
        if selection.follow or selection.job_id is not None:
            raise
    found = await search.find(status, thorough=True)
    following = selection.follow and status is not None and status.state != "ended"
    if not _choose(found, status, selection):
        if status and search.user and status.user != search.user:
            whose = repr(status.user) if status.user else "no user"
            raise KeelrackError(f"job {job!r} belongs to {whose}, so {search.user!r} may not read its output")
        if not following:
            raise KeelrackError(_why_none(job, status, selection) + await _if_simulated(cluster))
    if status is not None and not selection.earlier and _ran_before(found, status):
        warn("the job has run before, and this is its latest run; --all shows the earlier ones too")

    files: dict[RankLog, _File] = {}
    seen: set[RankLog] = set()  # output that was followed is not missing once its node has gone
    warn_once = cache(warn)
    tail = selection.tail
    while True:
        seen.update(map(_identity, _runs(found, status, selection)))
        for log in _choose(found, status, selection):
            file = files.setdefault(_identity(log), _File(search, tail))
            async for line in file.read(log):
                yield line
            if problem := file.error or log.note:
                warn_once(f"rank {log.rank} on {log.node}: {problem}")
            if not selection.follow and (rest := file.rest()):
                yield rest
        # While a command is under way, ranks may have yet to start. The last lines are the ones people see.
        if not following or (status is not None and status.state == "running"):
            for sentence in omissions(list(seen), found, selection.rank):
                warn_once(sentence)
        if not following:
            break
        tail = None
        await anyio.sleep(_FOLLOW_PAUSE_S)
        with suppress(NoLeader):  # the holders still answer
            status = await search.status()
        following = status is not None and status.state != "ended"
        found = await search.find(status)
    for file in files.values():
        if rest := file.rest():
            yield rest


class _Search(NamedTuple):
    """The questions about one job, to the scheduler and to the holders."""

    cluster: Cluster
    job: str
    user: str | None
    selection: Selection

    async def status(self) -> JobStatus | None:
        if self.selection.job_id is None:
            return await ask_job(self.cluster, self.job)
        return (await ask_runs(self.cluster, [(self.job, self.selection.job_id)]))[0]

    async def find(self, status: JobStatus | None, *, thorough: bool = False) -> list[RankLog]:
        """Every agent is asked: a job's output stays on nodes that it has long left.

        A `thorough` search also waits for nodes that were replaced, which mostly are dead.
        """
        logs: list[RankLog] = []
        cluster, started = self.cluster, time.monotonic()
        with suppress(nats.errors.Error, TimeoutError):
            async with cluster.listening(cluster.nc.new_inbox()) as replies:
                subject = protocol.find_subject(cluster.name, self.user)
                await cluster.nc.publish(subject, encode(FindLogs(self.job)), replies.subject)
                while True:
                    complete = bool(logs) and not replies.pending_msgs and not _lacks_some(logs, thorough)
                    reply = await replies.next_msg(_STRAGGLER_WAIT_S if complete else _FIND_WAIT_S)
                    with suppress(msgspec.DecodeError):
                        logs += _logs.decode(reply.data)
        cluster.check_access(started)
        return [log for log in logs if self.selection.job_id is None or (status and _is_of(log, status))]

    async def read(self, log: RankLog, last: Piece) -> Piece:
        holder = protocol.PODS if log.in_pod else protocol.node_token(log.node)
        subject = protocol.read_subject(self.cluster.name, holder, self.user)
        request = encode(ReadLog(self.job, log, last.position, last.tail))
        try:
            reply = await self.cluster.nc.request(subject, request, timeout=_READ_WAIT_S)
        except (nats.errors.Error, TimeoutError):
            who = "the Kubernetes executor" if log.in_pod else "its agent"
            return Piece(error=f"{who} stopped answering, so its output is cut short")
        return _pieces.decode(reply.data)


class _File:
    """One log, read in pieces and handed out in whole lines."""

    def __init__(self, search: _Search, tail: int | None) -> None:
        self._search, self._last, self._unfinished = search, Piece(tail=tail), b""
        self._log: RankLog | None = None
        self.error: str | None = None

    async def read(self, log: RankLog) -> AsyncIterator[LogLine]:
        """What has been added since the last call."""
        self._log, self.error = log, None
        more = log.size != self._last.position
        while more:
            piece = await self._search.read(log, self._last)
            if piece.error:
                self.error = piece.error
                return
            self._last, more = piece, piece.more
            if piece.dropped:
                self._unfinished = b""
                yield LogLine(log, f"keelrack: {piece.dropped:,} bytes of older output were dropped")
            *lines, self._unfinished = (self._unfinished + piece.data).split(b"\n")
            for line in lines:
                yield LogLine(log, line.decode(errors="replace"))
            # A progress bar ends no line.
            if len(self._unfinished) > 4 * protocol.PIECE_BYTES and (rest := self.rest()):
                yield rest

    def rest(self) -> LogLine | None:
        text, self._unfinished = self._unfinished.decode(errors="replace"), b""
        return LogLine(self._log, text) if text and self._log else None


def _is_of(log: RankLog, status: JobStatus) -> bool:
    """Generations only grow, so a later job of the name started after this one's last command."""
    return log.start <= status.generation and 1000 * log.written >= status.submitted_ms


def _lacks_some(logs: list[RankLog], thorough: bool) -> bool:
    if logs[-1].in_pod:  # one answer has all the pods
        return False
    return bool(missing_ranks(_latest_run(logs)) or (thorough and omissions(logs, logs)))


def _identity(log: RankLog) -> RankLog:
    return msgspec.structs.replace(log, size=None, written=0, note="")


def _runs(logs: list[RankLog], status: JobStatus | None, selection: Selection) -> list[RankLog]:
    """The logs of every rank in the runs that are wanted."""
    if not logs or selection.earlier:
        return logs
    run = _latest_run(logs)
    return [] if status is not None and _predates(run, status) else run


def _ran_before(logs: list[RankLog], status: JobStatus) -> bool:
    own = {log.start for log in logs if 1000 * log.written >= status.submitted_ms}
    return len(own) > 1 or status.attempts > 1


def _choose(logs: list[RankLog], status: JobStatus | None, selection: Selection) -> list[RankLog]:
    logs = _runs(logs, status, selection)
    written = {log.epoch: log.written for log in sorted(logs, key=lambda log: log.written)}
    chosen = [log for log in logs if selection.rank in (None, log.rank)]
    return sorted(chosen, key=lambda log: (written[log.epoch], log.start, log.rank, log.since))


def _predates(run: list[RankLog], status: JobStatus) -> bool:
    """Whether the output is that of an earlier job of the name, or of the run before the one now starting."""
    if status.state == "starting":
        return 1000 * max(log.written for log in run) < (status.placed_ms or 0)
    return not status.generation


def _latest_run(logs: list[RankLog]) -> list[RankLog]:
    epoch = max(logs, key=lambda log: log.written).epoch
    start = max(log.start for log in logs if log.epoch == epoch)
    return [log for log in logs if (log.epoch, log.start) == (epoch, start)]


async def _if_simulated(cluster: Cluster) -> str:
    with anyio.move_on_after(_FIND_WAIT_S), suppress(KeelrackError):  # JetStream may be down
        if (await describe(cluster, "NOTICES")).simulated:
            return "; this cluster is simulated, and simulated workers produce no output"
    return ""


def _why_none(job: str, status: JobStatus | None, selection: Selection) -> str:
    if status is None:
        return f"no job called {job!r} is known, and no agent or pod has output of one"
    if not status.generation or status.state == "starting":
        return f"job {job!r} has not started, so it has no output" + (
            "; --follow waits for it" if status.state != "ended" else ""
        )
    if selection.rank is not None and selection.rank >= status.nodes:
        return f"job {job!r} has no rank {selection.rank}; its last is {status.nodes - 1}"
    return f"no agent that answers has output of job {job!r}, and no Kubernetes executor has a pod of it"
