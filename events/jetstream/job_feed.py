"""The feed: the notices of jobs' stories, each with a position from which a reader can go on.

A position is one integer with two parts. Its last eleven digits are the notice's place in the stream of
notices. The digits before them are a number that the stream drew when it was made, as it is for a new
journal and at each restore. So a position from any other history is refused, and never taken for one of ours.
"""

import math
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Annotated, Literal, cast, get_args

from msgspec import Meta, Struct

from keelrack.events.errors import BadInput, FeedGap
from keelrack.events.jetstream.cluster import Cluster
from keelrack.events.jetstream.notices import decode_notice
from keelrack.events.jetstream.reader import StreamMessage, StreamReader, read_stream
from keelrack.events.jetstream.streams import describe
from keelrack.events.schema import limits, type_of
from keelrack.events.schema.listing import MOST_CHOICES, FeedItem, StoryNotice

_STORY = tuple(type_of(kind) for kind in get_args(StoryNotice))
_PLACES = 10**11
_LOOK_EVERY_S = 1.0
_REMEDY = "Take the feed's present position, list the jobs, and go on from that position"

if TYPE_CHECKING:
    _Type = str
else:
    _Type = Literal[_STORY]
_Texts = Annotated[
    tuple[Annotated[str, Meta(max_length=2 * limits.NAME_BYTES)], ...], Meta(max_length=MOST_CHOICES)
]


class FeedFilter(Struct, frozen=True, forbid_unknown_fields=True):
    """A notice passes if it matches one value of each field that has any. `name` is as in `JobFilter`."""

    user: _Texts = ()
    name: _Texts = ()
    type: tuple[_Type, ...] = ()

    def passes(self, notice: StoryNotice) -> bool:
        names = filter(None, (notice.job, notice.group))
        named = any(name == each or fnmatchcase(name, each) for name in names for each in self.name)
        return (
            (named or not self.name)
            and (notice.user in self.user or not self.user)
            and (type_of(notice) in self.type or not self.type)
        )


class FeedReader:
    """`position` is that of the last notice read, whether or not it was wanted."""

    def __init__(self, cluster: Cluster, reader: StreamReader, position: int, wanted: FeedFilter) -> None:
        self.position = position
        self._cluster = cluster
        self._reader = reader
        self._wanted = wanted
        self._unread: list[StreamMessage] = []
        self._looked_at = time.monotonic()

    async def read(self, timeout_s: float = math.inf) -> list[FeedItem]:
        """The items that have arrived, which may be none. After Unavailable, it can be called again."""
        self._unread = self._unread or await self._reader.read(timeout_s)
        items, (drawn, place) = [], divmod(self.position, _PLACES)
        # A restore breaks no connection, so only a look can tell of one.
        if self._unread and time.monotonic() - self._looked_at > _LOOK_EVERY_S:
            if await first_position(self._cluster) != drawn * _PLACES:
                raise _foreign(self._cluster, self.position)
            self._looked_at = time.monotonic()
        for message in self._unread:
            if message.seq != (place := place + 1):
                raise _gap(self._cluster, self.position)
            item = await feed_item(self._cluster, message, drawn * _PLACES)
            if item and self._wanted.passes(item.notice):
                items.append(item)
        self.position, self._unread = drawn * _PLACES + place, []
        return items


async def feed_item(cluster: Cluster, message: StreamMessage, first: int) -> FeedItem | None:
    """None for a notice that is no part of a job's story. `first` is the feed's `first_position`."""
    if message.subject.rpartition(".")[2] in _STORY and (heard := await decode_notice(cluster, message)):
        notice = cast(StoryNotice, heard.notice)
        return FeedItem(position=first + message.seq, time_ms=message.time_ns // 10**6, notice=notice)
    return None


async def first_position(cluster: Cluster) -> int:
    """Where the feed stood before its first notice."""
    return (await describe(cluster, "NOTICES")).feed * _PLACES


async def feed_position(cluster: Cluster) -> int:
    return await first_position(cluster) + (await cluster.info("NOTICES")).state.last_seq


async def start_of(cluster: Cluster, after: int | None) -> int:
    """`after` if all that follows it is still kept, else FeedGap.

    None stands for the oldest position that is kept, and 0 for the very first.
    """
    if after is not None and (type(after) is not int or after < 0):
        raise BadInput(f"`after` is a position in the feed, a whole number from 0 up, not {after!r}")
    first, state = await first_position(cluster), (await cluster.info("NOTICES")).state
    oldest = first + (state.first_seq - 1 if state.messages else state.last_seq)
    if after is None:
        return oldest
    if not first <= (position := after or first) <= first + state.last_seq:
        raise _foreign(cluster, after)
    if position < oldest:
        raise _gap(cluster, after)
    return position


@asynccontextmanager
async def follow_feed(cluster: Cluster, after: int, wanted: FeedFilter) -> AsyncIterator[FeedReader]:
    """Read on from a position that `start_of` gave. Reading raises FeedGap rather than skip anything."""
    async with read_stream(cluster, "NOTICES", after % _PLACES) as reader:
        yield FeedReader(cluster, reader, after, wanted)


def _gap(cluster: Cluster, position: int) -> FeedGap:
    return FeedGap(f"the feed of {cluster} no longer holds what followed position {position}. {_REMEDY}")


def _foreign(cluster: Cluster, position: int) -> FeedGap:
    return FeedGap(
        f"position {position} is from another journal than that of {cluster}, or from before a restore. "
        + _REMEDY
    )
