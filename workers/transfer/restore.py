"""Bringing a journal file into an empty server, so that the cluster carries on from it."""

import tempfile
import uuid
from functools import partial
from typing import IO, NamedTuple

import anyio.to_thread
import msgspec

from keelrack.core import POLICY_VERSION, State, step
from keelrack.events import clock
from keelrack.events.codec import encode
from keelrack.events.errors import KeelrackError, NoCluster
from keelrack.events.jetstream.cluster import Cluster
from keelrack.events.jetstream.journal import ENTRY_BYTES, Head, InboxPosition, append, last_head
from keelrack.events.jetstream.lease import SCHEDULER_LEASE, Lease
from keelrack.events.jetstream.streams import (
    StreamOptions,
    create_streams,
    describe,
    describe_as_restored,
    purge_before,
)
from keelrack.events.schema import Record, SchedulerResumed, format_time
from keelrack.events.textfile import FilePath
from keelrack.replay.journal.files import read_journal
from keelrack.replay.journal.rebuild import applied
from keelrack.workers.following.checkpoints import Checkpoint, drop_snapshots_before, save_snapshot

_GENERATION_GAP = 1_000_000_000


class Restored(msgspec.Struct, frozen=True):
    """`records` came from the file, the last at `time`. New commands count on from `generation`."""

    records: int
    last_seq: int
    time: str
    generation: int


class _Checked(NamedTuple):
    """The states before and after a file's records, and the record that will follow them."""

    journal_id: str
    start: State
    after_seq: int
    end: State
    resumed: Record
    restored: Restored


async def restore_journal(
    cluster: Cluster, path: FilePath, options: StreamOptions, *, replacing: str | None = None
) -> Restored:
    """The whole file is checked before anything is written. Schedulers may be running, and wait.

    The cluster must have no records, unless `replacing` is the identity of its journal, which is then lost.
    """
    await _require_room(cluster, replacing)
    with tempfile.TemporaryFile() as spool:
        checked = await anyio.to_thread.run_sync(_check, path, spool)
        await create_streams(cluster, options)
        async with Lease(cluster, SCHEDULER_LEASE).hold(seize=True):
            position = (await cluster.info("JOURNAL")).state.last_seq
            head = await _require_room(cluster, replacing)
            await _write(cluster, position, head.inbox if head else InboxPosition(), checked, spool)
    return checked.restored


async def _require_room(cluster: Cluster, replacing: str | None) -> Head | None:
    """Return the last head of the journal that gives way."""
    try:
        head = await last_head(cluster)
    except NoCluster:
        return None
    if head and head.last and not head.restoring and (found := (await describe(cluster)).id) != replacing:
        raise KeelrackError(
            f"{cluster} already has a journal, up to record {head.last:,}; restore into an empty server, or "
            f"under another --cluster. If a scheduler began it after the store was lost, "
            f"`--replace {found}` throws its records away."
        )
    return head


def _check(path: FilePath, spool: IO[bytes]) -> _Checked:
    journal = read_journal(path)
    start = state = journal.start_state()
    last = None
    for last in journal.records:
        state = applied(journal, state, last)
        spool.write(encode(last) + b"\n")
    seq, then_ms = (last.seq, last.time_ms) if last else (journal.after_seq, state.now_ms)
    now_ms = max(clock.now_ms(), then_ms)
    # Workers remember generations that the lost cluster issued after this file was made. The clock
    # is in it for the same file restored twice, where a fixed gap would give the same numbers again.
    floor = max(state.generation + _GENERATION_GAP, now_ms)
    event = SchedulerResumed(generation_floor=floor)
    resumed = Record(seq + 1, format_time(now_ms), event, step(state, event, now_ms)[1], POLICY_VERSION)
    restored = Restored(seq - journal.after_seq, seq, format_time(then_ms), floor)
    return _Checked(journal.id, start, journal.after_seq, state, resumed, restored)


async def _write(
    cluster: Cluster, position: int, inbox: InboxPosition, checked: _Checked, spool: IO[bytes]
) -> None:
    """`inbox` is how far this server's inbox has been read. What follows goes to the restored journal."""

    def head_of(first: int, count: int, time_ms: int) -> Head:
        last = first + count - 1
        return Head(
            write=uuid.uuid4().hex,
            first=first,
            count=count,
            time_ms=time_ms,
            inbox=inbox,
            sent=min(last, checked.restored.last_seq),
            restoring=last <= checked.restored.last_seq,
        )

    async def begin_with(head: Head, position: int) -> int:
        position = await append(cluster, position, head, b"")
        await cluster.retry("trim the journal", partial(purge_before, cluster, "JOURNAL", position))
        await drop_snapshots_before(cluster, position)
        return position

    # The old journal goes first, or after an interruption it would carry on under the file's identity.
    position = await begin_with(head_of(1, 0, 0), position)
    head = head_of(checked.after_seq + 1, 0, checked.start.now_ms)
    # A follower that meets this entry reads the description again, so that comes before it.
    await describe_as_restored(cluster, checked.journal_id, checked.resumed.time_ms, checked.end.generation)
    if checked.after_seq:  # first, so that no reader ever finds the entry without its snapshot
        await save_snapshot(cluster, Checkpoint(checked.start, head.last, position + 1, head), base=True)
    position = await begin_with(head, position)
    for stream in ("COMMANDS", "NOTICES"):  # whatever is there came from the journal that gave way
        await cluster.retry("empty a stream", partial(cluster.js.purge_stream, cluster.stream(stream)))

    spool.seek(0)
    while lines := spool.readlines(ENTRY_BYTES):
        head = head_of(head.last + 1, len(lines), msgspec.json.decode(lines[-1], type=Record).time_ms)
        position = await append(cluster, position, head, b"".join(lines))
    if checked.restored.records:
        await save_snapshot(cluster, Checkpoint(checked.end, head.last, position, head))
    resumed = checked.resumed
    await append(cluster, position, head_of(resumed.seq, 1, resumed.time_ms), encode(resumed) + b"\n")
