"""The systemd units' command lines, run as their users against a Deployment."""

import json
import os
import re
import shlex

from tests.support.deployment import DEPLOY
from tests.support.processes import free_port, get, wait_until


class Host:
    """Runs `keelrack` with a user's variables, with paths under a scratch directory, and on loopback."""

    def __init__(self, deployment, processes):
        self.metrics_ports = []
        self._deployment = deployment
        self._processes = processes
        self._plain = dict(processes.env)

    def run(self, user, *args, **options):
        self._processes.env = self._plain | self._deployment.env(user)
        done = self._processes.run(*self._localise(args), **options)
        assert "eof_received" not in done.stderr  # asyncio's warning at the end of a TLS connection
        return done.stdout

    def start(self, user, *args):
        """Return once it says that it is ready."""
        return _when_ready(*self._launch(user, *args))

    def _launch(self, user, *args):
        port = free_port()
        self.metrics_ports.append(port)
        self._processes.env = self._plain | self._deployment.env(user) | {"KEELRACK_METRICS_PORT": str(port)}
        return self._processes.start(*self._localise(args)), port

    def refused(self, user, *args, code=1, **options):
        """The complaint of a command that must fail."""
        self._processes.env = self._plain | self._deployment.env(user)
        return self._processes.run(*self._localise(args), code=code, **options).stderr

    def start_cluster(self, nodes):
        """A scheduler, the agents' executor, and one rack of agents."""
        self.start(*unit("scheduler")[0], "--snapshot-every", 5, "--inbox-mib", 64)
        launched = [self._launch(*unit("executor")[0])]
        as_ourselves = ("--run-as", "root") if os.geteuid() == 0 else ()  # its users have no Unix accounts
        for node in nodes:
            place = ("--dir", node, "--address", "127.0.0.1")
            launched.append(self._launch(f"node-{node}", *unit("agent")[0][1:], *place, *as_ourselves))
        for each in launched:
            _when_ready(*each)
        self.run("operator", "inventory", "-", "--publish", input=f"BlockName=r1 Nodes={','.join(nodes)}\n")

    def job(self, name):
        return next(
            (job for job in json.loads(self.run("reader", "status", "--json"))["jobs"] if job["job"] == name),
            {},
        )

    def ended_jobs(self):
        query = "SELECT job, outcome FROM jobs WHERE outcome IS NOT NULL"
        rows = json.loads(self.run("reader", "sql", query, "--dir", "/var/lib/keelrack", "--json"))
        return {row["job"]: row["outcome"] for row in rows}

    def _localise(self, args):
        return [
            str(arg).replace("/var/lib/", f"{self._processes.directory}/").replace("0.0.0.0", "127.0.0.1")
            for arg in args
        ]


def _when_ready(process, port):
    process.wait_for("serving metrics")
    wait_until(lambda: process.poll() is not None or get(port, "/readyz").is_success)
    assert process.poll() is None, process.output
    return process


def unit(name):
    """For each ExecStart, the NATS user and the arguments."""
    text = (DEPLOY / "systemd" / f"keelrack-{name}.service").read_text()
    (user,) = re.findall(r"EnvironmentFile=/etc/keelrack/(.+)\.env", text)
    lines = re.findall(r"ExecStart=/opt/keelrack/bin/keelrack (.+)", text.replace(" $OPTIONS", ""))
    return [(user, *shlex.split(line)) for line in lines]
