"""Turns records into rows. The core keeps the books; this looks at what each record touched in them.

All that a projection remembers follows from the core's state and the database's open rows. So it writes the
same rows wherever it was stopped, and a database that does not belong to the state shows at once.
"""

import msgspec

from keelrack.core import State, initial_state
from keelrack.core.queries import views
from keelrack.core.rebuilding import Touched, trace
from keelrack.events.schema import (
    CommandFailed,
    Event,
    JobSubmitted,
    NodeFailed,
    NodeRecovered,
    PolicyChanged,
    RackRegistered,
    RackRenamed,
    Record,
    TeamConfigured,
)
from keelrack.replay.disruptions import Disruption, Disruptions
from keelrack.workers.history.jobs import JobRows
from keelrack.workers.history.maintenance import MaintenanceRows
from keelrack.workers.history.racks import RackRows
from keelrack.workers.history.records import RecordRows
from keelrack.workers.history.rows import Batch, PendingRows, Row, Stored
from keelrack.workers.history.schema import VERSION
from keelrack.workers.history.waiting import WaitRows


class Projection:
    """Starts from the state after record `seq`: afresh, or going on from what a database has `stored`."""

    def __init__(self, state: State, seq: int, stored: Stored | None = None, *, journal: str = "") -> None:
        afresh = {"first_seq": seq + 1, "starts_at": state.now_ms if seq else None, "ends_at": None}
        self._coverage: Row = (stored["coverage"][0] if stored else afresh) | {"journal": journal or None}
        self._pending = pending = PendingRows(
            seq, self._coverage["ends_at"] or state.now_ms, dict(stored or {})
        )
        self.state = state
        self._racks = RackRows(pending)
        self._jobs = JobRows(pending)
        self._disruptions = Disruptions(
            self._keep_disruption,
            lambda job: self._jobs.rows.open[job.name]["job_id"],
            msgspec.convert(pending.stored.pop("disruptions", []), list[Disruption]),
        )
        self._waiting = WaitRows(pending)
        self._records = RecordRows(pending, self._jobs.id_of)
        self._maintenance = MaintenanceRows(pending)
        if seq:
            self._survey(state)
        if seq and not stored:
            self._maintenance.survey(state)

    @property
    def now_ms(self) -> int:
        return self._pending.now_ms

    @property
    def seq(self) -> int:
        return self._pending.seq

    @property
    def pending_rows(self) -> int:
        return len(self._pending)

    @property
    def in_step(self) -> bool:
        """Just after taking up a database's open rows: whether they are those of the state."""
        return not self.pending_rows and len(self._jobs.rows.open) == len(self.state.jobs)

    def add(self, record: Record) -> None:
        """Raises BadInput, and changes nothing, if the record does not fit those before it."""
        before, pending, time_ms = self.state, self._pending, record.time_ms
        after, touched = trace(before, record)
        self._waiting.pass_time(before, time_ms)
        self.state, pending.seq = after, record.seq
        pending.now_ms = max(pending.now_ms, time_ms)
        if self._coverage["starts_at"] is None:
            self._coverage["starts_at"] = pending.now_ms
        event = None if after is before else record.event
        if isinstance(event, JobSubmitted):
            self._jobs.admit(after, after.jobs[event.job], record.seq)
        self._records.enter(record)
        if event is None:
            return
        if reshaped := isinstance(event, RackRegistered):
            self._follow_renames(record)
        self._follow_jobs(before, after, record, touched, reshaped)
        self._follow_racks(before, after, event, touched)
        self._maintenance.follow(before, after, event)

    def take(self) -> Batch:
        """The rows that are new or changed since the last call."""
        ends_ms = None if self._coverage["starts_at"] is None else self.now_ms
        self._coverage |= {"version": VERSION, "last_seq": self.seq, "ends_at": ends_ms}
        self._pending.unwritten["coverage"][None] = self._coverage
        return self._pending.take()

    def _keep_disruption(self, row: Disruption) -> None:
        self._pending.unwritten["disruptions"][row.job_id, row.seq] = row

    def _follow_renames(self, record: Record) -> None:
        """Nothing may look like a second outage or a restart."""
        for notice in record.decisions:
            if isinstance(notice, RackRenamed):
                self._racks.nodes.rename_rack(notice.was, notice.rack, state="down")
                self._jobs.allocations.rename_rack(notice.was, notice.rack)
                self._maintenance.plans.rename_rack(notice.was, notice.rack)

    def _follow_jobs(
        self, before: State, after: State, record: Record, touched: Touched, reshaped: bool
    ) -> None:
        jobs = self._jobs
        for decision in record.decisions:
            jobs.follow_decision(decision)
        self._disruptions.follow(before, record, after, self._pending.now_ms)
        for name in touched.jobs:
            old, new = before.jobs.get(name), after.jobs.get(name)
            if (row := jobs.rows.open.get(name)) is None:
                continue
            waited = row["state"] == "waiting"
            if new is not None:
                jobs.follow(before, after, old, new, reshaped=reshaped)
            elif old is not None and (ended := after.ended.get(name)):
                jobs.end(before, after, old, ended.outcome)
            if waited or row["state"] == "waiting":
                self._waiting.follow(after, row["job_id"], name)
        if isinstance(record.event, TeamConfigured):
            jobs.follow_team(after, record.event.team)

    def _follow_racks(self, before: State, after: State, event: Event, touched: Touched) -> None:
        racks, names = self._racks, touched.racks
        match event:
            case NodeFailed():
                racks.follow_faults(before, after, [event.node], event.reason, event.kind)
            case CommandFailed(node=str(node)):
                racks.follow_faults(before, after, [node], event.reason)
            case NodeRecovered():
                racks.follow_faults(before, after, [event.node])
            case RackRegistered():
                racks.forget_racks(after)
                if event.rack in before.rack_numbers:
                    racks.follow_faults(before, after, before.rack_named(event.rack).nodes)
            case PolicyChanged():  # settings decide, on every rack, what is lent and how many slices fit
                names = tuple(views.rack_names(after))
        racks.follow_racks(after, names)

    def _survey(self, state: State) -> None:
        """Look at everything once. Where the open rows say the same already, nothing changes."""
        nothing, jobs = initial_state(), self._jobs
        for job in state.jobs.values():
            if job.name not in jobs.rows.open:
                jobs.admit(state, job, -job.number)  # a snapshot does not hold the seq of a submission
            jobs.follow(nothing, state, None, job, reshaped=False)
            self._waiting.survey(state, jobs.rows.open[job.name]["job_id"], job)
        for team in state.rosters:
            jobs.follow_team(state, team)
        self._racks.follow_racks(state, views.rack_names(state))
        self._racks.follow_faults(nothing, state, state.nodes)
