"""`keelrack agent`: one node's jobs, tied to NATS. It takes orders, sends heartbeats and serves logs."""

import socket
import time
import uuid
import zlib
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from urllib.parse import unquote, urlsplit

import anyio
import msgspec
import nats.errors
import structlog
from anyio.abc import Listener, SocketAttribute, SocketStream
from msgspec import structs
from nats.aio.msg import Msg

from keelrack.events import clock
from keelrack.events.codec import encode
from keelrack.events.errors import BadInput, KeelrackError
from keelrack.events.jetstream.cluster import Cluster
from keelrack.events.jetstream.endpoint import Endpoint
from keelrack.events.jetstream.local import find_local_server
from keelrack.events.schema import Place
from keelrack.workers.agent import log_answers
from keelrack.workers.agent.beacon import Beacon
from keelrack.workers.agent.exec_answers import run_beside_rank
from keelrack.workers.agent.hooks import Hooks, SiteHooks
from keelrack.workers.agent.isolation import Isolation
from keelrack.workers.agent.node import Node, UnknownWork
from keelrack.workers.agent.protocol import (
    AgentOrder,
    Answer,
    Ping,
    RankReport,
    Report,
    Subjects,
    pack,
    unpack,
)
from keelrack.workers.agent.tenancy import Rules
from keelrack.workers.hosting.monitoring import readiness
from keelrack.workers.runtime.exec.holder import serve_exec
from keelrack.workers.runtime.logs.protocol import find_subject, node_token, read_subject

_BUSY_POLL_S = 0.05
_WORKING_POLL_S = 0.1  # a stalled step waits this long to be seen
_IDLE_POLL_S = 0.25
_FAULT_HOLD_S = 60.0  # or a nearly full disk would make the node flap
_PRUNE_EVERY_S = 3600.0

_log = structlog.get_logger()


@dataclass(frozen=True, kw_only=True)
class AgentOptions:
    node: str
    folder: Path
    address: str | None
    base_port: int
    heartbeat_s: float
    keep_s: float
    rules: Rules
    hooks: SiteHooks | None = None
    isolation_limit_s: float | None = None
    witness_port: int | None = None  # 0 is any that is free, and with None it is no witness


async def run_agent(cluster: Cluster, options: AgentOptions) -> None:
    """Serve until cancelled. Ranks are left running, for the next agent to take over."""
    node = Node(options.node, cluster.name, options.folder, options.rules)
    try:
        agent = _Agent(cluster, node, options)
        with readiness("agent", lambda: cluster.nc.is_connected and not agent.beacon.is_lost):
            await agent.run()
    finally:
        node.close()


def credentials_of(endpoint: Endpoint) -> tuple[str, ...]:
    """Every password and token that the agent connects with, and the files that hold its keys."""
    local = find_local_server(endpoint.url)
    found = [endpoint.password, endpoint.token, local.token if local else None]
    found += [str(path) for path in (endpoint.creds, endpoint.nkey, endpoint.tls_key) if path]
    for server in endpoint.servers:
        with suppress(ValueError):  # connecting says what is wrong with it
            url = urlsplit(server if "://" in server else f"nats://{server}")
            secret = url.password or url.username or ""
            found += [secret, unquote(secret)]
    return tuple(each for each in found if each)


