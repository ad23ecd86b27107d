"""Ranks' output on the node's disk. A file's name says which rank and run it belongs to."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, Literal

from keelrack.workers.hosting.disk import write_atomically
from keelrack.workers.runtime.logs.protocol import PIECE_BYTES, Piece, RankLog, ReadLog

_NAME = re.compile(r"start(\d+)-rank(\d+)of(\d+)-g(\d+)-(\w*)\.log\Z")


def name_of(epoch: str, start: int, rank: int, ranks: int, since: int) -> str:
    return f"start{start}-rank{rank}of{ranks}-g{since}-{epoch}.log"


def open_for_append(path: Path) -> BinaryIO:
    return open(path, "ab", opener=lambda name, flags: os.open(name, flags, 0o600))


def write_once(path: Path, content: bytes) -> None:
    if not path.exists():
        write_atomically(path, content)


def note(folder: Path, epoch: str, generation: int, kind: Literal["owner", "replaced"], name: str) -> None:
    """Remember whose rank a command started, or from which node a swap brought it here.

    The folder goes by the job's name, which others may reuse. And that node may never speak again.
    """
    write_once(_note(folder, epoch, generation, kind), name.encode())


def _may_read(user: str | None, folder: Path, log: RankLog) -> bool:
    """None is a trusted reader. Output with no noted owner is for them alone."""
    owner = _note(folder, log.epoch, log.since, "owner")
    return user is None or (owner.exists() and owner.read_bytes() == user.encode())


def drop_notes(folder: Path, before: float) -> None:
    """Remove the notes from before that time whose output is gone."""
    for path in (*folder.glob("*.owner"), *folder.glob("*.replaced")):
        if path.stat().st_mtime < before and not any(folder.glob(f"*-{path.stem}.log")):
            path.unlink()


def _note(folder: Path, epoch: str, generation: int, kind: str) -> Path:
    return folder / f"g{generation}-{epoch}.{kind}"


def logs_in(folder: Path, node: str, user: str | None) -> Iterator[RankLog]:
    """Those that the user may read."""
    for path in folder.glob("*.log"):
        if found := _NAME.match(path.name):
            start, rank, ranks, since = map(int, found.groups()[:4])
            stat, came_from = path.stat(), _note(folder, found[5], since, "replaced")
            log = RankLog(
                node=node,
                epoch=found[5],
                start=start,
                rank=rank,
                ranks=ranks,
                since=since,
                size=stat.st_size,
                written=stat.st_mtime,
                replaced=came_from.read_text(errors="replace") if came_from.exists() else None,
            )
            if _may_read(user, folder, log):
                yield log


def read(folder: Path, request: ReadLog, user: str | None) -> Piece:
    """A position is an offset in the file. No request costs more than one piece, whatever its `tail`."""
    if not _may_read(user, folder, log := request.log):
        return Piece(position=request.position)
    try:
        with open(folder / name_of(log.epoch, log.start, log.rank, log.ranks, log.since), "rb") as file:
            if request.tail is not None:
                return _seek_back(file.fileno(), request.position, request.tail, log.size or 0)
            offset, data = _read_kept(file.fileno(), request.position)
    except FileNotFoundError:
        return Piece(position=request.position)
    end = offset + len(data)
    more = bool(data) and end < (log.size or 0)
    return Piece(data=data, position=end, more=more, dropped=offset - request.position)


def _seek_back(file: int, end: int, lines: int, size: int) -> Piece:
    """One step of the search for the start of the last lines, which has come back as far as `end`."""
    if not lines:
        return Piece(position=size)
    end = end or size - 1  # the last line's own ending starts no line
    start = max(0, end - PIECE_BYTES)
    offset, data = _read_kept(file, start)
    chunk = data[: max(0, end - offset)]
    if (found := chunk.count(b"\n")) >= lines:
        return Piece(position=offset + len(chunk.rsplit(b"\n", lines)[0]) + 1, more=True)
    if offset > start or not start:  # there are no more lines, so all that is kept is wanted
        return Piece(more=True)
    return Piece(position=start, tail=lines - found, more=True)


def _read_kept(file: int, offset: int) -> tuple[int, bytes]:
    """A piece and its offset, which is later than was asked if older output has been dropped."""
    # The look for a hole comes second, since one that is made meanwhile reads as zeros.
    while data := os.pread(file, PIECE_BYTES, offset):
        if (kept := os.lseek(file, offset, os.SEEK_DATA)) == offset:
            break
        offset = kept
    return offset, data
