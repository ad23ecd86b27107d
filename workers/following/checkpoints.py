"""Snapshots in the object store, as points from which to follow the journal.

A snapshot is only ever a shortcut. It counts if its checksum holds, this version can load it, and the
journal still has the very entry that it was taken after. Otherwise it is passed over.
"""

import gzip
import zlib
from collections.abc import Iterable
from typing import NamedTuple

import anyio.to_thread
import msgspec
import structlog

from keelrack.core import State, initial_state, snapshot
from keelrack.events.errors import BadInput, KeelrackError
from keelrack.events.jetstream.cluster import Cluster
from keelrack.events.jetstream.journal import Head, head_at
from keelrack.events.jetstream.objects import delete_object, get_object, list_objects, put_object
from keelrack.events.schema import FORMAT_VERSION

_KEPT = 3
_GZIP = 31

log = structlog.get_logger()


class NoSoundSnapshot(KeelrackError):
    """The journal on the server does not start at record 1, and nothing stands for what came before."""


class Checkpoint(NamedTuple):
    """The state after record `seq`, which ends the entry `head` at `position` of the journal's stream."""

    state: State
    seq: int = 0
    position: int = 0
    head: Head | None = None


class SnapshotLabel(msgspec.Struct, frozen=True):
    """A snapshot's description. A `base` stands for archived records, so no scheduler deletes it."""

    format: int
    seq: int
    time_ms: int
    position: int
    write: str
    base: bool

    @property
    def name(self) -> str:
        return f"{'base' if self.base else 'state'}-{self.seq:012d}-{self.write}"


async def newest_checkpoint(
    cluster: Cluster, at_most: int | None = None, before_ms: int | None = None
) -> Checkpoint:
    """The latest sound starting point within the bounds; the oldest if the journal starts after them."""
    labels = [
        label
        for label in reversed(await _labels(cluster))
        if (at_most is None or label.seq <= at_most) and (before_ms is None or label.time_ms < before_ms)
    ]
    return await _first_sound(cluster, labels) or await oldest_checkpoint(cluster)


async def checkpoint_from(cluster: Cluster, at_least: int) -> Checkpoint:
    """The earliest sound snapshot at or after that record, else the newest starting point."""
    labels = [label for label in await _labels(cluster) if label.seq >= at_least]
    return await _first_sound(cluster, labels) or await newest_checkpoint(cluster)


async def oldest_checkpoint(cluster: Cluster) -> Checkpoint:
    """The empty state, or after an archive or a restore the snapshot that the journal goes on from."""
    stream = (await cluster.info("JOURNAL")).state
    head = await head_at(cluster, stream.first_seq)
    if head.first == 1 if head else stream.first_seq <= 1:
        return Checkpoint(initial_state())
    if checkpoint := await _first_sound(cluster, await _labels(cluster)):
        return checkpoint
    raise NoSoundSnapshot(
        f"the start of the journal of {cluster} was archived, and no snapshot after it is sound. Save the "
        "rest with `keelrack export -o ARCHIVE/rest.jsonl`, then `keelrack restore ARCHIVE` "
        "into an empty server."
    )


async def newest_snapshot_seq(cluster: Cluster) -> int:
    return max((label.seq for label in await _labels(cluster)), default=0)


async def save_snapshot(cluster: Cluster, checkpoint: Checkpoint, *, base: bool = False) -> SnapshotLabel:
    state, seq, position, head = checkpoint
    assert head is not None
    label = SnapshotLabel(FORMAT_VERSION, seq, head.time_ms, position, head.write, base)
    content = await anyio.to_thread.run_sync(_pack, state, abandon_on_cancel=True)
    await put_object(cluster, "SNAPSHOTS", label.name, content, msgspec.json.encode(label).decode())
    return label


async def load_snapshot(cluster: Cluster, label: SnapshotLabel) -> Checkpoint | None:
    head = await head_at(cluster, label.position)
    if label.format > FORMAT_VERSION:
        cause = f"it is in format {label.format}"
    elif head is None or head.write != label.write:
        cause = "the journal does not have the entry that it follows"
    elif (content := await get_object(cluster, "SNAPSHOTS", label.name)) is None:
        cause = "it is incomplete or fails its checksum"
    else:
        try:
            state = await anyio.to_thread.run_sync(_unpack, content, abandon_on_cancel=True)
            return Checkpoint(state, label.seq, label.position, head)
        except (BadInput, OSError, EOFError, zlib.error) as error:
            cause = str(error)
    log.warning("snapshot passed over", snapshot=label.name, cause=cause)
    return None


async def prune_snapshots(cluster: Cluster, newest: SnapshotLabel) -> None:
    """Keep bases, and the latest few up to `newest`. Any beyond it are of a journal that lost its tail."""
    ordinary = [label for label in await _labels(cluster) if not label.base]
    kept = [label for label in ordinary if label.position <= newest.position][-_KEPT:]
    await _delete(cluster, (label for label in ordinary if label not in kept))


async def drop_snapshots_before(cluster: Cluster, position: int) -> None:
    await _delete(cluster, (label for label in await _labels(cluster) if label.position < position))


async def _first_sound(cluster: Cluster, labels: list[SnapshotLabel]) -> Checkpoint | None:
    for label in labels:
        if checkpoint := await load_snapshot(cluster, label):
            return checkpoint
    return None


async def _labels(cluster: Cluster) -> list[SnapshotLabel]:
    """Oldest first."""
    labels = []
    for info in await list_objects(cluster, "SNAPSHOTS"):
        try:
            labels.append(msgspec.json.decode(info.description or "", type=SnapshotLabel))
        except msgspec.DecodeError as error:
            log.warning(
                "snapshot passed over", snapshot=info.name, cause=f"its description is damaged: {error}"
            )
    return sorted(labels, key=lambda label: label.position)


async def _delete(cluster: Cluster, labels: Iterable[SnapshotLabel]) -> None:
    for label in labels:
        await delete_object(cluster, "SNAPSHOTS", label.name)


def _pack(state: State) -> bytes:
    packer = zlib.compressobj(1, wbits=_GZIP)
    return b"".join([*map(packer.compress, snapshot.pieces(state)), packer.flush()])


def _unpack(content: bytes) -> State:
    return snapshot.load(gzip.decompress(content))
