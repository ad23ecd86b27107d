"""Many waits at once, and the feed, while schedulers and the server come and go."""

import asyncio
import sys
from pathlib import Path

import anyio
import pytest

from keelrack.events.client import AsyncClient, Client, FeedGap, UnknownJob, lookups
from keelrack.events.errors import NoLeader
from keelrack.events.jetstream import queries
from keelrack.events.jetstream.cluster import connect
from keelrack.events.jetstream.endpoint import Endpoint
from keelrack.events.jetstream.job_feed import FeedFilter, first_position, follow_feed
from keelrack.events.jetstream.streams import StreamOptions, purge_before
from keelrack.events.schema import JobCancelled, JobSubmitted, type_of
from keelrack.workers.scheduler.outbox import resend_notices, send_notices
from keelrack.workers.scheduler.service import SchedulerOptions, run_scheduler
from keelrack.workers.transfer.restore import restore_journal
from tests.support.command_line import CommandLine, rack
from tests.support.processes import PATIENCE_S, Process
from tests.support.services import background, eventually, journal_records


async def story(feed, count):
    with anyio.fail_after(PATIENCE_S):
        items = [await anext(feed) for _ in range(count)]
    return [(type_of(item.notice), item.notice.job) for item in items]


async def test_a_thousand_waits_and_the_feed_outlast_a_killed_scheduler(processes, endpoint):
    processes.env["KEELRACK_URL"] = endpoint.url
    leader = processes.start("scheduler")
    leader.wait_for("leading")
    names = [f"job-{n}" for n in range(1000)]
    async with AsyncClient(endpoint.url) as client:
        await client.send_all(JobSubmitted(job=name) for name in names)
        feed = client.feed(type=["job_accepted", "job_ended"])
        assert await story(feed, 1000) == [("job_accepted", name) for name in names]
        early = asyncio.gather(*map(client.wait, names))
        assert len(await asyncio.gather(*map(client.explain, names))) == 1000
        await anyio.to_thread.run_sync(processes.start("scheduler").wait_for, "standing by")
        await client.send_all(JobCancelled(job=name) for name in names[:500])
        leader.kill()
        late = asyncio.gather(*map(client.wait, names))
        await client.send_all(JobCancelled(job=name) for name in names[500:])
        for ends in await early, await late:
            assert [(end.job, end.outcome) for end in ends] == [(name, "cancelled") for name in names]
        assert await story(feed, 1000) == [("job_ended", name) for name in names]
        await feed.aclose()


async def test_a_crowd_of_queries_waits_out_one_absence_of_the_scheduler_together(cluster, monkeypatch):
    tried = set()

    async def unanswered(_, query):
        tried.add(query.job)
        raise NoLeader

    monkeypatch.setattr(queries, "_try", unanswered)
    monkeypatch.setattr(queries, "_LEADER_WAIT_S", 0.2)
    places = cluster.open_queries.value
    asked = (queries.ask_explain(cluster, f"job-{n}") for n in range(200))
    assert {type(each) for each in await asyncio.gather(*asked, return_exceptions=True)} == {NoLeader}
    assert len(tried) == places
    with pytest.raises(NoLeader):
        await queries.ask_explain(cluster, "later")
    assert "later" in tried


async def test_lookups_share_a_query_that_no_cancelled_caller_takes_along(monkeypatch):
    asked, answering = [], asyncio.Event()

    async def ask_runs(_, runs):
        asked.append(list(runs))
        await answering.wait()
        return [f"status of {run}" for run in runs]

    monkeypatch.setattr(lookups, "ask_runs", ask_runs)
    shared = lookups.Lookups(None)
    first, second = (asyncio.create_task(shared.status(run)) for run in "ab")
    await eventually(lambda: asked)
    late = asyncio.gather(*map(shared.status, "cd"))  # an answer that is on its way would be stale for these
    first.cancel()
    await eventually(lambda: len(asked) == 2)
    answering.set()
    assert [await second, *await late] == ["status of b", "status of c", "status of d"]
    assert sorted(asked) == [["a", "b"], ["a", "b"], ["c", "d"]]


