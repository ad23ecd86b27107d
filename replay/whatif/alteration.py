"""The change that a what-if makes, and the input of the past with that change made."""

from collections.abc import Iterable, Iterator
from itertools import count, islice
from typing import NamedTuple

from msgspec import Struct, structs

from keelrack.core.queries import views
from keelrack.events import words
from keelrack.events.errors import BadInput
from keelrack.events.schema import (
    CommandFailed,
    Event,
    JobSubmitted,
    NodeFailed,
    NodeRecovered,
    PolicyChanged,
    RackRegistered,
    Record,
    SettingsChange,
    TeamConfigured,
    limits,
)
from keelrack.replay.simulator.hardware import usual_racks
from keelrack.replay.stories.sentences import describe_settings
from keelrack.replay.whatif.past import Past, RecordedJob


class Change(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Settings and quotas hold from the start, whatever the journal set later.

    A quota of None takes the team's away. A fault to drop is a node, a rack or the number of a record,
    and a job is a name or an id. Added racks are like the commonest one, and never fail. A negative
    number of them takes away the last racks of that kind.
    """

    settings: SettingsChange = SettingsChange()
    quotas: dict[str, int | None] = {}
    drop_faults: tuple[str, ...] = ()
    drop_jobs: tuple[str, ...] = ()
    add_racks: int = 0

    def in_words(self) -> list[str]:
        said = describe_settings(self.settings)
        for team, gpus in self.quotas.items():
            quota = "no quota" if gpus is None else f"a quota of {words.count(gpus, 'GPU')}"
            said.append(f"{quota} for team {team}")
        said += [f"no fault {'at record' if each.isdigit() else 'on'} {each}" for each in self.drop_faults]
        said += [f"no job {each}" for each in self.drop_jobs]
        racks = words.count(abs(self.add_racks), "more rack" if self.add_racks > 0 else "fewer rack")
        return said + [racks] * bool(self.add_racks)


class _Fault(NamedTuple):
    """A record that opens a fault. For a fault that was open at the start, `seq` is 0."""

    seq: int
    node: str
    fault: str


class Alteration:
    """Applies a change to one past. A name that the past does not have raises BadInput."""

    def __init__(self, past: Past, change: Change) -> None:
        self._past, self._change, self._end = past, change, past.ledger.state
        self.dropped_jobs = {run.job_id for name in change.drop_jobs for run in self._runs_called(name)}
        faults = list(self._faults()) if change.drop_faults else []
        self._dropped = {fault for name in change.drop_faults for fault in self._faults_at(name, faults)}
        self.dropped_records = {fault.seq for fault in self._dropped}
        self.mended_nodes = {fault.node for fault in self._dropped}
        self._racks = self._new_racks()
        self._gone = self._racks_taken_away()
        self._check_teams()

    def opening(self) -> Iterator[Event]:
        """The events that bring the change about, before the first record."""
        start, change = self._past.start, self._change
        if change.settings != SettingsChange():
            yield PolicyChanged(settings=change.settings)
        teams = {team.team: team for team in views.teams(start, start.now_ms)}
        for name in change.quotas:
            event = TeamConfigured(team=name)
            if team := teams.get(name):
                kept = ("cap_gpus", "members", "max_priority", "max_time_limit_s")
                event = structs.replace(event, **{field: getattr(team, field) for field in kept})
            yield self.altered(event)
        yield from (NodeRecovered(node=f.node, fault=f.fault) for f in sorted(self._dropped) if not f.seq)
        if views.rack_names(start):
            yield from self._racks.pop(None, ())
        yield from (RackRegistered(rack=name, nodes=()) for name in self._gone if name in start.rack_numbers)

    def altered(self, event: Event) -> Event:
        settings, quotas = self._change.settings, self._change.quotas
        match event:
            case PolicyChanged():
                given = {name: value for name, value in structs.asdict(settings).items() if value is not None}
                return structs.replace(event, settings=structs.replace(event.settings, **given))
            case JobSubmitted() if settings.spares == 0:  # "no spares" means for anybody
                return structs.replace(event, spares=None)
            case RackRegistered() if event.rack in self._gone:
                return structs.replace(event, nodes=())
            case TeamConfigured() if event.team in quotas:
                quota, cap = quotas[event.team], event.cap_gpus
                cap = cap if cap is None or quota is None else max(cap, quota)
                return structs.replace(event, quota_gpus=quota, cap_gpus=cap)
        return event

    def following(self, record: Record) -> Iterable[Event]:
        """New racks join right after the one that they copy."""
        return self._racks.pop(record.seq, ())

    def _runs_called(self, name: str) -> list[RecordedJob]:
        runs = [*self._past.under_way, *self._past.submitted.values()]
        found = [run for run in runs if run.name == name] or [run for run in runs if str(run.job_id) == name]
        if not found:
            raise BadInput(f"{self._past.name} has no job with the name or the id {name!r} to drop")
        return found

    def _faults(self) -> Iterator[_Fault]:
        for name, known in self._past.start.nodes.items():
            yield from (_Fault(0, name, fault) for fault in known.faults)
        for record in self._past.records:
            match record.event if record.accepted else None:
                case NodeFailed(node=node, fault=fault):
                    yield _Fault(record.seq, node, fault)
                case CommandFailed(node=str(node)):
                    yield _Fault(record.seq, node, "command")

    def _faults_at(self, name: str, faults: list[_Fault]) -> list[_Fault]:
        nodes = {name, *(self._end.rack_named(name).nodes if name in self._end.rack_numbers else ())}
        if found := [fault for fault in faults if fault.node in nodes]:
            return found
        if first := next((fault for fault in faults if fault.seq and str(fault.seq) == name), None):
            # A monitor may report a fault again and again until the node recovers.
            later = self._past.records[first.seq - self._past.after_seq :]
            until = next((each.seq for each in later if _closes(each.event, first)), limits.COUNTER)
            return [fault for fault in faults if fault[1:] == first[1:] and first.seq <= fault.seq < until]
        raise BadInput(
            f"{self._past.name} has no fault to drop at {name!r}; give a node or a rack that failed, "
            "or the number of a failure's record"
        )

    def _check_teams(self) -> None:
        start = self._past.start
        known = {getattr(record.event, "team", "") for record in self._past.records}
        known |= {team.team for team in views.teams(start, start.now_ms)}
        known |= {job.spec.team for job in start.jobs.values()}
        for team in self._change.quotas:
            if team not in known - {""}:
                teams = words.listing(sorted(known - {""}))
                raise BadInput(f"{self._past.name} has no team {team!r}; its teams are {teams}")

    def _racks_taken_away(self) -> list[str]:
        if (fewer := -self._change.add_racks) <= 0:
            return []
        alike = [rack.name for rack in usual_racks(self._end)]
        if fewer >= len(alike):
            raise BadInput(
                f"{self._past.name} has {words.count(len(alike), 'rack')} of the commonest kind, "
                f"and one must stay, so {fewer:,} cannot be taken away"
            )
        return alike[-fewer:]

    def _new_racks(self) -> dict[int | None, list[RackRegistered]]:
        """By the record that they follow, or None if the rack that they copy was there from the start."""
        if (racks := self._change.add_racks) <= 0:
            return {}
        if (model := next(iter(usual_racks(self._end)), None)) is None:
            raise BadInput("the journal registers no rack for the new ones to be like")
        if racks * len(model.nodes) + len(self._end.nodes) > limits.CLUSTER_NODES:
            raise BadInput(f"{racks:,} more racks are over the limit of {limits.CLUSTER_NODES:,} nodes")
        if racks + len(self._end.racks) > limits.CLUSTER_RACKS:
            raise BadInput(f"{racks:,} more racks are over the limit of {limits.CLUSTER_RACKS:,} racks")
        joins = (
            record.seq
            for record in self._past.records
            if record.accepted
            and isinstance(record.event, RackRegistered)
            and record.event.rack == model.name
        )
        names = (name for number in count(1) if (name := f"what-if-{number}") not in self._end.rack_numbers)
        added = [
            RackRegistered(
                rack=name,
                nodes=tuple(f"{name}-n{number}" for number in range(1, len(model.nodes) + 1)),
                gpus_per_node=model.gpus,
                labels=model.labels,
            )
            for name in islice(names, racks)
        ]
        return {None if model.name in views.rack_names(self._past.start) else next(joins): added}


def _closes(event: Event | None, fault: _Fault) -> bool:
    return isinstance(event, NodeRecovered) and event.node == fault.node and event.fault in (fault.fault, "*")