class _Agent:
    def __init__(self, cluster: Cluster, node: Node, options: AgentOptions) -> None:
        self._cluster, self._node, self._options = cluster, node, options
        self._subjects = Subjects(cluster.name)
        self._address = options.address or _own_address(cluster)
        self._life, self._serials = uuid.uuid4().hex, count()
        self._fault: tuple[float, str] | None = None
        self._ranks: tuple[RankReport, ...] = ()
        self._hooks = options.hooks and Hooks(options.hooks, node, options.folder, options.rules.host)
        self._isolation = Isolation(options.isolation_limit_s)
        self._witness_port = 0
        self.beacon = Beacon(cluster)

    async def run(self) -> None:
        name = self._node.name
        if (twin := await self._ping_own_name()) is not None:  # each would run every rank of the node
            raise KeelrackError(
                f"node {name!r} already has an agent, at {twin.address}; "
                "stop it, or give this one its own --node"
            )
        async with AsyncExitStack() as stack:
            witness = await self._listen_as_witness(stack)
            await self._subscribe()
            _log.info("agent ready", node=name, address=self._address, dir=str(self._options.folder))
            try:
                async with anyio.create_task_group() as tasks:
                    if witness is not None:
                        tasks.start_soon(witness.serve, self._isolation.testify)
                    tasks.start_soon(self._isolation.consult_witnesses, lambda: bool(self._ranks))
                    await tasks.start(
                        serve_exec, self._cluster, node_token(name), partial(run_beside_rank, self._node)
                    )
                    await self._watch()
            finally:
                with anyio.move_on_after(1, shield=True), suppress(KeelrackError, nats.errors.Error):
                    if await self._tell(structs.replace(self._report(), leaving=True)):
                        await self._cluster.nc.flush()

    async def _listen_as_witness(self, stack: AsyncExitStack) -> Listener[SocketStream] | None:
        if (port := self._options.witness_port) is None:
            return None
        try:
            listener = await anyio.create_tcp_listener(local_host=self._address, local_port=port)
        except OSError as error:
            if port:
                raise BadInput(f"--witness-port: cannot listen on {self._address}:{port}: {error}") from None
            _log.warning("this node is no witness for others", address=self._address, cause=str(error))
            return None
        self._witness_port = listener.extra(SocketAttribute.local_port)
        return await stack.enter_async_context(listener)

    async def _subscribe(self) -> None:
        name, started = self._node.name, time.monotonic()
        await self._answer(self._subjects.of(name, "order"), self._obey)
        await self._answer(self._subjects.of(name, "ping"), self._hear, self._subjects.of(name, "report"))
        await self._serve_logs(None)
        await self._serve_logs("*")
        await self.beacon.listen()
        await self._tell(self._report())
        await self._ping_own_name()  # a round trip, after which a missing permission is known
        self._cluster.check_access(started)

    async def _ping_own_name(self) -> Report | None:
        nc, name = self._cluster.nc, self._node.name
        # Not an inbox: a user that may subscribe to inboxes can read the replies meant for everyone else.
        replies = await nc.subscribe(self._subjects.of(name, "twin"))
        try:
            await nc.publish(self._subjects.of(name, "ping"), b"", replies.subject)
            return msgspec.json.decode((await replies.next_msg(timeout=1)).data, type=Report)
        except (nats.errors.Error, msgspec.DecodeError):  # an empty reply says that nobody listens
            return None
        finally:
            await replies.unsubscribe()

    async def _watch(self) -> None:
        told_at = prune_at = 0.0
        told: tuple[tuple[RankReport, ...], object] = ((), None)
        while True:
            now = time.monotonic()
            await self.beacon.move_if_lost()
            clock.wall.look()
            self._settle()
            if self._fault and now - self._fault[0] > _FAULT_HOLD_S and self._guarded(self._node.check_disk):
                self._fault = None
            if now >= prune_at:
                prune_at = now + _PRUNE_EVERY_S
                with suppress(OSError):
                    self._node.prune(self._options.keep_s)
            report = self._report()
            signs = (report.fault, report.fitness, report.clock_steps)
            news = (report.ranks, (signs, self._cluster.disconnects))
            every_s = min(self._options.heartbeat_s, self._isolation.report_every_s)
            if (now >= told_at + every_s or news != told) and await self._tell(report):
                _log_changes(told[0], report.ranks)
                told, told_at = news, now
            busy = any(rank.phase in ("waiting", "stopping") for rank in report.ranks)
            poll_s = _BUSY_POLL_S if busy else _WORKING_POLL_S if report.ranks else _IDLE_POLL_S
            await anyio.sleep(min(poll_s, every_s))

    def _settle(self) -> None:
        if (verdict := self._isolation.verdict) is not None:
            self._guarded(lambda: self._node.cut_ranks_short(f"{verdict}, so the rank was killed"))
        if self._hooks:
            self._guarded(self._hooks.settle)
        self._guarded(lambda: self._node.settle(self._may_start))

    def _may_start(self, job: str) -> bool:
        return not self._isolation.verdict and (not self._hooks or self._hooks.may_start(job))

    def _guarded(self, action: Callable[[], object]) -> bool:
        """A full disk or process table is the node's fault, to report rather than to die of."""
        try:
            action()
        except OSError as error:
            if self._fault is None:
                _log.error("this node cannot take work", cause=str(error))
            self._fault = (time.monotonic(), str(error))
            return False
        return True

    def _look_at_ranks(self) -> None:
        self._ranks = self._node.ranks()

    def _report(self) -> Report:
        self._guarded(self._look_at_ranks)
        stuck = self._node.stuck_job()
        fault = f"a process of job {stuck!r} outlasts SIGKILL" if stuck else None
        return Report(
            node=self._node.name,
            life=self._life,
            serial=next(self._serials),
            address=self._address,
            base_port=self._options.base_port,
            ranks=self._ranks,
            fault=self._fault[1] if self._fault else fault,
            fitness=self._hooks.fitness if self._hooks else None,
            offers=self._options.rules.host.offers,
            witness_port=self._witness_port,
            pulses=self._node.pulses(),
            swap_grace_s=self._options.rules.swap_grace_s,
            clock_steps=clock.wall.steps,
            last_clock_step_s=clock.wall.last_step_s,
        )

    def _hear(self, message: Msg) -> bytes | None:
        """Only a receipt shows that reports get out. Any other ping shows only that messages arrive."""
        ping = msgspec.json.decode(message.data or b"{}", type=Ping)
        if ping.receipt is not None:
            self._isolation.heard(ping.receipt)
            return None
        if ping.ending is not None:
            self._node.note_ending(ping.ending)
            return None
        if ping.recall is not None:
            return pack(self._node.recall(ping.recall))
        if ping.warn is not None:
            self._node.warn(ping.warn)
        elif ping.word == "unheard":
            self.beacon.unheard()
        elif self._hooks and ping.word == "suspect":
            self._guarded(self._hooks.suspect)
        elif self._hooks and ping.word == "repaired":
            self._guarded(self._hooks.repaired)
        return encode(self._report())

    def _take(self, order: AgentOrder) -> bool:
        taken, command = self._node.obey(order), order.command
        if taken and self._hooks and isinstance(command, Place) and not order.standby:
            self._hooks.placed(command.job, order.timeline.epoch, command.generation)
        return taken

    def _obey(self, message: Msg) -> bytes:
        taken: list[bool] = []
        try:
            order = unpack(message.data, AgentOrder)
            with suppress(UnknownWork):  # the order waits, and the report shows why
                self._guarded(lambda: taken.append(self._take(order)))
        except (msgspec.DecodeError, zlib.error, ValueError, LookupError) as error:
            cause = f"its agent cannot take the order ({error})"
            return encode(Answer(report=self._report(), error=cause))
        self._settle()
        job = order.command.job
        answer = Answer(
            report=self._report(),
            superseded=taken == [False],
            clear=bool(taken) and self._node.is_clear(job),
            checkpoint_ago_s=self._node.checkpoint_ago_s(job),
            key=self._node.key_of(job),
        )
        return encode(answer)

    async def _serve_logs(self, user: str | None) -> None:
        cluster, node = self._cluster.name, self._node
        await self._answer(find_subject(cluster, user), partial(log_answers.find_logs, node))
        reads = read_subject(cluster, node_token(node.name), user)
        await self._answer(reads, partial(log_answers.read_log, node))

    async def _answer(self, subject: str, handle: Callable[[Msg], bytes | None], unasked: str = "") -> None:
        """Handlers never wait, so each sees the node between steps. Replies go to `unasked` by default."""

        async def receive(message: Msg) -> None:
            try:
                reply = handle(message)
            except (msgspec.DecodeError, UnicodeError, RecursionError, BadInput, OSError) as error:
                _log.warning("could not answer a request", subject=subject, cause=repr(error))
                return
            if reply is not None and (to := message.reply or unasked):
                with suppress(nats.errors.Error):  # whoever asked will ask again
                    await self._cluster.nc.publish(to, reply)

        await self._cluster.nc.subscribe(subject, cb=receive)

    async def _tell(self, report: Report) -> bool:
        """Nothing is queued during an outage: an old heartbeat would pass for a sign of life."""
        if self._cluster.nc.is_closed:
            self._cluster.check_access(time.monotonic())
        if self._cluster.nc.is_connected:
            with suppress(nats.errors.Error):
                await self._cluster.nc.publish(self._subjects.of(report.node, "report"), encode(report))
                return True
        return False


def _log_changes(before: tuple[RankReport, ...], after: tuple[RankReport, ...]) -> None:
    known_before = {(rank.job, rank.generation, rank.phase, rank.pid) for rank in before}
    for rank in after:
        if (rank.job, rank.generation, rank.phase, rank.pid) not in known_before:
            facts = {"pid": rank.pid, "exit_code": rank.exit_code, "error": rank.error}
            known = {name: value for name, value in facts.items() if value is not None}
            what = "standby" if rank.standby else "rank"
            _log.info(f"{what} {rank.phase}", job=rank.job, generation=rank.generation, **known)
    for job in sorted({rank.job for rank in before} - {rank.job for rank in after}):
        _log.info("job left", job=job)


def _own_address(cluster: Cluster) -> str:
    """This machine's address on the route to NATS. Connecting a datagram socket sends nothing."""
    url = cluster.nc.connected_url
    if url is not None:
        for family, kind, _, _, target in socket.getaddrinfo(
            url.hostname, url.port or 4222, type=socket.SOCK_DGRAM
        ):
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(target)
                return str(probe.getsockname()[0])
    raise KeelrackError("cannot tell this node's address; give it with --address")
