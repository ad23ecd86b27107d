"""Finds where the projector goes on: from its own file if the journal bears it out, else from the start."""

from pathlib import Path

import anyio
import structlog
from anyio.to_thread import run_sync

from keelrack.core import State, apply
from keelrack.events.errors import BadInput
from keelrack.events.jetstream.cluster import Cluster
from keelrack.events.jetstream.journal import follow_journal, last_head
from keelrack.events.jetstream.streams import describe
from keelrack.events.schema import Record, type_of
from keelrack.workers.following.checkpoints import newest_checkpoint, oldest_checkpoint
from keelrack.workers.history.build import build_database
from keelrack.workers.history.copies import HistoryFiles
from keelrack.workers.history.projection import Projection
from keelrack.workers.history.store import Unusable

log = structlog.get_logger()


class _Parted(Unusable):
    """The file is sound, but the journal does not go on from it."""


async def take_up(cluster: Cluster, copies: HistoryFiles, archive: Path | None) -> Projection:
    """A projection whose next batch can be written to `copies`."""
    try:
        return await _resume(cluster, copies)
    except Unusable as error:
        cause = error
    oldest = await oldest_checkpoint(cluster)
    if copies.public.exists() or copies.private.exists():
        kept = await run_sync(copies.set_aside) if oldest.seq or isinstance(cause, _Parted) else None
        log.warning("building the history again", cause=str(cause), old_copy=kept and str(kept))
    if oldest.seq and archive is not None:
        copies.discard()
        try:
            await run_sync(
                build_database, archive, copies.private, lambda _: anyio.from_thread.check_cancelled()
            )
            return await _resume(cluster, copies)
        except (BadInput, Unusable) as error:
            log.warning("archive passed over", archive=str(archive), cause=str(error))
    if oldest.seq:
        log.warning("earlier records are not on the server; --archive adds them", first_seq=oldest.seq + 1)
    await run_sync(copies.create)
    return Projection(oldest.state, oldest.seq, journal=(await describe(cluster)).id)


async def _resume(cluster: Cluster, copies: HistoryFiles) -> Projection:
    """The core's state holds jobs' environments, so it is never stored here, and is rebuilt instead."""
    stored = await run_sync(copies.load)
    seq, made_from = stored["coverage"][0]["last_seq"], stored["coverage"][0]["journal"]
    # A server that is empty, or being restored, may yet get the journal that the file is of.
    while seq and ((head := await last_head(cluster)) is None or head.restoring):  # noqa: ASYNC110
        await anyio.sleep(0.25)
    journal = (await describe(cluster)).id
    if seq and made_from not in (None, journal):
        raise _Parted(f"the history is of the journal {made_from}, and this is {journal}")
    state, last = await _state_after(cluster, seq)
    projection = Projection(state, seq, stored, journal=journal)
    # The file has a row for record `seq`, unless it starts from a snapshot of that record.
    differs = last is not None and any(
        (row["time"], row["type"]) != (last.time_ms, last.event and type_of(last.event))
        for row in stored["events"]
    )
    if differs or not projection.in_step:
        raise _Parted(f"the journal up to record {seq} is not the one that the history was made from")
    return projection


async def _state_after(cluster: Cluster, seq: int) -> tuple[State, Record | None]:
    """Also record `seq` itself, unless the server's journal starts just after it."""
    start = await newest_checkpoint(cluster, at_most=seq - 1)
    if start.seq > seq:
        raise _Parted(f"records {seq + 1} to {start.seq} left the server before they were read")
    state = start.state
    if start.seq == seq:
        return state, None
    async with follow_journal(cluster, start.seq, position=start.position) as journal:
        async for entry in journal.backlog():
            for record in entry.records():
                state = apply(state, record)
                if record.seq == seq:
                    return state, record
            await anyio.lowlevel.checkpoint()
    raise _Parted(f"the history goes up to record {seq}, and the journal only to {journal.seq}")
