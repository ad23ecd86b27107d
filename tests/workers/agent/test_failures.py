"""Agents that die, fall silent or come back, and what that does to jobs."""

import json
import os
import shutil
import signal
from pathlib import Path
from unittest.mock import Mock

import anyio
import pytest

from keelrack.events.jetstream.notices import follow_notices
from keelrack.events.schema import (
    JobCancelled,
    JobSubmitted,
    PolicyChanged,
    RackRegistered,
    Run,
    SettingsChange,
)
from keelrack.workers.agent.node import folder_name
from keelrack.workers.agent.silence import Silence
from keelrack.workers.agent.view import ClusterView
from keelrack.workers.agent.watchdog import Watchdog
from keelrack.workers.following.replica import Replica
from tests.support.agents import GRACE_S
from tests.support.ranks import is_alive, obedient, starts
from tests.support.services import eventually


async def assert_undisturbed(site, ranks):
    site.exit(0)
    await site.job_when(outcome="succeeded")
    assert await site.events("node.failed") == []
    assert await site.command_types() == ["place"]
    assert len(starts(site.folder)) == ranks


async def test_a_rank_that_crashes_because_its_peer_died_does_not_fail_the_job(site):
    await site.open(r1="abcd")
    await site.publish(
        PolicyChanged(settings=SettingsChange(failure_grace_s=0))
    )  # the scheduler will not wait
    nodes = await site.run_job(nodes=3, recovery="hot")
    before = await site.started(3)
    await site.power_off(nodes[0])
    site.exit(1, rank=1)
    after = await site.started(5)
    assert after[2]["pid"] == before[2]["pid"]
    assert after[1]["PET_MASTER_ADDR"] == f"{after[0]['KEELRACK_NODE']}.test" != before[1]["PET_MASTER_ADDR"]

    site.exit(1, rank=2)  # this one notices only after the swap
    await site.started(8)
    site.exit(0)
    await site.job_when(outcome="succeeded")
    assert await site.command_types() == ["place", "swap", "swap"]


async def test_two_nodes_that_die_at_once_are_both_replaced(site):
    await site.open(r1="abcde")
    nodes = await site.run_job(nodes=3, recovery="hot")
    before = await site.started(3)
    for node in nodes[1:]:
        await site.power_off(node)
    after = await site.started(5)
    await site.job_when(state="running")

    def members():
        return [
            each["node"]
            for each in json.loads(Path(before[0]["KEELRACK_MEMBERS_FILE"]).read_text())["members"]
        ]

    await eventually(lambda: members() == [after[rank]["KEELRACK_NODE"] for rank in range(3)])
    assert after[0]["pid"] == before[0]["pid"]


async def test_a_returning_node_kills_its_replaced_rank_with_no_chance_to_save_and_is_then_recovered(site):
    await site.open(r1="abc")
    script = 'trap "touch saved" TERM; echo $$ > "up.$KEELRACK_NODE"; while :; do sleep 0.01; done'
    await site.publish(JobSubmitted(job="j", run=Run(command=("sh", "-c", script), workdir=str(site.folder))))
    (node,) = (await site.job_when(state="running")).slices[0].nodes
    await site.stop(node)
    await eventually(lambda: len(list(site.folder.glob("up.*"))) == 2)
    assert [(event.node, event.fault) for event in await site.events("node.failed")] == [(node, "silent")]

    site.start_agents(node, stop_grace_s=3600)
    (recovery,) = await eventually(lambda: site.events("node.recovered"))
    assert (recovery.node, recovery.fault) == (node, "silent")
    assert not is_alive(int((site.folder / f"up.{node}").read_text()))
    assert not (site.folder / "saved").exists()