async def test_a_new_leader_sends_only_the_jobs_notices_that_are_missing(scheduled):
    async with AsyncClient.over(scheduled) as client:
        await client.send_all(JobSubmitted(job=name) for name in "ab")
        records = await journal_records(scheduled)
        config = (await scheduled.info("NOTICES")).config
        await scheduled.js.delete_stream(config.name)
        await scheduled.js.add_stream(config, duplicate_window=0.1)
    await send_notices(scheduled, records[:1])

    async def is_news():
        ack = await scheduled.js.publish(scheduled.subject("notices", "x"), headers={"Nats-Msg-Id": "x"})
        return not ack.duplicate

    assert await is_news()
    await eventually(is_news)  # the server has forgotten the ids, as it does during a long outage
    await resend_notices(scheduled, records)
    async with AsyncClient.over(scheduled) as client:
        await client.submit("c")
        feed = client.feed(type=["job_accepted", "job_ended"])
        assert [job for _, job in await story(feed, 3)] == ["a", "b", "c"]
        await feed.aclose()


async def test_a_reader_that_falls_too_far_behind_is_told(scheduled):
    async with AsyncClient.over(scheduled) as client:
        await client.send_all(JobSubmitted(job=name) for name in "abc")
        await purge_before(scheduled, "NOTICES", 4)
        with pytest.raises(FeedGap, match="no longer holds"):
            await anext(client.feed(after=0))
    async with follow_feed(scheduled, await first_position(scheduled), FeedFilter()) as feed:
        with pytest.raises(FeedGap):
            await feed.read(PATIENCE_S)


async def test_a_position_from_another_journal_or_from_before_a_restore_is_refused(
    scheduled, endpoint, tmp_path
):
    """The other feeds have grown past the old position, so only its identity can give it away."""
    async with AsyncClient.over(scheduled) as client:
        await client.submit("a")
        position = await client.position()
    await anyio.to_thread.run_sync(CommandLine(endpoint.url), "export", "-o", backup := tmp_path / "backup")
    for name in "restored", "new":
        async with connect(Endpoint(endpoint.url, name), patient=True) as other:
            if name == "restored":
                await restore_journal(other, backup, StreamOptions())
            async with (
                background(run_scheduler, other, SchedulerOptions()),
                AsyncClient.over(other) as client,
            ):
                await client.send_all(JobSubmitted(job=f"job-{n}") for n in range(9))
                with pytest.raises(FeedGap, match="another journal"):
                    await anext(client.feed(position))


async def test_the_blocking_client_follows_the_feed_and_finds_runs_by_id(scheduled, endpoint):
    def use():
        with Client(endpoint.url) as client:
            client.submit("a", user="ann", metadata={"ticket": 7})
            position = client.position()
            client.cancel("a")
            second = client.submit("a").seq
            ended = next(item.notice for item in client.feed(position) if type_of(item.notice) == "job_ended")
            assert (ended.user, ended.metadata) == ("ann", {"ticket": 7})
            assert (
                client.wait(ended.job_id)
                == client.explain(ended.job_id).job
                == client.jobs(user="ann").jobs[0]
            )
            assert client.explain(second).remedy
            with pytest.raises(UnknownJob, match="the id 9"):
                client.job(9)

    await anyio.to_thread.run_sync(use)


def test_the_example_service_goes_on_where_it_was_killed(live, endpoint):
    def start(name):
        example = Path(__file__).parents[3] / "deploy/examples/pipeline_service.py"
        return Process(
            [sys.executable, example, "p"], live.directory / name, cwd=live.directory, env=live.env
        )

    with start("first.log") as first:
        try:
            first.wait_for("p-evaluate job_accepted")
        finally:
            first.kill()
    with Client(endpoint.url) as client:
        client.send(rack("r1"))
        client.wait("p-train", "running", PATIENCE_S)
        second = start("second.log")
        try:
            assert second.wait(PATIENCE_S) == 0, second.output
        finally:
            second.stop()
        assert client.jobs().total == 3
    steps = ["p-prepare", "p-train", "p-evaluate"]
    lines = [each for each in (first.output + second.output).splitlines() if "unplaceable" not in each]
    assert "p-prepare job_accepted" not in second.output
    assert list(dict.fromkeys(lines)) == [
        *(f"{step} job_accepted" for step in steps),
        *(f"{step} {what}" for step in steps for what in ("job_started", "job_ended")),
    ]
