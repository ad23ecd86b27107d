"""The events that bring the scheduler's racks, faults and cordons into line with Kubernetes. No I/O.

They come of comparing the two, not of following changes, so nothing is lost while the executor is away.
Only faults and cordons that bear its prefixes are the executor's to lift.
"""

from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from keelrack.events.hostlist import natural_order
from keelrack.events.schema import (
    Event,
    NodeCordoned,
    NodeFailed,
    NodeRecovered,
    NodeUncordoned,
    RackRegistered,
)
from keelrack.events.schema.reports import NodeStatus, RackStatus
from keelrack.workers.intake.kubernetes_nodes import CORDON_PREFIX, faults_in_rack, group_into_racks
from keelrack.workers.kubernetes.nodes import LiveNode

FAULT_PREFIX = "kubernetes/"

_NOT_READY = "kubernetes/NotReady"
_NO_SUCH_NODE, _STALE_POD, RANK_BLOCKED = (
    FAULT_PREFIX + name for name in ("NoSuchNode", "StalePod", "RankBlocked")
)
_MASS_SILENCE_NODES = 4


class Facts(Struct, frozen=True, kw_only=True):
    """By node: a foreign GPU pod on it, a pod of ours left behind on it, and a job whose rank it blocks."""

    nodes: Mapping[str, LiveNode]
    foreign: Mapping[str, str] = {}
    abandoned: Mapping[str, str] = {}
    blocked: Mapping[str, str] = {}


class Difference(Struct, frozen=True):
    """`events` are to be sent in order. `doubted` are the nodes of a mass silence, which were not failed."""

    events: tuple[Event, ...]
    doubted: frozenset[str]
    unplaced: Mapping[str, str]


def compare(facts: Facts, racks: Sequence[RackStatus], register: bool = True) -> Difference:
    return _Comparison(facts, racks, register).run()


def reported_faults(events: Sequence[Event]) -> list[NodeFailed]:
    """The faults that rest on another program's word, and not on what became of our own pods."""
    seen = (_NO_SUCH_NODE, _STALE_POD, RANK_BLOCKED)
    return [event for event in events if isinstance(event, NodeFailed) and event.fault not in seen]


