"""The rule of the breaker on health intake, and the ledger that it keeps. No I/O.

One wrong alert rule could fail every node. So each cause, such as one alert's name, may within a window
fail one rack and a share of the fleet besides. Past that, its reports are held for an operator.

What is held is in the journal, as `node.suspected`. The ledger has only what the rule has to remember: the
nodes that each cause has failed or had held within the window, and an operator's rulings.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from keelrack.events.faults import kind_of_fault
from keelrack.events.schema import NodeFailed, NodeRecovered, NodeSuspected
from keelrack.events.schema.reports import RackStatus, Suspicion

HealthEvent = NodeFailed | NodeRecovered
Key = tuple[str, str]  # a node and a fault

WINDOW_S = 600
_FEWEST_NODES = 2
_DROPPED_S = 7 * 86_400
_STANDING = "kubernetes/"  # the source of these names all its faults each time, and takes one back by silence


class HeldReport(Struct, frozen=True, omit_defaults=True):
    """A report that was held. It stays after the ruling, so that a copy which is sent again gets the same."""

    event: NodeFailed
    since_s: int
    state: Literal["held", "confirmed", "dropped"] = "held"

    @property
    def key(self) -> Key:
        return self.event.node, self.event.fault


class FailedNode(Struct, frozen=True, array_like=True):
    """A node that a cause has lately failed. Its `rack` is empty if no scheduler could say."""

    node: str
    rack: str
    cause: str
    at_s: int


class Ledger(Struct, frozen=True, kw_only=True):
    """`blind_limit` is how many nodes may fail while no scheduler can say which rack they are in."""

    share_percent: int = 10
    blind_limit: int = 18 + _FEWEST_NODES
    passed: tuple[FailedNode, ...] = ()
    reports: tuple[HeldReport, ...] = ()


class Census(Struct, frozen=True):
    """The fleet as the scheduler knows it. `rack_of` leaves out faulty nodes, whose reports stop no job."""

    rack_of: Mapping[str, str]
    nodes: int
    largest_rack: int
    held: Mapping[Key, HeldReport] = {}

    @classmethod
    def of(cls, racks: Sequence[RackStatus]) -> "Census":
        sizes = [len(rack.nodes) for rack in racks]
        sound = {node.node: rack.rack for rack in racks for node in rack.nodes if not node.faults}
        held = (_report(node.node, each) for rack in racks for node in rack.nodes for each in node.suspicions)
        return cls(sound, sum(sizes), max(sizes, default=0), {report.key: report for report in held})


class Sifted(Struct, frozen=True, kw_only=True):
    """`tripped` are the causes whose reports have just begun to be held. `news` tells the journal what is."""

    passed: list[HealthEvent]
    held: list[NodeFailed] = []
    dropped: list[NodeFailed] = []
    tripped: list[str] = []
    news: list[NodeSuspected | NodeRecovered] = []


def sift(
    ledger: Ledger, events: Sequence[HealthEvent], census: Census | None, now_s: int, standing: bool = False
) -> tuple[Ledger, Sifted]:
    """Recoveries always pass, and take back a held report. `census` is None while no scheduler answers.

    With `standing`, the events are all the faults that the standing source has.
    """
    due = {(event.node, event.fault) for event in events}

    def is_taken_back(key: Key) -> bool:
        return standing and key[1].startswith(_STANDING) and key not in due

    reports = {each.key: each for each in ledger.reports if not _is_forgotten(each, now_s)}
    reports = {key: each for key, each in reports.items() if not is_taken_back(key)}
    in_journal = census.held if census else {}
    ledger = replace(
        ledger,
        # A time far ahead came from a wrong clock, and must not count until that day comes.
        passed=tuple(each for each in ledger.passed if abs(now_s - each.at_s) < WINDOW_S),
        reports=tuple(reports.values()),
        blind_limit=census.largest_rack + _allowance(ledger, census) if census else ledger.blind_limit,
    )
    fresh: dict[str, dict[str, str]] = defaultdict(dict)
    states = [_state_of(event, reports, in_journal) for event in events]
    for event, state in zip(events, states, strict=True):
        if isinstance(event, NodeFailed) and not state and (census is None or event.node in census.rack_of):
            fresh[kind_of_fault(event)][event.node] = census.rack_of[event.node] if census else ""
    ledger, stopped, tripped = _weigh(ledger, fresh, census, now_s)

    sifted = Sifted(passed=[], tripped=tripped)
    recovered: dict[Key, NodeRecovered] = {}
    sifted.news.extend(NodeRecovered(node=key[0], fault=key[1]) for key in in_journal if is_taken_back(key))
    for event, state in zip(events, states, strict=True):
        key = event.node, event.fault
        if isinstance(event, NodeRecovered):
            reports.pop(key, None)
            recovered[key] = event
            sifted.passed.append(event)
        elif state == "dropped":
            sifted.dropped.append(event)
        elif state == "held" or (not state and event.node in stopped.get(kind_of_fault(event), ())):
            if key in recovered:  # it would be sent after the news, and take this later report back
                sifted.passed.remove(recovered.pop(key))
            if not state:
                reports[key] = HeldReport(event, now_s)
            if key not in in_journal or in_journal[key].event.id != event.id:
                sifted.news.append(_suspicion(event))
            sifted.held.append(event)
        else:
            sifted.passed.append(event)
    return replace(ledger, reports=tuple(reports.values())), sifted


def rule_on(
    ledger: Ledger, events: Collection[NodeFailed], ruling: Literal["confirmed", "dropped"], now_s: int
) -> Ledger:
    """Somebody has looked at these causes, so their counts start again."""
    reports = (*ledger.reports, *(HeldReport(event, now_s, ruling) for event in events))
    causes = set(map(kind_of_fault, events))
    return replace(
        ledger,
        passed=tuple(each for each in ledger.passed if each.cause not in causes),
        reports=tuple({report.key: report for report in reports}.values()),
    )


def _suspicion(event: NodeFailed) -> NodeSuspected:
    shared = {name: getattr(event, name) for name in ("source", "time", "node", "fault", "reason", "kind")}
    return NodeSuspected(**shared, report_id=event.id)


def _report(node: str, held: Suspicion) -> HeldReport:
    event = NodeFailed(
        source=held.source, id=held.report_id, node=node, fault=held.fault, reason=held.reason, kind=held.kind
    )
    return HeldReport(event, held.since_ms // 1000)


def _weigh(
    ledger: Ledger, fresh: Mapping[str, Mapping[str, str]], census: Census | None, now_s: int
) -> tuple[Ledger, dict[str, Collection[str]], list[str]]:
    """A cause's new nodes pass or are held together, so that a wrong rule that fires at once fails none."""
    passed, stopped, tripped = list(ledger.passed), dict[str, Collection[str]](), []
    rack_of, lately_held = census.rack_of if census else {}, defaultdict(list)
    for report in ledger.reports:
        if report.state == "held":
            lately_held[kind_of_fault(report.event)].append(report.event.node)
    for cause, nodes in fresh.items():
        waiting = [*nodes.items(), *((node, rack_of.get(node, "")) for node in lately_held[cause])]
        own = dict([*waiting, *((each.node, each.rack) for each in passed if each.cause == cause)])
        every = dict([*waiting, *((each.node, each.rack) for each in passed)])
        # All causes together get twice as much, so that a wrong rule leaves room for a real outage.
        if _fits(own.values(), 1, ledger, census) and _fits(every.values(), 2, ledger, census):
            counted = {each.node for each in passed if each.cause == cause}
            passed += (FailedNode(node, nodes[node], cause, now_s) for node in nodes if node not in counted)
        else:
            stopped[cause] = nodes.keys()
            tripped += [] if lately_held[cause] else [cause]
    return replace(ledger, passed=tuple(passed)), stopped, tripped


