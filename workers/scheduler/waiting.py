"""The events that wait for the leader, and the order in which it takes them.

That is the inbox's order, until some have waited for a moment. Suppose then that a node fails
behind 40,000 submissions. The leader reads on to the inbox's end, and searches what it has read for faults
and workers' reports. Those are decided early, in their own order. One stays in its place only if it may
depend on something that still waits before it:

- an event of the same sender: the same `source`, or the same file or batch;
- the submission of its job, or a rack that may bring its node;
- a fault or a report that stayed, about the same job or node.

A deadline need not wait either, once the search has come to the inbox's end. A report or an update that
stayed, and names a job whose time is up, is decided just before the tick. So a longer time limit counts.

Each event is decided once, whoever leads. A journal entry's head says how far the inbox has been taken in
turn, and lists the events beyond that point which the entry decided early. An early event keeps its
place, and is skipped when its turn comes. A new leader learns which to skip by reading the heads from
`passed_since` on: that is where the oldest such event which has yet to be skipped was decided.
"""

import math
import time
from collections import deque
from itertools import takewhile

from keelrack.core import State
from keelrack.events.jetstream.cluster import Cluster
from keelrack.events.jetstream.inbox import Gist, gist_of
from keelrack.events.jetstream.journal import Head, InboxPosition, head_of
from keelrack.events.jetstream.reader import StreamMessage, last_messages, read_stream
from keelrack.events.schema import EVENT_TYPES
from keelrack.workers.scheduler.batch import Batch
from keelrack.workers.scheduler.repeats import Repeats

_REPORTS = ("job.completed", "job.progressed", "job.checkpointed")
_OPERATORS = ("node.cordoned", "node.uncordoned")
_URGENT = {
    kind
    for kind in EVENT_TYPES
    if kind in _REPORTS or (kind.startswith(("node.", "command.")) and kind not in _OPERATORS)
}
_AVERTING = {*_URGENT, "job.updated"}
_EXECUTORS = ("keelrack/agents", "keelrack/kubernetes")
_MOST_BYTES = 2**30  # of memory, which is also the inbox's usual size
_BYTES_BESIDE_THE_BODY = 800
_MOST_ABOUT_A_JOB = 100  # or a flood of changes to one job would hold up every deadline
_LAST_TRIES = 2_000  # more than several publishers have in flight

_Key = tuple[str, str | None]
_ANY_RACK: _Key = ("rack", None)


