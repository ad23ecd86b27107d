"""The one place where racks and nodes are written, so that their indexes stay true."""

from immutables import Map
from msgspec.structs import replace

from keelrack.core.bits import NO_NODES, NO_RACKS, Mask, NodeMask, RackMask, bit, members, moved
from keelrack.core.books.racks import Node, Rack, kind_of, summarised
from keelrack.core.books.state import Draft
from keelrack.core.containers import Key, stored

_BY_NODES = "by_size", "by_idle", "by_free", "by_room", "by_unfixed", "by_reach", "by_closed", "by_usable"


def put_rack(draft: Draft, old: Rack, new: Rack) -> None:
    """Store a rack whose use or health changed. The caller owes that `new` is summarised."""
    one = bit(RackMask, new.number)
    draft.racks = draft.racks.set(new.number, new)
    draft.touched_racks |= one
    if new.idle != old.idle:
        draft.by_idle = moved(draft.by_idle, one, old.idle, new.idle)
        draft.idle_nodes += new.idle - old.idle
    if new.free != old.free:
        draft.by_free = moved(draft.by_free, one, old.free, new.free)
        draft.free_nodes += new.free - old.free
        if new.free > old.free:
            draft.open(one)
    if new.room != old.room:
        draft.by_room = moved(draft.by_room, one, old.room, new.room)
        draft.room_nodes += new.room - old.room
    if new.unfixed != old.unfixed:
        draft.by_unfixed = moved(draft.by_unfixed, one, old.unfixed, new.unfixed)
    if new.reach != old.reach:
        draft.by_reach = moved(draft.by_reach, one, old.reach, new.reach)
    if new.usable != old.usable or new.nodes is not old.nodes:
        draft.by_closed = moved(draft.by_closed, one, old.closed, new.closed)
        draft.by_usable = moved(draft.by_usable, one, old.usable.bit_count(), new.usable.bit_count())
        draft.elect = True
    draft.gap_nodes += new.gap_nodes - old.gap_nodes
    if new.gaps != old.gaps:
        by_gap = list(draft.by_gap)
        for key in members(Mask(new.gaps ^ old.gaps)):
            by_gap[key] ^= one
        draft.by_gap = tuple(by_gap)
        if len(new.shared) > len(old.shared):  # a newly shared node has GPUs left
            draft.open(one)
    if new.vacating != old.vacating:
        draft.vacating_racks ^= one
    if new.lowest_priority != old.lowest_priority:
        for priority in (old.lowest_priority, new.lowest_priority):
            if priority is not None:
                draft.by_lowest_priority = _toggled(draft.by_lowest_priority, priority, one)
    if new.victim_teams != old.victim_teams:
        for team in set(new.victim_teams).symmetric_difference(old.victim_teams):
            draft.by_victim_team = _toggled(draft.by_victim_team, team, one)
    if (not new.usable or bool(new.occupied)) != (not old.usable or bool(old.occupied)):
        draft.empty_racks ^= one


def open_rack(draft: Draft, name: str) -> Rack:
    """Enter a new rack, as yet without nodes."""
    rack = Rack(len(draft.racks), name, (), {}, 1, {})
    one = bit(RackMask, rack.number)
    draft.racks = draft.racks.set(rack.number, rack)
    draft.rack_numbers = draft.rack_numbers.set(name, rack.number)
    draft.by_gpus = moved(draft.by_gpus, one, None, rack.gpus)
    for index in _BY_NODES:
        setattr(draft, index, moved(getattr(draft, index), one, None, 0))
    return rack


def reshape_rack(draft: Draft, old: Rack, nodes: tuple[str, ...], gpus: int, labels: dict[str, str]) -> None:
    """Give a rack other members. Their bits change, so the caller owes that no job is entered on it."""
    one = bit(RackMask, old.number)
    draft.by_size = moved(draft.by_size, one, len(old.nodes), len(nodes))
    draft.by_gpus = moved(draft.by_gpus, one, old.gpus, gpus)
    for key, value in sorted(old.labels.items() ^ labels.items()):
        values = _toggled(draft.by_label.get(key, Map()), value, one)
        draft.by_label = stored(draft.by_label, key, values)
    bits = {node: bit(NodeMask, position) for position, node in enumerate(nodes)}
    cordon = old.cordon, old.cordon_reason, old.drain_by_ms
    rack, unmarked = Rack(old.number, old.name, nodes, bits, gpus, labels, *cordon), Node(old.number)
    for name in nodes:
        if (node := draft.nodes[name]) != unmarked:
            rack = _marked(rack, bits[name], node)
    for each in (old, rack):
        if each.nodes:
            draft.by_kind = _toggled(draft.by_kind, kind_of(each), one)
    put_rack(draft, old, summarised(rack, ()))


def put_node(draft: Draft, node: Node, *names: str) -> None:
    """Store a node whose health changed, or several of one rack that are now all alike."""
    for name in names:
        enter_node(draft, name, node)
    rack = draft.racks[node.rack]
    put_rack(draft, rack, summarised(_marked(rack, rack.mask(names), node), rack.stays))


def enter_node(draft: Draft, name: str, node: Node | None) -> None:
    """Store or forget a node. The caller owes the update of its rack."""
    old = draft.nodes.get(name)
    draft.quarantines = draft.quarantines.replace(_quarantine(name, old), _quarantine(name, node))
    draft.nodes = draft.nodes.delete(name) if node is None else draft.nodes.set(name, node)


def _quarantine(name: str, node: Node | None) -> tuple[int, str] | None:
    return None if node is None or node.quarantined_until_ms is None else (node.quarantined_until_ms, name)


def _marked(rack: Rack, one: NodeMask, node: Node) -> Rack:
    def having(mask: NodeMask, condition: object) -> NodeMask:
        return mask | one if condition else mask & ~one

    closing = {at_ms: nodes & ~one for at_ms, nodes in rack.closing}
    if node.closes_ms is not None and node.stage != "begun":
        closing[node.closes_ms] = closing.get(node.closes_ms, NO_NODES) | one
    return replace(
        rack,
        serviced=having(rack.serviced, node.stage == "begun"),
        closing=tuple(sorted(each for each in closing.items() if each[1])),
        down=having(rack.down, node.faults),
        cordoned=having(rack.cordoned, node.cordon or node.suspicions),
        draining=having(rack.draining, node.cordon == "drain" or node.stage in ("near", "begun")),
        quarantined=having(rack.quarantined, node.quarantined_until_ms is not None),
    )


def _toggled(index: Map[Key, RackMask], key: Key, one: RackMask) -> Map[Key, RackMask]:
    return stored(index, key, index.get(key, NO_RACKS) ^ one)
