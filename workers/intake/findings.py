"""What every health reader gives back, and how that becomes node events."""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

from msgspec import Struct

from keelrack.events.faults import kind_in_name
from keelrack.events.schema import NodeFailed, NodeRecovered, limits

_PART_BYTES = 56  # a source and two parts fit in a name
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f]+")


class HealthRules(Struct, frozen=True, kw_only=True):
    """What a site knows that its reports don't say.

    `node` is the node that a report is about if it names none, and `node_label` the alert label that names
    it. The others are the alerts and Xids that always take a node out, and those that never do.
    """

    node: str | None = None
    node_label: str | None = None
    alerts: Collection[str] = ()
    ignored_alerts: Collection[str] = ()
    fatal_xids: Collection[int] = ()
    ignored_xids: Collection[int] = ()


class FaultChange(Struct, frozen=True, kw_only=True):
    """A fault opens, or without a `reason` closes. With `all_below`, so do those named `fault/...`.

    A `code` narrows either to one of the errors that a check can find on a device.
    `occurrence` tells one occurrence of a fault from the next, so that a report which is sent again
    does not undo what has happened since.
    """

    source: str
    node: str
    fault: str
    reason: str | None
    all_below: bool = False
    code: str | None = None
    occurrence: str | None = None
    time: datetime | None = None


class Ignored(NamedTuple):
    """Why some reports change no node."""

    reason: str
    understood: bool = True
    times: int = 1


Reading = FaultChange | Ignored


class Findings:
    """`ignored` counts the reports that change no node by the reason. Some reasons are `not_understood`."""

    def __init__(self, readings: Iterable[Reading]) -> None:
        self.found: list[FaultChange] = []
        self.ignored: Counter[str] = Counter()
        self.not_understood: set[str] = set()
        for reading in readings:
            if isinstance(reading, FaultChange):
                self.found.append(reading)
            else:
                self.ignored[reason := _one_line(reading.reason)] += reading.times
                if not reading.understood:
                    self.not_understood.add(reason)

    @property
    def cleared_nodes(self) -> list[str]:
        """Those with an all-clear, which closes faults without naming them."""
        return list(dict.fromkeys(each.node for each in self.found if each.all_below and each.reason is None))


def node_events(
    changes: Sequence[FaultChange], open_faults: Mapping[str, Iterable[str]] | None = None
) -> list[NodeFailed | NodeRecovered]:
    """`open_faults` gives, by node, the faults that were open before: an all-clear does not name them.

    Without it, a later all-clear could not find faults whose names end in a code. So they then end in one
    only if these changes themselves clear a code.
    """
    by_code = open_faults is not None or any(each.code and each.reason is None for each in changes)
    known = defaultdict(set, {node: set(faults) for node, faults in (open_faults or {}).items()})
    events: list[NodeFailed | NodeRecovered] = []
    for change in changes:
        code, faults = change.code if by_code else None, known[change.node]
        if change.reason is not None:
            faults.add(fault := _with_code(change.fault, code))
            reason, kind = _one_line(change.reason), kind_in_name(fault)
            events.append(NodeFailed(**_event_fields(change, fault), reason=reason, kind=kind))
            continue
        below = [each for each in faults if change.all_below and f"{each}/".startswith(f"{change.fault}/")]
        below = [each for each in below if not code or each == _with_code(each.rpartition("/")[0], code)]
        for fault in sorted(below) or [_with_code(change.fault, code)]:
            faults.discard(fault)
            events.append(NodeRecovered(**_event_fields(change, fault)))
    return events


def _event_fields(change: FaultChange, fault: str) -> dict[str, Any]:
    event_id = change.occurrence and digest(change.node, fault, change.reason is None, change.occurrence)
    return {"source": change.source, "id": event_id, "time": change.time, "node": change.node, "fault": fault}


def _with_code(fault: str, code: str | None) -> str:
    if not code:
        return fault
    name = fault_name(fault, code.replace("/", "-"))
    return name if len(name.encode()) <= limits.NAME_BYTES else f"{fault}/{digest(code)[:3]}"


def fault_name(source: str, *parts: str) -> str:
    """A valid name, and the same one each time, whatever text the parts hold."""
    return "/".join([source, *map(_name_part, parts)])


def digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]


def read_time(value: object) -> datetime | None:
    """A report's time is only a remark, so one that cannot be read is left out. Go writes year 1 for none."""
    try:
        if isinstance(value, dict):  # a protobuf Timestamp
            return datetime.fromtimestamp(int(value["seconds"]), UTC)
        time = datetime.fromisoformat(str(value))
        return time.astimezone(UTC) if time.tzinfo and time.year > 1970 else None
    except (KeyError, TypeError, ValueError, OverflowError, OSError):
        return None


def occurrence_at(value: object) -> str | None:
    """The same for every spelling of one instant, and None where a report has no time."""
    return str(read_time(value) or value) if value and not str(value).startswith("0001-") else None


def _name_part(text: str) -> str:
    clean = _CONTROL.sub(" ", text)
    if len(clean.encode()) <= _PART_BYTES:
        return clean
    return f"{clean.encode()[: _PART_BYTES - 9].decode(errors='ignore')}-{digest(text)[:8]}"


def _one_line(reason: str) -> str:
    return _CONTROL.sub(" ", reason)[: limits.REASON_CHARS]
