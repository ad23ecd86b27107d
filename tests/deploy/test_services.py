"""The command lines of the units and the compose file, run as their users against the three servers."""

import json
import re
from pathlib import Path

import httpx
import yaml

from tests.support.deployment import DEPLOY
from tests.support.processes import free_port, get, wait_until
from tests.support.units import unit


def test_the_units_run_a_job_and_archive_its_journal(host, deployment):
    gateway_port = free_port()
    host.start_cluster(["n1", "n2"])
    host.start(*unit("projector")[0])
    host.start(*unit("gateway")[0], "--port", gateway_port)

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
    missing = {name for name in wanted if f"\n{name}" not in exported}
    assert missing == {"keelrack_kubernetes_silent_nodes", "keelrack_kubernetes_unknown_jobs"}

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