def _fits(racks: Iterable[str], times: int, ledger: Ledger, census: Census | None) -> bool:
    """`racks` has one entry for each failing node. The worst-hit racks are not counted."""
    hits = Counter(racks)
    if ledger.share_percent >= 100:
        return True
    if census is None or "" in hits:
        return hits.total() <= times * ledger.blind_limit
    besides = hits.total() - sum(nodes for _, nodes in hits.most_common(times))
    return besides <= times * _allowance(ledger, census)


def _allowance(ledger: Ledger, census: Census) -> int:
    return max(_FEWEST_NODES, census.nodes * ledger.share_percent // 100)


def _state_of(
    event: HealthEvent, reports: Mapping[Key, HeldReport], in_journal: Collection[Key]
) -> str | None:
    """A ruling holds for copies of its report, and not for the fault's next occurrence."""
    if report := reports.get(key := (event.node, event.fault)):
        is_copy = event.fault.startswith(_STANDING) or (event.id is not None and event.id == report.event.id)
        if is_copy or report.state == "held":
            return report.state
    return "held" if key in in_journal else None


def _is_forgotten(report: HeldReport, now_s: int) -> bool:
    if report.state != "held" and report.event.fault.startswith(_STANDING):
        return False
    return abs(now_s - report.since_s) >= (_DROPPED_S if report.state == "dropped" else WINDOW_S)
