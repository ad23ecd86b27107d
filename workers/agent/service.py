"""`keelrack agent`: one node's jobs, tied to NATS. It takes orders, sends heartbeats and serves logs."""

import os
import socket
import time
import uuid
import zlib
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from itertools import count

import anyio
import anyio.abc
import msgspec
import nats.errors
import structlog
from msgspec import structs
from nats.aio.msg import Msg

from keelrack.events import clock
from keelrack.events.codec import encode
from keelrack.events.errors import BadInput, KeelrackError
from keelrack.events.jetstream.cluster import Cluster
from keelrack.events.schema import Place
from keelrack.events.tasks import last_words
from keelrack.workers.agent import logfiles, protocol
from keelrack.workers.agent.accounts import identity_of
from keelrack.workers.agent.hooks import Hooks
from keelrack.workers.agent.isolation import Beacon, Isolation
from keelrack.workers.agent.keeper import command_line
from keelrack.workers.agent.node import NodeRanks, UnknownWork
from keelrack.workers.agent.options import AgentOptions
from keelrack.workers.agent.protocol import AgentOrder, AgentReport, OrderResult, Ping, RankReport
from keelrack.workers.hosting.service import readiness
from keelrack.workers.runtime.answering import serve_logs
from keelrack.workers.runtime.exec.holder import Session, serve_exec
from keelrack.workers.runtime.exec.local import run_locally
from keelrack.workers.runtime.logs.protocol import Piece, RankLog, ReadLog, node_token

_BUSY_POLL_S = 0.05
_WORKING_POLL_S = 0.1  # a stalled step waits this long to be seen
_IDLE_POLL_S = 0.25
_FAULT_HOLD_S = 60.0  # or a nearly full disk would make the node flap
_PRUNE_EVERY_S = 3600.0

_log = structlog.get_logger()


async def run_agent(cluster: Cluster, options: AgentOptions) -> None:
    """Serve until cancelled. Ranks are left running, for the next agent to take over."""
    with closing(NodeRanks(options.node, cluster.name, options.folder, options)) as node:
        await _Agent(cluster, node, options).run()


