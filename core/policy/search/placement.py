"""Fits slices on nodes that are idle now. It packs tightly, so that whole racks stay free."""

from collections.abc import Iterator

from keelrack.core.bits import (
    NO_RACKS,
    GpuMask,
    NodeMask,
    RackMask,
    ascending,
    at_least,
    bit,
    lowest,
    members,
    select,
    union,
)
from keelrack.core.books.racks import Rack, gap_key, spares_wanted
from keelrack.core.books.state import Books
from keelrack.core.policy.plan import Refusal, Request, RoomPlan, Sizes
from keelrack.core.policy.rules import holds
from keelrack.core.policy.search.regions import regions
from keelrack.core.policy.search.sketch import Sketch
from keelrack.events.schema import Slice


def search(books: Books, request: Request) -> RoomPlan | Refusal:
    sketch = Sketch(books, request)
    return sketch.finish(fit(sketch, request.sizes, request.racks))


def fit(sketch: Sketch, sizes: Sizes, racks: RackMask) -> tuple[Slice, ...] | None:
    """A layout within `racks`, or None. Racks that are being saved up for another job come last."""
    books = sketch.books
    if sketch.demand.nodes > books.idle_nodes and sketch.demand.gpus is None and not sketch.request.placed:
        return None
    reserved = reserved_racks(sketch) & racks if books.reservers else NO_RACKS
    for allowed in (racks & ~reserved, racks) if reserved else (racks,):
        if sketch.demand.gpus is not None:
            if (part := _fit_gpus(sketch, sketch.demand.gpus, allowed)) is not None:
                return (part,)
            continue
        for region in regions(sketch, sizes, allowed, sketch.counts):
            if (layout := _fit_nodes(sketch, sizes, region)) is not None:
                return layout
    return None


def reserved_racks(sketch: Sketch) -> RackMask:
    books, name = sketch.books, sketch.request.name
    return union([books.jobs[other].hold_racks for _, _, other in books.reservers if other != name])


def _fit_nodes(sketch: Sketch, sizes: Sizes, racks: RackMask) -> tuple[Slice, ...] | None:
    layout: list[Slice] = []
    used: dict[int, tuple[int, int]] = {}  # by rack: the nodes given to this job, and their spares
    for size, count in sizes:
        layout += (parts := list(_slices(sketch, size, count, racks, used)))
        if len(parts) < count:
            return None
    return tuple(layout)


def _slices(
    sketch: Sketch, size: int, missing: int, racks: RackMask, used: dict[int, tuple[int, int]]
) -> Iterator[Slice]:
    """Up to `missing` slices: first where they get all their spares, then ever fewer."""
    books, demand = sketch.books, sketch.demand
    racks &= at_least(sketch.counts, size)
    # A job that cannot be preempted packs as if those that can were not there.
    by_idle = demand.preemptible or sketch.request.takes_spares
    order = books.by_idle if by_idle else books.by_room
    most_spares = books.settings.spares if demand.spares is None else demand.spares
    need_none = at_least(books.by_size, 2 * size) if demand.spares is None else NO_RACKS
    for spares in range(min(most_spares, len(order) - size), -2, -1):  # -1: even on its own spares
        if not racks:
            return
        for number in ascending(order, racks & (at_least(order, size + max(0, spares)) | need_none), size):
            rack, sketch.work = books.racks[number], sketch.work + 1
            given, promised = used.get(number, (0, 0))
            idle, takeable = sketch.vacancy(rack)
            wanted = spares_wanted(demand.spares, size, rack, books.settings)
            count = min((takeable - given) // size, missing)
            if count <= 0:
                racks &= ~bit(RackMask, number)  # asking for fewer spares will not help
                continue
            if spares >= 0:
                space = (rack.idle if by_idle else rack.room) - given - promised
                count = min(count, space // (size + min(spares, wanted)))
            if demand.spread:
                count = min(count, not given)
            if count > 0:
                nodes = _in_order(sketch, rack, idle)
                for at in range(given, given + count * size, size):
                    yield Slice(rack.name, nodes[at : at + size])
                used[number] = given + count * size, promised + count * wanted
                if not (missing := missing - count):
                    return


def _in_order(sketch: Sketch, rack: Rack, idle: NodeMask) -> tuple[str, ...]:
    """Its own held nodes first, and last those that others are saving up or on which jobs have failed."""
    job, strikes = sketch.books.jobs.get(sketch.request.name), sketch.books.strikes
    failures = job.orders.failures if job and job.wait.avoids else 0
    if rack.holds:
        own = holds.own(sketch.request, rack) & idle
        held = union([each.nodes for each in rack.holds]) & idle
        groups = [select(rack.nodes, nodes) for nodes in (own, idle & ~held, held & ~own)]
    elif not (strikes or failures):
        return select(rack.nodes, idle)
    else:
        groups = [select(rack.nodes, idle)]
    nodes = tuple([node for group in groups for node in sorted(group, key=lambda n: len(strikes.get(n, ())))])
    # Where it cannot avoid all the nodes of a start that failed, each try leaves out other ones.
    turn = failures * (len(nodes) - sketch.request.sizes[0][0]) % len(nodes)
    return nodes[turn:] + nodes[:turn]


def _fit_gpus(sketch: Sketch, gpus: int, racks: RackMask) -> Slice | None:
    """The fullest shared node that has room, else an idle one. Pinned work keeps together if it can."""
    pinned = not sketch.demand.preemptible
    if part := _in_gap(sketch, gpus, racks, (True,) if pinned else (False, True)):
        return part
    if layout := _fit_nodes(sketch, ((1, 1),), racks):
        return Slice(layout[0].rack, layout[0].nodes, tuple(range(gpus)))
    if not sketch.request.takes_spares:  # a node on loan is no spare once a pinned job shares it
        racks &= at_least(sketch.books.by_room, 1)
    return _in_gap(sketch, gpus, racks, (False,)) if pinned else None


def _in_gap(sketch: Sketch, gpus: int, racks: RackMask, kinds: tuple[bool, ...]) -> Slice | None:
    books, name = sketch.books, sketch.request.name
    for free in range(gpus, books.largest_node):
        for pinned in kinds:
            for number in members(books.by_gap[gap_key(free, pinned)] & racks):
                rack = books.racks[number]
                nodes = sketch.opening(rack)[0] & (rack.pinned if pinned else ~rack.pinned)
                if name:
                    nodes &= ~union([stay.nodes for stay in rack.stays if stay.job == name])
                for node, used in rack.shared:
                    if node & nodes and (unused := rack.unused(used)).bit_count() == free:
                        return gpu_slice(rack, node, lowest(unused, gpus))
    return None


def gpu_slice(rack: Rack, node: NodeMask, gpus: GpuMask) -> Slice:
    return Slice(rack.name, select(rack.nodes, node), tuple(members(gpus)))
