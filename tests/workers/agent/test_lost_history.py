"""Agents that meet a cluster which has lost its store, and has come back empty or from a backup."""

import json
from contextlib import AsyncExitStack
from functools import partial

import pytest

from keelrack.events.jetstream.cluster import connect
from keelrack.events.jetstream.endpoint import Endpoint
from keelrack.events.jetstream.notices import follow_notices
from keelrack.events.jetstream.streams import StreamOptions, describe
from keelrack.events.schema import (
    JobCancelled,
    JobSubmitted,
    NodeFailed,
    PolicyChanged,
    RackRegistered,
    Run,
    SettingsChange,
)
from keelrack.workers.agent.lost_history import replaced_ranks
from keelrack.workers.agent.protocol import AgentReport, JournalTimeline, LastReport, RankReport
from keelrack.workers.hosting.embedded.server import embedded_server
from keelrack.workers.scheduler.service import SchedulerOptions, run_scheduler
from keelrack.workers.transfer.export import export_journal
from keelrack.workers.transfer.restore import restore_journal
from tests.support.agents import Site
from tests.support.ranks import is_alive, obedient, starts
from tests.support.services import background, eventually


@pytest.fixture
async def lose_store(site, tmp_path_factory):
    """Gives the site that comes next: the same nodes and ranks on another server, with no agent started."""
    async with AsyncExitStack() as stack:

        async def lose(nodes, backup=None):
            await site.stop("executor", *nodes)
            server = stack.enter_context(embedded_server(tmp_path_factory.mktemp("nats")))
            cluster = await stack.enter_async_context(connect(Endpoint(server.url), patient=True))
            if backup:
                await restore_journal(cluster, backup, StreamOptions())
            await stack.enter_async_context(background(run_scheduler, cluster, SchedulerOptions()))
            after = Site(cluster, site.folder)
            stack.push_async_callback(after.close)
            after.start_executor(grace_s=600)
            return after

        yield lose


async def back_up(site):
    await export_journal(site.cluster, site.folder / "backup.jsonl")
    return site.folder / "backup.jsonl"


async def alarm_on_meeting(site, nodes):
    async with follow_notices(site.cluster, "alarm") as notices:
        site.start_agents(nodes)
        return (await eventually(lambda: notices.read(1)))[0].notice.reason


async def abandon(site, alarm):
    word = alarm.rpartition("keelrack policy abandoned_journal=")[2]
    await site.publish(PolicyChanged(settings=SettingsChange(abandoned_journal=word)))


def job(site, name, **fields):
    """A job that takes its cues from a folder of its own."""
    (site.folder / name).mkdir(exist_ok=True)
    return JobSubmitted(job=name, run=Run(command=obedient(site.folder / name)), **fields)


def starts_of(site, name):
    return starts(site.folder / name)


async def test_another_journals_rank_keeps_its_node_until_an_operator_abandons_it(site, lose_store):
    await site.open(r1="ab")
    await site.run_job(nodes=1)
    (old,), journal = starts(site.folder), (await describe(site.cluster)).id
    after = await lose_store("ab")
    await after.publish(job(site, "j"), RackRegistered(rack="r1", nodes=("a", "b")))
    await after.job_when(state="starting")  # on the old rank's node, under the same name and generation
    alarm = await alarm_on_meeting(after, "ab")
    assert f"another journal, {journal}: 'j' on a." in alarm
    assert (await after.job_when(state="running")).slices[0].nodes == ("b",)
    assert [(each.node, each.fault) for each in await after.events("node.failed")] == [("a", "unknown_work")]
    assert is_alive(old["pid"])

    await abandon(after, alarm)
    await eventually(lambda: after.events("node.recovered"))
    assert not is_alive(old["pid"])


async def test_after_a_restore_no_job_that_has_ended_since_the_backup_runs_again(site, lose_store):
    await site.open(r1="ab")
    await site.publish(PolicyChanged(settings=SettingsChange(failure_grace_s=0)))
    ends = {"ran": "0", "waited": "0", "crashed": "3", "cancelled": None}
    await site.publish(*(job(site, name) for name in ("steady", *ends, "later")))
    await site.job_when("ran", state="running")
    backup = await back_up(site)
    for name, code in ends.items():
        await eventually(lambda name=name: starts_of(site, name))
        (site.folder / name / "exit").write_text(code) if code else await site.publish(JobCancelled(job=name))
        await site.job_when(name, state="ended")
    await eventually(lambda: starts_of(site, "later"))

    after = await lose_store("ab", backup)
    assert "after the backup: 'later' on b." in await alarm_on_meeting(after, "ab")
    (site.folder / "later" / "exit").write_text("0")
    outcomes = [(await after.job_when(name, state="ended")).outcome for name in (*ends, "later")]
    assert outcomes == ["succeeded", "succeeded", "failed", "failed", "succeeded"]
    assert [len(starts_of(site, name)) for name in ("steady", *ends, "later")] == [1] * 6
    assert is_alive(starts_of(site, "steady")[0]["pid"])

    await after.publish(job(site, "ran"))  # another job, whatever its name
    await eventually(lambda: len(starts_of(site, "ran")) == 2)


