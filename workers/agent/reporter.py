"""Publishes the watchdog's findings once, though every sweep repeats them until the journal has them."""

import time
from collections.abc import Hashable, Mapping, Sequence

import structlog

from keelrack.events.codec import encode
from keelrack.events.jetstream.cluster import Cluster
from keelrack.events.jetstream.errors import Refused
from keelrack.events.jetstream.inbox import publish_events
from keelrack.events.schema import JobCompleted, NodeFailed, NodeRecovered, type_of
from keelrack.workers.executor.reports import raise_alarm

SOURCE = "keelrack/agents"
_REPEAT_S = 10.0

Finding = NodeFailed | NodeRecovered | JobCompleted

_log = structlog.get_logger()


class Reporter:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._sent: dict[bytes, tuple[float, int]] = {}
        self._raised: set[Hashable] = set()

    async def publish(self, findings: Sequence[Finding], seq: int) -> None:
        """`seq` is the journal's last record. While that stands still, a repeat could only fill the inbox."""
        now = time.monotonic()
        current = {encode(each): each for each in findings}
        self._sent = {
            key: (at, sent_seq)
            for key, (at, sent_seq) in self._sent.items()
            if key in current and (now - at < _REPEAT_S or seq == sent_seq)
        }
        if not (due := {key: each for key, each in current.items() if key not in self._sent}):
            return
        try:
            await publish_events(self._cluster, due.values())
        except Refused as error:
            _log.error("findings must wait", cause=str(error))
            seq = -1  # so that they are sent again whether or not the journal moves
        else:
            for each in due.values():
                about = (
                    {"job": each.job, "outcome": each.outcome}
                    if isinstance(each, JobCompleted)
                    else {"node": each.node, "fault": each.fault}
                )
                _log.info(type_of(each), **about)
        self._sent |= dict.fromkeys(due, (now, seq))

    async def raise_once(self, alarms: Mapping[Hashable, str], seq: int) -> None:
        """`alarms` are all that stand, by their causes. Each is raised once, however long its cause lasts."""
        for cause in self._raised - alarms.keys():
            _log.info("an alarm is over", cause=str(cause))
        self._raised.intersection_update(alarms)
        for cause, reason in alarms.items():
            if cause not in self._raised:
                await self.alarm(reason, seq)
                self._raised.add(cause)

    async def alarm(self, reason: str, seq: int) -> None:
        await raise_alarm(self._cluster, reason, SOURCE, seq)
