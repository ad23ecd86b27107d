"""Ranks' output on the node's disk. A file's name says which rank and run it belongs to."""

import os
import re
from pathlib import Path
from typing import BinaryIO

from keelrack.workers.hosting.disk import write_atomically
from keelrack.workers.runtime.logs.protocol import PIECE_BYTES, Log, Piece, ReadLog

_NAME = re.compile(r"start(\d+)-rank(\d+)of(\d+)-g(\d+)-(\w*)\.log\Z")


def name_of(epoch: str, start: int, rank: int, ranks: int, since: int) -> str:
    return f"start{start}-rank{rank}of{ranks}-g{since}-{epoch}.log"


def open_for_append(path: Path) -> BinaryIO:
    return open(path, "ab", opener=lambda name, flags: os.open(name, flags, 0o600))


def note_replaced(folder: Path, epoch: str, generation: int, node: str) -> None:
    """Remember whose rank a swap brought here. That node may be unable to speak for its own output."""
    if not (path := _note(folder, epoch, generation, "replaced")).exists():
        write_atomically(path, node.encode())


def note_owner(folder: Path, epoch: str, generation: int, user: str) -> None:
    """Remember whose rank a command started. The folder goes by the job's name, which others may reuse."""
    if not (path := _note(folder, epoch, generation, "owner")).exists():
        write_atomically(path, user.encode())


def may_read(user: str | None, folder: Path, log: Log) -> bool:
    """None is a trusted reader. Output with no noted owner is for them alone."""
    note = _note(folder, log.epoch, log.since, "owner")
    return user is None or (note.exists() and note.read_bytes() == user.encode())


def drop_notes(folder: Path, before: float) -> None:
    """Remove the notes from before that time whose output is gone."""
    for note in (*folder.glob("*.owner"), *folder.glob("*.replaced")):
        if note.stat().st_mtime < before and not any(folder.glob(f"*-{note.stem}.log")):
            note.unlink()


def _note(folder: Path, epoch: str, generation: int, kind: str) -> Path:
    return folder / f"g{generation}-{epoch}.{kind}"


def logs_in(folder: Path, node: str) -> list[Log]:
    logs = []
    for path in folder.glob("*.log"):
        if found := _NAME.match(path.name):
            start, rank, ranks, since = map(int, found.groups()[:4])
            stat, note = path.stat(), _note(folder, found[5], since, "replaced")
            logs.append(
                Log(
                    node=node,
                    epoch=found[5],
                    start=start,
                    rank=rank,
                    ranks=ranks,
                    since=since,
                    size=stat.st_size,
                    written=stat.st_mtime,
                    replaced=note.read_text(errors="replace") if note.exists() else None,
                )
            )
    return logs


def read(folder: Path, request: ReadLog) -> Piece:
    """A position is an offset in the file. No request costs more than one piece, whatever its `tail`."""
    log = request.log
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
