"""Writing the server's journal, or a stretch of it, as a journal file."""

from contextlib import ExitStack
from pathlib import Path

import structlog

from keelrack.core import State, apply
from keelrack.events.errors import BadInput
from keelrack.events.jetstream.cluster import Cluster
from keelrack.events.jetstream.journal import follow_journal, head_at
from keelrack.events.jetstream.streams import describe
from keelrack.events.textfile import FilePath
from keelrack.replay.journal.excerpt import open_excerpt
from keelrack.replay.journal.files import JournalWriter
from keelrack.replay.journal.rebuild import Until, check_stretch, is_since
from keelrack.replay.journal.redact import redact_record
from keelrack.workers.following.checkpoints import NoSoundSnapshot, newest_checkpoint, oldest_checkpoint
from keelrack.workers.transfer.backups import protect

log = structlog.get_logger()


async def export_journal(
    cluster: Cluster,
    path: FilePath,
    *,
    since: Until | None = None,
    until: Until | None = None,
    redact: bool = False,
) -> int:
    """Write the records from `since` to `until`, both included, and return how many they were.

    A file that does not start at record 1 starts with a snapshot, so that it replays by itself.
    """
    check_stretch(since, until)
    identity = (await describe(cluster)).id
    if path != "-":
        await protect(cluster, Path(path))
    state, seq, position = await _starting_point(cluster, since)
    if until and state and seq and until.compare(seq, state.now_ms) > 0:
        raise BadInput(
            f"--until lies before record {seq + 1:,}, where this export would start; "
            "for archived records, use `keelrack replay` on the archive's directory"
        )
    written = 0
    with ExitStack() as stack:

        def begin() -> JournalWriter:
            return stack.enter_context(open_excerpt(path, state, seq, redact=redact, journal_id=identity))

        writer = None if since else begin()
        async with follow_journal(cluster, seq, position=position) as journal:
            async for entry in journal.backlog():
                if writer and entry.lines and not (redact or until):
                    writer.write(entry.lines[:-1])  # the lines are in the file's form already
                    written += entry.head.count
                    continue
                for record in entry.records():
                    if until and until.compare(record.seq, record.time_ms) > 0:
                        writer = writer or begin()
                        return written
                    if writer is None and state and not is_since(record, since):
                        state, seq = apply(state, record), record.seq
                        continue
                    writer = writer or begin()
                    writer.write(redact_record(record) if redact else record)
                    written += 1
        writer = writer or begin()
    return written


async def _starting_point(cluster: Cluster, since: Until | None) -> tuple[State | None, int, int]:
    if since is None:
        try:
            return (await oldest_checkpoint(cluster))[:3]
        except NoSoundSnapshot:
            first = (await cluster.info("JOURNAL")).state.first_seq
            if (head := await head_at(cluster, first)) is None:
                raise
            log.warning("no snapshot is sound, so this file can only be read together with the archive")
            return None, head.first - 1, first - 1
    at_most = None if since.seq is None else since.seq - 1
    start = await newest_checkpoint(cluster, at_most, since.time_ms)
    if start.head and since.compare(start.seq, start.head.time_ms) >= 0:
        log.warning("earlier records were archived", first_on_server=start.seq + 1)
    return start[:3]
