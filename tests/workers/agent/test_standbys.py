"""Warm spares: idle nodes that run a job's command before it has a rank for them."""

import json
import os
import signal
import sys

import pytest

from keelrack.events.schema import JobCancelled, JobSubmitted, NodeFailed, Run
from tests.support.ranks import is_alive, starts
from tests.support.services import eventually

# Notes its start as the obedient rank does. A standby notes it in standby.<node>, and waits for its rank.
# It ignores the stop signal meanwhile, and the job's grace is long.
WAITS = """
import json, os, pathlib, signal, time
env = dict(os.environ, pid=os.getpid())
def note(name):
    pathlib.Path(f"new{os.getpid()}").write_text(json.dumps(env))
    os.rename(f"new{os.getpid()}", name)
if "KEELRACK_STANDBY" in env:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    print("standing by")
    note(f"standby.{env['KEELRACK_NODE']}")
    while not (assignment := pathlib.Path(env["KEELRACK_ASSIGNMENT_FILE"])).exists():
        time.sleep(0.02)
    env |= json.loads(assignment.read_text())
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
env["members"] = json.loads(pathlib.Path(env["KEELRACK_MEMBERS_FILE"]).read_text())
print("working")
note(f"draft{os.getpid()}.json")
time.sleep(600)
"""


async def standby_on(site, node):
    await eventually((site.folder / f"standby.{node}").exists)
    return json.loads((site.folder / f"standby.{node}").read_text())


@pytest.fixture
async def standby(site, request):
    """The job runs on a and b, and c stands by."""
    await site.open(grace_s=600, r1="abcd")
    run = Run(command=(sys.executable, "-S", "-c", WAITS), workdir=str(site.folder), stop_grace_s=600)
    await site.publish(
        JobSubmitted(
            job="j", nodes=2, spares=1, recovery=getattr(request, "param", "hot"), warm_spares=True, run=run
        )
    )
    await site.started(2)
    return await standby_on(site, "c")


async def test_a_standby_takes_the_lost_rank_in_its_own_process_and_the_next_node_stands_by(site, standby):
    assert not {"KEELRACK_RANK", "KEELRACK_JOB_KEY"} & standby.keys()
    assert not (site.folder / "standby.d").exists()
    await site.stop("c", "executor")
    site.start_agents("c")
    site.start_executor(grace_s=600)
    await site.publish(NodeFailed(node="b"))
    ranks = await site.started(3)
    assert ranks[1]["pid"] == standby["pid"]
    assert ranks[1]["KEELRACK_JOB_KEY"] == ranks[0]["KEELRACK_JOB_KEY"]
    assert [each["node"] for each in ranks[1]["members"]["members"]] == ["a", "c"]
    (log,) = site.folder.glob("agents/c/jobs/*/*rank1of2*.log")
    await eventually(lambda: log.read_text() == "standing by\nworking\n")

    following = await standby_on(site, "d")
    await site.publish(JobCancelled(job="j"))
    await site.job_when(state="ended")
    await eventually(lambda: not is_alive(following["pid"]))
    assert await site.command_types() == ["place", "swap", "stop"]


@pytest.mark.parametrize("standby", ["restart"], indirect=True)
async def test_a_standby_is_used_also_where_the_other_ranks_start_again(site, standby):
    await site.publish(NodeFailed(node="b"))
    assert (await site.started(4))[1]["pid"] == standby["pid"]


async def test_a_standby_gives_way_with_no_grace_to_a_job_that_borrows_its_node(site, standby):
    assert await site.run_job("loan", nodes=2, preemptible=True, spares=0) == ["c", "d"]
    assert not is_alive(standby["pid"])
    (site.folder / "standby.c").unlink()
    await site.publish(JobCancelled(job="loan"))
    assert (await standby_on(site, "c"))["pid"] != standby["pid"]


async def test_a_standby_that_dies_harms_no_job_and_its_node_starts_the_rank_cold(site, standby):
    os.kill(standby["pid"], signal.SIGKILL)

    async def has_exited():
        return (await site.report_of("c")).standbys[0].phase == "exited"

    await eventually(has_exited)
    await site.publish(NodeFailed(node="b"))
    assert "KEELRACK_STANDBY" not in (await site.started(3))[1]
    assert (len(starts(site.folder)), await site.events("job.completed")) == (3, [])
