"""What passes a flood, what keeps its place, and that queries hold up nothing."""

import json
import random
import threading

import anyio
import msgspec
import pytest

from keelrack.core import initial_state
from keelrack.events.codec import decode_event
from keelrack.events.jetstream import queries
from keelrack.events.jetstream.inbox import publish_events
from keelrack.events.jetstream.journal import InboxPosition, follow_journal, last_head
from keelrack.events.jetstream.reader import StreamMessage
from keelrack.events.schema import type_of
from keelrack.workers.following.checkpoints import Checkpoint
from keelrack.workers.kubernetes import scheduler_link
from keelrack.workers.scheduler import answers, leader
from keelrack.workers.scheduler.batch import Batch
from keelrack.workers.scheduler.waiting import WaitingEvents
from keelrack.workers.transfer.archive import archive_journal
from tests.support.services import eventually, journal_records
from tests.workers.services.support import confirm, job, rack, record_of, scheduler, send, settings, take

SWEEP = job("sweep", source="ann")
PODS = {"source": scheduler_link.SOURCE}


def fault(node="r1-n0", **fields):
    return {"type": "node.failed", "node": node, **fields}


def report(kind="command.succeeded", name="a", **fields):
    return {"type": kind, "job": name, **fields}


def batch_of(state, time_ms=0):
    """One that is never full, however slow the machine."""
    batch = Batch(Checkpoint(state), time_ms)
    batch._closes_at = float("inf")
    return batch


def line_of(*events):
    """A line, and the state before it: a rack, and the job `a`, whose command times out after 600 s."""
    start = batch_of(initial_state())
    for event in (rack(), job("a")):
        start.decide(decode_event(json.dumps(event).encode()))
    line = WaitingEvents()
    for seq, event in enumerate(events, 1):
        event = {**event, "id": str(seq)}
        headers = {"Keelrack-Batch": event.pop("file")} if "file" in event else None
        subject = f"keelrack.default.events.{event['type']}"
        line.extend([StreamMessage(seq, seq, subject, json.dumps(event).encode(), headers)])
    return line, start.state


def order_of(batch):
    return [int(record.event.id) for record in batch.records]


@pytest.mark.parametrize(
    ("events", "order"),
    [
        ([SWEEP, fault(), report(generation=1), report("job.completed")], [2, 3, 4, 1]),
        ([SWEEP, settings(paused=True), report("job.cancelled"), fault()], [4, 1, 2, 3]),
        ([SWEEP, fault(source="ann"), fault("r1-n1", source="health")], [3, 1, 2]),
        ([{**SWEEP, "file": "x"}, fault(file="x"), fault("r1-n1", file="y")], [3, 1, 2]),
        ([SWEEP, fault(source="ann"), {"type": "node.recovered", "node": "r1-n0"}], [1, 2, 3]),
        ([SWEEP, rack("r2"), fault("r2-n0"), fault()], [4, 1, 2, 3]),
        ([SWEEP, fault("unknown", source="health"), fault(source="health")], [2, 3, 1]),
        ([SWEEP, report("job.completed", "sweep"), report(name="sweep", generation=2)], [1, 2, 3]),
        ([SWEEP, report(name="sweep", generation=1)], [2, 1]),
        ([job("a"), report(generation=1)], [2, 1]),
        ([SWEEP, rack("r2") | PODS, fault("r2-n0", **PODS)], [2, 3, 1]),
    ],
)
def test_a_fault_or_a_report_passes_all_that_it_does_not_depend_on(events, order):
    line, state = line_of(*events)
    line.take_urgent(batch := batch_of(state))
    line.take_in_turn(batch)
    assert order_of(batch) == order
    assert not line and batch.inbox.seq == len(events) and line.passed_since(batch, 7) == 0


@pytest.mark.parametrize(("time_ms", "order"), [(599_000, []), (600_000, [2, 3])])
def test_what_could_avert_a_timeout_goes_before_the_tick(time_ms, order):
    line, state = line_of(SWEEP, report(generation=1, source="ann"), report("job.updated", time_limit_s=9))
    batch = batch_of(state, time_ms)
    assert not line.clear_for_a_tick(batch, InboxPosition(3, 3))  # the search has yet to get there
    line.take_urgent(batch)
    assert line.clear_for_a_tick(batch, InboxPosition(3, 3)) and order_of(batch) == order
    line.take_in_turn(batch)
    assert sorted(order_of(batch)) == [1, 2, 3]


@pytest.fixture
def stalled(monkeypatch):
    """The line lags from the start, and moves on only by as many events as are put in this list."""
    allowed = []

    def take_in_turn(self, batch):
        while self and allowed:
            allowed.pop()
            self._take_first(batch)

    monkeypatch.setattr(leader, "_LAG_S", -1)
    monkeypatch.setattr(WaitingEvents, "take_in_turn", take_in_turn)
    return allowed


async def test_a_swap_and_a_time_limit_wait_for_no_flood(endpoint, cluster, stalled):
    stalled += range(3)
    async with scheduler(endpoint):
        await send(cluster, rack(), job("a"), job("timed", time_limit_s=2))
        places = [await take(cluster), await take(cluster)]
        flood = [decode_event(json.dumps(job(f"sweep-{n}")).encode()) for n in range(5_000)]
        await publish_events(cluster, flood)
        await send(cluster, *map(confirm, places), fault(places[0]["slices"][0]["nodes"][0]))
        assert {(await take(cluster))["type"] for _ in range(2)} == {"swap", "stop"}
        assert "sweep-0" not in str(await journal_records(cluster))


