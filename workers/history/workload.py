"""Follows jobs in the core's books: where each stands, the nodes that it is on, and its team's use."""

from operator import attrgetter
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from keelrack.core import State
from keelrack.core.bits import GpuMask, first, select
from keelrack.core.books.jobs import Job
from keelrack.core.books.racks import Stay
from keelrack.core.queries import views
from keelrack.events.schema import Decision, Event, JobEnded, JobSubmitted, Outcome, Place
from keelrack.events.schema.decisions import LayoutCommand
from keelrack.workers.history.changes import Changes, OpenRows, Timeline
from keelrack.workers.history.rows import Allocation, JobRow, JobStretch, TeamStretch

_Event = TypeVar("_Event", bound=Event | None)


def without_env(event: _Event) -> _Event:
    """Environments hold passwords more often than they should, and analysts get the whole database."""
    if isinstance(event, JobSubmitted) and event.run is not None and event.run.env:
        return replace(event, run=replace(event.run, env={}))
    return event


class Workload:
    """`jobs` has the row of each job that has not ended, by name."""

    def __init__(self, changes: Changes, open_rows: OpenRows) -> None:
        self.jobs = {row.job: row for row in msgspec.convert(open_rows.get("jobs", []), list[JobRow])}
        self._changes = changes
        self._states = Timeline(changes, open_rows, "job_history", JobStretch, attrgetter("job_id"))
        self._stays = Timeline(changes, open_rows, "allocations", Allocation, attrgetter("job_id", "node"))
        self._teams = Timeline(changes, open_rows, "team_history", TeamStretch, attrgetter("team"))

    def id_of(self, name: str | None) -> int | None:
        row = self.jobs.get(name) if name else None
        return None if row is None else row.job_id

    def admit(self, state: State, job: Job, job_id: int) -> None:
        spec = without_env(job.spec)
        row = JobRow(
            job_id=job_id,
            job=job.name,
            team=spec.team,
            priority=spec.priority,
            nodes=spec.nodes,
            gpus=views.least_gpus(state, job) or None,
            whole_nodes=spec.gpus is None,
            slice_size=spec.slice_size,
            spares=spec.spares,
            preemptible=spec.preemptible,
            movable=spec.movable,
            time_limit_s=spec.time_limit_s,
            checkpoint_interval_s=spec.checkpoint_interval_s,
            selector=spec.selector,
            same=spec.same,
            spread=spec.spread,
            run=spec.run,
            submitted_at=job.submitted_ms,
            user=spec.user,
            recovery=spec.recovery,
            group=spec.group,
            max_running=spec.max_running,
            max_disrupted=spec.max_disrupted,
            after=spec.after,
            after_any=spec.after_any,
            exclude=spec.exclude,
            warm_spares=spec.warm_spares,
            metadata=spec.metadata,
        )
        self._put(row)

    def follow(self, before: State, after: State, old: Job | None, new: Job, *, reshaped: bool) -> None:
        """With `reshaped`, racks have changed members, so equal masks need not mean the same nodes."""
        row = self.jobs[new.name]
        latest = replace(
            row,
            state=views.job_state(new),
            priority=new.spec.priority,
            gpus=new.gpus if new.gpus and (old or row.placed_at is None) else row.gpus,
            time_limit_s=new.spec.time_limit_s,
            placed_at=new.stint.placed_ms if row.placed_at is None and new.orders.issued else row.placed_at,
            started_at=new.stint.working_ms
            if row.started_at is None and new.stint.announced
            else row.started_at,
        )
        if latest != row:
            self._put(latest)
        self._states.set(JobStretch(row.job_id, row.job, latest.state))
        self._move(row, before, after, old.stays if old else (), new.stays, reshaped)
        if new.gpus != (old.gpus if old else 0):
            self.follow_team(after, row.team)

    def follow_decision(self, decision: Decision) -> None:
        """The caller owes that the job has not been ended yet."""
        if isinstance(decision, Place) and self.jobs[decision.job].placed_at is None:
            self._put(replace(self.jobs[decision.job], estimate_s=decision.estimate_s))
        match decision:
            case LayoutCommand(recovery=str()) if decision.recovery != self.jobs[decision.job].recovery:
                self._put(replace(self.jobs[decision.job], recovery=decision.recovery))
            case JobEnded(exit_code=int()):
                self._put(replace(self.jobs[decision.job], exit_code=decision.exit_code))

    def rename(self, was: str, rack: str) -> None:
        """Jobs stay where they are, so their allocations go on unbroken."""
        self._stays.amend(lambda row: replace(row, rack=rack) if row.rack == was else row)

    def end(self, before: State, after: State, old: Job, outcome: Outcome) -> None:
        row = self.jobs[old.name]
        self._put(replace(row, state="ended", outcome=outcome, ended_at=self._changes.now_ms))
        del self.jobs[old.name]
        self._states.end(row.job_id)
        self._move(row, before, after, old.stays, (), reshaped=False)
        self.follow_team(after, row.team)

    def follow_team(self, state: State, team: str) -> None:
        used = state.team_gpus.get((team, False), 0) + state.team_gpus.get((team, True), 0)
        limits, roster = state.teams.get(team), state.rosters.get(team)
        longest_s = getattr(roster, "max_time_limit_s", None)
        if limits is not None:
            self._teams.set(TeamStretch(team, used, limits.quota_gpus, limits.cap_gpus, longest_s))
        elif used or longest_s:
            self._teams.set(TeamStretch(team, used, None, None, longest_s))
        else:
            self._teams.end(team)

    def _put(self, row: JobRow) -> None:
        self.jobs[row.job] = self._changes.tables["jobs"][row.job_id] = row

    def _move(
        self,
        row: JobRow,
        before: State,
        after: State,
        old: tuple[Stay, ...],
        new: tuple[Stay, ...],
        reshaped: bool,
    ) -> None:
        if not reshaped:
            if old == new:
                return
            if old and new:  # a swap in a job of 200 racks is a matter of one of them
                racks = {stay.rack for stay in set(old).symmetric_difference(new)}
                old, new = (tuple(stay for stay in each if stay.rack in racks) for each in (old, new))
        now_on = _nodes_of(after, new)
        for node in _nodes_of(before, old):
            if node not in now_on:
                self._stays.end((row.job_id, node))
        for node, (rack, gpus) in now_on.items():
            self._stays.set(Allocation(row.job_id, row.job, row.team, node, rack, gpus.bit_count()))


def _nodes_of(state: State, stays: tuple[Stay, ...]) -> dict[str, tuple[str, int]]:
    """Each node's rack, and the set of its GPUs that the stays have."""
    nodes: dict[str, tuple[str, int]] = {}
    for stay in stays:
        rack = state.racks[stay.rack]
        gpus = int(stay.gpus or first(GpuMask, rack.gpus))
        for node in select(rack.nodes, stay.nodes):
            nodes[node] = rack.name, gpus | nodes[node][1] if node in nodes else gpus
    return nodes
