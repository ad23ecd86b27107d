"""The scheduler as a plain NATS client sees it."""

import json
import time
from types import SimpleNamespace

import anyio
import pytest
import structlog.testing
from nats.js.errors import APIError
from prometheus_client import REGISTRY

from keelrack.core import initial_state
from keelrack.core.reducer import step_with_error
from keelrack.events.errors import BadInput, NoLeader, Refused
from keelrack.events.jetstream import queries
from keelrack.events.jetstream.cluster import connect
from keelrack.events.jetstream.inbox import publish_event, publish_events
from keelrack.events.jetstream.streams import StreamOptions, create_streams
from keelrack.events.schema import Alarm, JobSubmitted, NodeFailed, RackRegistered, Reject, type_of
from keelrack.workers.following.checkpoints import Checkpoint
from keelrack.workers.scheduler import batch, leader
from tests.support.services import eventually, journal_records
from tests.workers.services.support import (
    confirm,
    job,
    kinds,
    rack,
    record_of,
    records,
    scheduler,
    send,
    settings,
    stored,
    take,
)


async def notices_about(cluster, event_id, at_least=1):
    async def heard():
        found = [notice for notice in await stored(cluster, "NOTICES") if notice["id"] == event_id]
        return found if len(found) >= at_least else None

    return await eventually(heard)


async def test_a_job_is_placed_and_its_failed_node_swapped(scheduled):
    started = await scheduled.nc.subscribe(scheduled.subject("notices", "job_started"))
    await send(scheduled, rack(), job("a", 3))
    place = await take(scheduled)
    nodes = place["slices"][0]["nodes"]
    assert (place["type"], place["job"], len(nodes)) == ("place", "a", 3)

    await send(scheduled, confirm(place), {"type": "node.failed", "node": nodes[1]})
    swap = await take(scheduled)
    assert (swap["type"], swap["failed"]) == ("swap", nodes[1])
    notice = json.loads((await started.next_msg(30)).data)
    assert notice.items() >= {"type": "job_started", "job": "a", "seq": 3, "source": None, "id": None}.items()


async def test_a_publisher_hears_a_verdict_on_each_event_with_an_id(scheduled):
    once = job("a", source="me", id="1")
    await send(
        scheduled, rack(), once, once, {"type": "job.cancelled", "job": "b", "source": "me", "id": "2"}
    )
    heard = await notices_about(scheduled, "1", 3)
    assert [each["type"] for each in heard] == ["accepted", "job_accepted", "duplicate"]
    (reject,) = await notices_about(scheduled, "2")
    assert (reject["type"], reject["seq"], reject["source"]) == ("reject", 4, "me")


async def test_whatever_is_no_event_is_rejected_and_the_loop_goes_on(scheduled):
    bad = [
        ("job.submitted", b"\xff{", "JSON"),
        ("job.submitted", b"", "JSON"),
        ("job.submitted", b"[" * 5000, "nesting"),
        ("job.submitted", json.dumps(job("a", metadata={"x": "y" * 1_000_000})).encode(), "256 KiB"),
        ("job.submitted", b'{"type": "node.failed", "node": "r1-n0"}', "subject"),
        ("no.such.thing", json.dumps(job("a")).encode(), "subject"),
        ("job.submitted.more", json.dumps(job("a")).encode(), "subject"),
        ("scheduler.resumed", b'{"type": "scheduler.resumed"}', "only a scheduler"),
        ("job.submitted", json.dumps(job("a", -1, source="me", id="7")).encode(), "nodes"),
    ]
    for subject, body, _ in bad:
        await scheduled.js.publish(scheduled.subject("events", subject), body, timeout=30)
    await send(scheduled, rack())

    *rejected, good = await records(scheduled, len(bad) + 1)
    for record, (subject, body, cause) in zip(rejected, bad, strict=True):
        assert record.event is None and record.subject.endswith(subject)
        assert cause in record.decisions[0].reason and len(record.excerpt) <= min(200, len(body))
    assert type_of(good.event) == "rack.registered"
    assert [each["type"] for each in await notices_about(scheduled, "7")] == ["reject"]


