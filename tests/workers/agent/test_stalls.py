"""Two witnesses fail a node long before its silence would, and one witness does not."""

from pathlib import Path

import pytest

from keelrack.events.codec import encode
from keelrack.events.jetstream.notices import follow_notices
from keelrack.events.schema import JobSubmitted, Run
from keelrack.workers.agent import rank_folder
from keelrack.workers.agent.client import AgentClient
from keelrack.workers.agent.protocol import AgentReport, Subjects
from keelrack.workers.runtime.launch import nodes_of
from tests.support.services import eventually

NEVER_S = 3600


def stall(env):
    Path(env["KEELRACK_STALL_FILE"]).touch()


async def failures(site):
    return [(each.node, each.fault) for each in await site.events("node.failed")]


async def beating_job(site, script, run=None):
    beats = f'{script}; while sleep 0.1; do [ -e quiet ] || touch "$KEELRACK_HEARTBEAT_FILE"; done'
    run = Run(command=("sh", "-c", beats), workdir=str(site.folder), **run or {})
    await site.publish(JobSubmitted(job="j", nodes=2, recovery="hot", run=run))
    await eventually(lambda: site.events("job.progressed"))
    return nodes_of((await site.job_when(state="running")).slices)


@pytest.mark.parametrize("witness", ["stall", "crash"])
async def test_a_node_that_answers_no_probe_is_swapped_once_a_survivor_is_held_up(wired_site, witness):
    site = wired_site
    await site.open(grace_s=NEVER_S, r1="abcd")
    nodes = await site.run_job(nodes=3, recovery="hot")
    before = await site.started(3)
    with site.network.cut(nodes[2], ["nats"]):
        stall(before[0]) if witness == "stall" else site.exit(1, rank=1)
        after = await site.started(4 if witness == "stall" else 5)
        await site.job_when(state="running")
        assert (after[0]["pid"], after[2]["KEELRACK_NODE"]) == (before[0]["pid"], "d")
        assert await failures(site) == [(nodes[2], "silent")]
    await eventually(lambda: site.events("node.recovered"))


async def test_a_failed_node_does_not_recover_by_a_report_from_before_it_failed(wired_site):
    site = wired_site
    await site.open(grace_s=NEVER_S, r1="ab")  # with no spare, its rank is not stale
    nodes = await site.run_job(recovery="hot")
    with site.network.cut(nodes[1], ["nats"]):
        stall((await site.started(2))[0])
        await eventually(lambda: failures(site))
        await site.sweeps_pass()
        assert await site.events("node.recovered") == []


async def test_a_stall_fails_no_node_that_answers(site):
    await site.open(grace_s=NEVER_S, r1="abc")
    await site.run_job(recovery="hot")
    stall((await site.started(2))[0])
    await site.probes_pass()
    site.exit(0)
    await site.job_when(outcome="succeeded")
    assert await failures(site) == []


async def test_a_stall_fails_no_node_while_the_executor_itself_is_cut_off(wired_site):
    site = wired_site
    await site.open(grace_s=NEVER_S, r1="abcde")
    await site.run_job(recovery="hot")
    stall((await site.started(2))[0])
    await site.probes_pass(1)
    with site.network.cut("executor", ["nats"]):
        await site.probes_pass(1)
    site.exit(0)
    await site.job_when(outcome="succeeded")
    assert await failures(site) == []


@pytest.mark.parametrize("agent", ["frozen", "stopped"])
async def test_steps_that_stop_coming_are_a_witness_but_not_against_an_agent_that_took_leave(
    wired_site, agent, monkeypatch
):
    monkeypatch.setattr(rank_folder, "_STEPS_FOR_A_PACE", 1)
    site = wired_site
    await site.open(grace_s=NEVER_S, r1="abc")
    nodes = await beating_job(site, "true", {"progress": "heartbeat"})
    if agent == "stopped":
        await site.stop(nodes[1])
    with site.network.cut(nodes[1], ["nats"]):
        await site.sweeps_pass(5)  # for longer than a probe would take
        assert await failures(site) == []
        (site.folder / "quiet").touch()
        if agent == "frozen":
            assert await eventually(lambda: failures(site)) == [(nodes[1], "silent")]
        else:

            async def is_late():
                return (await site.report_of(nodes[0])).report.ranks[0].late

            await eventually(is_late)
            await site.probes_pass(1)
            assert await failures(site) == []


async def test_a_silent_agent_beside_a_job_that_steps_on_is_failed_only_when_the_steps_stop(site):
    await site.open(grace_s=4, r1="abc")
    nodes = await beating_job(site, 'touch "$KEELRACK_STALL_FILE"; rm "$KEELRACK_STALL_FILE"')
    async with follow_notices(site.cluster, "alarm") as notices:
        await site.stop(nodes[1])
        (heard,) = await eventually(lambda: notices.read(1))
    assert f"the agent of {nodes[1]} is silent, but job 'j' steps on" in heard.notice.reason
    assert await failures(site) == []
    (site.folder / "quiet").touch()
    assert await eventually(lambda: failures(site)) == [(nodes[1], "silent")]


def test_a_pace_allows_for_the_longest_pause_so_far(monkeypatch):
    pace = rank_folder.Pace()

    def is_late(now, sign):
        monkeypatch.setattr(rank_folder.time, "monotonic", lambda: now)
        return pace.is_late(sign)

    assert not any([is_late(1, 1), is_late(11, 1), *(is_late(now, now) for now in range(11, 16))])
    assert not is_late(44, 15)
    assert is_late(46, 15)


async def test_a_report_or_an_answer_counts_only_for_the_node_of_its_subject(cluster):
    subjects, agents = Subjects(cluster.name), AgentClient(cluster)
    await agents.listen(lambda node: None)

    def report(node):
        return encode(AgentReport(node=node, life="one", serial=1, address="here", base_port=1, ranks=()))

    async def answer_as_b(message):
        if message.reply:
            await message.respond(report("b"))

    await cluster.nc.subscribe(subjects.of("a", "ping"), cb=answer_as_b)
    await agents.ping(["a"])
    await cluster.nc.publish(subjects.of("a", "report"), report("b"))
    await cluster.nc.publish(subjects.of("c", "report"), report("c"))
    assert list(await eventually(lambda: agents.heard)) == ["c"]
