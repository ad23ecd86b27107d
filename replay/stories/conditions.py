"""Finds the first record after which some conditions hold, such as "no-spare" of a job or "down>=3"."""

import operator
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple, get_args

from msgspec import Struct

from keelrack.core import State
from keelrack.core.queries import views
from keelrack.core.rebuilding import trace
from keelrack.events.errors import BadInput, KeelrackError
from keelrack.events.schema import (
    EVENT_TYPES,
    Command,
    PolicyChanged,
    RackRenamed,
    Record,
    Stop,
    StopReason,
    type_of,
)
from keelrack.events.schema.reports import JobState
from keelrack.replay.journal.files import Journal
from keelrack.replay.journal.rebuild import Until, is_since, records_until
from keelrack.replay.stories.story import StoryEntry, Subject, concerns, tell

_JOB_STATES: tuple[str, ...] = get_args(JobState)
_DECISIONS = (
    *map(type_of, get_args(Command)),
    *get_args(StopReason),
    *("hold", "quarantine", "unplaceable", "reject", "alarm"),
)
# What can be counted of each kind of subject, besides the events and decisions that concern it.
_COUNTS: dict[str, tuple[str, ...]] = {
    "job": (*_JOB_STATES, "no_spare"),
    "node": views.NODE_STATES,
    "rack": (*views.NODE_STATES, "no_spare"),
    "cluster": (*views.NODE_STATES, "waiting", "placed", "free_racks"),
}
_TESTS: dict[str, Callable[[int, int], bool]] = {
    ">=": operator.ge,
    "<=": operator.le,
    "!=": operator.ne,
    "==": operator.eq,
    "=": operator.eq,
    ">": operator.gt,
    "<": operator.lt,
}
_CONDITION = re.compile(rf"([a-z._ ]+?) *(?:({'|'.join(_TESTS)}) *([0-9]{{1,9}}))?")


class Condition(NamedTuple):
    """A count and a test of it. A bare name means that there is at least one."""

    name: str
    test: str
    number: int


class Finding(Struct, frozen=True, kw_only=True):
    """`counts` has the value of each condition's count. With `already`, they held before the stretch."""

    seq: int
    time: str
    counts: dict[str, int]
    already: bool
    entry: StoryEntry | None


def parse_condition(text: str, subject: Subject | None) -> Condition:
    kind = subject.kind if subject else "cluster"
    found = _CONDITION.fullmatch(text.strip().lower().replace("-", "_"))
    name = found[1].replace(" ", "_") if found else ""
    if found and name in (*_COUNTS[kind], *_DECISIONS, *EVENT_TYPES):
        return Condition(name, found[2] or ">=", int(found[3] or 1))
    if others := [f"--{other}" for other, names in _COUNTS.items() if name in names and other != "cluster"]:
        raise BadInput(f"the condition {text!r} needs {' or '.join(others)}, to say whom it is about")
    counts = ", ".join(each.replace("_", "-") for each in _COUNTS[kind])
    raise BadInput(
        f"{text!r} is not a condition of {'a' if subject else 'the'} {kind}. Write a name, or a test such as "
        f"'down>=3'. The names are {counts}; an event such as node.failed; and {', '.join(_DECISIONS)}"
    )


def find(
    journal: Journal,
    conditions: Sequence[Condition],
    subject: Subject | None = None,
    *,
    since: Until | None = None,
    until: Until | None = None,
) -> Finding | None:
    """Raises KeelrackError if the subject is in no record that was read."""
    after = journal.start_state()
    watch = _Watch(after, conditions, subject)
    held = _hold(conditions, watch.counts(after, after, None))
    for record in records_until(journal, until):
        before = after
        try:
            after, touched = trace(before, record)
        except BadInput as error:
            raise BadInput(f"{journal.where}: {error}") from None
        watch.follow(after, record, touched.racks)
        counts = watch.counts(before, after, record)
        already, held = held and watch.of_state, _hold(conditions, counts)
        if held and counts is not None and is_since(record, since):
            entry = tell(before, record, subject) or tell(before, record)
            return Finding(seq=record.seq, time=record.time, counts=counts, already=already, entry=entry)
    if subject and not watch.seen:
        raise KeelrackError(f"{journal.name} has no {subject.kind} {subject.name!r}")
    return None


def _hold(conditions: Sequence[Condition], counts: dict[str, int] | None) -> bool:
    return counts is not None and all(_TESTS[test](counts[name], number) for name, test, number in conditions)


class _Watch:
    """Counts what the conditions ask about, looking again only at the racks that a record touched."""

    def __init__(self, start: State, conditions: Sequence[Condition], subject: Subject | None) -> None:
        self._subject = subject
        self._names = {each.name for each in conditions}
        self.of_state = self._names.isdisjoint((*_DECISIONS, *EVENT_TYPES))
        self.seen = False
        self._by_rack: dict[str, Counter[str]] = {}
        self._nodes: Counter[str] = Counter()
        self._counts_nodes = subject is None and not self._names.isdisjoint(views.NODE_STATES)
        self._recount(start, views.rack_names(start))

    def follow(self, state: State, record: Record, racks: Sequence[str]) -> None:
        renamed = [each.was for each in record.decisions if isinstance(each, RackRenamed)]
        everywhere = renamed or isinstance(record.event, PolicyChanged)
        self._recount(state, [*renamed, *views.rack_names(state)] if everywhere else racks)

    def counts(self, before: State, after: State, record: Record | None) -> dict[str, int] | None:
        """None while the subject does not exist."""
        if (counts := self._standing(after)) is None:
            return None
        self.seen = True
        if record and not self.of_state:
            in_event, decisions = concerns(before, record, self._subject)
            counts.update([type_of(record.event)] if in_event and record.event else [])
            counts.update(map(type_of, decisions))
            counts.update(each.reason for each in decisions if isinstance(each, Stop))
        return {name: counts[name] for name in sorted(self._names)}

    def _standing(self, state: State) -> Counter[str] | None:
        if self._subject is None:
            if self._names.isdisjoint(("waiting", "placed", "free_racks")):
                return self._nodes.copy()
            now = views.gauges(state)
            more = {"waiting": now.waiting_jobs, "placed": now.placed_jobs, "free_racks": now.free_racks}
            return self._nodes + Counter(more)
        kind, name = self._subject
        if kind == "job":
            if (job := views.job_status(state, name)) is None:
                return None
            racks = {part.rack for part in job.slices} if "no_spare" in self._names else ()
            return Counter({job.state: 1, "no_spare": sum(_nodes(state, each)["no_spare"] for each in racks)})
        if kind == "rack":
            return _nodes(state, name) or None
        rack = views.rack_status(state, views.rack_of(state, name) or "")
        return Counter(node.state for node in rack.nodes if node.node == name) if rack else None

    def _recount(self, state: State, racks: Sequence[str]) -> None:
        for rack in racks if self._counts_nodes else ():
            self._nodes.subtract(self._by_rack.get(rack, {}))
            self._by_rack[rack] = _nodes(state, rack)
            self._nodes.update(self._by_rack[rack])


def _nodes(state: State, name: str) -> Counter[str]:
    """A rack's nodes by state. `no_spare` is 1 if none of them stands ready to replace one that fails."""
    if name not in state.rack_numbers or not (rack := state.rack_named(name)).nodes:
        return Counter()
    counts = Counter[str]({kind: mask.bit_count() for kind, mask in views.node_masks(state, rack).items()})
    counts["no_spare"] = int(not any(counts[kind] for kind in ("spare", "lent", "free")))
    return counts
