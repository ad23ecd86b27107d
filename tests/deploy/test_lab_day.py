"""A day of a lab that has come from Slurm: real users, containers and tools, on the secured deployment."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.support.accounts import apptainer, build_image, open_folder, unix_users
from tests.support.deployment import Deployment
from tests.support.processes import Processes, wait_until
from tests.support.ranks import kill_ranks_under
from tests.support.tools import give_up
from tests.support.units import Host, unit

pytestmark = pytest.mark.timeout(900)

NODES = ("n1", "n2", "n3", "n4")
THREE_STEPS = """\
#!/bin/bash
#SBATCH --job-name=train --nodes=2 --container-image={image}
set -e
[ -e /in-the-image ]
echo "start ${{SLURM_RESTART_COUNT:-0}} as $(id -u)" >> starts
srun bash -c 'echo "shard $SLURM_PROCID" > shard-$SLURM_PROCID'
srun bash -c 'echo $SLURMD_NODENAME > node-$SLURM_PROCID; until [ -e go ]; do sleep 0.1; done'
srun --nodes=1 --ntasks=1 bash -c 'cat shard-0 shard-1 > merged'
"""
# Only a later start can finish.
FIT = """\
#!/bin/bash
#SBATCH --job-name=fit --nodes=1 --ntasks-per-node=1 --time=1:00:00 --signal=SIGUSR1@240
srun {python} fit.py
"""
FIT_PY = """\
import os, time, torch, lightning

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def on_train_start(self):
        with open("fits", "a") as fits:
            print(os.environ.get("SLURM_RESTART_COUNT", 0), self.global_step > 0, file=fits)

    def training_step(self, batch):
        time.sleep(0.2)
        self.trainer.should_stop = int(os.environ.get("SLURM_RESTART_COUNT", 0)) > 0
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

quiet = dict(logger=False, enable_progress_bar=False, enable_checkpointing=False)
data = torch.utils.data.DataLoader(torch.ones(4, 1))
lightning.Trainer(accelerator="cpu", max_epochs=-1, **quiet).fit(Model(), data)
"""
SWEEP_PY = """\
import submitit

executor = submitit.SlurmExecutor("sweep")
executor.update_parameters(time=5, gpus_per_node=1, array_parallelism=2)
print([job.result() for job in executor.map_array(pow, [2, 3, 4], [2, 2, 2])])
"""


class Lab:
    """Ann and Bo are Unix users. The tests' Python may lie in root's home, so its jobs are root's."""

    def __init__(self, deployment, processes, users):
        self.deployment, self.processes = deployment, processes
        self.host = Host(deployment, processes)
        self.ann, self.bo = users
        self.folder = processes.directory
        self.image = build_image(self.folder / "image")  # first, since its writes would hold up the journal's
        self.host.start(*unit("scheduler")[0], "--inbox-mib", 64)
        self.host.start(*unit("executor")[0], "--silence-grace", 10)
        self.agents = {
            node: self.host.start(
                f"node-{node}", *unit("agent")[0][1:], "--dir", node, "--address", f"127.0.0.{node[1:]}"
            )
            for node in NODES
        }
        self.host.run(
            "operator", "inventory", "-", "--publish", input=f"BlockName=r Nodes={','.join(NODES)}\n"
        )
        self.host.run("operator", "policy", "spares=0", "quarantine_failures=0")

    def run(self, user, folder, *args, **options):
        """A command of that user's, from that folder."""
        self.processes.directory = Path(folder)
        try:
            run = self.host.refused if options.get("code") else self.host.run
            return run(f"user-{user}", *args, **options)
        finally:
            self.processes.directory = self.folder

    def listed(self, job, state):
        return json.loads(self.host.run("operator", "jobs", job, "--state", state, "--json"))["jobs"]

    def outcome(self, job):
        return wait_until(lambda: self.listed(job, "ended"), 400)[0]["outcome"]


@pytest.fixture
def lab(production_nats):
    for module in ("lightning", "submitit"):
        if find_spec(module) is None:
            give_up(f"{module} is not installed")
    with unix_users(2) as users, open_folder() as folder, Processes(folder) as processes:
        processes.env["PATH"] += os.pathsep + os.path.dirname(apptainer())
        processes.env["SLURM_CONF"] = os.devnull  # should Slurm be installed, it must look for no controller
        names = [*(user.pw_name for user in users), "root"]
        with Deployment(folder / "site", production_nats, "lab", names, nodes=NODES) as deployment:
            yield Lab(deployment, processes, users)
            processes.stop_all()
            for log in sorted(folder.glob("*.log")):  # pytest shows these if the test has failed
                print(log.name, log.read_text(errors="replace")[-3_000:], sep="\n")