class WaitingEvents:
    def __init__(self) -> None:
        self.last_read: InboxPosition | None = None
        self._searched: deque[tuple[StreamMessage, list[_Key], str | None]] = deque()
        self._unsearched: deque[StreamMessage] = deque()
        self._repeats = Repeats()
        self._bytes = 0
        self._busy_since = 0.0
        self._last_with: dict[_Key, StreamMessage] = {}
        self._about: dict[str, list[StreamMessage]] = {}
        self._early: set[InboxPosition] = set()
        # For each entry that has early events: the journal's position before it, and the last of them.
        self._entries: deque[tuple[int, InboxPosition]] = deque()

    def __len__(self) -> int:
        return len(self._searched) + len(self._unsearched)

    @property
    def busy_s(self) -> float:
        """For how long there has always been an event waiting."""
        return time.monotonic() - self._busy_since if self else 0.0

    @property
    def has_room(self) -> bool:
        return self._bytes + len(self) * _BYTES_BESIDE_THE_BODY < _MOST_BYTES

    @property
    def is_searched(self) -> bool:
        return not self._unsearched

    def extend(self, messages: list[StreamMessage]) -> None:
        if not messages:
            return
        if not self:
            self._busy_since = time.monotonic()
        self.last_read = _position(messages[-1])
        self._unsearched += messages
        self._bytes += sum(len(message.body) for message in messages)

    def take_urgent(self, batch: Batch) -> None:
        """Search on, until the batch is full."""
        while self._unsearched and not batch.full:
            message = self._unsearched[0]
            gist = gist_of(message)
            goes = self._may_pass(gist, batch.state)
            if goes and not self._searched:
                self._take_first(batch)
                continue
            self._unsearched.popleft()
            if goes or _position(message) in self._early:
                self._searched.append((message, [], None))
                self._take_early(message, batch)
            else:
                self._keep(message, gist)

    def take_in_turn(self, batch: Batch) -> None:
        """At least one, so that the inbox moves however many faults there are."""
        while self:
            self._take_first(batch)
            if batch.full:
                return

    def clear_for_a_tick(self, batch: Batch, end: InboxPosition | None) -> bool:
        """Take what could avert a timeout, and say whether nothing of that kind is left up to `end`."""
        reached = _position(self._searched[-1][0]) if self._searched else batch.inbox
        if not reached.has_reached(end):
            return False
        for _, job in takewhile(lambda timer: timer[0] <= batch.time_ms, batch.state.timers):
            for message in self._about.get(job, ()):
                if not batch.may_pass:
                    return False
                self._take_early(message, batch)
        return True

    def passed_since(self, batch: Batch, position: int) -> int:
        """The value for the head of the batch's entry, which will follow `position` in the journal."""
        self._note_entry(position, batch.passed)
        # The batch may never be stored, so only what the journal has gone past is forgotten.
        while self._entries and batch.inbox_before.has_reached(self._entries[0][1]):
            self._entries.popleft()
        return next((before for before, last in self._entries if not batch.inbox.has_reached(last)), 0)

    async def recall(self, cluster: Cluster, last: Head | None, position: int) -> None:
        """Learn what earlier leaders decided early. The head `last` is at or before `position`."""
        if last is None or not (read := last.passed_since):
            return
        async with read_stream(cluster, "JOURNAL", read) as journal:
            while read < position:
                for message in await journal.read():
                    read, head = message.seq, head_of(message.headers)
                    if head and head.part == head.parts and read <= position:
                        ahead = [each for each in head.passed if not last.inbox.has_reached(each)]
                        self._early.update(ahead)
                        self._note_entry(read - head.parts, ahead)

    async def recall_first_tries(self, cluster: Cluster, decided: InboxPosition) -> None:
        """The outage that ended the last leader's term also makes publishers send their last events again."""
        for message in await last_messages(cluster, "EVENTS", _LAST_TRIES, decided.seq):
            self._note_as_decided(message)

    def _note_entry(self, position: int, passed: list[InboxPosition]) -> None:
        if passed:
            self._entries.append((position, max(passed, key=lambda each: each.seq)))

    def _may_pass(self, gist: Gist, state: State) -> bool:
        # Our executors report only on what has been decided. Their cordons must not hold up their faults.
        if gist.source in _EXECUTORS:
            return True
        if gist.type not in _URGENT:
            return False
        keys = _keys(gist)
        if gist.node is not None and gist.node not in state.nodes:
            keys.append(_ANY_RACK)
        # A report on a command that has been issued is about an earlier job of the name.
        if gist.job not in state.jobs and (gist.generation or math.inf) > state.generation:
            keys.append(("submission", gist.job))
        return not any(key in self._last_with for key in keys)

    def _keep(self, message: StreamMessage, gist: Gist) -> None:
        keys, job = _keys(gist), None
        if gist.type == "job.submitted":
            keys.append(("submission", gist.job))
        elif gist.type == "rack.registered":
            keys.append(_ANY_RACK)
        elif gist.job and gist.type in _AVERTING and len(self._about.get(gist.job, ())) < _MOST_ABOUT_A_JOB:
            job = gist.job
            self._about.setdefault(job, []).append(message)
        for key in keys:
            self._last_with[key] = message
        self._searched.append((message, keys, job))

    def _take_early(self, message: StreamMessage, batch: Batch) -> None:
        if (position := _position(message)) not in self._early:
            self._early.add(position)
            batch.passed.append(position)
            self._take(message, batch)
        else:
            self._note_as_decided(message)

    def _take_first(self, batch: Batch) -> None:
        message, keys, job = (
            self._searched.popleft() if self._searched else (self._unsearched.popleft(), [], None)
        )
        for key in keys:
            if self._last_with[key] is message:
                del self._last_with[key]
        if job is not None:
            del self._about[job][0]
            if not self._about[job]:
                del self._about[job]
        self._bytes -= len(message.body)
        batch.inbox = _position(message)
        if batch.inbox in self._early:
            self._early.remove(batch.inbox)
            self._note_as_decided(message)
        else:
            self._take(message, batch)

    def _note_as_decided(self, message: StreamMessage) -> None:
        """So that a second try is skipped, even if an earlier leader decided the first."""
        self._repeats.is_repeat(message)

    def _take(self, message: StreamMessage, batch: Batch) -> None:
        if not self._repeats.is_repeat(message):
            batch.take(message)


def _position(message: StreamMessage) -> InboxPosition:
    return InboxPosition(message.seq, message.time_ns)


def _keys(gist: Gist) -> list[_Key]:
    """Of the events with one of these in common, a fault or a report passes none."""
    keys: list[_Key] = [("source", gist.source), ("batch", gist.batch)]
    if gist.type in _URGENT:
        keys += [("job", gist.job), ("node", gist.node)]
    return [key for key in keys if key[1] is not None]