async def test_bytes_that_only_a_raw_client_can_send_do_not_stop_the_loop(scheduled, nats_server):
    body = json.dumps(rack("odd")).encode()
    subjects = (b"\xff\xfe", b"a\x0cb", b"a\x0b")
    heads = (b"NATS/1.0 408 Request Timeout\r\nX: \xff\r\n\r\n", b"NATS/1.0 503 \xff\r\n\r\n", b"x")
    async with await anyio.connect_tcp("127.0.0.1", nats_server.port) as raw:
        await raw.receive()
        await raw.send(b'CONNECT {"verbose":false,"headers":true}\r\n')
        for subject in subjects:
            await raw.send(b"PUB keelrack.default.events.%b 2\r\n{}\r\n" % subject)
        for head in heads:
            sizes = b"%d %d" % (len(head), len(head + body))
            await raw.send(
                b"HPUB keelrack.default.events.rack.registered %b\r\n%b\r\n" % (sizes, head + body)
            )
        await raw.send(b"PING\r\n")
        await raw.receive()
    await send(scheduled, job("a"))
    await record_of(scheduled, "place")
    *odd, last = kinds(await journal_records(scheduled))
    # Newer servers drop some of those subjects themselves.
    assert [kind for kind in odd if kind] == ["rack.registered"] * 3 and last == "job.submitted"


async def test_cloud_events_are_read_in_both_modes(scheduled):
    subject = scheduled.subject("events", "job.submitted")
    envelope = {"specversion": "1.0", "type": "keelrack.job.submitted", "source": "/ci", "id": "1"}
    await scheduled.js.publish(subject, json.dumps({**envelope, "data": {"job": "a"}}).encode())
    headers = {f"ce-{name}": value for name, value in {**envelope, "id": "caf%C3%A9%202"}.items()}
    await scheduled.js.publish(subject, b'{"job": "b"}', headers=headers)
    events = [record.event for record in await records(scheduled, 2)]
    assert [(event.job, event.source, event.id) for event in events] == [
        ("a", "/ci", "1"),
        ("b", "/ci", "café 2"),
    ]


async def test_an_idle_cluster_writes_nothing(scheduled, monkeypatch):
    turn, turns = leader.Leader._turn, []

    async def counted(self, inbox):
        turns.append(await turn(self, inbox))

    monkeypatch.setattr(leader, "_LONGEST_WAIT_S", 0.01)
    await send(scheduled, rack())
    await records(scheduled, 1)
    before = (await scheduled.info("JOURNAL")).state.last_seq
    monkeypatch.setattr(leader.Leader, "_turn", counted)
    await eventually(lambda: len(turns) >= 5)
    assert (await scheduled.info("JOURNAL")).state.last_seq == before


async def test_a_deadline_becomes_a_tick(scheduled):
    await send(scheduled, rack(), job("a", time_limit_s=1))
    await send(scheduled, confirm(await take(scheduled)))
    assert (await take(scheduled))["reason"] == "time_limit"
    assert type_of((await record_of(scheduled, "stop")).event) == "clock.ticked"


async def test_a_tick_waits_for_the_confirmation_at_the_end_of_the_backlog(endpoint, cluster):
    async with scheduler(endpoint):
        await send(cluster, settings(command_timeout_s=1), rack(), job("a"))
        place = await take(cluster)
    await publish_events(cluster, [NodeFailed(node="unknown")] * 600)
    await send(cluster, confirm(place))

    def slow_step(state, event, now_ms, seq):
        time.sleep(0.003)  # so that the backlog outlasts even the fresh timeout
        return step_with_error(state, event, now_ms, seq)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(batch, "step_with_error", slow_step)
        async with scheduler(endpoint):
            await record_of(cluster, "command.succeeded")
            assert (await queries.ask_job(cluster, "a")).state == "running"
    assert "scheduler.resumed" in kinds(await journal_records(cluster))


@pytest.mark.parametrize(("commit_s", "events"), [(0.001, 1), (0.05, 2), (60, 4)])
def test_a_batch_grows_with_the_time_that_a_commit_takes(monkeypatch, commit_s, events):
    monkeypatch.setattr(batch, "time", fake := SimpleNamespace(perf_counter=lambda: 0))
    entry = batch.Batch(Checkpoint(initial_state()), 0, commit_s)
    fake.perf_counter = lambda: 0.03 * len(entry.records)
    while not entry.full:
        entry.decide(NodeFailed(node="unknown"))
    assert len(entry.records) == events


