"""Passing over inbox messages that a server stored twice.

A 2.9 replica that was killed stores its last few messages again when it starts, under new numbers but
with their old times. An old time alone proves nothing, since servers' clocks differ, so a repeat is a
message with the very time and bytes of one that was read before.
"""

from collections import OrderedDict

from keelrack.events.jetstream.cluster import Cluster
from keelrack.events.jetstream.entries import InboxPosition
from keelrack.events.jetstream.reader import Stored, read_stream

_REMEMBERED = 10_000
_RECALL_TIMEOUT_S = 5.0


class Repeats:
    """For one reading of the inbox, which goes on after `start`."""

    def __init__(self, cluster: Cluster, start: InboxPosition) -> None:
        self._cluster = cluster
        self._start = self._last_new = start
        self._last_repeat_ns: int | None = None
        self._seen: OrderedDict[tuple[int, int], None] = OrderedDict()
        self._recalled = not start.seq

    async def sift(self, messages: list[Stored]) -> list[Stored]:
        """Those that were not read before."""
        if not self._cluster.clustered:
            return messages
        new = []
        for message in messages:
            if not self._recalled and message.time_ns <= self._start.time_ns:
                await self._recall()
            if (key := _identity(message)) in self._seen:
                self._last_repeat_ns = message.time_ns
                continue
            self._seen[key] = None
            if len(self._seen) > 2 * _REMEMBERED:
                self._seen.popitem(last=False)
            self._last_repeat_ns = None
            new.append(message)
        if new:
            self._last_new = InboxPosition(new[-1].seq, new[-1].time_ns)
        return new

    def true_end(self, end: InboxPosition | None) -> InboxPosition | None:
        """An inbox that ends with a repeat has been read once the last new message has."""
        return self._last_new if end and end.time_ns == self._last_repeat_ns else end

    async def _recall(self) -> None:
        """Learn what earlier leaders read. It counts only if the message that they read last is found."""
        self._recalled = True
        earlier: list[tuple[int, int]] = []
        async with read_stream(self._cluster, "EVENTS", max(0, self._start.seq - _REMEMBERED)) as inbox:
            while len(earlier) < 2 * _REMEMBERED and (messages := await inbox.read(_RECALL_TIMEOUT_S)):
                for message in messages:
                    earlier.append(_identity(message))
                    if message.time_ns == self._start.time_ns:
                        self._seen = OrderedDict.fromkeys([*earlier, *self._seen])
                        return


def _identity(message: Stored) -> tuple[int, int]:
    return message.time_ns, hash((message.subject, message.body))
