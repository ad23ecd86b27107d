"""Recovery modes, warnings before a stop, and hangs, with ranks that need no PyTorch."""

import json
from unittest.mock import patch

import pytest

from keelrack.events.schema import (
    JobCancelled,
    JobSubmitted,
    NodeCordoned,
    NodeFailed,
    PolicyChanged,
    RackRegistered,
    Run,
    SettingsChange,
)
from keelrack.workers.runtime import stopping, supervisor
from keelrack.workers.runtime.launch import nodes_of
from tests.support.ranks import is_alive, starts
from tests.support.services import eventually, journal_records

pytestmark = pytest.mark.usefixtures("quick_verdicts")

# Notes its start, and on the stop signal its stop file. It then saves for as long as the test likes.
SAVER = """
trap 'cp "$KEELRACK_STOP_FILE" "asked.$KEELRACK_RANK"; until [ -e saved ]; do sleep 0.05; done
      touch "$KEELRACK_CHECKPOINT_FILE"; exit' "$KEELRACK_STOP_SIGNAL"
echo "$KEELRACK_RANK $SKYPILOT_TASK_ID $KEELRACK_ATTEMPT" >> starts
while :; do sleep 0.05; done
"""


async def submit(site, script, run=None, job="j", **fields):
    run = Run(command=("sh", "-c", script), workdir=str(site.folder), **run or {})
    await site.publish(JobSubmitted(job=job, run=run, **fields))
    return nodes_of((await site.job_when(job, state="running")).slices)


async def lines_in(site, name, count):
    file = site.folder / name
    await eventually(lambda: file.exists() and file.read_text().count("\n") >= count)
    return file.read_text().splitlines()


async def request_to(site, rank):
    return json.loads((await lines_in(site, f"asked.{rank}", 1))[0])


async def confirmation(site):
    """Of the job's newest command."""
    generation = (await site.commands())[-1].generation

    async def probe():
        return [each for each in await site.events("command.succeeded") if each.generation == generation]

    return (await eventually(probe))[0]


@pytest.mark.parametrize(("recovery", "restarts"), [(None, True), ("hot", False)])
async def test_who_starts_again_when_rank_0_and_then_another_is_lost(site, recovery, restarts):
    await site.open(grace_s=600, r1="abcde")
    nodes = await site.run_job(nodes=3, recovery=recovery)
    before = await site.started(3)
    await site.power_off(nodes[0])
    await site.power_off(nodes[1])  # which keeps the first repair from finishing
    await site.publish(NodeFailed(node=nodes[0]))
    await eventually(lambda: not is_alive(before[2]["pid"]) if restarts else site.events("node.failed"))
    await site.publish(NodeFailed(node=nodes[1]))

    after = await site.started(6 if restarts else 5)
    assert (await confirmation(site)).restarted == restarts
    assert await site.command_types() == ["place", "swap", "swap"]
    assert is_alive(before[2]["pid"]) != restarts
    assert {env["PET_MASTER_ADDR"] for env in starts(site.folder)[3:]} == {
        f"{after[0]['KEELRACK_NODE']}.test"
    }
    assert len({env["SKYPILOT_TASK_ID"] for env in starts(site.folder)}) == 1


async def test_a_newcomer_gets_the_jobs_key_though_the_executor_and_the_agents_are_new(site):
    await site.open(grace_s=600, r1="abcd")
    nodes = await site.run_job(recovery="hot")
    await site.stop("executor", *nodes)
    site.start_agents(nodes)
    site.start_executor(grace_s=600)
    await site.publish(NodeFailed(node=nodes[0]))
    await site.started(3)
    await site.run_job("other", nodes=1)
    first, second, newcomer, other = (env["KEELRACK_JOB_KEY"] for env in starts(site.folder))
    assert first == second == newcomer != other
    assert len(first) >= 32
    assert first not in repr(await journal_records(site.cluster))


async def test_a_swap_and_a_relocation_restart_their_slice_and_no_other(site):
    await site.open(r1="abc", r2="def", r3="ghi")
    await site.run_job(nodes=4, slice_size=2, recovery="slice")
    ranks = first = await site.started(4)
    for count in (6, 8):
        await site.publish(NodeFailed(node=ranks[2]["KEELRACK_NODE"]))
        ranks = await site.started(count)
        assert (await confirmation(site)).restarted is False
        assert ranks[3]["PET_MASTER_ADDR"] == f"{ranks[2]['KEELRACK_NODE']}.test"
    assert await site.command_types() == ["place", "swap", "relocate"]
    assert [is_alive(first[rank]["pid"]) for rank in range(4)] == [True, True, False, False]
    assert len({log.name.split("-")[0] for log in site.folder.glob("agents/*/jobs/*/*.log")}) == 1, "one run"