async def swap_after_backup(site, *, is_cut_off):
    """Rank 1 of a hot job moves from b to c. If b `is_cut_off`, it does not hear that its rank must end."""
    await site.open(grace_s=600, r1="abcd")
    await site.run_job(recovery="hot")
    backup, replaced = await back_up(site), (await site.started(2))[1]["pid"]
    if is_cut_off:
        await site.stop("b")
    await site.publish(NodeFailed(node="b"))
    ranks = await site.started(3)
    await eventually(lambda: is_alive(replaced) == is_cut_off)
    return backup, [env["pid"] for env in ranks.values()], replaced


@pytest.mark.parametrize("is_cut_off", [False, True])
async def test_a_job_that_was_swapped_after_the_backup_starts_again_only_when_abandoned(
    site, lose_store, is_cut_off
):
    backup, pids, replaced = await swap_after_backup(site, is_cut_off=is_cut_off)
    after = await lose_store("acd" if is_cut_off else "abcd", backup)
    alarm = await alarm_on_meeting(after, "abcd")
    assert "'j' on a, c." in alarm
    await after.publish(NodeFailed(node="a"))

    async def command_waits():
        return len(await after.events("command.progressed")) > 1

    await eventually(command_waits)
    assert len(starts(site.folder)) == 3
    assert all(map(is_alive, pids))

    await abandon(after, alarm)
    await after.started(5)  # the replaced rank is no survivor, though the backup knows it
    assert not any(map(is_alive, [*pids, replaced]))


@pytest.mark.parametrize(
    ("known", "unknown", "is_replaced"),
    [
        ({}, {}, True),
        ({"submitted_ms": 0}, {}, True),  # the last release noted no such time
        ({}, {"restored_ms": 100}, True),
        ({"restored_ms": 100}, {"restored_ms": 100}, True),
        ({"restored_ms": 100}, {}, False),  # left over from before an earlier restore
        ({"restored_ms": 200}, {}, False),
        ({}, {"phase": "waiting"}, False),  # a warm spare, which has heard of the swap before the survivor
        ({}, {"born": 7}, False),  # another survivor
        ({}, {"submitted_ms": 2}, False),
        ({}, {"epoch": "other"}, False),
    ],
)
def test_only_a_later_process_of_its_job_shows_that_a_rank_was_replaced(known, unknown, is_replaced):
    usual = {"job": "j", "submitted_ms": 1, "epoch": "ours", "phase": "running"}
    rank = RankReport(**usual | {"generation": 7, "born": 7} | known)
    other = RankReport(**usual | {"generation": 9, "born": 9} | unknown)
    report = partial(AgentReport, life="", serial=0, address="", base_port=0)
    heard = {
        "a": LastReport(report(node="a", ranks=(rank,)), 0),
        "c": LastReport(report(node="c", ranks=()), 0, unknown=(other,)),
    }
    timeline = JournalTimeline("ours", restored_ms=200, restored_generation=7)
    assert replaced_ranks(timeline, heard) == ([("a", rank)] if is_replaced else [])


async def test_abandoned_work_on_a_node_that_has_died_since_holds_up_no_job(site, lose_store):
    backup, _, _ = await swap_after_backup(site, is_cut_off=False)
    after = await lose_store("abcd", backup)
    alarm = await alarm_on_meeting(after, "abcd")
    await after.power_off("c")
    await after.publish(NodeFailed(node="c", fault="silent"), NodeFailed(node="a"))
    await abandon(after, alarm)
    await after.started(5)


async def test_a_backup_with_no_identity_starts_no_second_copy_of_a_job(site, lose_store):
    await site.open(r1="ab")
    await site.run_job(nodes=1)
    backup = await back_up(site)
    header, *records = backup.read_text().splitlines(keepends=True)
    identity = (await describe(site.cluster)).id
    header = {name: value for name, value in json.loads(header).items() if value != identity}
    backup.write_text("".join([json.dumps(header), "\n", *records]))

    after = await lose_store("ab", backup)
    assert f"another journal, {identity}: 'j' on a." in await alarm_on_meeting(after, "ab")
    site.exit(0)
    await after.job_when(outcome="succeeded")
    assert (len(starts(site.folder)), await after.events("node.failed")) == (1, [])
