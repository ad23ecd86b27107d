"""Gives the same scripts to a real Slurm and to Keelrack's agents, and compares what they write.

`habits` has a script for each rule of steps. `shapes` has scripts of our own that call Slurm as those of
well-known projects do, with `trainer` standing in for the program. Both sides must succeed or fail alike,
and leave the same files, apart from numbers in names. Files that end in .txt must have the same lines, in
any order.

This file's name keeps it out of `make test`; see __main__.py.
"""

import json
import os
import re
import socket
import subprocess
from pathlib import Path

import pytest

from tests.support.processes import KEELRACK, Processes, wait_until

HERE = Path(__file__).parent
NODES = ("n1", "n2", "n3")
CONFIG = """\
ClusterName=judge
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
MpiDefault=none
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
GresTypes=gpu
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
StateSaveLocation={folder}
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
SlurmdSpoolDir={folder}/%n
NodeName=n[1-3] NodeHostname=localhost NodeAddr=127.0.0.1 Port=[17001-17003] CPUs=8 RealMemory=9000 Gres=gpu:4
PartitionName=train Nodes=ALL Default=YES MaxTime=INFINITE
"""


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run this through `make test-slurm`"
    folder = tmp_path_factory.mktemp("slurm")
    (folder / "slurm.conf").write_text(CONFIG.format(host=socket.gethostname().split(".")[0], folder=folder))
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-3]\n")
    for number in range(4):
        (folder / f"gpu{number}").symlink_to("/dev/null")
    env = os.environ | {"SLURM_CONF": str(folder / "slurm.conf")}
    for daemon in (["/usr/sbin/slurmctld"], *(["/usr/sbin/slurmd", "-N", node] for node in NODES)):
        subprocess.run(daemon, env=env, check=True)
    idle = ["sinfo", "--noheader", "--states=idle", "--format=%D"]
    wait_until(lambda: subprocess.run(idle, env=env, capture_output=True).stdout.strip() == b"3")
    return ["sbatch", "--wait"], env


@pytest.fixture(scope="module")
def keelrack(tmp_path_factory):
    with Processes(tmp_path_factory.mktemp("keelrack")) as processes:
        up = processes.start("up", "--executor", "agents", "--port", 0, "--gateway-port", 0, "--json")
        up.wait_for('"url":"nats')
        processes.env["KEELRACK_URL"] = re.search(r'"url":"(nats.+?)"', up.output)[1]
        for node in NODES:
            processes.start("agent", "--node", node, "--dir", node, "--address", f"127.0.0.{node[1:]}")
        processes.run("policy", "spares=0", "failure_grace_s=0", "quarantine_failures=0")
        processes.run(
            "publish", "-", input=json.dumps({"type": "rack.registered", "rack": "r", "nodes": NODES})
        )
        # Keelrack refuses --qos unless told so, and this Slurm, which keeps no accounts, ignores it.
        yield [*KEELRACK, "submit", "--wait", "--ignore", "qos"], processes.env


def start(side, script, folder):
    command, env = side
    (folder / "logs").mkdir(parents=True)
    (folder / "trainer").symlink_to(HERE / "trainer")
    (folder / script.name).symlink_to(script)
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen([*command, script.name], cwd=folder, env=env, stdin=subprocess.DEVNULL, **output)


def written(folder):
    files = {}
    for file in folder.rglob("*"):
        if file.is_file() and not file.is_symlink() and not file.match("slurm-*.out"):
            lines = file.read_text().splitlines() if file.suffix == ".txt" else []
            name = re.sub(r"\d+", "#", str(file.relative_to(folder)))
            files[name] = sorted([*files.get(name, ()), *lines])
    return files


@pytest.mark.parametrize("script", sorted(HERE.glob("*/*.sbatch")), ids=lambda script: script.stem)
def test_a_script_does_the_same(slurm, keelrack, script, tmp_path):
    theirs, ours = start(slurm, script, tmp_path / "slurm"), start(keelrack, script, tmp_path / "keelrack")
    said = "".join(each.communicate(timeout=120)[0] for each in (theirs, ours))
    expected = written(tmp_path / "slurm")
    assert any(expected.values()), said
    assert (written(tmp_path / "keelrack"), ours.returncode == 0) == (expected, theirs.returncode == 0), said