async def test_survivors_of_a_lost_node_are_not_given_the_jobs_long_grace(site):
    await site.open(r1="abc")
    nodes = await submit(site, SAVER, {"stop_grace_s": 600}, nodes=2)
    await lines_in(site, "starts", 2)
    await site.power_off(nodes[1])
    assert (await request_to(site, 0))["reason"] == "recovery"
    await lines_in(site, "starts", 4)


async def test_a_drain_waits_for_the_save_however_long_and_crashes_nothing(site, monkeypatch):
    monkeypatch.setattr(stopping, "STUCK_GRACE_S", 0)  # so that any grace but the job's own is over at once
    site.start_agents("abc", stop_grace_s=0)
    site.start_executor()
    await site.publish(RackRegistered(rack="r1", nodes=tuple("abc")))
    nodes = await submit(site, SAVER, {"stop_grace_s": 600, "stop_signal": "USR1"}, nodes=2)
    await lines_in(site, "starts", 2)
    await site.publish(NodeCordoned(node=nodes[1], drain=True))
    for rank in (0, 1):
        request = await request_to(site, rank)
        assert (request["reason"], request["grace_s"], request["resumes"]) == ("drain", 600, True)
    await site.orders_pass(nodes[1], 10)
    await site.sweeps_pass()
    assert len(await lines_in(site, "starts", 2)) == 2
    (site.folder / "saved").touch()
    await lines_in(site, "starts", 4)
    assert (await confirmation(site)).restarted
    assert await site.events("job.checkpointed")
    assert await site.events("job.completed") == []


async def test_a_preempted_job_is_told_why_and_comes_back_with_its_task_id(site):
    await site.open(r1="a")
    await site.publish(PolicyChanged(settings=SettingsChange(min_run_s=0)))
    await submit(site, SAVER, preemptible=True)
    await lines_in(site, "starts", 1)
    (site.folder / "saved").touch()
    await submit(site, "sleep 600", job="urgent", priority=10)
    assert (await request_to(site, 0))["reason"] == "preempted"
    await site.publish(JobCancelled(job="urgent"))
    await lines_in(site, "starts", 2)
    await site.publish(JobCancelled(job="j"))
    await site.job_when(state="ended")
    await submit(site, SAVER)
    first, again, other = (line.split()[1] for line in await lines_in(site, "starts", 3))
    assert first == again != other


async def test_a_running_job_reports_a_checkpoint_and_its_first_progress_once(site):
    await site.open(r1="ab")
    await submit(site, 'touch "$KEELRACK_CHECKPOINT_FILE"; while :; do echo step; sleep 0.05; done')
    await eventually(lambda: site.events("job.checkpointed"))
    await eventually(lambda: site.events("job.progressed"))
    with patch.object(supervisor, "news", wraps=supervisor.news) as look_for_news:
        await eventually(lambda: look_for_news.call_count > 2)
    await site.sweeps_pass(0)
    assert [len(await site.events(kind)) for kind in ("job.checkpointed", "job.progressed")] == [1, 1]


async def test_only_the_jobs_that_stop_making_progress_of_their_kind_have_hung(site):
    await site.open(grace_s=600, r1="abcde")
    await site.publish(PolicyChanged(settings=SettingsChange(failure_grace_s=0)))
    chatter = "while :; do echo waiting; sleep 0.1; done"
    beats = 'while [ "$KEELRACK_RANK" = 0 ]; do touch "$KEELRACK_HEARTBEAT_FILE"; sleep 0.1; done; sleep 600'
    await submit(site, beats, {"hang_after_s": 5, "progress": "heartbeat"}, "beats", nodes=2)
    await submit(site, "sleep 600", {"hang_after_s": 1}, "loads")
    await submit(site, chatter, {"hang_after_s": 1, "hang_start_s": 6, "progress": "heartbeat"}, "mute")
    await submit(
        site, f"echo step 1; {chatter}", {"hang_after_s": 2, "progress_pattern": r"step \d"}, "stuck"
    )
    for job in ("mute", "stuck"):
        await site.job_when(job, state="ended", outcome="failed")
    assert {each.job: each.reason for each in await site.events("job.completed")} == {
        "mute": "hung: no progress within 6 s of starting",
        "stuck": "hung: no progress for 2 s",
    }


async def test_a_job_that_waits_for_a_dead_node_has_not_hung(site):
    await site.open(grace_s=8, r1="abc")
    script = "echo up >> starts; while sleep 0.1; do [ -e quiet.$KEELRACK_GENERATION ] || echo step; done"
    nodes = await submit(site, script, {"hang_after_s": 3}, nodes=2)
    await eventually(lambda: site.events("job.progressed"))
    await site.power_off(nodes[1])
    (site.folder / "quiet.1").touch()
    await lines_in(site, "starts", 4)
    assert await site.events("job.completed") == []
