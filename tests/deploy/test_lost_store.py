"""From a lost store back to running jobs, by the runbook's own commands, with real agents."""

import json
import re
import shlex
import shutil
import signal

import pytest

from tests.support.deployment import DEPLOY, Deployment
from tests.support.nats_cluster import form_cluster
from tests.support.processes import wait_until
from tests.support.ranks import is_alive, kill_ranks_under
from tests.support.units import unit

NODES = ["n1", "n2", "n3"]
RUNBOOK = (DEPLOY.parent / "docs/operating/runbook.md").read_text()
PROCEDURE = RUNBOOK.partition("### Restore from the backup")[2]
STEPS = re.findall(r"(?m)^\| \d+ \|[^|]+\| `(.+?)` \|", PROCEDURE)
# Notes its start, and runs until there is a file of its name.
JOB = 'echo $$ >> "$0.starts"; until [ -e "$0" ]; do sleep 0.1; done'


class Site:
    """Stands in for systemd, on the machines of all the services."""

    def __init__(self, deployment, host, monkeypatch):
        self.deployment, self.host, self.running = deployment, host, {}
        launch = host._launch

        def launch_and_note(user, *args):
            self.running[args[0]], _ = launched = launch(user, *args)
            return launched

        monkeypatch.setattr(host, "_launch", launch_and_note)

    def do(self, line):
        match shlex.split(line):
            case ["systemctl", "start", "keelrack-archive"]:
                for command in unit("archive"):
                    self.host.run(*command)
            case ["systemctl", "stop", "keelrack-nats"]:
                for server in self.deployment.servers:
                    server.send(signal.SIGTERM)
                for server in self.deployment.servers:
                    server.process.wait(60)
            case ["systemctl", "start", "keelrack-nats"]:
                for server in self.deployment.servers:
                    server.start()
                wait_until(self.deployment.healthy)
                form_cluster({each.name: each for each in self.deployment.servers}, self.deployment._monitors)
                wait_until(self.deployment.healthy)
            case ["mv", "/var/lib/keelrack-nats", "/var/lib/keelrack-nats.lost"]:
                for store in self.stores():
                    store.rename(store.with_suffix(".lost"))
            case ["systemctl", "stop", name]:
                self.running[name.removeprefix("keelrack-")].stop()
            case ["systemctl", "start", name]:
                self.host.start(*unit(name.removeprefix("keelrack-"))[0])
            case ["keelrack", *words]:
                self.host.run("scheduler" if words[0] == "restore" else "operator", *words)
            case _:
                pytest.fail(f"the test does not know how to run {line!r}")

    def stores(self):
        return [server.log.parent / "jetstream" for server in self.deployment.servers]

    def alarm(self):
        return wait_until(lambda: re.search(r'unknown work: [^"]+', self.running["executor"].output))[0]


@pytest.fixture
def deployment(production_nats, tmp_path):
    with Deployment(tmp_path / "site", production_nats, "prod", nodes=NODES) as running:
        yield running


@pytest.fixture
def site(deployment, host, tmp_path, monkeypatch):
    yield Site(deployment, host, monkeypatch)
    kill_ranks_under(tmp_path)


@pytest.mark.timeout(600)
def test_the_runbook_leads_from_a_lost_store_back_to_running_jobs(site, host, tmp_path):
    def submit(name):
        host.run("operator", "submit", "--name", name, "--", "sh", "-c", JOB, tmp_path / name)

    def starts(name):
        file = tmp_path / f"{name}.starts"
        return list(map(int, file.read_text().split())) if file.exists() else []

    def outcomes():
        listed = json.loads(host.run("operator", "jobs", "--state", "ended", "--json"))
        return {job["job"]: job["outcome"] for job in listed["jobs"]}

    host.start_cluster(NODES)
    host.run("operator", "policy", "spares=0")
    for name in ("long", "longer", "short", "queued"):
        submit(name)
    wait_until(lambda: host.job("short").get("state") == "running")
    site.do("systemctl start keelrack-archive")
    backup = (tmp_path / "keelrack-archive" / "rest.jsonl.gz").read_bytes()
    (tmp_path / "short").touch()
    (tmp_path / "queued").touch()
    submit("late")
    wait_until(lambda: host.job("late").get("state") == "running")

    # The disks are lost, everything starts again by itself, and somebody registers the racks once more.
    for name in ("scheduler", "executor", "nats"):
        site.do(f"systemctl stop keelrack-{name}")
    for store in site.stores():
        shutil.rmtree(store)
    for name in ("nats", "scheduler", "executor"):
        site.do(f"systemctl start keelrack-{name}")
    host.run("operator", "inventory", "-", "--publish", input=f"BlockName=r1 Nodes={','.join(NODES)}\n")
    assert "another journal" in site.alarm()

    with pytest.raises(AssertionError, match="restore from there"):
        site.do(STEPS[0])
    assert (tmp_path / "keelrack-archive" / "rest.jsonl.gz").read_bytes() == backup
    for step in STEPS[1:]:
        site.do(step)

    wait_until(lambda: outcomes() == {"short": "succeeded"})
    assert "'late'" in site.alarm() and "'long" not in site.alarm()
    assert all(is_alive(starts(name)[0]) for name in ("long", "longer", "late"))
    submit("new")
    (word,) = re.findall(r"`(keelrack policy \w+=)ID`", PROCEDURE)
    site.do(word + site.alarm().partition(word)[2])
    wait_until(lambda: starts("new"))
    assert not is_alive(starts("late")[0]) and outcomes()["queued"] == "succeeded"
    assert [host.job(name)["state"] for name in ("long", "longer")] == ["running"] * 2
    assert [len(starts(name)) for name in ("long", "longer", "short", "queued", "late")] == [1] * 5
    assert site.deployment.refusals() == []
