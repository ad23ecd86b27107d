"""SkyPilot tasks and sbatch scripts, from the command line to real agents."""

import anyio

from keelrack.events.schema import JobSubmitted, NodeFailed, Run
from keelrack.workers.runtime.launch import SUBMIT_DIR, nodes_of
from tests.support.command_line import CommandLine
from tests.support.services import eventually

TASK = """\
name: j
num_nodes: 2
workdir: code
setup: touch set-up-$KEELRACK_NODE
run: |
  cp set-up-$KEELRACK_NODE ran-$KEELRACK_NODE
  until [ -e go ]; do sleep 0.05; done
"""
SCRIPT = """\
#!/bin/bash
#SBATCH --job-name=score --nodes=2 --gres=gpu:2 --array=3 --dependency=afterok:j
srun sh -c 'echo $SLURM_ARRAY_TASK_ID $SLURM_JOB_NAME $CUDA_VISIBLE_DEVICES >task-$SLURM_PROCID'
"""


async def test_setup_runs_on_a_replacement_and_a_script_follows_where_it_was_submitted(site, monkeypatch):
    site.on_loopback = True
    await site.open(r1="abc")
    (code := site.folder / "code").mkdir()
    monkeypatch.chdir(site.folder)
    keelrack = CommandLine(site.cluster.endpoint.url)
    for text in TASK, SCRIPT:
        await anyio.to_thread.run_sync(lambda text=text: keelrack("submit", "-", input=text))
    nodes = nodes_of((await site.job_when(state="running")).slices)
    await eventually(lambda: len(list(code.glob("ran-*"))) == 2)
    await site.publish(NodeFailed(node=nodes[1]))
    await eventually(lambda: len(list(code.glob("ran-*"))) == 3)
    (code / "go").touch()
    await site.job_when("score_3", outcome="succeeded")
    assert [(site.folder / f"task-{rank}").read_text() for rank in (0, 1)] == ["3 score 0,1\n"] * 2


async def test_a_job_runs_though_the_node_lacks_the_directory_of_submission(site):
    await site.open(r1="a")
    await site.publish(JobSubmitted(job="j", run=Run(command=("true",), env={SUBMIT_DIR: "/only/a/laptop"})))
    await site.job_when(outcome="succeeded")
    logs = [path.read_bytes() for path in site.folder.rglob("*.log")]
    assert any(b"this node has no /only/a/laptop" in log for log in logs)