def as_user(user, *argv):
    identity = {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": []}
    return subprocess.run(argv, capture_output=True, cwd="/", **identity).returncode


def test_a_labs_day(lab):
    ann, bo, home = lab.ann.pw_name, lab.bo.pw_name, Path(lab.ann.pw_dir)
    (work := lab.folder / "work").mkdir()

    # In the background, Lightning trains until the warning before its limit, saves and requeues itself.
    (work / "fit.sbatch").write_text(FIT.format(python=sys.executable))
    (work / "fit.py").write_text(FIT_PY)
    lab.run("root", work, "submit", "fit.sbatch")

    # A script of three steps runs in its container, as its owner.
    (home / "train.sbatch").write_text(THREE_STEPS.format(image=lab.image))
    lab.run(ann, home, "submit", "train.sbatch")
    wait_until(
        lambda: (home / "node-0").exists() and (home / "node-1").exists() and (home / "node-1").read_text()
    )

    # Its owner gets a shell in it. The other user gets neither that, nor its output, files or keys.
    shell = "[ -e /in-the-image ] && echo $KEELRACK_RANK $(id -u) $$ $KEELRACK_MEMBERS_FILE\n"
    rank, uid, _, members = lab.run(
        ann, home, "exec", "train", "--rank", 1, "--", "bash", input=shell
    ).split()
    assert (rank, int(uid)) == ("1", lab.ann.pw_uid)
    assert "belong" in lab.run(bo, lab.bo.pw_dir, "exec", "train", "--", "true", code=1)
    assert "belong" in lab.run(bo, lab.bo.pw_dir, "logs", "train", code=1)
    assert [as_user(user, "/bin/cat", members) for user in (lab.ann, lab.bo)] == [0, 1]
    peek = f"cat {members} || cat {home}/starts || echo closed to $(id -u)"
    lab.run(bo, lab.bo.pw_dir, "submit", "--name", "peek", "--wait", "--", "sh", "-c", peek)
    assert f"closed to {lab.bo.pw_uid}" in lab.run(bo, lab.bo.pw_dir, "logs", "peek")
    assert "belong" in lab.run(ann, home, "logs", "peek", code=1)

    # Lightning's limit is cut to just over its warning. The hold keeps its next start from that limit.
    wait_until(lambda: (work / "fits").exists(), 400)
    lab.run("root", work, "hold", "fit")
    lab.host.run("operator", "update", "fit", "--time-limit", "241s")
    wait_until(lambda: lab.listed("fit", "waiting"), 180)
    lab.host.run("operator", "update", "fit", "--time-limit", "1h")
    lab.run("root", work, "release", "fit")

    # A node loses power under the second step. The script starts again, and knows that it does.
    lost = (home / "node-1").read_text().strip()
    lab.agents[lost].kill()
    kill_ranks_under(lab.folder / lost)
    wait_until(lambda: (home / "node-1").read_text().strip() not in ("", lost), 180)
    (home / "go").touch()
    assert lab.outcome("train") == "succeeded"
    assert (home / "starts").read_text().splitlines() == [f"start {n} as {lab.ann.pw_uid}" for n in (0, 1)]
    assert (home / "merged").read_text() == "shard 0\nshard 1\n"
    assert (home / "merged").stat().st_uid == lab.ann.pw_uid

    # A sweep of submitit's runs through the thin commands.
    lab.run("root", work, "slurm", "install", work / "bin")
    env = lab.processes.env | {"PATH": f"{work / 'bin'}{os.pathsep}{lab.processes.env['PATH']}"}
    sweep = subprocess.run(
        [sys.executable, "-c", SWEEP_PY], cwd=work, env=env, capture_output=True, text=True, timeout=400
    )
    assert sweep.stdout.strip() == "[4, 9, 16]", sweep.stderr

    # Lightning went on from where it had saved.
    assert lab.outcome("fit") == "succeeded", lab.run("root", work, "logs", "fit", "--all")
    assert (work / "fits").read_text().splitlines() == ["0 False", "1 True"]
    assert lab.deployment.refusals() == []
