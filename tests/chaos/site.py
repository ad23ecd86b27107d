"""The system under test: the production deployment on loopback, kept running as systemd would, under load."""

import os
import signal
import sys
from contextlib import AsyncExitStack, asynccontextmanager, suppress

import anyio

from keelrack.events import schema
from keelrack.events.errors import KeelrackError
from keelrack.events.jetstream.cluster import connect
from tests.chaos import load
from tests.support.clocks import SteppedClock
from tests.support.deployment import DEPLOY, Daemon, Deployment
from tests.support.network import Network
from tests.support.processes import KEELRACK
from tests.support.ranks import kill_ranks_under

PATIENCE_S = 120
PUBLISHERS = ("once-1", "once-2", "retrying-1", "retrying-2")
_SNAPSHOT_EVERY = 500
_STARTED = ("leading", "standing by", "executing", "projecting", "agent ready")


class Stuck(Exception):
    """The system did not come back by itself."""


async def until(what, probe):
    with anyio.move_on_after(PATIENCE_S):
        while not (result := await probe()):  # noqa: ASYNC110
            await anyio.sleep(0.02)
        return result
    raise Stuck(f"waited {PATIENCE_S} s for {what}")


class Site:
    """`crashes` describes each process that ended when nobody had told it to."""

    def __init__(self, directory, deployment, network):
        def daemon(name, user, *argv):
            # The checkout, where the executor's module is, goes after whatever the caller chose.
            clock = self.clocks[name] = SteppedClock(directory / f"{name}.clock")
            path = [clock.folder, os.environ.get("PYTHONPATH"), DEPLOY.parent]
            ports = [network.link(name, each.name, port) for each, port in servers]
            env = {
                **deployment.env(user),
                "KEELRACK_URL": ",".join(f"tls://127.0.0.1:{port}" for port in ports),
                "KEELRACK_ALLOW_ROOT": "1",
                "PYTHONPATH": os.pathsep.join(map(str, filter(None, path))),
            }
            return Daemon(name, argv, directory, env)

        servers = list(zip(deployment.servers, deployment.ports, strict=True))
        self.clocks = {}
        self.network = network
        self.rank_starts = directory / "rank-starts"
        self.directory = directory
        self.deployment = deployment
        self.database = directory / "history" / "capacity.duckdb"
        self.traces = directory / "traces"
        self.traces.mkdir()
        scheduler = (*KEELRACK, "scheduler", "--snapshot-every", _SNAPSHOT_EVERY)
        executor = (sys.executable, "-m", "tests.chaos.executor", self.traces)
        self.schedulers = [daemon(f"scheduler-{n}", "scheduler", *scheduler) for n in (1, 2, 3)]
        self.executors = [daemon(f"executor-{n}", "agents-executor", *executor) for n in (1, 2)]
        self.projector = daemon("projector", "reader", *KEELRACK, "projector", "--db", self.database)
        agent = (*KEELRACK, "agent", "--address", "127.0.0.1")
        self.agents = [
            daemon(node, f"node-{node}", *agent, "--node", node, "--dir", directory / "agents" / node)
            for node in load.REAL_NODES
        ]
        self.services = [*self.schedulers, *self.executors, self.projector, *self.agents]
        self.servers = deployment.servers
        self.ledger = load.Ledger()
        self.enough = anyio.Event()
        self.crashes = []
        self.operator = self.admin = self.flooder = None

    async def supervise(self):
        while True:
            await anyio.sleep(0.25)
            for daemon in (*self.services, *self.servers):
                if daemon.process and (code := daemon.process.poll()) is not None:
                    # A service that starts while no server is up says so and ends, by design.
                    if "cannot reach a NATS server" not in daemon.output:
                        last = daemon.output.strip().rpartition("\n")[2][:300]
                        self.crashes.append(f"{daemon.name} ended with {code}: {last}")
                    daemon.start()

    async def decided(self, event=None):
        """Return once a new event has been through the inbox, a leader and the journal."""
        key = None

        async def probe():
            nonlocal key
            key = key or await load.send(self.operator, self.ledger, "probe", event or _HARMLESS)
            return key in self.ledger.verdicts

        await until("the verdict on an event", probe)

    async def start_witness(self):
        async def running():
            return len(self.ranks_started()) >= len(self.agents)

        await self.decided(schema.PolicyChanged(settings=schema.SettingsChange(spares=0)))
        await self.decided(schema.RackRegistered(rack="real", nodes=load.REAL_NODES))
        await self.decided(load.witness(self.rank_starts))
        await until("the witness to start", running)
        await self.decided()

    def ranks_started(self):
        """The process ids of the witness's ranks, past and present."""
        return list(map(int, self.rank_starts.read_text().split())) if self.rank_starts.exists() else []

    def has_started(self, daemon):
        return any(word in daemon.output for word in _STARTED)

    async def all_started(self):
        for daemon in self.services:

            async def probe(daemon=daemon):
                return self.has_started(daemon)

            await until(f"{daemon.name} to start", probe)

    async def leading_scheduler(self):
        """By the lease, which names its holder's process. None if that cannot be told just now."""
        stream, subject = self.admin.stream("LEASES"), self.admin.subject("leases", "scheduler")
        with suppress(KeelrackError):
            lease = await self.admin.once(
                "read the lease", lambda: self.admin.js.get_last_msg(stream, subject)
            )
            for daemon in self.schedulers:
                if daemon.process and f" {daemon.process.pid} ".encode() in lease.data:
                    return daemon
        return None

    async def leading_server(self, stream):
        with suppress(KeelrackError):
            info = await self.admin.once("look", lambda: self.admin.js.stream_info(self.admin.stream(stream)))
            return next((server for server in self.servers if server.name == info.cluster.leader), None)
        return None

    async def replicated(self):
        with suppress(KeelrackError):
            streams = await self.admin.once("list the streams", self.admin.js.streams_info)
            return all(
                each.cluster.leader and all(peer.current for peer in each.cluster.replicas)
                for each in streams
            )
        return False

    async def stop(self, daemon):
        """SIGTERM, which must end it with 0."""
        process, daemon.process = daemon.process, None  # out of the supervisor's sight
        process.send_signal(signal.SIGTERM)
        try:
            with anyio.move_on_after(PATIENCE_S):
                while process.poll() is None:  # noqa: ASYNC110
                    await anyio.sleep(0.05)
            if process.returncode != 0:
                self.crashes.append(f"{daemon.name} answered SIGTERM with {process.returncode}")
        finally:
            daemon.process = process
            daemon.kill()


