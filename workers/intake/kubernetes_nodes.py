"""Kubernetes Node objects as racks, faults and cordons, for `keelrack inventory` and the executor."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from msgspec import Struct

from keelrack.events.errors import BadInput
from keelrack.events.hostlist import natural_order
from keelrack.events.schema import NodeCordoned, NodeFailed, RackRegistered
from keelrack.events.words import count
from keelrack.workers.intake.documents import convert
from keelrack.workers.intake.node_signs import GPU_RESOURCE, NodeRules, closing_label, how_divided
from keelrack.workers.intake.racks import NVL72_GPUS_PER_NODE, Inventory

CORDON_PREFIX = "kubernetes: "  # the executor lifts the cordons that start so
GPUS_MISSING = "kubernetes/GpusMissing"
NO_GPUS = "its device plugin offers no GPUs"
CLIQUE_LABEL = "nvidia.com/gpu.clique"

# The clique comes first: the driver reports it, and a rack may be split into cliques with no NVLink between.
DOMAIN_LABELS = (
    CLIQUE_LABEL,
    "accelerator.topograph.run/domain",
    "network.topology.nvidia.com/accelerator",
    "ds.coreweave.com/nvlink.domain",
    "topology.k8s.aws/ultraserver-id",
    "oci.oraclecloud.com/host.gpu_memory_fabric_id",
    "cloud.google.com/gce-topology-subblock",
)
# Each maker's levels above the rack, nearest first.
_LEVEL_LABELS = (
    tuple(f"fabric.topograph.run/tier-{tier}" for tier in range(8)),
    tuple(f"network.topology.nvidia.com/{level}" for level in ("leaf", "spine", "core")),
    tuple(f"ib.coreweave.cloud/{level}" for level in ("leafgroup", "superpod", "fabric")),
    tuple(f"backend.coreweave.cloud/{level}" for level in ("leafgroup", "superpod", "fabric")),
    tuple(f"topology.k8s.aws/network-node-layer-{layer}" for layer in (4, 3, 2, 1)),
    tuple(f"oci.oraclecloud.com/rdma.{level}_id" for level in ("local_block", "network_block", "hpc_island")),
    ("cloud.google.com/gce-topology-block",),
)
_RACK_LABELS = (
    *(label for family in _LEVEL_LABELS for label in family),
    "nvidia.com/gpu.product",
    "node.kubernetes.io/instance-type",
    "topology.kubernetes.io/zone",
    "node.coreweave.cloud/rack",
)


class KubernetesNode(Struct, frozen=True, kw_only=True):
    """What scheduling needs of a Node. Two of them differ only if something that matters has changed.

    `domain` is the label that names its NVLink domain, and `gpus` is None where the node does not say.
    `faults` maps a fault's name to its reason, and `closed` says why the node should get no new work.
    `offered` is its allocatable GPUs, and `unknown_conditions` are those that we do not understand.
    """

    name: str
    domain: str | None
    labels: dict[str, str]
    gpus: int | None
    faults: dict[str, str]
    cordoned: bool = False
    closed: str | None = None
    offered: int | None = None
    unknown_conditions: tuple[str, ...] = ()

    @property
    def rack(self) -> str | None:
        return self.labels[self.domain] if self.domain else None


class _Metadata(Struct):
    name: str
    labels: dict[str, str | int | float | bool] | None = None


class _Taint(Struct):
    key: str
    effect: str = "NoSchedule"


class _Spec(Struct):
    taints: list[_Taint] | None = None
    unschedulable: bool | None = None


class _Condition(Struct):
    type: str
    status: str | bool
    reason: str | None = None


class _Status(Struct):
    capacity: dict[str, str | int] | None = None
    allocatable: dict[str, str | int] | None = None
    conditions: list[_Condition] | None = None


class _NodeObject(Struct):
    metadata: _Metadata
    kind: str | None = None
    spec: _Spec | None = None
    status: _Status | None = None


def read_node(
    raw: Any, domain_labels: Sequence[str] = DOMAIN_LABELS, rules: NodeRules | None = None
) -> KubernetesNode:
    """Read one Node object, as plain dicts and lists. Raises BadInput if it is none."""
    node: _NodeObject = convert(raw, _NodeObject, "not a Kubernetes Node")
    name, status = node.metadata.name, node.status or _Status()
    if node.kind not in (None, "Node"):
        raise BadInput(f"{name!r} is a {node.kind}, not a Node; use `kubectl get nodes -o json`")
    spec, rules = node.spec or _Spec(), rules or NodeRules()
    given = {key: str(value) for key, value in (node.metadata.labels or {}).items()}
    labels = {key: given[key] for key in (*domain_labels, *_RACK_LABELS) if given.get(key)}
    faults, warnings, unknown_conditions = {}, [], []
    for condition in status.conditions or ():
        kind, state = condition.type[:100], str(condition.status)
        said = f"{kind} is {state}{f' ({condition.reason})' if condition.reason else ''}"
        if (meaning := rules.meaning(kind, state)) == "fault":
            faults["kubernetes/NotReady" if kind == "Ready" else f"kubernetes/{kind}"] = said
        elif meaning == "closes":
            warnings.append(said)
        elif meaning == "unknown":
            unknown_conditions.append(f"{kind}={state}")
    offered = _count(name, (status.allocatable or {}).get(GPU_RESOURCE))
    installed = _count(name, (status.capacity or {}).get(GPU_RESOURCE))
    if installed is not None and offered is None and status.allocatable:
        offered = 0
    gpus = installed or offered or _count(name, given.get("nvidia.com/gpu.count")) or None
    if divided := how_divided(given, status.allocatable or status.capacity or {}):
        gpus = offered = None
        labels.pop("nvidia.com/gpu.product", None)  # it has a suffix, and would cost the rack its label
    elif installed and offered is not None and offered < installed:
        faults[GPUS_MISSING] = f"{offered} of {installed} GPUs are allocatable"
    # A node that is not ready has taints that only say so, and a cordon would outlast them.
    taints = () if "kubernetes/NotReady" in faults else spec.taints or ()
    closures = (
        "the node is unschedulable" if spec.unschedulable else None,
        divided,
        NO_GPUS if offered == 0 else None,
        *warnings,
        closing_label(given),
        *(f"it has the taint {each.key}" for each in taints if rules.is_closing_taint(each.key, each.effect)),
    )
    return KubernetesNode(
        name=name,
        domain=next((label for label in domain_labels if label in labels), None),
        labels=labels,
        gpus=gpus,
        faults=faults,
        cordoned=bool(spec.unschedulable),
        closed=next(filter(None, closures), None),
        offered=offered,
        unknown_conditions=tuple(unknown_conditions),
    )


def _count(node: str, quantity: object) -> int | None:
    if quantity is None:
        return None
    if not re.fullmatch(r"[0-9]{1,6}", str(quantity)):
        raise BadInput(f"node {node!r} has {quantity!r} GPUs, which is not a whole number")
    return int(str(quantity))


def group_into_racks(nodes: Iterable[KubernetesNode], gpus_per_node: int = NVL72_GPUS_PER_NODE) -> Inventory:
    """Racks and nodes come sorted by name. `gpus_per_node` serves racks whose nodes state no count."""
    ordered = sorted(nodes, key=lambda node: natural_order(node.name))
    cliques = {node.rack for node in ordered if node.domain == CLIQUE_LABEL}
    beside_cliques = {pair for node in ordered if node.domain == CLIQUE_LABEL for pair in node.labels.items()}
    members: dict[str, list[KubernetesNode]] = defaultdict(list)
    unplaced = {}
    for node in ordered:
        if node.rack is None:
            unplaced[node.name] = "no NVLink-domain label"
        elif node.rack not in cliques and (node.domain, node.rack) in beside_cliques:
            unplaced[node.name] = f"no {CLIQUE_LABEL} label, unlike its neighbours: its fabric is not ready"
        else:
            members[node.rack].append(node)
    racks, notes = [], []
    for name in sorted(members, key=natural_order):
        counts = [node.gpus for node in members[name] if node.gpus]
        names, labels = tuple(node.name for node in members[name]), _shared_labels(members[name])
        gpus = max(counts, default=gpus_per_node)
        racks.append(RackRegistered(rack=name, nodes=names, gpus_per_node=gpus, labels=labels))
        if not counts:
            notes.append(f"no node of rack {name} states its GPUs, so {gpus_per_node} each are assumed")
    unknown_conditions = Counter(
        each for nodes in members.values() for node in nodes for each in node.unknown_conditions
    )
    notes += (
        f"did not understand, and ignored, the condition {each} on {count(times, 'node')}; "
        "see --fault-condition and --ignore-condition"
        for each, times in unknown_conditions.items()
    )
    present = {key for rack in racks for key in rack.labels}
    families = (tuple(label for label in family if label in present) for family in _LEVEL_LABELS)
    return Inventory(
        racks=tuple(racks),
        unplaced=unplaced,
        levels=next(filter(None, families), ()),
        health=tuple(event for rack in racks for event in _health(members[rack.rack], rack)),
        notes=tuple(notes),
    )


def faults_in_rack(node: KubernetesNode, rack: RackRegistered) -> dict[str, str]:
    """The node's own faults, and one more if it has fewer GPUs than its rack promises."""
    if node.gpus and node.gpus < rack.gpus_per_node:
        return {GPUS_MISSING: f"it has {node.gpus} of {rack.gpus_per_node} GPUs", **node.faults}
    return node.faults


def _health(nodes: Sequence[KubernetesNode], rack: RackRegistered) -> Iterable[NodeFailed | NodeCordoned]:
    # Where no node lists GPUs, DRA may hand them out. Where its neighbours do, a node's plugin is missing.
    listed = any(node.offered for node in nodes)
    for node in nodes:
        for fault, reason in faults_in_rack(node, rack).items():
            yield NodeFailed(node=node.name, fault=fault, reason=reason)
        if closed := node.closed or (NO_GPUS if listed and node.offered is None else None):
            yield NodeCordoned(node=node.name, reason=CORDON_PREFIX + closed)


def _shared_labels(nodes: Sequence[KubernetesNode]) -> dict[str, str]:
    """A node that lacks a label, as one does while it boots, does not take the label from its rack."""
    values = {key: {node.labels[key] for node in nodes if key in node.labels} for key in _RACK_LABELS}
    return {key: found.pop() for key, found in values.items() if len(found) == 1}