@pytest.mark.parametrize("disk", ["kept", "wiped"])
async def test_a_reboot_within_the_grace_period_is_repaired_like_any_failure(site, disk):
    await site.open(grace_s=600, r1="ab")
    nodes = await site.run_job(recovery="hot")
    before = await site.started(2)
    await site.power_off(nodes[1])
    if disk == "wiped":
        shutil.rmtree(site.folder / "agents" / nodes[1])
    site.start_agents(nodes[1])
    after = await site.started(3)
    _, swap = await site.commands()
    assert swap.failed == swap.replacement == nodes[1]
    assert after[0]["pid"] == before[0]["pid"]
    assert [event.fault for event in await site.events("node.failed")] == ["agent"]


async def test_a_node_that_cannot_store_its_orders_is_failed_and_the_job_goes_elsewhere(site):
    await site.open(r1="ab")
    (node,) = await site.run_job("probe", nodes=1)
    site.exit(0, rank=0)
    await site.job_when("probe", state="ended")
    (site.folder / "agents" / node / "jobs" / folder_name("j")).touch()  # in the way of the job's folder
    assert await site.run_job(nodes=1) != [node]
    assert [(event.node, event.fault) for event in await site.events("node.failed")] == [(node, "agent")]


async def test_a_job_is_steered_off_a_node_that_has_no_agent(site):
    site.start_agents("d")
    await site.publish(RackRegistered(rack="r1", nodes=tuple("abcd")))
    site.start_executor()
    await site.publish(JobSubmitted(job="j", run=Run(command=obedient(site.folder))))
    assert (await site.started(1))[0]["KEELRACK_NODE"] == "d"
    status = await site.job_when(state="running")
    assert [event.generation for event in await site.events("command.succeeded")] == [status.generation]


async def test_an_agents_restart_disturbs_nothing_and_loses_no_exit_code(site):
    await site.open(grace_s=600, r1="ab")
    nodes = await site.run_job()
    ranks = await site.started(2)
    await site.stop(*nodes)
    site.exit(0, rank=1)
    await eventually(lambda: not is_alive(ranks[1]["pid"]))
    site.start_agents(nodes)
    await assert_undisturbed(site, 2)


@pytest.mark.parametrize("executor_restarts", [False, True])
async def test_mass_silence_raises_an_alarm_and_fails_no_node(site, executor_restarts):
    await site.open(r1="abcd")
    nodes = await site.run_job(nodes=3)
    async with follow_notices(site.cluster, "alarm") as notices:
        await site.stop(*nodes)
        if executor_restarts:
            await site.stop("executor")
            site.start_executor()
        (heard,) = await eventually(lambda: notices.read(1))
    assert "3 of 4" in heard.notice.reason
    await site.sweeps_pass(4)  # in which the grace of the last to fall silent runs out too
    site.start_agents(nodes)
    await assert_undisturbed(site, 3)


async def test_a_frozen_server_fails_no_node_even_in_a_cluster_of_one(site, nats_server):
    await site.open(r1="a")
    await site.run_job(nodes=1)
    os.kill(nats_server.process.pid, signal.SIGSTOP)
    try:
        await anyio.sleep(1.5 * GRACE_S)  # the outage itself
    finally:
        os.kill(nats_server.process.pid, signal.SIGCONT)
    await site.sweeps_pass()
    await assert_undisturbed(site, 1)


async def test_an_executor_that_lags_behind_the_journal_does_not_take_a_stopped_rank_for_a_lost_one(site):
    await site.open(grace_s=600, r1="a")
    await site.run_job(nodes=1)
    async with Replica(site.cluster) as replica, anyio.create_task_group() as tasks:
        await replica.catch_up()  # and no further
        watchdog = Watchdog(view := ClusterView(site.cluster, replica), Silence(600, 50))
        view.reach_journal_end = Mock(wraps=view.reach_journal_end)
        await view.agents.listen(watchdog.receipt_for)
        tasks.start_soon(watchdog.run)
        await site.publish(JobCancelled(job="j"))
        await site.job_when(state="ended")
        await eventually(lambda: view.reach_journal_end.called)  # it has missed the rank
        tasks.start_soon(replica.follow)
        await site.stop("executor")
        await site.sweeps_pass()
        tasks.cancel_scope.cancel()
    assert await site.events("node.failed") == []
