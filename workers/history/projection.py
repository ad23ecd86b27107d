"""Turns records into rows. The core keeps the books; this looks at what each record touched in them."""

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
from keelrack.workers.history.changes import Batch, Changes, OpenRows
from keelrack.workers.history.fleet import Fleet
from keelrack.workers.history.log import Log
from keelrack.workers.history.maintenance import Maintenance
from keelrack.workers.history.rows import Coverage
from keelrack.workers.history.waiting import Waiting
from keelrack.workers.history.workload import Workload


class Projection:
    """Starts from the state after record `seq`: afresh, or going on from a database's `open_rows`.

    All that it remembers is in that state or in those rows, so where it was stopped makes no difference.
    """

    def __init__(
        self,
        state: State,
        seq: int,
        coverage: Coverage | None = None,
        open_rows: OpenRows | None = None,
        *,
        journal: str = "",
    ) -> None:
        self.state = state
        self._journal = journal or None
        self._first_seq = coverage.first_seq if coverage else seq + 1
        self._starts_ms = coverage.starts_at if coverage else state.now_ms if seq else None
        self._changes = changes = Changes(seq, (coverage and coverage.ends_at) or state.now_ms)
        open_rows = open_rows or {}
        self._fleet = Fleet(changes, open_rows)
        self._workload = Workload(changes, open_rows)
        self._disruptions = Disruptions(
            self._keep,
            lambda job: self._workload.jobs[job.name].job_id,
            msgspec.convert(open_rows.get("disruptions", []), list[Disruption]),
        )
        self._waiting = Waiting(changes, open_rows)
        self._log = Log(changes, open_rows, self._workload.id_of)
        self._maintenance = Maintenance(changes, open_rows)
        if seq:
            self._survey(state)
        if seq and coverage is None:
            self._maintenance.survey(state)

    @property
    def seq(self) -> int:
        return self._changes.seq

    @property
    def pending_rows(self) -> int:
        return len(self._changes)

    @property
    def in_step(self) -> bool:
        """Just after taking up a database's open rows: whether they are those of the state."""
        return not self.pending_rows and len(self._workload.jobs) == len(self.state.jobs)

    def add(self, record: Record) -> None:
        """Raises BadInput, and changes nothing, if the record does not fit those before it."""
        before, changes = self.state, self._changes
        after, touched = trace(before, record)
        self._waiting.pass_time(before, record.time_ms)
        self.state, changes.seq = after, record.seq
        changes.now_ms = max(changes.now_ms, record.time_ms)
        if self._starts_ms is None:
            self._starts_ms = changes.now_ms
        event = None if after is before else record.event
        if isinstance(event, JobSubmitted):
            self._workload.admit(after, after.jobs[event.job], record.seq)
        self._log.enter(record)
        if event is not None:
            for notice in record.decisions:
                if isinstance(notice, RackRenamed):
                    for part in (self._fleet, self._workload, self._maintenance):
                        part.rename(notice.was, notice.rack)
            self._follow_jobs(before, after, event, record, touched)
            self._follow_fleet(before, after, event, touched)
            self._maintenance.follow(before, after, event)

    def take(self) -> Batch:
        """The rows that are new or changed since the last call."""
        ends_ms = None if self._starts_ms is None else self._changes.now_ms
        return self._changes.take(
            Coverage(self._first_seq, self.seq, self._starts_ms, ends_ms, self._journal)
        )

    def _keep(self, row: Disruption) -> None:
        self._changes.tables["disruptions"][row.job_id, row.seq] = row

    def _follow_jobs(
        self, before: State, after: State, event: Event, record: Record, touched: Touched
    ) -> None:
        workload = self._workload
        for decision in record.decisions:
            workload.follow_decision(decision)
        self._disruptions.follow(before, record, after, self._changes.now_ms)
        for name in touched.jobs:
            old, new = before.jobs.get(name), after.jobs.get(name)
            if (job_id := workload.id_of(name)) is not None:
                self._waiting.follow(after, job_id, name)
            if new is not None:
                workload.follow(before, after, old, new, reshaped=isinstance(event, RackRegistered))
            elif old is not None and (ended := after.ended.get(name)):
                workload.end(before, after, old, ended.outcome)
        if isinstance(event, TeamConfigured):
            workload.follow_team(after, event.team)

    def _follow_fleet(self, before: State, after: State, event: Event, touched: Touched) -> None:
        fleet = self._fleet
        if isinstance(event, RackRegistered):
            fleet.forget_racks(after)
        # Settings decide which nodes count as lent and how many slices fit, on every rack.
        fleet.follow_racks(
            after, views.rack_names(after) if isinstance(event, PolicyChanged) else touched.racks
        )
        match event:
            case NodeFailed():
                fleet.follow_faults(before, after, [event.node], event.reason, event.kind)
            case CommandFailed(node=str(node)):
                fleet.follow_faults(before, after, [node], event.reason)
            case NodeRecovered():
                fleet.follow_faults(before, after, [event.node])
            case RackRegistered() if event.rack in before.rack_numbers:
                fleet.follow_faults(before, after, before.rack_named(event.rack).nodes)

    def _survey(self, state: State) -> None:
        """Look at everything once. Where the open rows say the same already, nothing changes."""
        nothing, workload = initial_state(), self._workload
        for job in state.jobs.values():
            if job.name not in workload.jobs:
                workload.admit(state, job, -job.number)  # a snapshot does not hold the seq of a submission
            workload.follow(nothing, state, None, job, reshaped=False)
        self._waiting.survey(state, ((workload.jobs[job.name].job_id, job) for job in state.jobs.values()))
        for team in state.rosters:
            workload.follow_team(state, team)
        self._fleet.follow_racks(state, views.rack_names(state))
        self._fleet.follow_faults(nothing, state, state.nodes)
