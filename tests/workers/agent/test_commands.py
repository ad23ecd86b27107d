"""Commands carried out by agents, from submission to the job's end."""

import json
from unittest.mock import AsyncMock

import pytest

from keelrack.events.codec import encode
from keelrack.events.errors import KeelrackError
from keelrack.events.schema import (
    JobCancelled,
    JobSubmitted,
    NodeCordoned,
    NodeFailed,
    PolicyChanged,
    Run,
    SettingsChange,
)
from keelrack.workers.agent.client import AgentClient
from keelrack.workers.runtime.exec.caller import run_inside
from keelrack.workers.runtime.exec.protocol import Open
from tests.support.ranks import is_alive, obedient, starts
from tests.support.services import eventually

pytestmark = pytest.mark.usefixtures("quick_verdicts")


async def test_a_job_succeeds_when_every_rank_has_and_its_name_can_be_used_again(site):
    await site.open(r1="ab")
    nodes = await site.run_job()
    ranks = await site.started(2)
    assert ranks[1]["SKYPILOT_NODE_IPS"].split() == [f"{node}.test" for node in nodes]
    site.exit(0, rank=0)
    await eventually(lambda: not is_alive(ranks[0]["pid"]))

    async def has_told():
        return (await site.report_of(nodes[0])).report.ranks[0].phase == "exited"

    await eventually(has_told)
    await site.sweeps_pass()
    assert await site.events("job.completed") == []
    site.exit(0, rank=1)
    status = await site.job_when(outcome="succeeded")
    assert [event.generation for event in await site.events("job.completed")] == [status.generation]

    await site.run_job()
    assert all(is_alive(env["pid"]) for env in (await site.started(4)).values())


async def test_a_crash_fails_the_job_and_its_other_ranks_are_stopped(site):
    await site.open(r1="ab")
    await site.publish(PolicyChanged(settings=SettingsChange(failure_grace_s=0)))
    nodes = await site.run_job()
    site.exit(3, rank=1)
    await site.job_when(state="ended", outcome="failed")
    assert not any(is_alive(env["pid"]) for env in starts(site.folder))
    (report,) = await site.events("job.completed")
    assert report.metadata == {"crashed": [{"rank": 1, "node": nodes[1], "exit_code": 3}]}


async def test_a_stop_is_confirmed_only_once_the_processes_are_gone(site):
    await site.open(r1="a")
    script = "trap 'touch asked' TERM; touch up; until [ -e go ]; do sleep 0.05; done"
    await site.publish(JobSubmitted(job="j", run=Run(command=("sh", "-c", script), workdir=str(site.folder))))
    await eventually((site.folder / "up").exists)
    await site.publish(PolicyChanged(settings=SettingsChange(command_timeout_s=2)), JobCancelled(job="j"))
    await eventually((site.folder / "asked").exists)
    await eventually(lambda: site.events("command.progressed"))
    await site.job_when(state="stopping")
    (site.folder / "go").touch()
    await site.job_when(state="ended", outcome="cancelled")


async def test_a_failed_node_counts_as_left(site):
    await site.open(grace_s=600, r1="ab")
    await site.run_job()
    await site.stop("b")
    await site.publish(JobCancelled(job="j"), NodeFailed(node="b"))
    await site.job_when(state="ended")


async def test_commands_that_come_again_in_any_order_change_nothing(site):
    await site.open(r1="ab")
    await site.run_job()
    await site.publish(JobCancelled(job="j"))
    await site.job_when(state="ended")
    await site.run_job()
    ranks = await site.started(4)
    place, stop, place_again = await site.commands()
    for kind, command in (("place", place_again), ("stop", stop), ("place", place)):
        await site.cluster.js.publish(site.cluster.subject("commands", kind), encode(command))

    async def drained():
        return not (await site.cluster.info("COMMANDS")).state.messages

    await eventually(drained)
    assert len(starts(site.folder)) == 4
    assert all(is_alive(env["pid"]) for env in ranks.values())