_HARMLESS = schema.PolicyChanged(settings=load.SETTINGS)


@asynccontextmanager
async def running_site(directory, program, seed, rate):
    """Traffic of `rate` events a second flows until `enough` is set."""
    async with AsyncExitStack() as stack:
        network = stack.enter_context(Network())
        deployment = stack.enter_context(
            Deployment(directory / "site", program, detour=network.link, nodes=load.REAL_NODES)
        )
        site = Site(directory, deployment, network)
        stack.callback(kill_ranks_under, directory / "agents")
        for daemon in site.services:
            stack.callback(daemon.kill)
            daemon.start()

        async def connection(user, patient=False):
            return await stack.enter_async_context(connect(site.deployment.endpoint(user), patient=patient))

        site.operator, site.admin = await connection("operator"), await connection("admin", patient=True)
        site.flooder = await connection("operator", patient=True)
        listener = await connection("job-publisher", patient=True)
        publishers = {source: await connection("operator") for source in PUBLISHERS}
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(site.supervise)
            await site.all_started()
            site.admin.watch("LEASES")
            await tasks.start(load.listen, listener, site.ledger)
            await site.start_witness()
            for rack, nodes in load.RACKS.items():
                await site.decided(schema.RackRegistered(rack=rack, nodes=nodes))
            for source, cluster in publishers.items():
                each = rate / len(publishers)
                tasks.start_soon(load.publish, cluster, site.ledger, source, seed, each, site.enough)
            yield site
            tasks.cancel_scope.cancel()
