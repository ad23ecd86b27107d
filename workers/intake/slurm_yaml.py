"""Slurm's topology.yaml, which may hold several topologies of the same nodes."""

from typing import Any, NamedTuple

from keelrack.events.errors import BadInput
from keelrack.events.hostlist import HostLists
from keelrack.events.textfile import located
from keelrack.workers.intake.documents import Folded, convert, fold_keys
from keelrack.workers.intake.slurm_topology import NodeGroup, Topology, read_block_sizes

_KINDS = ("block", "tree", "flat", "ring", "torus3d")


class _Body(Folded):
    blocks: list[Any] | None = None
    block_sizes: list[Any] | str | int | None = None
    switches: list[Any] | None = None


class _Item(Folded, forbid_unknown_fields=True):
    """A block or a switch."""

    block: str | None = None
    switch: str | None = None
    nodes: list[str] | str | None = None
    children: list[str] | str | None = None
    link_speed: Any = None


class _Choice(NamedTuple):
    """One topology of the file."""

    name: str
    kind: str
    is_default: bool
    groups: list[NodeGroup]
    block_sizes: Any

    @property
    def order(self) -> tuple[bool, ...]:
        """A tree is the network between racks, so blocks come first even where Slurm's default is a tree."""
        has_racks = any(group.nodes and not group.is_placeholder for group in self.groups)
        return not has_racks, self.kind != "block", not self.is_default


def read_topology_yaml(document: list[Any], name: str, wanted: str | None = None) -> Topology:
    """Racks come from the `wanted` topology, else from blocks. Beside blocks, a tree supplies labels."""
    hosts = HostLists()
    choices = [_read_choice(raw, f"{name}, topology", hosts) for raw in document]
    usable = [each for each in choices if each.kind in ("block", "tree") and wanted in (None, each.name)]
    if not usable:
        has = ", ".join(f"{each.name} ({each.kind})" for each in choices)
        called = f" called {wanted!r}" if wanted else ""
        raise BadInput(f"{name}: no block or tree topology{called}, and so no racks; it has {has}")
    chosen = min(usable, key=lambda each: each.order)
    topology = Topology(others=[node for each in choices for group in each.groups for node in group.nodes])
    with located(f"{name}, topology {chosen.name!r}"):
        if not chosen.groups:
            raise BadInput("no blocks or switches, and so no racks")
        if chosen.kind == "block":
            topology.blocks, topology.block_sizes = chosen.groups, read_block_sizes(chosen.block_sizes or [])
    topology.switches = next((each.groups for each in (chosen, *choices) if each.kind == "tree"), [])
    others = ", ".join(f"{each.name} ({each.kind})" for each in choices if each is not chosen and each.groups)
    if others and wanted is None:
        topology.notes.append(f"racks come from the topology {chosen.name}; --topology can pick {others}")
    return topology


def _read_choice(raw: Any, where: str, hosts: HostLists) -> _Choice:
    fields = fold_keys(convert(raw, dict, where))
    name = str(fields.get("topology"))
    where += f" {name!r}"
    kinds = [kind for kind in _KINDS if fields.get(kind, False) not in (False, "false", "False")]
    if len(kinds) != 1:
        raise BadInput(f"{where}: it must have exactly one of {', '.join(_KINDS)}")
    body: _Body = convert(fields[kinds[0]], _Body, where) if kinds[0] in ("block", "tree") else _Body()
    key, items = ("block", body.blocks) if kinds == ["block"] else ("switch", body.switches)
    groups = [_read_group(item, key, f"{where}, {key} {n}", hosts) for n, item in enumerate(items or (), 1)]
    is_default = str(fields.get("clusterdefault")).lower() in ("true", "yes", "on", "1")
    return _Choice(name, kinds[0], is_default, groups, body.block_sizes)


def _read_group(raw: Any, key: str, where: str, hosts: HostLists) -> NodeGroup:
    item: _Item = convert(raw, _Item, where)
    with located(where):
        if (name := getattr(item, key)) is None:
            raise BadInput(f"`{key}` must give its name")
        return NodeGroup(name, where, hosts.expand(item.nodes), hosts.expand(item.children))
