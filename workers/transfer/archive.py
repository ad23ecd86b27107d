"""Moving the old end of the journal from the server to compressed files.

The server gives up nothing until the files are on disk and read back, and a snapshot at the cut has
been stored and loaded again. An archive that is interrupted can simply be run again.

Schedulers keep room in the store for that snapshot. If something else has taken it, the records go first.
An interruption just then loses nothing either, but the way on is a restore from the files.
"""

from contextlib import ExitStack
from pathlib import Path

import anyio.to_thread
import msgspec
import structlog

from keelrack.core.rebuilding import apply_all
from keelrack.events.errors import KeelrackError, Refused
from keelrack.events.jetstream.cluster import Cluster
from keelrack.events.jetstream.journal import follow_journal, last_head
from keelrack.events.jetstream.streams import describe, purge_before
from keelrack.replay.journal.excerpt import open_excerpt
from keelrack.replay.journal.files import JournalWriter, read_journal
from keelrack.replay.journal.rebuild import Until
from keelrack.workers.following.checkpoints import (
    Checkpoint,
    drop_snapshots_before,
    load_snapshot,
    oldest_checkpoint,
    save_snapshot,
)
from keelrack.workers.hosting.disk import sync_folder
from keelrack.workers.transfer.backups import protect

SEGMENT_RECORDS = 1_000_000

log = structlog.get_logger()


class Archived(msgspec.Struct, frozen=True):
    """`records` went to `files`. The server goes on from `first_on_server`, and has `left` records."""

    files: list[str]
    records: int
    first_on_server: int
    left: int


async def archive_journal(
    cluster: Cluster,
    directory: Path,
    *,
    keep: int,
    before: Until | None = None,
    segment_records: int = SEGMENT_RECORDS,
) -> Archived:
    """Archive whole entries, leaving at least the last `keep` records and any from `before` on."""
    identity = (await describe(cluster)).id
    end = await last_head(cluster)
    if end and end.restoring:
        raise KeelrackError(f"a restore of {cluster} is unfinished, so there is nothing to archive yet")
    await protect(cluster, directory)
    start = cut = await oldest_checkpoint(cluster)
    # A new leader reads the records after `sent` to send their notices, so those stay too.
    last = min(end.last - keep, end.sent) if end else 0
    before_seq, before_ms = before or Until()
    if before_seq is not None:
        last = min(last, before_seq - 1)
    await anyio.Path(directory).mkdir(0o700, parents=True, exist_ok=True)  # even with nothing to put there
    segments: dict[Path, int] = {}
    with ExitStack() as stack:
        writer: JournalWriter | None = None
        async with follow_journal(cluster, start.seq, position=start.position) as journal:
            async for entry in journal.backlog():
                if entry.head.last > last or (before_ms is not None and entry.head.time_ms >= before_ms):
                    break
                if end and 0 < end.passed_since < entry.position:  # a new leader reads these too
                    break
                if not entry.lines:
                    continue
                if writer is None:
                    # A restored journal has new entries, so its segments replace none of the old ones.
                    path = directory / f"{cut.seq + 1:012d}-{entry.head.write[:8]}.jsonl.gz"
                    # Each has its own snapshot, so it replays alone and older ones may be thrown away.
                    segment = open_excerpt(path, cut.state, cut.seq, journal_id=identity)
                    writer, segments[path] = stack.enter_context(segment), 0
                writer.write(entry.lines[:-1])
                state = apply_all(cut.state, entry.records())
                cut = Checkpoint(state, entry.head.last, entry.position, entry.head)
                segments[path] += entry.head.count
                if segments[path] >= segment_records:
                    stack.close()
                    writer = None
    if segments:
        await anyio.to_thread.run_sync(_check_files, directory, segments)
        await _cut(cluster, cut)
    left = end.last - cut.seq if end else 0
    return Archived([str(path) for path in segments], cut.seq - start.seq, cut.seq + 1, left)


def _check_files(directory: Path, segments: dict[Path, int]) -> None:
    sync_folder(directory)
    for path, expected in segments.items():
        if (found := sum(1 for _ in read_journal(path).records)) != expected:
            raise KeelrackError(
                f"{path} reads back with {found} of {expected} records; the server keeps them"
            )


async def _cut(cluster: Cluster, cut: Checkpoint) -> None:
    try:
        base = await save_snapshot(cluster, cut, base=True)
    except Refused:
        log.warning("the store is full, so the records go before their snapshot is stored")
        await _drop_before(cluster, cut)
        base = await save_snapshot(cluster, cut, base=True)
    if await load_snapshot(cluster, base) is None:
        raise KeelrackError(f"the snapshot after record {cut.seq} does not load; run the archive again")
    await _drop_before(cluster, cut)


async def _drop_before(cluster: Cluster, cut: Checkpoint) -> None:
    assert cut.head is not None
    # The entry that ends at the cut stays, since it is what proves that the snapshot belongs here.
    first_part = cut.position - cut.head.parts + 1
    await cluster.retry("trim the journal", lambda: purge_before(cluster, "JOURNAL", first_part))
    await drop_snapshots_before(cluster, cut.position)
