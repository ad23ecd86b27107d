"""The scheduler's Prometheus metrics."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import get_args

from prometheus_client import REGISTRY, Counter, Gauge, Histogram
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from keelrack.core.queries import views
from keelrack.events.schema import Alarm, Command, Duplicate, Record, Reject, Swap, type_of
from keelrack.workers.following.checkpoints import Checkpoint

_SECONDS = (0.00005, 0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5)

LEADER = Gauge("keelrack_leader", "1 on the scheduler that leads, 0 on a standby.")
TAKEOVERS = Counter("keelrack_takeovers", "Times this scheduler became the leader.")
LAG_EVENTS = Gauge("keelrack_inbox_lag_events", "Events in the inbox that are not yet in the journal.")
LAG_SECONDS = Gauge("keelrack_inbox_lag_seconds", "How long the event last decided had waited; 0 when idle.")
INBOX_FILL = Gauge("keelrack_inbox_fill_ratio", "Share of the inbox in use. At 1 it refuses publishers.")
STORE_FILL = Gauge("keelrack_store_fill_ratio", "Share in use of the room that NATS has for the journal.")
BACKUP_TIME = Gauge("keelrack_backup_timestamp_seconds", "When the journal was last backed up, or created.")
REPLICAS_BEHIND = Gauge("keelrack_replicas_behind", "Replicas of the inbox that are offline or not current.")
SNAPSHOT_SEQ = Gauge("keelrack_snapshot_seq", "The record after which this leader last saved a snapshot.")
CLOCK_OFFSET = Gauge("keelrack_clock_offset_seconds", "How far a clock is ahead of the journal.", ["clock"])
STEP_SECONDS = Histogram("keelrack_step_seconds", "Time to decide one event.", buckets=_SECONDS)
WRITE_SECONDS = Histogram("keelrack_journal_write_seconds", "Time to store one entry.", buckets=_SECONDS)

_RECORDS = Counter("keelrack_records", "Records written to the journal.")
_COMMANDS = Counter("keelrack_commands", "Commands decided.", ["type"])
_BY_COMMAND = {kind: _COMMANDS.labels(type_of(kind)) for kind in get_args(Command)}
_BY_DECISION: dict[type, Counter] = {
    Swap: Counter("keelrack_swaps", "Lost nodes replaced within their racks."),
    Reject: Counter("keelrack_rejects", "Events rejected."),
    Duplicate: Counter("keelrack_duplicates", "Events seen before."),
    Alarm: Counter("keelrack_alarms", "Events on which the policy broke."),
}
_STATE_GAUGES = {
    "waiting_jobs": "Jobs in the queue.",
    "placed_jobs": "Jobs that have nodes.",
    "open_commands": "Jobs whose newest command is unconfirmed.",
    "free_racks": "Racks with usable nodes and no job.",
    "spares": "Healthy nodes held back as spares.",
    "nodes": "Registered nodes.",
}


def count(records: list[Record]) -> None:
    _RECORDS.inc(len(records))
    for record in records:
        for decision in record.decisions:
            for counters in (_BY_COMMAND, _BY_DECISION):
                if counter := counters.get(type(decision)):
                    counter.inc()


class _StateCollector(Collector):
    """Reads the state when scraped, so that steps pay nothing for it."""

    def __init__(self) -> None:
        self.sources: list[Callable[[], Checkpoint]] = []

    def collect(self) -> Iterator[GaugeMetricFamily]:
        for source in self.sources[-1:]:
            state, seq, _, _ = source()
            gauges = views.gauges(state)
            yield GaugeMetricFamily("keelrack_journal_seq", "The last record applied here.", seq)
            yield GaugeMetricFamily("keelrack_paused", "1 while the brake is on.", state.settings.paused)
            for name, text in _STATE_GAUGES.items():
                yield GaugeMetricFamily(f"keelrack_{name}", text, getattr(gauges, name))


_state = _StateCollector()
REGISTRY.register(_state)


@contextmanager
def reporting(source: Callable[[], Checkpoint]) -> Iterator[None]:
    _state.sources.append(source)
    try:
        yield
    finally:
        _state.sources.remove(source)