class _Comparison:
    def __init__(self, facts: Facts, racks: Sequence[RackStatus], register: bool) -> None:
        self._facts = facts
        self._racks = {rack.rack: rack for rack in racks}
        self._known = {node.node: node for rack in racks for node in rack.nodes}
        self._rack_of = {node.node: rack.rack for rack in racks for node in rack.nodes}
        self._inventory = group_into_racks(live.node for live in facts.nodes.values() if register)
        self._labelled = {rack.rack: rack for rack in self._inventory.racks}
        self._label_of = {node: rack.rack for rack in self._inventory.racks for node in rack.nodes}
        self._closed = {
            each.node: each.reason for each in self._inventory.health if isinstance(each, NodeCordoned)
        }
        self._doubted = self._mass_silence()

    def run(self) -> Difference:
        # A deleted node leaves by its rack's registration, if any of that rack is left.
        staying = [
            node
            for name, node in self._known.items()
            if name in self._facts.nodes or self._rack_of[name] not in self._labelled
        ]
        health = [event for node in staying for event in self._health(node)]
        # Bad news goes first, and that of idle nodes foremost, so that no repair picks a dead spare.
        bad = [event for event in health if isinstance(event, NodeFailed | NodeCordoned)]
        bad.sort(key=lambda event: isinstance(event, NodeFailed) and bool(self._known[event.node].jobs))
        good = [event for event in health if not isinstance(event, NodeFailed | NodeCordoned)]
        reopened = [
            NodeUncordoned(rack=rack.rack)
            for rack in self._racks.values()
            if rack.cordoned and rack.cordon_reason.startswith(CORDON_PREFIX)
        ]
        registrations = [event for rack in self._inventory.racks for event in self._register(rack)]
        events = (*bad, *registrations, *good, *reopened)
        return Difference(events, self._doubted, self._inventory.unplaced)

    def _mass_silence(self) -> frozenset[str]:
        """When most nodes of several racks fall silent together, the control plane is the likelier cause."""
        sound = [name for name, node in self._known.items() if not node.faults]
        nodes = self._facts.nodes
        silent = [name for name in sound if name not in nodes or nodes[name].silent]
        racks = {self._rack_of[name] for name in silent}
        many = len(silent) >= _MASS_SILENCE_NODES and 2 * len(silent) > len(sound) and len(racks) > 1
        return frozenset(silent if many else ())

    def _register(self, labelled: RackRegistered) -> Iterator[Event]:
        name, old = labelled.rack, self._racks.get(labelled.rack)
        before = {node.node for node in old.nodes if self._rack_of.get(node.node) == name} if old else set()
        # A node that is left out is forgotten, cordon and all. So one that has lost its label stays, and
        # one that is moving stays until its new rack names it.
        kept = {node for node in before if node in self._facts.nodes}
        rack = replace(labelled, nodes=tuple(sorted({*kept, *labelled.nodes}, key=natural_order)))
        if old:
            stated = any(self._facts.nodes[node].node.gpus for node in labelled.nodes)
            gpus = rack.gpus_per_node if stated else old.gpus_per_node
            rack = replace(rack, gpus_per_node=gpus, labels={**old.labels, **rack.labels})
            if (before, old.gpus_per_node, old.labels) == (set(rack.nodes), gpus, rack.labels):
                return
        self._rack_of.update(dict.fromkeys(rack.nodes, name))
        joining = [NodeStatus(node, "free") for node in rack.nodes if node not in self._known]
        closures = [event for node in joining for event in self._health(node)]
        # A waiting job would take an unfit node in the instant between its registration and its cordon.
        guarded = bool(closures) and not (old and old.cordoned)
        if guarded:
            if not old:
                yield replace(rack, nodes=())
            yield NodeCordoned(rack=name, reason=f"{CORDON_PREFIX}nodes are joining")
        yield rack
        yield from closures
        if guarded:
            yield NodeUncordoned(rack=name)

    def _health(self, known: NodeStatus) -> Iterator[Event]:
        name = known.node
        faults, cordon = self._faults(name), self._cordon(name)
        ours = known.cordoned and known.cordon_reason.startswith(CORDON_PREFIX)
        if cordon and (not known.cordoned or (ours and known.cordon_reason != CORDON_PREFIX + cordon)):
            yield NodeCordoned(node=name, reason=CORDON_PREFIX + cordon)
        for fault, reason in faults.items():
            if fault not in known.faults:
                yield NodeFailed(node=name, fault=fault, reason=reason)
        for fault in known.faults:
            if fault.startswith(FAULT_PREFIX) and fault not in faults:
                yield NodeRecovered(node=name, fault=fault)
        # Uncordoning ends a quarantine, and NVSentinel uncordons after each of the outages that earn one.
        if ours and not cordon and not known.quarantined:
            yield NodeUncordoned(node=name)

    def _faults(self, name: str) -> dict[str, str]:
        live = self._facts.nodes.get(name)
        if live is None:
            return {} if name in self._doubted else {_NO_SUCH_NODE: "Kubernetes has no such node"}
        rack = self._labelled.get(self._label_of.get(name, ""))
        faults = dict(faults_in_rack(live.node, rack) if rack else live.node.faults)
        if name in self._doubted:
            faults.pop(_NOT_READY, None)
        if pod := self._facts.abandoned.get(name):
            faults[_STALE_POD] = f"pod {pod} may still be running"
        if job := self._facts.blocked.get(name):
            faults[RANK_BLOCKED] = f"a rank of {job} was evicted or deleted, or cannot start there"
        return faults

    def _cordon(self, name: str) -> str | None:
        live = self._facts.nodes.get(name)
        if name in self._doubted:
            return "most nodes fell silent at once"
        if pod := self._facts.foreign.get(name):
            return f"pod {pod} holds GPUs there"
        if live and name not in self._label_of and self._rack_of[name] in self._labelled:
            return "it has lost its NVLink-domain label"
        return (
            (live.closed or self._closed.get(name, "").removeprefix(CORDON_PREFIX) or None) if live else None
        )
