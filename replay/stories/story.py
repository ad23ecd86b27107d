"""The story of one job, node or rack: the records that concern it, each decision under its cause."""

from typing import Literal, NamedTuple

from msgspec import Struct

from keelrack.core import State
from keelrack.core.queries import views
from keelrack.events import schema
from keelrack.events.schema import BaseCommand, Decision, Event, Hold, Record, Slice, Stop, Swap, type_of
from keelrack.replay.stories.sentences import decision_sentence, event_sentence, layout_of

_Window = schema.MaintenanceBegan | schema.MaintenanceEnded
_End = schema.JobCompleted | schema.JobCancelled
_NodeNews = schema.NodeFailed | schema.NodeRecovered | schema.NodeCordoned | schema.NodeUncordoned
_Move = Swap | schema.Relocate | schema.Defrag
_Setback = schema.Quarantine | schema.Unplaceable | schema.Reject | schema.Alarm


class Subject(NamedTuple):
    kind: Literal["job", "node", "rack"]
    name: str


class ToldDecision(Struct, frozen=True):
    """A decision in words."""

    type: str
    text: str


class StoryEntry(Struct, frozen=True, kw_only=True):
    """A record in words. `type` is its event's, and `more` counts its commands that concern others."""

    seq: int
    time: str
    type: str | None
    text: str
    decisions: tuple[ToldDecision, ...]
    more: int
    incident: bool


def tell(before: State, record: Record, subject: Subject | None = None) -> StoryEntry | None:
    """The record as far as it concerns the subject, or None if it does not. No subject: all of it."""
    concerned, chosen = concerns(before, record, subject)
    if not concerned and not chosen:
        return None
    said = ((type_of(each), decision_sentence(each, before, record.time_ms)) for each in chosen)
    lines = tuple(ToldDecision(kind, text) for kind, text in said if text)
    if not lines and isinstance(record.event, schema.ClockTicked):
        return None
    commands = [sum(isinstance(each, BaseCommand) for each in some) for some in (record.decisions, chosen)]
    return StoryEntry(
        seq=record.seq,
        time=record.time,
        type=type_of(record.event) if record.event else None,
        text=event_sentence(record, before),
        decisions=lines,
        more=commands[0] - commands[1],
        incident=(concerned and _is_trouble(record.event)) or any(map(_is_upset, chosen)),
    )


def concerns(before: State, record: Record, subject: Subject | None) -> tuple[bool, list[Decision]]:
    """Whether the record's event concerns the subject, and which of its decisions do."""
    concerned = subject is None or (record.event is not None and _in_event(subject, record.event, before))
    # A decision that is about nothing in particular, such as a reject, belongs to its event.
    chosen = [
        each
        for each in record.decisions
        if subject is None or _in_decision(subject, each, before) or (concerned and _is_answer(each))
    ]
    return concerned, chosen


def is_incident(record: Record) -> bool:
    """Whether a record is more than the routine of jobs coming and going."""
    return _is_trouble(record.event) or any(map(_is_upset, record.decisions))


def reach(before: State, event: Event | None) -> tuple[list[str], list[str]]:
    """The racks and the jobs whose stories may hold an event that neither names them nor changes them."""
    if isinstance(event, _End):
        return [part.rack for part in layout_of(before, event.job)], []
    node = getattr(event, "node", None)
    name = views.rack_of(before, node) if node else getattr(event, "rack", None)
    if name is None or name not in before.rack_numbers:
        return [], []
    return [name], [stay.job for stay in before.rack_named(name).stays]


def _is_trouble(event: Event | None) -> bool:
    if isinstance(event, schema.JobCompleted):
        return event.outcome == "failed"
    return isinstance(event, _NodeNews | schema.CommandFailed)


def _is_upset(decision: Decision) -> bool:
    if isinstance(decision, Stop):
        return decision.reason in ("failed", "no_capacity", "command_failed")
    return isinstance(decision, _Move | _Setback | _Window)


def _is_answer(decision: Decision) -> bool:
    return not hasattr(decision, "job") and not isinstance(decision, schema.Quarantine | _Window)


def _in_event(subject: Subject, event: Event, before: State) -> bool:
    kind, name = subject
    if getattr(event, kind, None) == name:
        return True
    node, rack = getattr(event, "node", None), getattr(event, "rack", None)
    if kind == "job":
        layout = layout_of(before, name) if node or rack else ()
        if isinstance(event, schema.RackRegistered):  # it matters if it takes a node of the job's away
            ours = ((part.rack == rack, each) for part in layout for each in part.nodes)
            return any(here != (each in event.nodes) for here, each in ours)
        return any(part.rack == rack or node in part.nodes for part in layout)
    if isinstance(event, _End):
        return bool(_places(subject, layout_of(before, event.job)))
    named = event.nodes if isinstance(event, schema.RackRegistered) else (node,) if node else ()
    if kind == "node":
        return name in named or (rack is not None and views.rack_of(before, name) == rack)
    return any(views.rack_of(before, each) == name for each in named)


def _in_decision(subject: Subject, decision: Decision, before: State) -> bool:
    kind, name = subject
    if isinstance(decision, _Window):
        return _in_event(subject, schema.NodeCordoned(node=decision.node, rack=decision.rack), before)
    if kind == "job":
        moved = [move.job for move in decision.moves] if isinstance(decision, Hold) else []
        return name in (getattr(decision, "job", None), getattr(decision, "for_job", None), *moved)
    match decision:
        case schema.Quarantine(node=node):
            return name == (node if kind == "node" else views.rack_of(before, node))
        case Swap() if decision.failed == decision.replacement:
            return name == (decision.failed if kind == "node" else views.rack_of(before, decision.failed))
        case BaseCommand():
            # A big job's command concerns only the places that it gains or gives up.
            old, new = (_places(subject, each) for each in (layout_of(before, decision.job), decision.slices))
            return old != new
        case Hold():
            return bool(_places(subject, decision.slices))
    return False


def _places(subject: Subject, slices: tuple[Slice, ...]) -> set[str]:
    """The subject's nodes among the slices'."""
    if subject.kind == "rack":
        return {node for part in slices if part.rack == subject.name for node in part.nodes}
    return {subject.name for part in slices if subject.name in part.nodes}
