"""What deploy/configure writes, running on loopback: three NATS servers with TLS and the real users."""

import json
import os
import re
import shlex
import signal
import socket
import ssl
import subprocess
import sys
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path

import httpx
import nats

from keelrack.events.jetstream.endpoint import Endpoint
from keelrack.workers.hosting.embedded.server import start_tethered
from tests.support.nats_cluster import form_cluster
from tests.support.processes import wait_until, web_client

DEPLOY = Path(__file__).resolve().parents[2] / "deploy"


def nats_version(program):
    printed = subprocess.run([program, "--version"], capture_output=True, text=True, check=True).stdout
    return tuple(map(int, re.search(r"(\d+)\.(\d+)\.(\d+)", printed).groups()))


def configure(directory, *arguments):
    argv = [sys.executable, DEPLOY / "configure", directory, *arguments]
    return subprocess.run(argv, capture_output=True, text=True)


class Daemon:
    """A process that can be killed, frozen and started again, and that ends when ours does."""

    def __init__(self, name, argv, directory, env=None):
        self.name = name
        self.log = directory / f"{name}.log"
        self.process = None
        self._argv = [str(each) for each in argv]
        self._directory = directory
        self._env = env or {}
        self._log_start = 0

    def start(self):
        self.kill()
        # The variables are read from a file, since any user can read a process's arguments.
        variables = self._directory / f"{self.name}.env"
        variables.touch(0o600)
        variables.write_text(
            "".join(f"export {key}={shlex.quote(value)}\n" for key, value in self._env.items())
        )
        argv = ["/bin/sh", "-c", '. "$0" && exec "$@"', variables, *self._argv]
        with self.log.open("ab") as log:
            self._log_start = log.tell()
            self.process = start_tethered(argv, self._directory, log.fileno())

    @property
    def output(self):
        """Since the latest start."""
        return self.log.read_bytes()[self._log_start :].decode(errors="replace")

    def kill(self):
        """SIGKILL to its process group, which holds only it and its tether."""
        if process := self.process:
            self.process = None
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            process.stdin.close()

    def send(self, number):
        if self.process:
            self.process.send_signal(number)


class Deployment:
    """Only site.conf, which is a site's to edit, differs from production: free ports and scratch paths.

    `detour(source, target, port)` gives the port by which one server reaches another that listens on `port`.
    """

    def __init__(
        self, directory, program, cluster="default", users=(), detour=None, nodes=("n1", "n2", "n3")
    ):
        self.directory = directory
        self.version = nats_version(program)
        self.servers = []
        self._program = program
        self._cluster = cluster
        self._added = [*(f"--add-user={user}" for user in users), f"--add-node={','.join(nodes)}"]
        self._detour = detour
        self.ports = self._monitors = ()
        self._stack = ExitStack()

    def __enter__(self):
        self.configure(*self._added)
        with ExitStack() as stack:
            self.ports, peers, self._monitors = ([_reserve_port(stack) for _ in range(3)] for _ in range(3))
            for index in range(3):
                folder = self.directory / f"nats-{index + 1}"
                self._localise(folder, self.ports[index], peers[index], self._monitors[index], peers)
                if self._detour:
                    self._reroute(folder, peers, _reserve_port(stack))
                server = Daemon(folder.name, [self._program, "-c", "server.conf"], folder)
                stack.callback(server.kill)
                server.start()
                self.servers.append(server)
            wait_until(self.healthy)
            form_cluster({server.name: server for server in self.servers}, self._monitors)
            wait_until(self.healthy)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def configure(self, *options):
        """Running servers read the new users when they are sent SIGHUP."""
        done = configure(self.directory, *["127.0.0.1"] * 3, "--cluster", self._cluster, *options)
        assert done.returncode == 0, done.stderr

    @property
    def url(self):
        return ",".join(f"tls://127.0.0.1:{port}" for port in self.ports)

    def env(self, user):
        lines = (self.directory / "clients" / f"{user}.env").read_text().splitlines()
        written = dict(line.split("=", 1) for line in lines)
        return {**written, "KEELRACK_URL": self.url, "KEELRACK_TLS_CA": str(self._ca)}

    def endpoint(self, user):
        password = (self.directory / "private" / f"{user}.password").read_text()
        login, owner = user, None
        if user.startswith("user-"):
            login, owner = self.env(user)["KEELRACK_USER"], self.env(user)["KEELRACK_OWNER"]
        return Endpoint(self.url, self._cluster, user=login, password=password, tls_ca=self._ca, owner=owner)

    def healthy(self):
        for server in self.servers:
            assert server.process.poll() is None, server.output
        with suppress(httpx.TransportError), web_client() as client:
            return all(client.get(f"http://127.0.0.1:{port}/healthz").is_success for port in self._monitors)
        return False

    def refusals(self):
        """The servers' lines about something that a user was not allowed to do."""
        lines = [line for server in self.servers for line in server.log.read_text().splitlines()]
        return [line for line in lines if "Violation" in line]

    @property
    def _ca(self):
        return self.directory / "clients" / "ca.pem"

    def _localise(self, folder, clients, peer, monitor, peers):
        values = {
            "CLIENTS": f"127.0.0.1:{clients}",
            "PEERS": f"127.0.0.1:{peer}",
            "MONITORING": f"127.0.0.1:{monitor}",
            "ROUTES": [f"nats://127.0.0.1:{port}" for port in peers],
        }
        site = re.sub("/(etc|var/lib)/keelrack-nats", ".", (folder / "site.conf").read_text())
        for key, value in values.items():
            site, found = re.subn(f"(?m)^{key}: .*", f"{key}: {json.dumps(value)}", site)
            assert found == 1, key
        (folder / "site.conf").write_text(site)
        if self.version >= (2, 14):  # the subjects for acks that later servers will use by default
            with (folder / "site.conf").open("a") as conf:
                conf.write("feature_flags { js_ack_fc_v2: true }\n")

    def _reroute(self, folder, peers, dead_end):
        """Servers tell each other where they listen, and would then go around the detours."""
        routes = [
            f"nats://127.0.0.1:{self._detour(folder.name, name, port)}"
            for number, port in enumerate(peers, 1)
            if (name := f"nats-{number}") != folder.name
        ]
        site, server = folder / "site.conf", folder / "server.conf"
        site.write_text(re.sub("(?m)^ROUTES: .*", f"ROUTES: {json.dumps(routes)}", site.read_text()))
        advertise = f'cluster {{\n  advertise: "127.0.0.1:{dead_end}"'
        server.write_text(server.read_text().replace("cluster {", advertise))


def _reserve_port(stack):
    """A port that stays ours while its server is dead. On Linux a server may listen on it all the same."""
    holder = stack.enter_context(socket.socket())
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    port = holder.getsockname()[1]
    if sys.platform != "linux":
        holder.close()
    return port


@asynccontextmanager
async def plain_client(endpoint, errors):
    """Any NATS client, with none of Keelrack's own checks."""

    async def note(error):
        errors.append(str(error).lower())

    client = await nats.connect(
        endpoint.servers[0],
        user=endpoint.user,
        password=endpoint.password,
        tls=ssl.create_default_context(cafile=endpoint.tls_ca),
        inbox_prefix=f"_INBOX.{endpoint.user}",
        error_cb=note,
    )
    try:
        yield client
    finally:
        await client.close()
