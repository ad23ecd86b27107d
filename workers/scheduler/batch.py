"""Deciding a run of inbox messages. Nothing here counts until the leader has stored it."""

import math
import time

import structlog

from keelrack.core import POLICY_VERSION
from keelrack.core.reducer import step_with_error
from keelrack.events.codec import encode
from keelrack.events.errors import InvalidEvent
from keelrack.events.jetstream.inbox import read_event, sender_of
from keelrack.events.jetstream.journal import ENTRY_BYTES, InboxPosition
from keelrack.events.jetstream.reader import StreamMessage
from keelrack.events.schema import Alarm, Event, Record, Reject, format_time
from keelrack.workers.following.checkpoints import Checkpoint
from keelrack.workers.scheduler.metrics import STEP_SECONDS

_EXCERPT_BYTES = 200
_SUBJECT_CHARACTERS = 300
_SHORTEST_BATCH_S = 0.02  # the first event's commands wait for the last event's step
_LONGEST_BATCH_S = 0.1  # a fault that comes meanwhile waits
_MOST_PASSED = 200  # they are listed in a header

log = structlog.get_logger()


class Batch:
    """The records of one journal entry. They share one time, which never runs backwards.

    With events waiting, a batch stays open for as long as the last one took to store and send (`commit_s`).
    Otherwise a slow server would get an entry for every event or two, just when a backlog must be cleared.
    Whoever takes a message owes an entry for it in `passed`, or a new `inbox`.
    """

    def __init__(
        self, start: Checkpoint, now_ms: int, commit_s: float = 0.0, most_records: float = math.inf
    ) -> None:
        self.state = start.state
        self.first = start.seq + 1
        self.inbox = self.inbox_before = start.head.inbox if start.head else InboxPosition()
        self.time_ms = max(now_ms, start.head.time_ms if start.head else 0)
        self.passed: list[InboxPosition] = []
        self.records: list[Record] = []
        self.lines = bytearray()
        self._most_records = most_records
        self._time = format_time(self.time_ms)
        self._closes_at = time.perf_counter() + min(max(commit_s, _SHORTEST_BATCH_S), _LONGEST_BATCH_S)

    @property
    def may_pass(self) -> bool:
        return len(self.passed) < _MOST_PASSED

    @property
    def full(self) -> bool:
        return not self.may_pass or (
            bool(self.records)
            and (
                len(self.lines) >= ENTRY_BYTES
                or len(self.records) >= self._most_records
                or time.perf_counter() >= self._closes_at
            )
        )

    def take(self, message: StreamMessage) -> None:
        try:
            event = read_event(message)
        except InvalidEvent as error:
            self._refuse(message, str(error))
        except Exception as error:  # this message would come first after every restart
            log.exception("a message broke the decoder", inbox_seq=message.seq)
            self._refuse(message, f"the event could not be decoded: {type(error).__name__}")
        else:
            self.decide(event)

    def decide(self, event: Event) -> None:
        seq, started = self.first + len(self.records), time.perf_counter()
        try:
            self.state, decisions, broke = step_with_error(self.state, event, self.time_ms, seq)
            if broke is not None:
                log.error("the policy broke on an event", seq=seq, exc_info=broke)
        except Exception as error:  # `step` survives its policy; this is for a bug in its bookkeeping
            log.exception("an event broke the reducer", seq=seq)
            reason = f"the reducer broke on this event: {error!r:.300}"
            decisions = (Reject(reason=reason), Alarm(reason=reason))
        STEP_SECONDS.observe(time.perf_counter() - started)
        self._add(Record(seq, self._time, event, decisions, POLICY_VERSION))

    def _refuse(self, message: StreamMessage, reason: str) -> None:
        sender = sender_of(message)
        record = Record(
            self.first + len(self.records),
            self._time,
            None,
            (Reject(reason=reason.encode(errors="replace").decode()),),
            POLICY_VERSION,
            subject=message.subject[:_SUBJECT_CHARACTERS],
            excerpt=message.body[:_EXCERPT_BYTES].decode(errors="replace"),
            source=sender.source,
            id=sender.id,
        )
        self._add(record)

    def _add(self, record: Record) -> None:
        self.records.append(record)
        self.lines += encode(record)
        self.lines += b"\n"
