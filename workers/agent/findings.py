"""Publishes what an executor finds once, though every sweep finds it again until the journal has it."""

import time
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import structlog
from msgspec.structs import replace

from keelrack.events.codec import encode
from keelrack.events.errors import Refused
from keelrack.events.jetstream.inbox import publish_events
from keelrack.events.schema import JobCompleted, NodeFailed, NodeRecovered, type_of
from keelrack.workers.agent.view import ClusterView
from keelrack.workers.executor.reports import raise_alarm

SOURCE = "keelrack/agents"
_REPEAT_S = 10.0

_log = structlog.get_logger()


class StandingAlarm(NamedTuple):
    """It is raised once, however long its `cause` lasts and however its `reason` changes meanwhile."""

    cause: Hashable
    reason: str


Finding = NodeFailed | NodeRecovered | JobCompleted | StandingAlarm


class Publisher:
    def __init__(self, view: ClusterView) -> None:
        self._view = view
        self._sent: dict[bytes, tuple[float, int]] = {}  # when, and after which record of the journal
        self._raised: set[Hashable] = set()

    async def publish(self, findings: Sequence[Finding]) -> None:
        """`findings` are all that hold now."""
        await self._send([each for each in findings if not isinstance(each, StandingAlarm)])
        alarms = dict(each for each in findings if isinstance(each, StandingAlarm))
        for cause in self._raised - alarms.keys():
            _log.info("an alarm is over", cause=str(cause))
        self._raised.intersection_update(alarms)
        for cause, reason in alarms.items():
            if cause not in self._raised:
                await self.alarm(reason)
                self._raised.add(cause)

    async def alarm(self, reason: str) -> None:
        await raise_alarm(self._view.cluster, reason, SOURCE, self._view.replica.seq)

    async def _send(self, events: Sequence[NodeFailed | NodeRecovered | JobCompleted]) -> None:
        """While the journal stands still, a repeat could only fill the inbox."""
        now, seq = time.monotonic(), self._view.replica.seq
        current = {encode(each): replace(each, source=SOURCE) for each in events}
        self._sent = {
            key: (at, sent_seq)
            for key, (at, sent_seq) in self._sent.items()
            if key in current and (now - at < _REPEAT_S or seq == sent_seq)
        }
        if not (due := {key: each for key, each in current.items() if key not in self._sent}):
            return
        try:
            await publish_events(self._view.cluster, due.values())
        except Refused as error:
            _log.error("findings must wait", cause=str(error))
            seq = -1  # so that they are sent again whether or not the journal moves
        else:
            for each in due.values():
                about = ("job", "outcome") if isinstance(each, JobCompleted) else ("node", "fault")
                _log.info(type_of(each), **{name: getattr(each, name) for name in about})
        self._sent |= dict.fromkeys(due, (now, seq))
