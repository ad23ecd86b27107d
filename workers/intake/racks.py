"""What every inventory reader gives back, and the events that bring a live cluster into line with it."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from keelrack.events.schema import Event, NodeCordoned, NodeFailed, NodeUncordoned, RackRegistered
from keelrack.events.schema.reports import RackStatus

NVL72_GPUS_PER_NODE = 4


class Inventory(Struct, frozen=True, kw_only=True):
    """`unplaced` maps each node that is in no rack to the reason. `levels` are rack labels, nearest first.

    `health` holds the faults and cordons that the source also knows of, as events.
    """

    racks: tuple[RackRegistered, ...]
    unplaced: dict[str, str] = {}
    levels: tuple[str, ...] = ()
    health: tuple[NodeFailed | NodeCordoned, ...] = ()
    notes: tuple[str, ...] = ()


class Registration(Struct, frozen=True, kw_only=True):
    """`jobs` run on the nodes that are `removed` or `moved`. The inventory is silent on `untouched` racks."""

    events: tuple[Event, ...]
    removed: tuple[str, ...]
    moved: tuple[str, ...]
    jobs: tuple[str, ...]
    untouched: tuple[str, ...]


def closing(rack: str) -> NodeCordoned:
    return NodeCordoned(rack=rack, reason="registered closed")


def plan_registration(inventory: Inventory, current: Sequence[RackStatus], *, cordoned: bool) -> Registration:
    """With `cordoned`, every rack of the inventory ends up closed, and no job starts on one meanwhile."""
    live = {rack.rack: rack for rack in current}
    wanted = {node: rack.rack for rack in inventory.racks for node in rack.nodes}
    home = {node.node: rack.rack for rack in current for node in rack.nodes}
    named = {rack.rack for rack in inventory.racks}
    removed = [node for node, rack in home.items() if node not in wanted and rack in named]
    moved = [node for node, rack in home.items() if wanted.get(node, rack) != rack]
    faulty = {event.node for event in inventory.health}

    # A waiting job starts the moment that its nodes are registered. So a rack is closed first, and
    # a new one is registered empty for that. It is also closed until its nodes' faults are in.
    events: list[Event] = []
    reopen = []
    for rack in inventory.racks:
        was = live.get(rack.rack)
        if (cordoned or (not was and faulty.intersection(rack.nodes))) and not (was and was.cordoned):
            events += [closing(rack.rack)] if was else [replace(rack, nodes=()), closing(rack.rack)]
            reopen += [] if cordoned else [NodeUncordoned(rack=rack.rack)]

    # A node that its old rack drops first is forgotten, faults and all. So its new rack names it first.
    gaining = {wanted[node] for node in moved}
    for rack in inventory.racks:
        if rack.rack in gaining:
            staying = [node.node for node in live[rack.rack].nodes] if rack.rack in live else []
            nodes = dict.fromkeys([*rack.nodes, *(node for node in staying if home[node] == rack.rack)])
            home.update(dict.fromkeys(nodes, rack.rack))
            events.append(replace(rack, nodes=tuple(nodes)))

    leaving = {*removed, *moved}
    jobs = (job for rack in current for node in rack.nodes if node.node in leaving for job in node.jobs)
    return Registration(
        events=(*events, *inventory.racks, *inventory.health, *reopen),
        removed=tuple(removed),
        moved=tuple(moved),
        jobs=tuple(dict.fromkeys(jobs)),
        untouched=tuple(name for name, rack in live.items() if name not in named and rack.nodes),
    )
