"""The inputs of a transcript: a scene that is set as a journal had it, and the events that followed.

Racks, nodes, jobs, teams, users, faults and labels' values get plain names, and free text is left out.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple, TypeVar

from msgspec import structs

from keelrack.core import State
from keelrack.core.queries import views
from keelrack.events.schema import (
    ClockTicked,
    Event,
    JobProgressed,
    JobSubmitted,
    MaintenancePlanned,
    NodeCordoned,
    NodeFailed,
    PolicyChanged,
    RackRegistered,
    Record,
    Settings,
    SettingsChange,
    Slice,
    TeamConfigured,
    limits,
    to_ms,
)
from keelrack.events.schema.reports import Status
from keelrack.replay.journal.decide import CommandReport
from keelrack.replay.journal.redact import redact_run
from keelrack.replay.transcripts.answers import START_MS


class Placed(NamedTuple):
    """A job that runs on these very nodes, wherever the policy would put it."""

    job: JobSubmitted
    slices: tuple[Slice, ...]


class Wait(NamedTuple):
    seconds: int


class Confirm(NamedTuple):
    """Confirms a job's oldest open command, or with no job all commands until none is open."""

    job: str | None = None


class Reply(NamedTuple):
    """A report on the command that is `behind` the job's newest, whatever number it has in the transcript."""

    report: CommandReport
    behind: int


Input = Event | Placed | Wait | Confirm | Reply
_Event = TypeVar("_Event", bound=Event)

# A plain name is the first letter of its kind and a number, but for maintenance and labels' values.
_PREFIXES = {"name": "m", "label": "v"}
_MEANINGFUL = {("team", "default"), ("fault", "default"), ("fault", "*"), ("fault", "command")}
_LEFT_OUT = ("source", "id", "time", "metadata", "generation_floor", "kind", "job_id")