async def test_a_step_that_raises_gives_an_alarm_and_the_loop_goes_on(scheduled, monkeypatch):
    def broken(state, event, now_ms, seq):
        if getattr(event, "job", None) == "poison":
            raise KeyError("a bug")
        return step_with_error(state, event, now_ms, seq)

    monkeypatch.setattr(batch, "step_with_error", broken)
    before = REGISTRY.get_sample_value("keelrack_alarms_total")
    with structlog.testing.capture_logs() as logs:
        await send(scheduled, rack(), job("poison"), job("b"))
        assert (await take(scheduled))["job"] == "b"
        await eventually(lambda: any(line["event"] == "alarm" and line["seq"] == 2 for line in logs))
    assert [type(each) for each in (await records(scheduled, 3))[1].decisions] == [Reject, Alarm]
    assert REGISTRY.get_sample_value("keelrack_alarms_total") == before + 1
    assert "alarm" in [notice["type"] for notice in await stored(scheduled, "NOTICES")]


async def test_a_deadline_that_no_tick_clears_does_not_flood_the_journal(scheduled, monkeypatch):
    monkeypatch.setattr(leader, "next_deadline_ms", lambda state: 0)
    monkeypatch.setattr(leader, "_BARREN_TICKS", 3)
    ticks = [record for record in await records(scheduled, 5) if type_of(record.event) == "clock.ticked"]
    assert ticks[3].time_ms - ticks[2].time_ms >= 1_000


async def test_a_full_inbox_refuses_publishers_until_a_scheduler_has_read_it(endpoint):
    big = NodeFailed(node="n", reason="x" * 100_000)
    async with connect(endpoint) as cluster:
        await create_streams(cluster, StreamOptions(inbox_mib=1))
        accepted = 0
        with pytest.raises(Refused, match="is full"):
            while True:
                accepted = await publish_event(cluster, big)
        with pytest.raises(APIError, match="maximum bytes"):
            await send(cluster, {"type": "node.failed", "node": "n", "reason": "x" * 100_000})
        inbox = await cluster.info("EVENTS")
        assert inbox.state.messages == accepted and not inbox.config.max_age  # so none expires unread

        async def trimmed():
            return (await cluster.info("EVENTS")).state.messages == 1

        async with scheduler(endpoint):
            await eventually(trimmed)
            await publish_event(cluster, big)
            assert len(await records(cluster, accepted + 1)) == accepted + 1


async def test_queries_reflect_what_was_published_before(scheduled):
    await publish_events(scheduled, [RackRegistered(rack=f"r{n}", nodes=(f"n{n}",)) for n in range(300)])
    await send(scheduled, job("a"), job("big", 8000), settings(spares=1))
    assert (await queries.ask_status(scheduled)).totals.racks == 300
    assert (await queries.ask_settings(scheduled)).spares == 1
    assert (await queries.ask_job(scheduled, "a")).state == "starting"
    assert await queries.ask_job(scheduled, "b") is None
    assert (await queries.ask_rack(scheduled, "r7")).nodes[0].node == "n7"
    assert (await queries.ask_rack(scheduled, node="n8")).rack == "r8"
    assert (await queries.ask_explain(scheduled, "big")).job.state == "waiting"
    assert (await queries.ask_dry_run(scheduled, JobSubmitted(job="c"))).job.job == "c"
    assert await queries.ask_defrag_plans(scheduled) == []
    with pytest.raises(BadInput, match="'a'"):
        await queries.ask_dry_run(scheduled, JobSubmitted(job="a"))


async def test_a_bad_query_gets_an_error_and_no_answer_goes_to_a_stream(scheduled):
    subject = scheduled.subject("queries", "settings")
    await scheduled.nc.publish(subject, b'{"type": "settings"}', reply=scheduled.subject("commands", "stop"))
    replies = await scheduled.nc.subscribe(scheduled.nc.new_inbox())
    await scheduled.nc.publish(subject, b'{"type": "status"}', reply=replies.subject)
    await replies.next_msg(30)
    assert "subject" in json.loads((await replies.next_msg(30)).data)["error"]
    assert await stored(scheduled, "COMMANDS") == []


async def test_a_query_with_no_scheduler_says_so(cluster, monkeypatch):
    monkeypatch.setattr(queries, "_LEADER_WAIT_S", 0.2)
    with pytest.raises(NoLeader, match="keelrack scheduler"):
        await queries.ask_status(cluster)


async def test_an_alarm_of_the_policy_keeps_its_traceback_in_the_log(scheduled, monkeypatch):
    monkeypatch.setattr("keelrack.core.policy.orders.place", lambda *_: 1 / 0)
    with structlog.testing.capture_logs() as logs:
        await send(scheduled, rack(), job("a"))
        await eventually(lambda: any("exc_info" in line for line in logs))
    error = next(line["exc_info"] for line in logs if "exc_info" in line)
    assert isinstance(error, ZeroDivisionError) and error.__traceback__ is not None
