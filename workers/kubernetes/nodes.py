"""Reads Nodes, and gives the events that bring the scheduler's racks, faults and cordons into line. No I/O.

The events come of comparing the two, not of following changes, so nothing is lost while the executor is away.
Only faults and cordons that bear its prefixes are the executor's to lift.
"""

from collections.abc import Iterator, Mapping, Sequence

import structlog
from lightkube.resources import core_v1
from msgspec import Struct
from msgspec.structs import replace

from keelrack.events import schema
from keelrack.events.errors import BadInput
from keelrack.events.hostlist import natural_order
from keelrack.events.schema import Event, NodeCordoned, NodeFailed, NodeUncordoned, RackRegistered
from keelrack.events.schema.reports import NodeStatus, RackStatus
from keelrack.workers.intake import kubernetes_nodes as intake
from keelrack.workers.intake.kubernetes_nodes import CORDON_PREFIX, KubernetesNode
from keelrack.workers.kubernetes.template import Blueprint

_FAULT_PREFIX = "kubernetes/"
_NOT_READY, _NO_SUCH_NODE = "kubernetes/NotReady", "kubernetes/NoSuchNode"
_STALE_POD, RANK_BLOCKED = "kubernetes/StalePod", "kubernetes/RankBlocked"
OWN_FINDINGS = (_NO_SUCH_NODE, _STALE_POD, RANK_BLOCKED)  # other faults rest on another program's word
_MASS_SILENCE_NODES = 4
# These taints only repeat the node's conditions and its cordon.
_ECHOES = {f"node.kubernetes.io/{name}" for name in ("not-ready", "unreachable", "unschedulable")}

log = structlog.get_logger()


class LiveNode(Struct, frozen=True, kw_only=True):
    """A Node as `keelrack inventory` reads it, and what matters only to one who starts pods on it."""

    node: KubernetesNode
    closed: str | None = None  # why it should get no new work
    silent: bool = False  # its kubelet has stopped reporting
    tainted: bool = False  # it takes no new pod of ours, not even for a rank that has its place there
    foreign_pod: str | None = None  # somebody else's, which holds GPUs there
    stale_pod: str | None = None  # one of ours that was left behind there
    blocked_job: str | None = None  # one whose rank cannot start there

    @property
    def lost(self) -> bool:
        return bool(self.node.faults or self.stale_pod)


MISSING = LiveNode(
    node=KubernetesNode(
        name="", domain=None, labels={}, gpus=None, faults={_NO_SUCH_NODE: "Kubernetes has no such node"}
    ),
    silent=True,
)


def read_live_node(item: core_v1.Node, blueprint: Blueprint) -> LiveNode | None:
    options = blueprint.options
    try:
        rules = replace(options.node_rules, tolerated=None)
        node = intake.read_node(item.to_dict(), options.rack_labels or intake.DOMAIN_LABELS, rules)
        if len(node.name) > schema.limits.NAME_BYTES:
            raise BadInput(f"the name {node.name} is over {schema.limits.NAME_BYTES} bytes")
    except BadInput as error:
        log.warning("node ignored", cause=str(error))
        return None
    if node.offered == 0:
        # Every restart of the device plugin looks like this, and running pods keep their GPUs through it.
        node.faults.pop(intake.GPUS_MISSING, None)
    taints = [
        f"the pod template does not tolerate its taint {taint.key}"
        for taint in (item.spec and item.spec.taints) or ()
        if taint.effect != "PreferNoSchedule" and taint.key not in _ECHOES and not blueprint.tolerates(taint)
    ]
    conditions = (item.status and item.status.conditions) or ()
    silent = any((each.type, each.status) == ("Ready", "Unknown") for each in conditions)
    closed = node.closed or next(iter(taints), None)
    return LiveNode(node=node, closed=closed, silent=silent, tainted=bool(taints))


class NodeComparison:
    """`doubted` are the nodes of a mass silence, which are not failed."""

    def __init__(self, nodes: Mapping[str, LiveNode], racks: Sequence[RackStatus], register: bool) -> None:
        self._nodes = nodes
        self._racks = {rack.rack: rack for rack in racks}
        self._known = {node.node: node for rack in racks for node in rack.nodes}
        self._rack_of = {node.node: rack.rack for rack in racks for node in rack.nodes}
        self.inventory = intake.group_into_racks(live.node for live in nodes.values() if register)
        self._labelled = {rack.rack: rack for rack in self.inventory.racks}
        self._label_of = {node: rack.rack for rack in self.inventory.racks for node in rack.nodes}
        self._closed = {
            each.node: each.reason for each in self.inventory.health if isinstance(each, NodeCordoned)
        }
        self.doubted = self._mass_silence()

    def events(self) -> list[Event]:
        """They are to be sent in order."""
        # A deleted node leaves by its rack's registration, if any of that rack is left.
        staying = [
            node
            for name, node in self._known.items()
            if name in self._nodes or self._rack_of[name] not in self._labelled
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
        registrations = [event for rack in self.inventory.racks for event in self._register(rack)]
        return [*bad, *registrations, *good, *reopened]

    def _mass_silence(self) -> frozenset[str]:
        """When most nodes of several racks fall silent together, the control plane is the likelier cause."""
        sound = [name for name, node in self._known.items() if not node.faults]
        silent = [name for name in sound if self._nodes.get(name, MISSING).silent]
        racks = {self._rack_of[name] for name in silent}
        many = len(silent) >= _MASS_SILENCE_NODES and 2 * len(silent) > len(sound) and len(racks) > 1
        return frozenset(silent if many else ())

    def _register(self, labelled: RackRegistered) -> Iterator[Event]:
        name, old = labelled.rack, self._racks.get(labelled.rack)
        before = {node.node for node in old.nodes if self._rack_of.get(node.node) == name} if old else set()
        # A node that is left out is forgotten, cordon and all. So one that has lost its label stays, and
        # one that is moving stays until its new rack names it.
        kept = {node for node in before if node in self._nodes}
        rack = replace(labelled, nodes=tuple(sorted({*kept, *labelled.nodes}, key=natural_order)))
        if old:
            stated = any(self._nodes[node].node.gpus for node in labelled.nodes)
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
            if fault.startswith(_FAULT_PREFIX) and fault not in faults:
                yield schema.NodeRecovered(node=name, fault=fault)
        # Uncordoning ends a quarantine, and NVSentinel uncordons after each of the outages that earn one.
        if ours and not cordon and not known.quarantined:
            yield NodeUncordoned(node=name)

    def _faults(self, name: str) -> dict[str, str]:
        live, rack = self._nodes.get(name, MISSING), self._labelled.get(self._label_of.get(name, ""))
        faults = dict(intake.faults_in_rack(live.node, rack) if rack else live.node.faults)
        if name in self.doubted:
            faults.pop(_NO_SUCH_NODE if live is MISSING else _NOT_READY, None)
        if live.stale_pod:
            faults[_STALE_POD] = f"pod {live.stale_pod} may still be running"
        if job := live.blocked_job:
            faults[RANK_BLOCKED] = f"a rank of {job} was evicted or deleted, or cannot start there"
        return faults

    def _cordon(self, name: str) -> str | None:
        if name in self.doubted:
            return "most nodes fell silent at once"
        if (live := self._nodes.get(name)) is None:
            return None
        if live.foreign_pod:
            return f"pod {live.foreign_pod} holds GPUs there"
        if name not in self._label_of and self._rack_of[name] in self._labelled:
            return "it has lost its NVLink-domain label"
        return live.closed or self._closed.get(name, "").removeprefix(CORDON_PREFIX)
