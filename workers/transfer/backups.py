"""Keeping a backup from being overwritten by a cluster that lacks what it holds.

A server that has lost its disks starts afresh, and the next daily backup would then replace the only copy.
So a file is replaced, or a directory added to, only if it is of this journal and the server has its last
record. The second test is for a cluster that was restored from an older file, and for files with no identity.
"""

import zlib
from collections import deque
from contextlib import suppress
from pathlib import Path

import anyio.to_thread

from keelrack.events.errors import BadInput, JournalGap, KeelrackError
from keelrack.events.jetstream.cluster import Cluster
from keelrack.events.jetstream.journal import follow_journal, last_head
from keelrack.events.jetstream.streams import describe
from keelrack.events.schema import Record
from keelrack.replay.journal.files import last_record_in, read_journal

_HEADER = b'{"keelrack_'
_GZIP = 31


async def protect(cluster: Cluster, path: Path) -> None:
    """Raise unless the cluster may write to this file or directory."""
    identities, last = await anyio.to_thread.run_sync(_look_into, path)
    if others := identities - {"", (await describe(cluster)).id}:
        held = f"the journal {min(others)[:64]}, which is not that of {cluster}"
    elif last and not await _has_had(cluster, last):
        held = f"records up to {last.seq:,}, which {cluster} does not have"
    else:
        return
    raise KeelrackError(
        f"{path} holds {held}. If the server has lost its data, restore from there; "
        "otherwise move it aside, or choose another name."
    )


def _look_into(path: Path) -> tuple[set[str], Record | None]:
    """The identities that the files tell, and their last record. What is no journal tells neither."""
    identities, last = set(), deque[Record](maxlen=1)
    for file in filter(Path.is_file, path.glob("[!.]*.jsonl*") if path.is_dir() else [path]):
        with suppress(BadInput):
            journal = read_journal(file, lambda _: None)
            identities.add(journal.id)
            if file == path and not journal.decided:
                last.extend(journal.records)
    if not identities and path.is_file() and _begins_as_a_journal(path):
        raise KeelrackError(
            f"{path} holds a journal that cannot be read; move it aside, or choose another name"
        )
    return identities, last[0] if last else last_record_in(path)


def _begins_as_a_journal(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(4096)
    with suppress(zlib.error):
        start = zlib.decompressobj(_GZIP).decompress(start, len(_HEADER))
    return start.startswith(_HEADER)


async def _has_had(cluster: Cluster, saved: Record) -> bool:
    """Told by its time, since the file may be redacted."""
    if (end := await last_head(cluster)) is None or end.last < saved.seq:
        return False
    try:
        async with follow_journal(cluster, saved.seq - 1) as journal:
            async for entry in journal.backlog():
                for record in entry.records():
                    if record.seq == saved.seq:
                        return record.time == saved.time
    except JournalGap:
        pass
    return True  # it has been archived
