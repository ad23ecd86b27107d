"""The lines of a journal file, each of which is one JSON document: the header or a record.

Decoding takes some 30 bytes of memory for each byte of `[],[],[],`, and gzip packs gigabytes of that into
one megabyte. So a line that is too long, or has too many values, is refused before it is decoded. A lawful
state or record can be larger still. The writer cuts such a line into parts, which the reader joins again.
"""

from collections.abc import Iterator

import msgspec

from keelrack.events.errors import BadInput
from keelrack.events.eventfile import json_lines
from keelrack.events.textfile import FilePath, file_name

HEADER = '{"keelrack_journal"'

_LINE_BYTES = 512 << 20
_MESSAGE_BYTES = 32 << 20  # far above any event, and any command for the largest job
_RECORD_VALUES = 4_000_000
_HEADER_VALUES = 40_000_000  # it holds a snapshot, and stored ones have up to 250,000 jobs
_PART_CHARS = 1 << 20
_PART = '{"keelrack_part"'


class _Part(msgspec.Struct):
    keelrack_part: str
    more: bool


class _Record(msgspec.Struct):
    event: msgspec.Raw = msgspec.Raw()
    decisions: list[msgspec.Raw] = []


def documents(path: FilePath) -> Iterator[tuple[int, str]]:
    """Each line with its number. One that was written in parts has the number of the last."""
    number = 0
    try:
        for number, line in _joined(path):
            if len(line) > _MESSAGE_BYTES and not line.startswith(HEADER) and _has_huge_message(line):
                raise BadInput(
                    f"{file_name(path)}, line {number}: its event or a decision is over the limit of "
                    f"{_MESSAGE_BYTES >> 20} MiB"
                )
            yield number, line
    except MemoryError:
        raise BadInput(f"{file_name(path)}: what follows line {number} does not fit in memory") from None


def _has_huge_message(line: str) -> bool:
    try:
        record = msgspec.json.decode(line, type=_Record)
    except (msgspec.DecodeError, RecursionError):
        return False  # its reader says what is wrong with it
    return max(map(len, (record.event, *record.decisions))) > _MESSAGE_BYTES


def _joined(path: FilePath) -> Iterator[tuple[int, str]]:
    parts: list[str] = []
    for number, line in json_lines(path, line_bytes=_LINE_BYTES):
        if line.startswith(_PART) or parts:
            try:
                part = msgspec.json.decode(line, type=_Part)
            except (msgspec.DecodeError, RecursionError):
                if line.endswith("\n"):
                    raise BadInput(f"{file_name(path)}, line {number}: a line's part is damaged") from None
                break
            parts.append(part.keelrack_part)
            if not part.more:
                line, parts = "".join([*parts, "\n"]), []
                yield number, line
        elif limit := _limit_passed(line):
            raise BadInput(f"{file_name(path)}, line {number}: it is over the limit of {limit}")
        else:
            yield number, line
    if parts:  # the reader of JSON tells that it is cut off
        yield number, "".join(parts)


def readable(document: bytes) -> Iterator[bytes]:
    """The line or lines, with their ends, from which `documents` gets this one back."""
    if len(document) < _LINE_BYTES and not _limit_passed(document.decode()):
        yield document + b"\n"
        return
    text = document.decode()
    for at in range(0, len(text), _PART_CHARS):
        yield msgspec.json.encode(_Part(text[at : at + _PART_CHARS], at + _PART_CHARS < len(text))) + b"\n"


def _limit_passed(line: str) -> str | None:
    most = _HEADER_VALUES if line.startswith(HEADER) else _RECORD_VALUES
    return f"{most:,} values" if len(line) > most and sum(map(line.count, ",[{")) > most else None
