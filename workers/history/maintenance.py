"""Keeps the `maintenance` table: each plan, when it began and ended, and whether it was called off."""

import msgspec
from msgspec.structs import replace

from keelrack.core import State
from keelrack.core.queries import views
from keelrack.events.schema import Event, MaintenanceCancelled, MaintenancePlanned, to_ms
from keelrack.workers.history.changes import Changes, OpenRows
from keelrack.workers.history.rows import MaintenanceRow


class Maintenance:
    def __init__(self, changes: Changes, open_rows: OpenRows) -> None:
        rows = msgspec.convert(open_rows.get("maintenance", []), list[MaintenanceRow])
        self._latest = {
            row.name: row for row in sorted(rows, key=lambda row: row.seq) if row.ended_at is None
        }
        self._changes = changes

    def follow(self, before: State, after: State, event: Event) -> None:
        seq, now_ms = self._changes.seq, self._changes.now_ms
        if after.windows is not before.windows:
            self._follow_time(now_ms)
        if not isinstance(event, MaintenancePlanned | MaintenanceCancelled):
            return
        if old := self._latest.get(event.name):
            self._put(replace(old, cancelled_at=now_ms, ended_at=now_ms if old.began_at else None))
        if isinstance(event, MaintenancePlanned):
            ends_ms = to_ms(event.ends) if event.ends else None
            self._put(
                MaintenanceRow(seq, event.name, event.node, event.rack, now_ms, to_ms(event.starts), ends_ms)
            )
            self._follow_time(now_ms)

    def _follow_time(self, now_ms: int) -> None:
        for row in list(self._latest.values()):
            if row.began_at is None and row.starts_at <= now_ms:
                self._put(row := replace(row, began_at=max(row.starts_at, row.planned_at)))
            if row.ends_at is not None and row.ends_at <= now_ms:
                self._put(replace(row, ended_at=row.ends_at))

    def rename(self, was: str, rack: str) -> None:
        for row in list(self._latest.values()):
            if row.rack == was:
                self._put(replace(row, rack=rack))

    def survey(self, state: State) -> None:
        """Add the plans that came with a snapshot."""
        seq, now_ms = self._changes.seq, self._changes.now_ms
        for plan in views.status(state, state.now_ms, 0).maintenance:
            self._put(
                MaintenanceRow(seq, plan.name, plan.node, plan.rack, now_ms, plan.starts_ms, plan.ends_ms)
            )
        self._follow_time(now_ms)

    def _put(self, row: MaintenanceRow) -> None:
        self._latest[row.name] = self._changes.tables["maintenance"][row.name, row.seq] = row
        if row.ended_at or row.cancelled_at:
            del self._latest[row.name]
