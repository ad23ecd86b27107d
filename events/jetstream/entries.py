"""The journal's stored form: entries of many records, each one message or a run of parts."""

from typing import NamedTuple

import msgspec

from keelrack.events.errors import KeelrackError
from keelrack.events.schema import FORMAT_VERSION, Record

HEAD_HEADER = "Keelrack-Entry"


class InboxPosition(msgspec.Struct, frozen=True, array_like=True):
    """The last message read. Its time tells it from one that got the same number in a later inbox."""

    seq: int = 0
    time_ns: int = 0

    def has_reached(self, end: "InboxPosition | None") -> bool:
        """Neither is enough alone: servers' clocks differ, and so may their numbering."""
        return (
            end is None or self.time_ns == end.time_ns or (self.seq >= end.seq and self.time_ns > end.time_ns)
        )


class Head(msgspec.Struct, frozen=True, kw_only=True):
    """What an entry says about itself, in a header of each of its parts.

    `write` is unique to the entry. It holds `count` records from `first` on; one with none marks a
    change of leader. The commands and notices of records up to `sent` are known to have gone out.

    The inbox is decided up to `inbox`. The entry also decided the messages `passed`, ahead of their turn.
    The earlier entries that did so for a message beyond `inbox` all come after the position `passed_since`,
    which is 0 if there is none.
    """

    format: int = FORMAT_VERSION
    write: str
    first: int
    count: int
    time_ms: int
    inbox: InboxPosition
    sent: int
    passed: tuple[InboxPosition, ...] = ()
    passed_since: int = 0
    restoring: bool = False
    part: int = 1
    parts: int = 1

    @property
    def last(self) -> int:
        return self.first + self.count - 1


class Entry(NamedTuple):
    """`lines` are records as JSON Lines. `position` is the stream's number for the last part."""

    head: Head
    position: int
    lines: bytes

    def records(self) -> list[Record]:
        try:
            return _records.decode_lines(self.lines)
        except msgspec.DecodeError as error:
            raise KeelrackError(
                f"journal records {self.head.first} to {self.head.last} cannot be read: {error}. "
                "If a newer Keelrack wrote them, upgrade this one."
            ) from None


_heads = msgspec.json.Decoder(Head)
_records = msgspec.json.Decoder(Record)


def head_of(headers: dict[str, str] | None) -> Head | None:
    """None for a message that someone other than a scheduler put on the journal's subject."""
    if not headers or HEAD_HEADER not in headers:
        return None
    try:
        head = _heads.decode(headers[HEAD_HEADER])
    except msgspec.DecodeError as error:
        raise KeelrackError(
            f"a journal entry cannot be read ({error}); it may need a newer Keelrack"
        ) from None
    if head.format > FORMAT_VERSION:
        raise KeelrackError(f"the journal holds an entry of format {head.format}; upgrade Keelrack")
    return head
