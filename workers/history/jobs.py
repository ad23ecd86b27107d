"""Follows jobs in the core's books: where each stands, the nodes that it is on, and its team's use."""

from typing import TypeVar

from msgspec.structs import replace

from keelrack.core import State
from keelrack.core.bits import GpuMask, first, select
from keelrack.core.books.jobs import Job
from keelrack.core.books.racks import Stay
from keelrack.core.queries import views
from keelrack.events.schema import Decision, Event, JobEnded, JobSubmitted, Outcome, Place
from keelrack.events.schema.decisions import LayoutCommand
from keelrack.workers.history.rows import OpenRows, PendingRows, Row, row_of

_Event = TypeVar("_Event", bound=Event | None)
_Stays = tuple[Stay, ...]


def without_env(event: _Event) -> _Event:
    """Environments hold passwords more often than they should, and analysts get the whole database."""
    if isinstance(event, JobSubmitted) and event.run is not None and event.run.env:
        return replace(event, run=replace(event.run, env={}))
    return event


class JobRows:
    """`rows` has an open row for each job that has not ended, by name."""

    def __init__(self, pending: PendingRows) -> None:
        self._pending = pending
        self.rows, self._states = OpenRows(pending, "jobs"), OpenRows(pending, "job_history")
        self.allocations, self._teams = OpenRows(pending, "allocations"), OpenRows(pending, "team_history")

    def id_of(self, name: str | None) -> int | None:
        return row["job_id"] if (row := self.rows.open.get(name)) else None

    def admit(self, state: State, job: Job, job_id: int) -> None:
        row = row_of("jobs", without_env(job.spec), job_id=job_id, submitted_at=job.submitted_ms)
        row["gpus"], row["whole_nodes"] = views.least_gpus(state, job) or None, job.spec.gpus is None
        self.rows.add(row)

    def follow(self, before: State, after: State, old: Job | None, new: Job, *, reshaped: bool) -> None:
        """With `reshaped`, racks have changed members, so equal masks need not mean the same nodes."""
        row, state = self.rows.open[new.name], views.job_state(new)
        if old is None or state != row["state"]:
            self._states.set({"job_id": row["job_id"], "job": new.name, "state": state})
            self.rows.update(row, state=state)
        if old is None or new.spec is not old.spec:
            self.rows.update(row, priority=new.spec.priority, time_limit_s=new.spec.time_limit_s)
        if new.gpus not in (0, row["gpus"]) and (old or row["placed_at"] is None):
            self.rows.update(row, gpus=new.gpus)
        if row["placed_at"] is None and new.orders.issued:
            self.rows.update(row, placed_at=new.placement.placed_ms)
        if row["started_at"] is None and new.placement.announced:
            self.rows.update(row, started_at=new.placement.working_ms)
        if (stays := old.stays if old else ()) != new.stays or reshaped:
            self._move(row, before, after, stays, new.stays, reshaped)
        if new.gpus != (old.gpus if old else 0):
            self.follow_team(after, row["team"])

    def follow_decision(self, decision: Decision) -> None:
        """The caller owes that the job has not been ended yet."""
        if isinstance(decision, LayoutCommand):
            row = self.rows.open[decision.job]
            if decision.recovery:
                self.rows.update(row, recovery=decision.recovery)
            if isinstance(decision, Place) and row["placed_at"] is None:
                self.rows.update(row, estimate_s=decision.estimate_s)
        elif isinstance(decision, JobEnded) and decision.exit_code is not None:
            self.rows.update(self.rows.open[decision.job], exit_code=decision.exit_code)

    def end(self, before: State, after: State, old: Job, outcome: Outcome) -> None:
        row = self.rows.open.pop(old.name)
        self.rows.update(row, state="ended", outcome=outcome, ended_at=self._pending.now_ms)
        self._states.end(row["job_id"])
        self._move(row, before, after, old.stays, (), reshaped=False)
        self.follow_team(after, row["team"])

    def follow_team(self, state: State, team: str) -> None:
        used = state.team_gpus.get((team, False), 0) + state.team_gpus.get((team, True), 0)
        limits, roster = state.teams.get(team), state.rosters.get(team)
        quota, cap = (limits.quota_gpus, limits.cap_gpus) if limits else (None, None)
        longest_s = roster and roster.max_time_limit_s
        if limits or used or longest_s:
            caps = {"quota_gpus": quota, "cap_gpus": cap, "max_time_limit_s": longest_s}
            self._teams.set({"team": team, "gpus_used": used, **caps})
        else:
            self._teams.end(team)

    def _move(self, row: Row, before: State, after: State, old: _Stays, new: _Stays, reshaped: bool) -> None:
        if old and new and not reshaped:  # a swap in a job of 200 racks is a matter of one of them
            racks = {stay.rack for stay in set(old).symmetric_difference(new)}
            old, new = (tuple(stay for stay in each if stay.rack in racks) for each in (old, new))
        job_id, job, team = row["job_id"], row["job"], row["team"]
        now_on = _nodes_of(after, new)
        for stay in old:
            for node in select(before.racks[stay.rack].nodes, stay.nodes):
                if node not in now_on:
                    self.allocations.end((job_id, node))
        for node, (rack, gpus) in now_on.items():
            self.allocations.set(
                {
                    "job_id": job_id,
                    "job": job,
                    "team": team,
                    "node": node,
                    "rack": rack,
                    "gpus": gpus.bit_count(),
                }
            )


def _nodes_of(state: State, stays: _Stays) -> dict[str, tuple[str, int]]:
    """Each node's rack, and the set of its GPUs that the stays have."""
    nodes: dict[str, tuple[str, int]] = {}
    for stay in stays:
        rack = state.racks[stay.rack]
        gpus = int(stay.gpus or first(GpuMask, rack.gpus))
        for node in select(rack.nodes, stay.nodes):
            nodes[node] = rack.name, gpus | nodes[node][1] if node in nodes else gpus
    return nodes
