"""Copies records into the `events`, `commands` and `notices` tables, and marks commands as answered."""

from collections.abc import Callable

import msgspec
from msgspec.structs import replace

from keelrack.events.schema import (
    BaseCommand,
    CommandFailed,
    CommandSucceeded,
    Duplicate,
    Record,
    Reject,
    type_of,
)
from keelrack.workers.history.changes import Changes, OpenRows
from keelrack.workers.history.rows import CommandRow, EventRow, NoticeRow
from keelrack.workers.history.workload import without_env


class Log:
    """Neither a command's `run` nor a record's `excerpt` is copied, since either may hold an environment."""

    def __init__(
        self, changes: Changes, open_rows: OpenRows, id_of: Callable[[str | None], int | None]
    ) -> None:
        self._changes = changes
        self._id_of = id_of
        self._unconfirmed: dict[int, dict[int, CommandRow]] = {}
        for row in msgspec.convert(open_rows.get("commands", []), list[CommandRow]):
            self._unconfirmed.setdefault(row.job_id, {})[row.generation] = row

    def enter(self, record: Record) -> None:
        """The caller owes that `id_of` knows the record's jobs: a new one already, an ended one still."""
        event, seq, now_ms = record.event, record.seq, self._changes.now_ms
        verdict = record.decisions[0] if record.decisions else None
        rejection = verdict.reason if isinstance(verdict, Reject) else None
        duplicate = isinstance(verdict, Duplicate)
        accepted = event is not None and rejection is None and not duplicate
        job = getattr(event, "job", None)
        self._changes.tables["events"][seq] = EventRow(
            seq,
            now_ms,
            None if event is None else type_of(event),
            "accepted" if accepted else "duplicate" if duplicate else "rejected",
            rejection,
            self._id_of(job),
            job,
            getattr(event, "node", None),
            getattr(event, "rack", None),
            (event or record).source,
            (event or record).id,
            without_env(event),
        )
        if accepted and isinstance(event, (CommandSucceeded, CommandFailed)):
            self._answer(event)
        for index, decision in enumerate(record.decisions):
            if isinstance(decision, BaseCommand):
                self._issue(decision)
            else:
                job = getattr(decision, "job", None)
                row = NoticeRow(seq, now_ms, type_of(decision), self._id_of(job), job, decision)
                self._changes.tables["notices"][seq, index] = row

    def _issue(self, command: BaseCommand) -> None:
        for_job = getattr(command, "for_job", None)
        row = CommandRow(
            generation=command.generation,
            seq=self._changes.seq,
            type=type_of(command),
            job_id=self._job_id(command.job),
            job=command.job,
            reason=command.reason,
            detail=getattr(command, "detail", None),
            slices=command.slices,
            leaving=command.leaving,
            failed=getattr(command, "failed", None),
            replacement=getattr(command, "replacement", None),
            for_job_id=self._id_of(for_job),
            for_job=for_job,
            issued_at=self._changes.now_ms,
            cause=getattr(command, "cause", None),
        )
        self._unconfirmed.setdefault(row.job_id, {})[row.generation] = row
        self._changes.tables["commands"][row.generation] = row

    def _answer(self, event: CommandSucceeded | CommandFailed) -> None:
        job_id, now_ms = self._job_id(event.job), self._changes.now_ms
        rows, table = self._unconfirmed.pop(job_id, {}), self._changes.tables["commands"]
        if isinstance(event, CommandSucceeded):
            for generation in [each for each in rows if each <= event.generation]:
                table[generation] = replace(rows.pop(generation), confirmed_at=now_ms)
        elif (row := rows.get(event.generation)) and row.failed_at is None:
            table[row.generation] = rows[row.generation] = replace(row, failed_at=now_ms)
        if rows:
            self._unconfirmed[job_id] = rows

    def _job_id(self, name: str) -> int:
        job_id = self._id_of(name)
        assert job_id is not None, "the core refuses a record about a job that it does not have"
        return job_id
