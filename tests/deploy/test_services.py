"""The command lines of the units and the compose file, run as their users against the three servers."""

import json
import re
import shlex
from pathlib import Path

import httpx
import pytest
import yaml

from tests.support.deployment import DEPLOY
from tests.support.processes import free_port, wait_until

RACK = "BlockName=r1 Nodes=n[1-2]\n"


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
        port = free_port()
        self.metrics_ports.append(port)
        self._processes.env = self._plain | self._deployment.env(user) | {"KEELRACK_METRICS_PORT": str(port)}
        process = self._processes.start(*self._localise(args))
        process.wait_for("serving metrics")
        wait_until(lambda: process.poll() is not None or get(port, "/readyz").is_success)
        assert process.poll() is None, process.output
        return process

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


@pytest.fixture
def host(deployment, processes):
    yield Host(deployment, processes)
    processes.stop_all()


def get(port, path, **options):
    return httpx.get(f"http://127.0.0.1:{port}{path}", timeout=60, trust_env=False, **options)


def unit(name):
    """For each ExecStart, the NATS user and the arguments."""
    text = (DEPLOY / "systemd" / f"keelrack-{name}.service").read_text()
    (user,) = re.findall(r"EnvironmentFile=/etc/keelrack/(.+)\.env", text)
    lines = re.findall(r"ExecStart=/opt/keelrack/bin/keelrack (.+)", text.replace(" $OPTIONS", ""))
    return [(user, *shlex.split(line.replace("--run-as keelrack-jobs", ""))) for line in lines]


def test_the_units_run_a_job_and_archive_its_journal(host, deployment):
    gateway_port = free_port()
    host.start(*unit("scheduler")[0], "--snapshot-every", 5, "--inbox-mib", 64)
    host.start(*unit("executor")[0])
    host.start(*unit("projector")[0])
    host.start(*unit("gateway")[0], "--port", gateway_port)
    for node in ("n1", "n2"):
        host.start(*unit("agent")[0], "--node", node, "--dir", node)

    host.run("operator", "inventory", "-", "--publish", input=RACK)
    host.run("job-publisher", "submit", "--name", "echo", "--wait", "--", "echo", "it ran")
    wait_until(lambda: host.run("job-publisher", "logs", "echo") == "it ran\n")
    host.run("job-publisher", "submit", "--name", "long", "--", "sleep", "120")
    try:
        (node,) = wait_until(lambda: host.job("long").get("slices"))[0]["nodes"]
        xid = "NVRM: Xid (PCI:0000:3b:00): 79, pid=1, GPU has fallen off the bus.\n"
        host.run("health-publisher", "health", "-", "--node", node, "--publish", input=xid)
        assert host.job("long")["slices"][0]["nodes"] != [node]
        assert "long" in host.run("job-publisher", "explain", "long")
    finally:
        host.run("job-publisher", "cancel", "long")
        wait_until(lambda: host.ended_jobs() == {"echo": "succeeded", "long": "cancelled"})
    for command in ("cordon r1", f"uncordon {node} --clear-faults", "pause", "resume", "policy spares=1"):
        host.run("operator", *command.split())
    host.run("operator", "team", "vision", "--quota", "4")

    token = deployment.env("gateway")["KEELRACK_GATEWAY_TOKEN"]
    with httpx.Client(
        base_url=f"http://127.0.0.1:{gateway_port}", auth=("", token), timeout=60, trust_env=False
    ) as web:
        assert web.post("/v1/events", json={"type": "job.submitted", "job": "web"}).status_code == 200
        assert web.post("/v1/webhooks/xid?node=n1", content=xid).status_code == 200
        assert web.get("/v1/jobs/web").json()["job"] == "web"
        refused = web.post("/v1/events", json={"type": "policy.changed", "settings": {"paused": True}})
        assert refused.is_error and "may not" in refused.json()["error"]

    exported = "".join(get(port, "/metrics").text for port in host.metrics_ports)
    wanted = set(re.findall(r"keelrack_\w+", (DEPLOY / "prometheus" / "alerts.yml").read_text()))
    assert {name for name in wanted if f"\n{name}" not in exported} <= {"keelrack_kubernetes_silent_nodes"}

    for command in unit("archive"):
        host.run(*command)
    host.run("scheduler", "archive", "/var/lib/keelrack-archive", "--keep", 1)
    assert (
        json.loads(host.run("reader", "replay", "/var/lib/keelrack-archive", "--verify", "--json"))["passed"]
        > 15
    )
    assert [each for each in deployment.refusals() if "policy.changed" not in each] == []


def test_the_compose_services_carry_on_from_a_restored_journal(host, deployment, tmp_path):
    (tmp_path / "old.jsonl").write_text('{"type": "rack.registered", "rack": "r1", "nodes": ["n1"]}\n')
    host.run("scheduler", "restore", "old.jsonl", "--simulated")
    services = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]
    for name in ("scheduler", "executor", "projector", "gateway"):
        command = [free_port() if arg == "8472" else arg for arg in services[name]["command"]]
        host.start(Path(services[name]["env_file"]).stem, *command)
    host.run("operator", "submit", "--name", "nap", "--", "sleep", "0")
    wait_until(lambda: host.ended_jobs() == {"nap": "succeeded"})
    assert deployment.refusals() == []
