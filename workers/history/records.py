"""Copies records into the `events`, `commands` and `notices` tables, and marks commands as answered."""

from collections import defaultdict
from collections.abc import Callable

from keelrack.events.schema import (
    BaseCommand,
    CommandFailed,
    CommandSucceeded,
    Decision,
    Record,
    Reject,
    type_of,
)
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
        event, job = record.event, getattr(record.event, "job", None)
        status, rejection = _verdict(record)
        self._pending.unwritten["events"][record.seq] = {
            "seq": record.seq,
            "time": self._pending.now_ms,
            "type": event and type_of(event),
            "status": status,
            "rejection": rejection,
            "job_id": self._id_of(job),
            "job": job,
            "node": getattr(event, "node", None),
            "rack": getattr(event, "rack", None),
            "source": (event or record).source,
            "id": (event or record).id,
            "event": without_env(event),
        }
        if status == "accepted" and isinstance(event, (CommandSucceeded, CommandFailed)):
            self._answer(event)
        for decision in record.decisions:
            if isinstance(decision, BaseCommand):
                self._issue(decision)
            else:
                self._note(decision)

    def _note(self, notice: Decision) -> None:
        pending, job = self._pending, getattr(notice, "job", None)
        row = {
            "seq": pending.seq,
            "time": pending.now_ms,
            "type": type_of(notice),
            "job_id": self._id_of(job),
            "job": job,
            "notice": notice,
        }
        pending.unwritten["notices"][id(row)] = row

    def _issue(self, command: BaseCommand) -> None:
        pending, job_id = self._pending, self._id_of(command.job)
        row = row_of("commands", command, seq=pending.seq, type=type_of(command), issued_at=pending.now_ms)
        row["job_id"], row["for_job_id"] = job_id, self._id_of(row["for_job"])
        self._unconfirmed[job_id].append(row)
        pending.unwritten["commands"][id(row)] = row

    def _answer(self, event: CommandSucceeded | CommandFailed) -> None:
        """A confirmation also answers the job's earlier commands."""
        job_id = self._id_of(event.job)
        for row in self._unconfirmed.pop(job_id, ()):
            if isinstance(event, CommandSucceeded) and row["generation"] <= event.generation:
                row["confirmed_at"] = self._pending.now_ms
            else:
                self._unconfirmed[job_id].append(row)
                if row["generation"] == event.generation and row["failed_at"] is None:
                    row["failed_at"] = self._pending.now_ms
            self._pending.unwritten["commands"][id(row)] = row


def _verdict(record: Record) -> tuple[str, str | None]:
    """The record's status, and why it was rejected."""
    if record.accepted:
        return "accepted" if record.event else "rejected", None
    verdict = record.decisions[0]
    return ("rejected", verdict.reason) if isinstance(verdict, Reject) else ("duplicate", None)
