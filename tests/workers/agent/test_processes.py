"""Every service as a process of its own, started and killed as an operator would."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import anyio
import pytest

from keelrack.events.codec import encode
from keelrack.events.jetstream.cluster import connect
from keelrack.events.jetstream.endpoint import Endpoint
from keelrack.workers.hosting.embedded.server import embedded_server
from tests.support.processes import free_port, wait_until
from tests.support.ranks import is_alive, kill_ranks_under, obedient, starts
from tests.support.services import journal_records

ROOT = Path(__file__).resolve().parents[3]
EXAMPLES = ROOT / "deploy" / "examples"
REFEREE = ROOT.parent / "shared" / "acceptance" / "referee.py"
GRACE_S = 4


class Operator:
    def __init__(self, processes):
        self.processes, self.agents = processes, {}

    def up(self):
        port = free_port()
        self.processes.env["KEELRACK_URL"] = f"nats://127.0.0.1:{port}"
        up = self.processes.start(
            "up", "--dir", "up", "--port", port, "--executor", "agents", "--silence-grace", GRACE_S
        )
        up.wait_for("executing")

    def start_executor(self):
        executor = self.processes.start("executor", "--executor", "agents", "--silence-grace", GRACE_S)
        executor.wait_for("executing")
        return executor

    def start_agents(self, nodes, *options):
        for node in nodes:
            self.agents[node] = self.processes.start(
                "agent", "--node", node, "--dir", f"agents/{node}", *options
            )
        for node in nodes:
            self.agents[node].wait_for("agent ready")

    def publish(self, *events):
        self.processes.run("publish", "-", input="".join(json.dumps(event) + "\n" for event in events))

    def journal(self):
        """Read in this process, since `keelrack export` for each look would take a core."""
        token = self.processes.directory / "up" / "nats" / "token"
        endpoint = Endpoint(
            self.processes.env["KEELRACK_URL"], token=token.read_text() if token.exists() else None
        )

        async def read():
            async with connect(endpoint) as cluster:
                return await journal_records(cluster)

        return json.loads(encode(anyio.run(read)))

    def decisions(self, kind):
        return [each for record in self.journal() for each in record["decisions"] if each["type"] == kind]

    def outcome(self):
        return wait_until(lambda: self.decisions("job_ended"), 120)[0]["outcome"]

    def output(self):
        return "".join(file.read_text() for file in self.processes.directory.glob("agents/*/jobs/*/*.log"))


@pytest.fixture
def operator(processes):
    yield Operator(processes)
    processes.stop_all()
    kill_ranks_under(processes.directory)


def rack(name, nodes, **fields):
    return {"type": "rack.registered", "rack": name, "nodes": list(nodes), **fields}


def job(command, nodes, run=None, **fields):
    return {
        "type": "job.submitted",
        "job": "train",
        "nodes": nodes,
        "run": {"command": list(map(str, command)), **(run or {})},
        **fields,
    }


def datagram_ports(count):
    """The first of some free datagram ports in a row."""
    while True:
        first = free_port()
        try:
            for port in range(first, first + count):
                with socket.socket(type=socket.SOCK_DGRAM) as probe:
                    probe.bind(("127.0.0.1", port))
        except (OSError, OverflowError):
            continue
        return first


def test_a_two_slice_job_goes_on_through_the_death_of_an_agent_and_its_rank(operator, processes):
    operator.up()
    operator.start_agents("abcdef")
    command = [sys.executable, EXAMPLES / "hot_swap.py", "--steps", 80, "--step-s", 0.03]
    env = {"PET_MASTER_PORT": str(datagram_ports(4) - 100)}
    operator.publish(
        rack("r1", "abc"),
        rack("r2", "def"),
        job(command, 4, {"env": env}, slice_size=2, spares=1, recovery="hot"),
    )

    def started():
        return [
            tuple(map(int, each))
            for each in re.findall(r"rank (\d) of 4 started as process (\d+)", operator.output())
        ]

    wait_until(lambda: operator.output().count("step 10\n") == 4)
    before = dict(started())
    os.kill(before[2], signal.SIGSTOP)  # or the job might finish while the journal is read
    (place,) = operator.decisions("place")
    victim = place["slices"][1]["nodes"][0]
    operator.agents[victim].kill()
    os.kill(before[2], signal.SIGKILL)

    assert operator.outcome() == "succeeded"
    (swap,) = operator.decisions("swap")
    assert (swap["failed"], swap["slices"][1]["nodes"][0]) == (victim, swap["replacement"])
    assert sorted(rank for rank, _ in started()) == [0, 1, 2, 2, 3], "only the dead rank was started again"
    shown = processes.run("logs", "train").stdout
    assert shown.count("new members at generation") == 3
    assert f"[2 {swap['replacement']}] took step" in shown
    assert shown.count("finished 80 steps") == 4

    journal = processes.directory / "journal.jsonl"
    journal.write_text(processes.run("export").stdout)
    processes.run("replay", journal, "--verify")
    if REFEREE.exists():
        subprocess.run([sys.executable, REFEREE, journal], check=True)


def test_a_job_never_sees_the_agents_credentials(operator, processes):
    operator.up()
    token = (processes.directory / "up" / "nats" / "token").read_text()
    url = processes.env["KEELRACK_URL"].replace("//", f"//{token}@")
    processes.env |= {"KEELRACK_TOKEN": token, "SITE_BUS": url}
    (shared := processes.directory / "secrets" / "teams" / "default").mkdir(parents=True)
    (shared / "HF_TOKEN").write_text("hf-value")
    operator.start_agents("a", "--pass-env", "*", "--secrets-dir", "secrets")
    operator.publish(rack("r1", "a"), job(obedient(processes.directory), 1, {"secrets": ["HF_TOKEN"]}))
    (env,) = wait_until(lambda: starts(processes.directory))
    assert env["HF_TOKEN"] == "hf-value"
    assert token not in json.dumps(env)
    assert "hf-value" not in json.dumps(operator.journal())

    twin = processes.run("agent", "--node", "a", "--dir", "twin", code=1)
    assert "already has an agent" in twin.stderr
    assert operator.agents["a"].stop() == 0
    assert is_alive(env["pid"])


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux drops old output")
def test_the_operator_chooses_how_much_of_a_log_is_kept(operator, processes):
    operator.up()
    operator.start_agents("a", "--log-mib", 1)
    operator.publish(rack("r1", "a"), job([sys.executable, "-c", "print('x\\n' * 2**21)"], 1))
    assert operator.outcome() == "succeeded"
    (log,) = processes.directory.glob("agents/a/jobs/*/*.log")
    assert log.stat().st_blocks * 512 <= 2 * 2**20 < log.stat().st_size


def test_an_outage_of_nats_and_kills_of_executors_and_agents_end_no_job(operator, processes, nats_program):
    folder = processes.directory
    with embedded_server(folder) as server:
        processes.env["KEELRACK_URL"] = server.url
        processes.start("scheduler")
        operator.start_agents("ab")
        executor = operator.start_executor()
        operator.publish(rack("r1", "ab"), job(obedient(folder), 2))
        wait_until(lambda: operator.decisions("job_started"))
    time.sleep(GRACE_S + 1)  # the outage itself
    with embedded_server(folder, server.port):

        def events(kind):
            return [record for record in operator.journal() if record["event"]["type"] == kind]

        Path(starts(folder)[0]["KEELRACK_CHECKPOINT_FILE"]).touch()
        wait_until(lambda: events("job.checkpointed"))  # an agent, the executor and the scheduler are back
        for process in (executor, *operator.agents.values()):
            process.kill()
            process.wait()
        (folder / "exit.0").write_text("0")
        operator.start_agents("ab")
        operator.start_executor()
        (folder / "exit").write_text("0")
        assert operator.outcome() == "succeeded"
        assert events("node.failed") == []
    assert len(starts(folder)) == 2


def test_a_command_is_finished_by_another_executor_when_the_first_is_killed_in_the_middle(
    operator, processes, nats_server
):
    processes.env["KEELRACK_URL"] = nats_server.url
    processes.start("scheduler")
    operator.start_agents("a")
    first = processes.start("executor", "--executor", "agents", "--silence-grace", 600)
    first.wait_for("executing")
    operator.publish(rack("r1", "ab"), job(obedient(processes.directory), 2))
    operator.agents["a"].wait_for("rank waiting")  # the executor now waits for b
    first.kill()
    operator.start_agents("b")
    operator.start_executor()
    (processes.directory / "exit").write_text("0")
    assert operator.outcome() == "succeeded"
    assert (len(starts(processes.directory)), len(operator.decisions("place"))) == (2, 1)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (("--node", ""), "is empty"),
        (("--address", "a b"), "--address"),
        (("--run-as", "no-such-user"), "no user"),
        (("--stop-grace", "nan"), "--stop-grace"),
    ],
)
def test_a_bad_option_is_named(processes, options, cause):
    assert (
        cause in processes.run("agent", "--url", f"nats://127.0.0.1:{free_port()}", *options, code=2).stderr
    )