@pytest.mark.parametrize("confirmed", [False, True])
async def test_a_tick_waits_for_no_burst_that_is_undelivered_unless_it_holds_a_report(
    endpoint, cluster, monkeypatch, confirmed
):
    withheld, found = [], []
    extend, search = WaitingEvents.extend, leader.may_avert_timeouts_after

    def withhold(self, messages):
        """All but the first two, until the tick has waited for them twice."""
        withheld.extend(messages)
        extend(self, delivered := [each for each in withheld if each.seq <= 2 or found.count(True) > 1])
        del withheld[: len(delivered)]

    async def noted(*arguments):
        found.append(await search(*arguments))
        return found[-1]

    monkeypatch.setattr(WaitingEvents, "extend", withhold)
    monkeypatch.setattr(leader, "may_avert_timeouts_after", noted)
    await send(cluster, rack(), job("a", time_limit_s=1), SWEEP, *[report("job.completed")] * confirmed)
    async with scheduler(endpoint):
        assert (await take(cluster))["type"] == "place"
        stop = next(each for each in (await record_of(cluster, "stop")).decisions if type_of(each) == "stop")
        assert stop.reason == ("completed" if confirmed else "time_limit")


async def test_each_event_is_decided_once_whoever_leads(endpoint, cluster, stalled, tmp_path):
    chance, sent = random.Random(1), 0
    for _ in range(5):
        events = [chance.choice([job(f"j{sent + n}"), fault()]) for n in range(300)] + [fault()]
        events = [{**event, "id": str(sent := sent + 1)} for event in events]
        await send(cluster, *events)
        stalled += range(chance.randrange(100))
        async with scheduler(endpoint):

            async def at_the_end(last=str(sent)):
                return any(each.event.id == last for each in await journal_records(cluster))

            await eventually(at_the_end)
    found = await journal_records(cluster)
    assert (await last_head(cluster)).passed_since
    await archive_journal(cluster, tmp_path, keep=0)  # which must leave what the next leader has to read

    stalled += range(sent + 1)
    await send(cluster, settings(spares=1) | {"id": str(sent + 1)})
    async with scheduler(endpoint):

        async def all_decided():
            return (await queries.ask_settings(cluster)).spares == 1

        await eventually(all_decided)
    async with follow_journal(cluster, found[-1].seq) as journal:
        found += [record async for entry in journal.backlog() for record in entry.records()]
    ids = [int(each.event.id) for each in found if each.event.id]
    assert ids != sorted(ids) == list(range(1, sent + 2))
    assert (await last_head(cluster)).passed_since == 0


async def ids_after_a_new_leader(endpoint, cluster, stalled):
    """The ids in the journal, once another scheduler has decided all that waits."""
    stalled += range(10)
    await send(cluster, settings(spares=1))
    async with scheduler(endpoint):
        await record_of(cluster, "policy.changed")
    return [each.event.id for each in await journal_records(cluster) if each.event.id]


async def test_a_leader_that_stops_in_mid_write_forgets_no_event_that_passed(
    endpoint, cluster, stalled, monkeypatch
):
    append, writing = leader.append, anyio.Event()

    async def hang_once(cluster, position, head, lines):
        if head.inbox.seq and not writing.is_set():
            writing.set()
            await anyio.sleep_forever()
        return await append(cluster, position, head, lines)

    monkeypatch.setattr(leader, "append", hang_once)
    await send(cluster, SWEEP | {"id": "sweep"}, fault("unknown", id="fault"))
    async with scheduler(endpoint):
        await record_of(cluster, "node.failed")
        stalled += range(2)
        await writing.wait()
    assert await ids_after_a_new_leader(endpoint, cluster, stalled) == ["fault", "sweep"]


@pytest.mark.parametrize("in_turn", [0, 2])
async def test_a_new_leader_skips_the_retry_of_what_the_last_one_decided(endpoint, cluster, stalled, in_turn):
    async def try_to_send():
        body, headers = json.dumps(fault("unknown", id="fault")).encode(), {"Nats-Msg-Id": "1"}
        ack = await cluster.js.publish(cluster.subject("events", "node.failed"), body, 30, headers=headers)
        return not ack.duplicate

    await send(cluster, SWEEP)
    await try_to_send()
    async with scheduler(endpoint):
        await record_of(cluster, "node.failed")
        stalled += range(in_turn)
        await eventually(lambda: not stalled)
        await record_of(cluster, "job.submitted" if in_turn else "node.failed")
    await eventually(try_to_send)
    assert await ids_after_a_new_leader(endpoint, cluster, stalled) == ["fault"]


async def test_explains_hold_up_no_listing_and_those_that_nobody_awaits_are_dropped(scheduled, monkeypatch):
    began, go_on = [], threading.Event()

    def explain(state, name, *_):
        began.append(name)
        go_on.wait(60)

    monkeypatch.setattr(answers, "explain", explain)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(queries.ask_explain, scheduled, "first")
        await eventually(lambda: began)
        for _ in range(12):
            body = msgspec.json.encode(queries.ExplainQuery("abandoned"))
            await scheduled.nc.publish(
                scheduled.subject("queries", "explain"), body, scheduled.nc.new_inbox()
            )
        for _ in range(2):  # the second comes after the server's word on those askers
            assert await queries.ask_job(scheduled, "a") is None
        go_on.set()
    await queries.ask_explain(scheduled, "last")
    assert began == ["first", "last"]
