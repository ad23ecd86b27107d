"""NATS loses its store while pods run, and the scheduler comes back empty or from a backup."""

import itertools
import re
from contextlib import AsyncExitStack, asynccontextmanager

import pytest

from keelrack.events.jetstream.cluster import connect
from keelrack.events.jetstream.endpoint import Endpoint
from keelrack.events.jetstream.notices import follow_notices
from keelrack.events.jetstream.streams import StreamOptions, describe
from keelrack.events.schema import JobCancelled, JobCompleted, NodeCordoned
from keelrack.workers.hosting.embedded.server import embedded_server
from keelrack.workers.scheduler.service import SchedulerOptions, run_scheduler
from keelrack.workers.transfer.export import export_journal
from keelrack.workers.transfer.restore import restore_journal
from tests.support.kubernetes import node_of, uids
from tests.support.kubernetes_site import Site
from tests.support.services import background, eventually


@pytest.fixture
def life(kube, nats_program, tmp_path):
    """Each use has a NATS store of its own, and the same Kubernetes. `site.alarms()` gives the next ones."""
    numbers = itertools.count()

    @asynccontextmanager
    async def live(backup=None):
        async with AsyncExitStack() as stack:
            (folder := tmp_path / f"nats-{next(numbers)}").mkdir()
            endpoint = Endpoint(stack.enter_context(embedded_server(folder)).url)
            cluster = await stack.enter_async_context(connect(endpoint, patient=True))
            if backup:
                await restore_journal(cluster, backup, StreamOptions())
            await stack.enter_async_context(background(run_scheduler, cluster, SchedulerOptions()))
            site, alarms = (
                Site(kube, cluster, endpoint),
                await stack.enter_async_context(follow_notices(cluster, "alarm")),
            )
            site.alarms = lambda: eventually(lambda: alarms.read(0.1))
            await site.set_policy(failure_grace_s=0)
            await stack.enter_async_context(site.executor(recheck_nodes_s=0.1))
            yield site

    return live


async def give_up(site):
    """Does what the alarm says to end the unknown pods."""
    [alarm] = await site.alarms()
    await site.set_policy(abandoned_journal=re.search("abandoned_journal=(.*)`", alarm.notice.reason)[1])
    site.kube.remove(*await eventually(site.kube.terminating))


async def test_another_journals_pods_run_on_until_an_operator_gives_them_up(life, kube):
    kube.add_rack("a", 3)
    async with life() as site:
        lost = (await describe(site.cluster)).id
        old = {job: (await site.launch(job))[0] for job in ("train", "serve")}
        assert old["train"]["metadata"]["labels"]["keelrack/journal"] == lost
    async with life() as site:
        [alarm] = await site.alarms()
        assert "serve, train" in alarm.notice.reason and f"abandoned_journal={lost}" in alarm.notice.reason
        await site.submit("train")
        await site.job_becomes("train", "starting")
        await site.publish(JobCancelled(job="train"))
        await site.job_becomes("train", "ended")
        await site.submit("train")  # this one has a higher generation than the old job of its name
        placed = await site.job_becomes("train", "starting")
        assert placed.slices[0].nodes[0] not in map(node_of, old.values())
        kube.finish(old["serve"])
        await site.node_becomes(node_of(old["serve"]), cordoned=False)
        assert uids(kube.ranks("train")) == uids({0: old["train"]}) and not await site.events(JobCompleted)

        await site.set_policy(abandoned_journal=lost)
        kube.remove(*await eventually(kube.terminating))
        kube.start(await site.replacement("train", 0, old["train"]))
        await site.job_becomes("train", "running")
        await site.node_becomes(node_of(old["train"]), cordoned=False)


async def test_a_restore_after_an_empty_start_finds_its_job_again(life, kube, tmp_path):
    kube.add_rack("a", 1)
    async with life() as site:
        ranks = await site.launch("train")
        await export_journal(site.cluster, backup := tmp_path / "backup.jsonl")
    async with life() as site:
        await site.alarms()
    async with life(backup) as site:
        kube.finish(ranks[0])
        assert (await site.job_becomes("train", "ended")).outcome == "succeeded"


