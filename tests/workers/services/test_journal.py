"""The journal's fence and its parts, and the traps that JetStream sets for both."""

import uuid
from dataclasses import replace

import anyio
import pytest

from keelrack.events.errors import Fenced, JournalGap, KeelrackError
from keelrack.events.jetstream import journal as journal_module
from keelrack.events.jetstream.cluster import Cluster, connect
from keelrack.events.jetstream.inbox import inbox_end, publish_events, trim_inbox_before
from keelrack.events.jetstream.journal import Head, InboxPosition, append, follow_journal, last_head
from keelrack.events.jetstream.publishing import Ack, store_after
from keelrack.events.jetstream.reader import StreamReader, read_stream
from keelrack.events.jetstream.streams import purge_before
from keelrack.events.schema import NodeFailed


def head(first, count, **fields):
    return Head(
        write=uuid.uuid4().hex, first=first, count=count, time_ms=0, inbox=InboxPosition(), sent=0, **fields
    )


async def lines_after(cluster, seq=0):
    async with follow_journal(cluster, seq) as journal:
        return b"".join([entry.lines async for entry in journal.backlog()]).split()


async def test_of_racing_writers_exactly_one_wins_each_position(cluster, endpoint):
    winners = []

    async def write(connection, position, name):
        try:
            await append(connection, position, head(position + 1, 1), name + b"\n")
        except Fenced:
            return
        winners.append(name)

    async with connect(endpoint) as rival:
        for position in range(20):
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(write, cluster, position, b"a%d" % position)
                tasks.start_soon(write, rival, position, b"b%d" % position)
    assert len(winners) == 20 and await lines_after(cluster) == winners


async def test_a_stale_writer_stores_no_part_of_a_large_entry(cluster):
    await append(cluster, 0, head(1, 1), b"1\n")
    await append(cluster, 1, head(2, 1), b"2\n")
    with pytest.raises(Fenced):
        await append(cluster, 1, head(2, 1), b"x" * 3_000_000 + b"\n")
    assert (await cluster.info("JOURNAL")).state.messages == 2


@pytest.mark.parametrize("arrived", [True, False])
async def test_a_write_without_an_answer_is_stored_once(cluster, monkeypatch, arrived):
    async def unanswered(*args):
        monkeypatch.undo()
        if arrived:
            await store_after(*args)
        return Ack()

    monkeypatch.setattr(journal_module, "store_after", unanswered)
    assert await append(cluster, 0, head(1, 1), b"1\n") == 1
    assert (await cluster.info("JOURNAL")).state.messages == 1


async def test_an_entry_in_parts_exists_only_once_its_last_part_does(cluster, monkeypatch):
    async def dies_before_the_last_part(connection, position, *rest):
        if position == 3:
            raise KeelrackError("killed")
        return await store_after(connection, position, *rest)

    await append(cluster, 0, head(1, 1), b"1\n")
    with monkeypatch.context() as patch, pytest.raises(KeelrackError, match="killed"):
        patch.setattr(journal_module, "store_after", dies_before_the_last_part)
        await append(cluster, 1, head(2, 1), b"x" * 2_500_000 + b"\n")
    assert await lines_after(cluster) == [b"1"] and (await last_head(cluster)).last == 1

    large = b"y" * 2_500_000
    assert await append(cluster, 3, head(2, 1), large + b"\n") == 6
    assert await lines_after(cluster) == [b"1", large]
    assert await lines_after(cluster, 1) == [large]


async def test_reading_starts_after_any_record(cluster):
    position, first = 0, 1
    for count in (3, 0, 1, 5, 0, 0, 2):
        lines = b"".join(b"%d\n" % seq for seq in range(first, first + count))
        position = await append(cluster, position, head(first, count), lines)
        position = (await cluster.js.publish(cluster.subject("journal"), b"not a scheduler's")).seq
        first += count
    for after in range(12):
        assert await lines_after(cluster, after) == [b"%d" % seq for seq in range(after + 1, 12)]


async def test_a_gap_and_a_later_format_are_named(cluster):
    for position in range(3):
        await append(cluster, position, head(position + 1, 1), b"r\n")
    await purge_before(cluster, "JOURNAL", 3)
    with pytest.raises(JournalGap, match="record 3, not 2"):
        await lines_after(cluster, 1)
    await append(cluster, 3, head(4, 1, format=99), b"r\n")
    with pytest.raises(KeelrackError, match="upgrade"):
        await lines_after(cluster, 2)


@pytest.mark.parametrize("lost", [{5, 700, 2000}, {2500}])
async def test_a_reader_misses_nothing_when_deliveries_are_lost(cluster, monkeypatch, lost):
    receive, deliveries = StreamReader._receive, iter(range(1, 10**6))

    async def lossy(reader, message):
        if not message.reply or next(deliveries) not in lost:
            await receive(reader, message)

    monkeypatch.setattr(StreamReader, "_receive", lossy)
    await publish_events(cluster, [NodeFailed(node="n")] * 2500)
    seen = []
    async with read_stream(cluster, "EVENTS", 0) as reader:
        while len(seen) < 2500:
            seen += [message.seq for message in await reader.read()]
    assert seen == list(range(1, 2501))


@pytest.mark.parametrize("shift", [-2, 0, 2, 50])
async def test_a_reader_finds_its_place_on_a_replica_that_numbers_messages_differently(cluster, shift):
    await publish_events(cluster, [NodeFailed(node="n")] * 10)
    async with read_stream(cluster, "EVENTS", 4) as reader:
        fifth, *_ = await reader.read()
    seen = []
    async with read_stream(cluster, "EVENTS", fifth.seq + shift, fifth.time_ns) as reader:
        while len(seen) < 5:
            seen += [message.seq for message in await reader.read()]
    assert seen == [6, 7, 8, 9, 10]


async def test_the_inbox_is_not_trimmed_by_a_number_that_stands_for_another_message(cluster):
    await publish_events(cluster, [NodeFailed(node="n")] * 10)
    end = await inbox_end(cluster)
    await trim_inbox_before(cluster, InboxPosition(end.seq, end.time_ns - 10**9))
    assert (await cluster.info("EVENTS")).state.messages == 10
    await trim_inbox_before(cluster, end)
    assert (await cluster.info("EVENTS")).state.messages == 1


async def test_a_reader_leaves_a_consumer_that_has_fallen_behind_its_stream(cluster, monkeypatch):
    add_consumer = cluster.js.add_consumer

    async def on_a_stale_replica(stream, config):
        cluster.js.add_consumer = add_consumer
        return await add_consumer(stream, replace(config, filter_subject=cluster.subject("events", "none")))

    cluster.js.add_consumer = on_a_stale_replica
    monkeypatch.setattr(Cluster, "clustered", True)
    monkeypatch.setattr("keelrack.events.jetstream.reader._STALL_S", 0.1)
    await publish_events(cluster, [NodeFailed(node="n")])
    async with read_stream(cluster, "EVENTS", 0) as reader:
        assert [message.seq for message in await reader.read(30)] == [1]