class _Agent:
    """No method that touches the node ever waits, so each sees it between the steps of the others."""

    def __init__(self, cluster: Cluster, node: NodeRanks, options: AgentOptions) -> None:
        self._cluster, self._node, self._options = cluster, node, options
        self._subjects = protocol.Subjects(cluster.name)
        self._address = options.address or _own_address(cluster)
        self._life, self._serials = uuid.uuid4().hex, count()
        self._fault: tuple[float, str] | None = None
        self._ranks: tuple[RankReport, ...] = ()
        self._hooks = (
            Hooks(options, node) if options.prolog or options.epilog or options.health_check else None
        )
        self._isolation, self._beacon = Isolation(options.isolation_limit_s), Beacon(cluster)
        self._witness_port = 0

    async def run(self) -> None:
        cluster, name = self._cluster, self._node.name
        if (twin := await self._ping_own_name()) is not None:  # each would run every rank of the node
            raise KeelrackError(
                f"node {name!r} already has an agent, at {twin.address}; "
                "stop it, or give this one its own --node"
            )
        async with anyio.create_task_group() as tasks:
            await tasks.start(self._serve_as_witness)
            started = time.monotonic()
            await self._answer(self._subjects.of(name, "order"), self._obey)
            await self._answer(self._subjects.of(name, "ping"), self._hear, self._subjects.of(name, "report"))
            await tasks.start(serve_logs, cluster, node_token(name), self._find_logs, self._read_log)
            await self._beacon.listen()
            await self._tell(self._report())
            await self._ping_own_name()  # a round trip, after which a missing permission is known
            cluster.check_access(started)
            await tasks.start(serve_exec, cluster, node_token(name), self._run_beside_rank)
            tasks.start_soon(self._isolation.consult_witnesses, lambda: bool(self._ranks))
            _log.info("agent ready", node=name, address=self._address, dir=str(self._options.folder))
            try:
                with readiness("agent", lambda: cluster.nc.is_connected and not self._beacon.is_lost):
                    await self._watch()
            finally:
                with last_words():
                    if await self._tell(structs.replace(self._report(), leaving=True)):
                        await cluster.nc.flush()

    async def _serve_as_witness(self, *, task_status: anyio.abc.TaskStatus[None]) -> None:
        if (port := self._options.witness_port) is None:
            return task_status.started()
        try:
            listener = await anyio.create_tcp_listener(local_host=self._address, local_port=port)
        except OSError as error:
            if port:
                raise BadInput(f"--witness-port: cannot listen on {self._address}:{port}: {error}") from None
            _log.warning("this node is no witness for others", address=self._address, cause=str(error))
            return task_status.started()
        async with listener:
            self._witness_port = listener.extra(anyio.abc.SocketAttribute.local_port)
            task_status.started()
            return await listener.serve(self._isolation.testify)

    async def _ping_own_name(self) -> AgentReport | None:
        # Not an inbox: a user that may subscribe to inboxes can read the replies meant for everyone else.
        async with self._cluster.listening(self._subjects.of(self._node.name, "twin")) as replies:
            with suppress(nats.errors.Error, msgspec.DecodeError):  # an empty reply says that nobody listens
                await self._cluster.nc.publish(
                    self._subjects.of(self._node.name, "ping"), b"", replies.subject
                )
                return msgspec.json.decode((await replies.next_msg(timeout=1)).data, type=AgentReport)
        return None

    async def _watch(self) -> None:
        """Report at once when anything but an age has changed, and else at every heartbeat."""
        told_at = prune_at = 0.0
        told: tuple[list[RankReport], object] = ([], None)
        while True:
            now = time.monotonic()
            await self._beacon.move_if_lost()
            clock.wall.look()
            self._settle()
            if self._fault and now - self._fault[0] > _FAULT_HOLD_S:
                with self._guarded():
                    self._node.check_disk()
                    self._fault = None
            if now >= prune_at:
                prune_at = now + _PRUNE_EVERY_S
                with suppress(OSError):
                    self._node.prune(self._options.keep_s)
            report = self._report()
            ranks = [structs.replace(rank, pulse=None) for rank in report.ranks]
            health = report.fault, report.standing, report.hook_failure, report.clock_steps
            news = ranks, (health, self._cluster.disconnects)
            every_s = min(self._options.heartbeat_s, self._isolation.report_every_s)
            if (now >= told_at + every_s or news != told) and await self._tell(report):
                _log_changes(told[0], ranks)
                told, told_at = news, now
            busy = any(rank.phase in ("waiting", "stopping") for rank in ranks)
            poll_s = _BUSY_POLL_S if busy else _WORKING_POLL_S if ranks else _IDLE_POLL_S
            await anyio.sleep(min(poll_s, every_s))

    def _settle(self) -> None:
        verdict, hooks = self._isolation.verdict, self._hooks
        for rank in self._node.present.values() if verdict else ():
            with self._guarded():
                rank.cut_short(f"{verdict}, so the rank was killed")
        if hooks:
            with self._guarded():
                hooks.settle()
        with self._guarded():
            self._node.settle(lambda job: not verdict and (not hooks or hooks.may_start(job)))

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """A full disk or process table is the node's fault, to report rather than to die of."""
        try:
            yield
        except OSError as error:
            if self._fault is None:
                _log.error("this node cannot take work", cause=str(error))
            self._fault = (time.monotonic(), str(error))

    def _report(self) -> AgentReport:
        with self._guarded():
            self._ranks = self._node.ranks()
        stuck = (job for job, rank in self._node.present.items() if rank.stuck)
        fault = next((f"a process of job {job!r} outlasts SIGKILL" for job in stuck), None)
        return AgentReport(
            node=self._node.name,
            life=self._life,
            serial=next(self._serials),
            address=self._address,
            base_port=self._options.master_port,
            ranks=self._ranks,
            fault=self._fault[1] if self._fault else fault,
            standing=self._hooks.standing if self._hooks else None,
            hook_failure=self._hooks.failure if self._hooks else None,
            offers=self._options.offers,
            witness_port=self._witness_port,
            swap_grace_s=self._options.swap_grace_s,
            clock_steps=clock.wall.steps,
            last_clock_step_s=clock.wall.last_step_s,
        )

    def _hear(self, body: bytes) -> bytes | None:
        """Only a receipt shows that reports get out. Any other ping shows only that messages arrive."""
        match msgspec.json.decode(body or b"{}", type=Ping):
            case Ping(receipt=receipt) if receipt:
                self._isolation.heard(receipt)
                return None
            case Ping(ending=ending) if ending:
                self._node.note_ending(ending)
                return None
            case Ping(recall=timeline) if timeline:
                return protocol.pack(self._node.recall(timeline))
            case Ping(warn=(job, pid)) if job in self._node.present:
                self._node.present[job].warn(pid)
            case Ping(hint="unheard"):
                self._beacon.unheard()
            case Ping(hint=hint) if hint and self._hooks:
                with self._guarded():
                    self._hooks.hear(hint)
        return encode(self._report())

    def _obey(self, body: bytes) -> bytes:
        taken = None  # as it stays if the order has to wait, and the report then shows why
        try:
            order = protocol.unpack(body, AgentOrder)
            with suppress(UnknownWork), self._guarded():
                taken = self._take(order)
        except (msgspec.DecodeError, zlib.error, ValueError, LookupError) as error:
            return encode(
                OrderResult(report=self._report(), error=f"its agent cannot take the order ({error})")
            )
        self._settle()
        job = order.command.job
        result = OrderResult(
            report=self._report(),
            superseded=taken is False,
            clear=taken is not None and self._node.is_clear(job),
            checkpoint_ago_s=self._node.checkpoint_ago_s(job),
            key=rank.record.key if (rank := self._node.present.get(job)) else None,
        )
        return encode(result)

    def _take(self, order: AgentOrder) -> bool:
        taken, command = self._node.obey(order), order.command
        if taken and self._hooks and isinstance(command, Place) and not order.standby:
            self._hooks.placed(command.job, order.timeline.epoch, command.generation)
        return taken

    async def _find_logs(self, job: str, user: str | None) -> list[RankLog]:
        return list(logfiles.logs_in(self._node.folder_of(job), self._node.name, user))

    async def _read_log(self, request: ReadLog, user: str | None) -> Piece:
        return logfiles.read(self._node.folder_of(request.job), request, user)

    async def _run_beside_rank(self, session: Session) -> int:
        """For `keelrack exec`: a command runs as the rank does, with its user, variables and image."""
        request, node = session.request, self._node
        absent = KeelrackError(f"rank {request.rank} of job {request.job!r} does not run on node {node.name}")
        if (rank := node.present.get(request.job)) is None or (spec := rank.record.spec) is None:
            raise absent
        if (fate := rank.running()) is None or spec.rank != request.rank:
            raise absent
        if fate.directories is None:  # nor is its owner known
            raise KeelrackError(
                f"rank {request.rank} of job {request.job!r} began before its agent was upgraded, "
                "so no command can join it until it has started again"
            )
        session.require_owner(spec.user)
        launch = structs.replace(rank.launch_of(spec), argv=request.command)
        if launch.env["KEELRACK_JOB_ID"] != str(request.job_id):
            raise absent

        def rank_runs() -> bool:
            return (now := rank.running()) is not None and now.pid == fate.pid

        argv, env = command_line(launch, fate.directories, os.devnull)
        return await run_locally(
            session, argv, env, fate.directories.outside, identity_of(launch.user), rank_runs
        )

    async def _answer(self, subject: str, handle: Callable[[bytes], bytes | None], unasked: str = "") -> None:
        """Replies that nobody waits for go to `unasked`."""

        async def receive(message: Msg) -> None:
            try:
                reply = handle(message.data)
            except (msgspec.DecodeError, UnicodeError, RecursionError, BadInput, OSError) as error:
                _log.warning("could not answer a request", subject=subject, cause=repr(error))
                return
            if reply is not None and (to := message.reply or unasked):
                with suppress(nats.errors.Error):  # whoever asked will ask again
                    await self._cluster.nc.publish(to, reply)

        await self._cluster.nc.subscribe(subject, cb=receive)

    async def _tell(self, report: AgentReport) -> bool:
        """Nothing is queued during an outage: an old heartbeat would pass for a sign of life."""
        if self._cluster.nc.is_closed:
            self._cluster.check_access(time.monotonic())
        if self._cluster.nc.is_connected:
            with suppress(nats.errors.Error):
                await self._cluster.nc.publish(self._subjects.of(report.node, "report"), encode(report))
                return True
        return False


def _log_changes(before: list[RankReport], after: list[RankReport]) -> None:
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
    if (url := cluster.nc.connected_url) is not None:
        routes = socket.getaddrinfo(url.hostname, url.port or 4222, type=socket.SOCK_DGRAM)
        for family, kind, _, _, target in routes:
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(target)
                return str(probe.getsockname()[0])
    raise KeelrackError("cannot tell this node's address; give it with --address")