async def test_after_a_restore_nothing_runs_twice_and_what_is_unknown_is_listed(life, kube, tmp_path):
    async def cancel(job, pod):
        await site.publish(JobCancelled(job=job))
        await eventually(kube.terminating)
        kube.remove(pod)
        await site.job_becomes(job, "ended")

    async def run(job):
        kube.start(pod := (await site.ranks(job, 1))[0])
        await site.job_becomes(job, "running")
        return pod

    kube.add_rack("a", 3)
    async with life() as site:
        pods = {job: (await site.launch(job))[0] for job in ("steady", "finishes", "is-cancelled")}
        for job in ("waits-and-finishes", "waits-and-is-cancelled", "waits-and-runs"):
            await site.submit(job)
        await site.job_becomes("waits-and-runs", "waiting")
        await export_journal(site.cluster, backup := tmp_path / "backup.jsonl")
        kube.finish(pods["finishes"])
        kube.finish(await run("waits-and-finishes"))
        await cancel("waits-and-is-cancelled", await run("waits-and-is-cancelled"))
        await cancel("is-cancelled", pods["is-cancelled"])
        pods["waits-and-runs"] = await run("waits-and-runs")
        before = {pod["metadata"]["uid"] for pod in kube.items("Pod")}
    async with life(backup) as site:
        [alarm] = await site.alarms()
        assert ": waits-and-runs. " in alarm.notice.reason
        for job in ("finishes", "waits-and-finishes", "is-cancelled", "waits-and-is-cancelled"):
            assert (await site.job_becomes(job, "ended")).outcome == (
                "failed" if "cancel" in job else "succeeded"
            )
        await site.job_becomes("waits-and-runs", "starting")
        kube.finish(pods["waits-and-runs"])
        assert (await site.job_becomes("waits-and-runs", "ended")).outcome == "succeeded"
        assert {pod["metadata"]["uid"] for pod in kube.items("Pod")} == before and not kube.terminating()
        assert (await site.job("steady")).state == "running"


async def test_a_job_that_was_requeued_since_the_backup_starts_again(life, kube, tmp_path):
    kube.add_rack("a", 1)
    async with life() as site:
        old = (await site.launch("train"))[0]
        await export_journal(site.cluster, backup := tmp_path / "backup.jsonl")
        await site.publish(NodeCordoned(node="a-n1", drain=True, deadline_s=0))
        kube.remove(*await eventually(kube.terminating))
        await site.job_becomes("train", "waiting")
    async with life(backup) as site:
        kube.start(await site.replacement("train", 0, old))
        await site.repaired("train")
        assert not await site.events(JobCompleted)


async def test_a_job_that_moved_since_the_backup_starts_again_once_it_is_given_up(life, kube, tmp_path):
    kube.add_rack("a", 3)
    async with life() as site:
        first = (await site.launch("train"))[0]
        await export_journal(site.cluster, backup := tmp_path / "backup.jsonl")
        await site.publish(NodeCordoned(node=node_of(first), drain=True))
        kube.remove(*await eventually(kube.terminating))
        kube.start(moved := await site.replacement("train", 0, first))
        await site.repaired("train")
    async with life(backup) as site:
        await give_up(site)
        kube.start(await site.replacement("train", 0, moved))
        await site.repaired("train")
        assert not await site.events(JobCompleted)


async def test_an_operators_word_holds_for_one_restore_only(life, kube, tmp_path):
    kube.add_rack("a", 1)
    async with life() as site:
        await export_journal(site.cluster, first := tmp_path / "first.jsonl")
        await site.launch("one")
    async with life(first) as site:
        await give_up(site)
        await export_journal(site.cluster, second := tmp_path / "second.jsonl")
        await site.launch("two")
    async with life(second) as site:
        [alarm] = await site.alarms()
        assert ": two. " in alarm.notice.reason and not kube.terminating()
