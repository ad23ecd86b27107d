"""Copies records into the `events`, `commands` and `notices` tables, and marks commands as answered."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from keelrack.events.schema import BaseCommand, CommandFailed, CommandSucceeded, Record, Reject, type_of
from keelrack.workers.history.jobs import without_env
from keelrack.workers.history.rows import PendingRows, Row, row_of


class RecordRows:
    """Neither a command's `run` nor a record's `excerpt` is copied, since either may hold an environment."""

    def __init__(self, pending: PendingRows, id_of: Callable[[str | None], int | None]) -> None:
        self._pending = pending
        self._id_of = id_of
        self._unconfirmed = defaultdict[int | None, list[Row]](list)  # by job id
        for row in pending.stored.pop("commands", ()):
            self._unconfirmed[row["job_id"]].append(row)

    def enter(self, record: Record) -> None:
        """The caller owes that `id_of` knows the record's jobs: a new one already, an ended one still."""
        event, verdict = record.event, record.decisions[0] if record.decisions else None
        row = self._row("events", event)
        row["event"], row["source"], row["id"] = (
            without_env(event),
            (event or record).source,
            (event or record).id,
        )
        if isinstance(verdict, Reject):
            row["status"], row["rejection"] = "rejected", verdict.reason
        else:
            row["status"] = "duplicate" if not record.accepted else "accepted" if event else "rejected"
        if row["status"] == "accepted" and isinstance(event, (CommandSucceeded, CommandFailed)):
            self._answer(row["job_id"], event)
        for decision in record.decisions:
            if isinstance(decision, BaseCommand):
                row = self._row("commands", decision)
                row["issued_at"], row["for_job_id"] = self._pending.now_ms, self._id_of(row["for_job"])
                self._unconfirmed[row["job_id"]].append(row)
            else:
                self._row("notices", decision)["notice"] = decision

    def _row(self, table: str, message: Any) -> Row:
        row, pending = row_of(table, message), self._pending
        row["seq"], row["time"] = pending.seq, pending.now_ms
        row["type"], row["job_id"] = message and type_of(message), self._id_of(row["job"])
        pending.unwritten[table][id(row)] = row
        return row

    def _answer(self, job_id: int, event: CommandSucceeded | CommandFailed) -> None:
        """A confirmation also answers the job's earlier commands."""
        for row in self._unconfirmed.pop(job_id, ()):
            if isinstance(event, CommandSucceeded) and row["generation"] <= event.generation:
                row["confirmed_at"] = self._pending.now_ms
            else:
                self._unconfirmed[job_id].append(row)
                if row["generation"] == event.generation and row["failed_at"] is None:
                    row["failed_at"] = self._pending.now_ms
            self._pending.unwritten["commands"][id(row)] = row