async def test_small_jobs_share_a_node(site):
    await site.open(r1="a")
    await site.run_job("one", nodes=1, gpus=2)
    await site.run_job("two", nodes=1, gpus=2)
    one, two = starts(site.folder)
    assert {one["CUDA_VISIBLE_DEVICES"], two["CUDA_VISIBLE_DEVICES"]} == {"0,1", "2,3"}
    assert one["PET_MASTER_PORT"] != two["PET_MASTER_PORT"]
    await site.publish(JobCancelled(job="one"))
    await site.job_when("one", state="ended")
    assert (is_alive(one["pid"]), is_alive(two["pid"])) == (False, True)


async def test_a_drained_rank_ends_before_its_replacement_starts(site):
    await site.open(r1="abc")
    nodes = await site.run_job(recovery="hot")
    before = await site.started(2)
    await site.publish(NodeCordoned(node=nodes[1], drain=True))
    after = await site.started(3)
    assert not is_alive(before[1]["pid"])
    assert (after[0]["pid"], after[1]["KEELRACK_NODE"] in nodes) == (before[0]["pid"], False)
    assert is_alive(before[0]["pid"])


async def test_a_relocation_restarts_every_rank(site):
    await site.open(r1="ab", r2="cd")
    nodes = await site.run_job()
    before = await site.started(2)
    await site.publish(NodeFailed(node=nodes[0]))  # a health report: its agent lives, and ends the stale rank
    after = await site.started(4)
    assert await site.command_types() == ["place", "relocate"]
    assert after[0]["KEELRACK_RACK"] != before[0]["KEELRACK_RACK"]
    await eventually(lambda: not any(is_alive(env["pid"]) for env in before.values()))


@pytest.mark.parametrize("fault", ["program", "secret"])
async def test_a_job_that_cannot_start_fails_its_command_and_blames_no_node(site, fault):
    await site.open(r1="ab")
    run = (
        Run(command=("not_there",))
        if fault == "program"
        else Run(command=obedient(site.folder), secrets=("not_there",))
    )
    await site.publish(JobSubmitted(job="j", nodes=2, run=run))
    failure, *_ = await eventually(lambda: site.events("command.failed"))
    assert ("not_there" in failure.reason, failure.node) == (True, None)
    assert starts(site.folder) == []


async def test_executors_share_the_queue_and_any_of_them_ends_the_job(site):
    await site.open(r1="abcd")
    site.start_executor("second")
    for job in "wxyz":
        await site.run_job(job, nodes=1)
    await site.stop("executor")
    site.exit(0)
    for job in "wxyz":
        await site.job_when(job, outcome="succeeded")
    assert len(starts(site.folder)) == 4


@pytest.mark.parametrize("node", ["gb.r1 *>", "nœud"])
async def test_any_text_can_name_a_node_or_a_job(site, node):
    await site.open(r1=[node])
    assert await site.run_job("a.b > $(x)/..", nodes=1) == [node]


async def test_an_order_that_makes_no_sense_is_answered_and_the_agent_carries_on(site):
    await site.open(r1="a")
    await site.run_job("before", nodes=1, gpus=1)
    answer = await AgentClient(site.cluster).order("a", b"not an order")
    assert "cannot take the order" in answer.error
    await site.run_job("after", nodes=1, gpus=1)


async def test_exec_says_why_it_cannot_join_a_rank_that_the_last_release_started(site):
    async def no_input():
        for each in ():
            yield each

    await site.open(r1="a")
    await site.run_job(nodes=1)
    job_id = (await site.job_when()).job_id
    request = Open(session="0" * 32, job="j", job_id=job_id, rank=0, command=("sh", "-c", "exit 7"))
    assert await run_inside(site.cluster, "a", request, no_input(), AsyncMock()) == 7

    (path,) = site.folder.glob("agents/a/jobs/*/fate.json")
    fate = json.loads(path.read_text())
    path.write_text(json.dumps({name: fate[name] for name in ("keeper", "pid", "created")}))
    with pytest.raises(KeelrackError, match="began before its agent was upgraded"):
        await run_inside(site.cluster, "a", request, no_input(), AsyncMock())
