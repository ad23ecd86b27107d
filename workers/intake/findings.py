"""What every health reader gives back, and how that becomes node events."""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime

from msgspec import Struct, field

from keelrack.events.faults import kind_in_name
from keelrack.events.schema import NodeFailed, NodeRecovered, limits
from keelrack.workers.intake.xid import Verdict, XidRules, describe

_PART_BYTES = 56  # a source and two parts fit in a name
_REASON_CHARACTERS = 500
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f]+")


class HealthRules(Struct, frozen=True, kw_only=True):
    """What a site knows that its reports don't say.

    `node` is the node that a report is about if it names none, `node_label` the alert label that
    names it, `alerts` the names of alerts that always take it out, and `ignored_alerts` those that never do.
    """

    node: str | None = None
    node_label: str | None = None
    alerts: frozenset[str] = frozenset()
    ignored_alerts: frozenset[str] = frozenset()
    xids: XidRules = XidRules()


class Finding(Struct, frozen=True, kw_only=True):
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


class Findings(Struct):
    """`ignored` counts the reports that change no node, by the reason.

    `puzzles` are those of the reasons that mean that we did not understand the report.
    """

    found: list[Finding] = []
    ignored: Counter[str] = field(default_factory=Counter)
    puzzles: set[str] = set()

    def ignore(self, reason: str, *, understood: bool = True, times: int = 1) -> None:
        reason = _CONTROL.sub(" ", reason[:_REASON_CHARACTERS])
        self.ignored[reason] += times
        if not understood:
            self.puzzles.add(reason)

    def ignore_xid(self, code: int, verdict: Verdict) -> None:
        self.ignore(describe(code, verdict), understood=verdict not in ("unclear", "unknown"))

    def extend(self, other: "Findings") -> None:
        self.found += other.found
        self.ignored.update(other.ignored)
        self.puzzles |= other.puzzles


def node_events(
    findings: Sequence[Finding], open_faults: Mapping[str, Iterable[str]] | None = None
) -> list[NodeFailed | NodeRecovered]:
    """`open_faults` gives, by node, the faults that were open before: an all-clear does not name them.

    Without it, a later all-clear could not find faults whose names end in a code. So they then end in one
    only if these findings themselves clear a code.
    """
    by_code = open_faults is not None or any(each.code and each.reason is None for each in findings)
    known: dict[str, set[str]] = defaultdict(
        set, {n: set(faults) for n, faults in (open_faults or {}).items()}
    )
    events: list[NodeFailed | NodeRecovered] = []
    for finding in findings:
        source, node, time = finding.source, finding.node, finding.time
        code = finding.code if by_code else None
        if finding.reason is not None:
            known[node].add(fault := _with_code(finding.fault, code))
            reason = _CONTROL.sub(" ", finding.reason)[:_REASON_CHARACTERS]
            event_id, kind = _event_id(finding, fault), kind_in_name(fault)
            events.append(
                NodeFailed(
                    source=source, id=event_id, time=time, node=node, fault=fault, reason=reason, kind=kind
                )
            )
            continue
        below = [f for f in known[node] if finding.all_below and f"{f}/".startswith(f"{finding.fault}/")]
        below = [f for f in below if not code or f == _with_code(f.rpartition("/")[0], code)]
        for fault in sorted(below) or [_with_code(finding.fault, code)]:
            known[node].discard(fault)
            events.append(
                NodeRecovered(source=source, id=_event_id(finding, fault), time=time, node=node, fault=fault)
            )
    return events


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


def _event_id(finding: Finding, fault: str) -> str | None:
    return finding.occurrence and digest(finding.node, fault, finding.reason is None, finding.occurrence)