class Scene:
    """`inputs` lead to a state like the first of `moments`, and then through their records."""

    def __init__(self, moments: Sequence[tuple[State, Record]]) -> None:
        start = moments[0][0]
        self._names: defaultdict[str, dict[str, str]] = defaultdict(dict)
        self._nodes: dict[str, str] = {}
        self._sizes: defaultdict[str, int] = defaultdict(int)
        status = views.status(start, start.now_ms, limits.CLUSTER_JOBS)
        timed = [*_setting(start, status), *_following(moments)]
        self._origin_ms = min(time_ms for time_ms, _ in timed if time_ms)
        self.inputs: list[Input] = []
        now_s = 0
        for time_ms, each in timed:
            # Rounding up keeps a deadline from slipping past the tick that it brought.
            if (at_s := -((self._origin_ms - time_ms) // 1000)) > now_s:
                self.inputs.append(Wait(at_s - now_s))
                now_s = at_s
            if not isinstance(each, ClockTicked):
                self.inputs.append(self._renamed(each))

    def name(self, kind: str, name: str) -> str:
        names = self._names[kind]
        if (kind, name) in _MEANINGFUL:
            return name
        return names.setdefault(name, f"{_PREFIXES.get(kind, kind[0])}{len(names)}")

    def _node(self, node: str, rack: str = "r") -> str:
        if node not in self._nodes:
            self._nodes[node] = f"{rack}n{self._sizes[rack]}"
            self._sizes[rack] += 1
        return self._nodes[node]

    def _renamed(self, each: Input) -> Input:
        match each:
            case Placed(job, slices):
                parts = (
                    Slice(self.name("rack", part.rack), tuple(map(self._node, part.nodes)), part.gpus)
                    for part in slices
                )
                return Placed(self._plain(job), tuple(parts))
            case Reply(report, behind):
                return Reply(self._plain(report), behind)
            case Wait() | Confirm():
                return each
        return self._plain(each)

    def _plain(self, event: _Event) -> _Event:
        fields = structs.asdict(event).items()
        return structs.replace(event, **{field: self._value(event, field, value) for field, value in fields})

    def _value(self, event: Event, field: str, value: Any) -> Any:
        if value is None or field in _LEFT_OUT:
            return None
        match field:
            case "reason":
                return ""
            case "job" | "team" | "user" | "fault" | "name" | "rack" | "group":
                return self.name(field, value)
            case "node" | "on_node":
                return self._node(value)
            case "nodes" if isinstance(event, RackRegistered):
                return tuple(self._node(node, self.name("rack", event.rack)) for node in value)
            case "after" | "after_any" | "members":
                return tuple(self.name("user" if field == "members" else "job", name) for name in value)
            case "exclude":
                return tuple(map(self._node, value))
            case "labels" | "selector":
                return {label: self.name("label", text) for label, text in value.items()}
            case "starts" | "ends":
                return _time(to_ms(value) - self._origin_ms + START_MS)
            case "run":
                return redact_run(value)
        return value


def _setting(state: State, status: Status) -> Iterator[tuple[int, Input]]:
    """Jobs are placed as long ago as they were, since their age decides who may be moved. 0 is "at once"."""
    usual = Settings()
    unusual = {k: v for k, v in structs.asdict(status.settings).items() if v != getattr(usual, k)}
    # Neither may keep the scene from being set.
    last = {name: unusual.pop(name) for name in ("paused", "known_teams_only") if name in unusual}
    yield 0, PolicyChanged(settings=SettingsChange(**unusual))
    for rack in status.racks:
        nodes = tuple(node.node for node in rack.nodes)
        labels, gpus = rack.labels, rack.gpus_per_node
        yield 0, RackRegistered(rack=rack.rack, nodes=nodes, gpus_per_node=gpus, labels=labels)
    for team in status.teams:
        limit = {name: getattr(team, name) for name in ("quota_gpus", "cap_gpus", "max_time_limit_s")}
        if any(each is not None for each in limit.values()) or "known_teams_only" in last:
            yield 0, TeamConfigured(team=team.team, **limit)
    jobs = [(job, state.jobs[job.job]) for job in status.jobs]
    present = {job.job for job in status.jobs}
    for job, kept in sorted(jobs, key=lambda pair: pair[0].placed_ms or 0):
        if job.slices:
            yield job.placed_ms or 0, Placed(structs.replace(kept.spec, after=(), after_any=()), job.slices)
    for event in _troubles(state, status):
        yield 0, event
    for job, kept in sorted(jobs, key=lambda pair: pair[0].job_id):
        if not job.slices and kept.outcome is None:
            awaited = {name for _, name in kept.wait.awaits} & present
            after, after_any = (
                tuple(name for name in names if name in awaited)
                for names in (kept.spec.after, kept.spec.after_any)
            )
            yield job.submitted_ms, structs.replace(kept.spec, after=after, after_any=after_any)
            yield 0, Confirm()
    if last:
        yield 0, PolicyChanged(settings=SettingsChange(**last))
    yield status.time_ms, Confirm()


def _troubles(state: State, status: Status) -> Iterator[Event]:
    """A cordon stands in for a quarantine, which only the policy can impose."""
    draining = {job.job for job in status.jobs if state.jobs[job.job].draining}
    for rack in status.racks:
        if rack.cordoned:
            yield NodeCordoned(rack=rack.rack, drain=any(draining.intersection(n.jobs) for n in rack.nodes))
        for node in rack.nodes:
            if node.cordoned or node.quarantined or node.suspicions:
                yield NodeCordoned(node=node.node, drain=bool(draining.intersection(node.jobs)))
            yield from (NodeFailed(node=node.node, fault=fault) for fault in node.faults)
    for each in status.maintenance:
        ends = None if each.ends_ms is None else _time(each.ends_ms)
        yield MaintenancePlanned(
            name=each.name, starts=_time(each.starts_ms), ends=ends, node=each.node, rack=each.rack
        )


def _following(moments: Iterable[tuple[State, Record]]) -> Iterator[tuple[int, Input]]:
    for before, record in moments:
        event = record.event if record.accepted else None
        if isinstance(event, CommandReport):
            behind = sum(each > event.generation for each in before.jobs[event.job].orders.issued)
            yield record.time_ms, Reply(event, behind)
        elif event and not isinstance(event, JobProgressed):
            yield record.time_ms, event


def _time(time_ms: int) -> datetime:
    return datetime.fromtimestamp(time_ms // 1000, UTC)
