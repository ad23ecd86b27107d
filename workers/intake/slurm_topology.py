"""A Slurm topology, however it was written, and the racks that follow from it."""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, pairwise

from msgspec import Struct

from keelrack.events.errors import BadInput
from keelrack.events.schema import RackRegistered, limits
from keelrack.events.textfile import located
from keelrack.workers.intake.racks import Inventory

_PADDING = re.compile(r"fake[0-9]{5}")  # generators fill short blocks up with nodes that do not exist
# Where generators park the nodes that they could not place: OCI's, Topograph, and Soperator, which may put
# a fabric's name in front.
_PLACEHOLDER = re.compile(r"none|no[-_]topology|(?:.+\.)?unknown", re.IGNORECASE)
_MOST_TREE_DEPTH = 64
_LEAVES_AS_RACKS = (
    "there are no blocks, so each leaf switch is taken as a rack: check that its nodes share NVLink"
)
_SWITCH_LEVELS = ("leaf", "spine", "core", *(f"level-{n}" for n in range(4, limits.LEVELS + 1)))


class NodeGroup(Struct, frozen=True):
    """A block or a switch. `where` is its place in the file, for messages."""

    name: str
    where: str
    nodes: tuple[str, ...]
    children: tuple[str, ...]

    @property
    def is_placeholder(self) -> bool:
        return _PLACEHOLDER.fullmatch(self.name) is not None


class Topology(Struct, kw_only=True):
    """`aggregates` are scontrol's groups of blocks, by level. `others` are nodes that are named elsewhere."""

    blocks: list[NodeGroup] = []
    block_sizes: tuple[int, ...] = ()
    aggregates: dict[str, list[NodeGroup]] = {}
    switches: list[NodeGroup] = []
    others: list[str] = []
    notes: list[str] = []


def read_block_sizes(sizes: object) -> tuple[int, ...]:
    """Raises BadInput for the sizes that Slurm itself refuses."""
    texts = [str(size).strip() for size in (sizes if isinstance(sizes, list) else str(sizes).split(","))]
    if all(re.fullmatch(r"[1-9][0-9]{0,8}", text) for text in texts):
        numbers = tuple(map(int, texts))
        if all(b > a and b % a == 0 and (b // a).bit_count() == 1 for a, b in pairwise(numbers)):
            return numbers
    raise BadInput(
        f"bad block sizes {','.join(texts)[:60]!r}: "
        "give a base size, then multiples of it by rising powers of two"
    )


def racks_of(topology: Topology, gpus_per_node: int) -> Inventory:
    """Blocks are racks. Where there are none, the switches that hold nodes are."""
    leaves = [switch for switch in topology.switches if not switch.children]
    groups, kind = (topology.blocks, "block") if topology.blocks else (leaves, "switch")
    _check(groups, kind)
    racks, notes = [], topology.notes + ([] if topology.blocks else [_LEAVES_AS_RACKS])
    switches = _switches_above(topology.switches, leaves)
    aggregates = {
        level: {node: group.name for group in of_level for node in group.nodes}
        for level, of_level in topology.aggregates.items()
    }
    unplaced: dict[str, str] = {}
    for index, group in enumerate(groups):
        nodes = tuple(node for node in dict.fromkeys(group.nodes) if not _PADDING.fullmatch(node))
        if group.is_placeholder:
            unplaced |= dict.fromkeys(nodes, f"in the {kind} {group.name!r}, which stands for no rack")
        elif not nodes:
            notes.append(f"{group.name} has no nodes and is left out")
        else:
            # Each size above the base groups consecutive blocks. A group is named after its first.
            sizes = topology.block_sizes
            labels = {f"block-{size}": groups[index - index % (size // sizes[0])].name for size in sizes[1:]}
            labels |= _agreed({level: aggregates[level].get(node) for level in aggregates} for node in nodes)
            labels |= _agreed(switches.get(node, {}) for node in nodes)
            if not topology.blocks:
                labels.pop("leaf", None)  # it is the rack itself
            racks.append(
                RackRegistered(rack=group.name, nodes=nodes, gpus_per_node=gpus_per_node, labels=labels)
            )
    if padding := sum(bool(_PADDING.fullmatch(node)) for group in groups for node in group.nodes):
        notes.append(f"{padding} nodes with names like fake00001 are padding and are left out")
    racked = {node for rack in racks for node in rack.nodes}
    placed = {node for group in groups for node in group.nodes}
    named = chain(*(switch.nodes for switch in topology.switches), *aggregates.values(), topology.others)
    unplaced = {node: why for node, why in unplaced.items() if node not in racked}
    why = "in no block" if topology.blocks else "under no leaf switch"
    unplaced |= {node: why for node in named if node not in placed}
    keys = dict.fromkeys(key for rack in racks for key in rack.labels)
    levels = tuple(level for level in _SWITCH_LEVELS if level in keys) or tuple(keys)[: limits.LEVELS]
    return Inventory(racks=tuple(racks), unplaced=unplaced, levels=levels, notes=tuple(notes))


def _check(groups: Sequence[NodeGroup], kind: str) -> None:
    names: set[str] = set()
    owners: dict[str, str] = {}
    nodes = 0
    for group in groups:
        with located(group.where):
            if group.name in names:
                raise BadInput(f"the {kind} {group.name!r} is defined twice")
            names.add(group.name)
            nodes += len(group.nodes)
            if nodes > limits.CLUSTER_NODES or len(names) > limits.CLUSTER_RACKS:
                raise BadInput(
                    f"a cluster has at most {limits.CLUSTER_NODES:,} nodes and {limits.CLUSTER_RACKS:,} racks"
                )
            for node in () if group.is_placeholder else group.nodes:
                if owners.setdefault(node, group.name) != group.name and not _PADDING.fullmatch(node):
                    both = f"{owners[node]!r} and {group.name!r}"
                    raise BadInput(f"node {node!r} is in both {both}; a node belongs to one rack")


def _switches_above(switches: Sequence[NodeGroup], leaves: Sequence[NodeGroup]) -> dict[str, dict[str, str]]:
    """For each node, its switch at each level. Where a switch has several parents, the first counts."""
    known = {switch.name for switch in switches}
    parents: dict[str, str] = {}
    for switch in switches:
        for child in switch.children:
            if child not in known:
                raise BadInput(
                    f"{switch.where}: {switch.name!r} names the switch {child!r}, which is not defined"
                )
            parents.setdefault(child, switch.name)
    above: dict[str, dict[str, str]] = {}
    for leaf in leaves:
        path = [leaf.name]
        while (parent := parents.get(path[-1])) is not None:
            if parent in path:
                raise BadInput(f"{leaf.where}: the switches above it form a loop through {parent!r}")
            if len(path) == _MOST_TREE_DEPTH:
                raise BadInput(f"{leaf.where}: the tree is more than {_MOST_TREE_DEPTH} switches deep")
            path.append(parent)
        if not leaf.is_placeholder:
            labels = dict(zip(_SWITCH_LEVELS, path, strict=False))
            above.update((node, labels) for node in leaf.nodes)
    return above


def _agreed(labels: Iterable[Mapping[str, str | None]]) -> dict[str, str]:
    first, *rest = labels
    return {k: value for k, value in first.items() if value and all(each.get(k) == value for each in rest)}
