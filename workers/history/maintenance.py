"""Keeps the `maintenance` table: each plan, when it began and ended, and whether it was called off."""

from keelrack.core import State
from keelrack.events.schema import Event, MaintenanceCancelled, MaintenancePlanned, to_ms
from keelrack.workers.history.rows import OpenRows, PendingRows, row_of


class MaintenanceRows:
    def __init__(self, pending: PendingRows) -> None:
        self.plans = OpenRows(pending, "maintenance")
        self._pending = pending

    def follow(self, before: State, after: State, event: Event) -> None:
        if after.windows is not before.windows:
            self._follow_time()
        if isinstance(event, (MaintenancePlanned, MaintenanceCancelled)):
            now_ms = self._pending.now_ms
            if old := self.plans.open.pop(event.name, None):
                self.plans.update(old, cancelled_at=now_ms, ended_at=old["began_at"] and now_ms)
            if isinstance(event, MaintenancePlanned):
                self._plan(event.name, event, to_ms(event.starts), to_ms(event.ends) if event.ends else None)
                self._follow_time()

    def survey(self, state: State) -> None:
        """Add the plans that came with a snapshot."""
        for name, window in state.windows.items():
            self._plan(name, window, window.starts_ms, window.ends_ms)
        self._follow_time()

    def _plan(self, name: str, place: object, starts_ms: int, ends_ms: int | None) -> None:
        times = {"planned_at": self._pending.now_ms, "starts_at": starts_ms, "ends_at": ends_ms}
        self.plans.add(row_of("maintenance", place, seq=self._pending.seq, name=name, **times))

    def _follow_time(self) -> None:
        for name, row in list(self.plans.open.items()):
            if row["began_at"] is None and row["starts_at"] <= self._pending.now_ms:
                self.plans.update(row, began_at=max(row["starts_at"], row["planned_at"]))
            if row["ends_at"] is not None and row["ends_at"] <= self._pending.now_ms:
                self.plans.update(self.plans.open.pop(name), ended_at=row["ends_at"])
