"""What one rack could give a job, and the cheapest set of victims that would give enough."""

from collections.abc import Hashable, Sequence
from typing import Generic

from msgspec import Struct

from keelrack.core.bits import NO_NODES, AnyMask, NodeMask, lowest, union
from keelrack.core.books.racks import LEAVING, PREEMPTIBLE, Rack, Stay
from keelrack.core.policy.rules import holds, victims
from keelrack.core.policy.rules.costs import restart_cost
from keelrack.core.policy.search.sketch import Sketch


class Unit(Struct, Generic[AnyMask], frozen=True, gc=False):
    """What comes free together: a slice's nodes, a shared node, or some GPUs. `size` counts them."""

    frees: AnyMask
    size: int
    cost: int
    victims: tuple[str, ...]
    movers: tuple[Stay, ...]


NodeUnit = Unit[NodeMask]


class Survey(Struct, frozen=True, gc=False):
    """`ready` nodes are idle or being left. The units can be cleared by stops, or by moves."""

    rack: Rack
    ready: NodeMask
    stoppable: list[NodeUnit]
    movable: list[NodeUnit]
    clearable: int  # how many nodes are ready or stoppable
    spares: int  # how many of those other jobs need as spares
    capacity: int  # how many the request can have with no move
    beyond_spares: int  # the same, for a job that takes no spares


def survey(sketch: Sketch, rack: Rack, moves: bool = False) -> Survey:
    books = sketch.books
    sketch.work += 1
    nodes, spares = sketch.opening(rack)
    stopped = sketch.so_far() if sketch.victims else {}
    units: dict[NodeMask, NodeUnit] = {}
    stuck = NO_NODES
    names: tuple[str, ...] = ()
    movers: tuple[Stay, ...]
    for stay in rack.stays:
        if not (here := stay.nodes & nodes):
            continue
        if (stay.kind == LEAVING or sketch.victims) and sketch.will_leave(stay):
            spares -= stay.spares
            continue
        exposed = stay.kind == PREEMPTIBLE and stay.priority < sketch.safe_from  # a quick test
        # A job's slices lie side by side, and its GPUs count against its team's loan only once.
        if stay.job in names or (exposed and may_stop(sketch, rack, stay, stopped)):
            spares -= stay.spares
            names, movers = (stay.job,), ()
        elif moves and stay.movable and victims.may_move(books, sketch.request, stay):
            names, movers = (), (stay,)
        else:
            stuck |= here
            continue
        cost = restart_cost(books.jobs[stay.job], books.now_ms)
        if (other := units.get(here)) is not None:  # jobs that share one node
            cost, names, movers = cost + other.cost, other.victims + names, other.movers + movers
        units[here] = Unit(here, here.bit_count(), cost, names, movers)

    stoppable, movable, busy = list[NodeUnit](), list[NodeUnit](), stuck
    for unit in units.values():
        busy |= unit.frees
        if not unit.frees & stuck:
            (movable if unit.movers else stoppable).append(unit)
    if books.settings.lend_spares:
        spares -= (stuck & rack.loanable).bit_count()
    ready, spares = nodes & ~busy, max(0, spares)
    clearable = ready.bit_count() + sum([unit.size for unit in stoppable])
    capacity = clearable if sketch.request.takes_spares else clearable - spares
    return Survey(rack, ready, stoppable, movable, clearable, spares, capacity, clearable - spares)


def may_stop(sketch: Sketch, rack: Rack, stay: Stay, stopped: dict[Hashable, int]) -> bool:
    """`stopped` counts the candidates so far, and this one is added to it."""
    books = sketch.books
    if victims.stoppable_ms(books, sketch.request, rack, stay, stopped) != 0:
        return False
    victims.count(stopped, books.jobs[stay.job])
    return True


def cheapest(units: Sequence[Unit[AnyMask]], needed: int) -> tuple[int, tuple[Unit[AnyMask], ...]]:
    """The cost and members of the cheapest set that frees `needed` nodes. The caller owes that one exists."""
    if needed <= 0:
        return 0, ()
    if all(unit.size == 1 for unit in units):
        chosen = tuple(sorted(units, key=lambda unit: unit.cost)[:needed])
        return sum([unit.cost for unit in chosen]), chosen
    best: dict[int, tuple[int, tuple[Unit[AnyMask], ...]]] = {0: (0, ())}  # by nodes freed, up to `needed`
    for unit in units:
        for freed, (cost, chosen) in list(best.items()):
            reach = min(needed, freed + unit.size)
            if reach not in best or cost + unit.cost < best[reach][0]:
                best[reach] = cost + unit.cost, (*chosen, unit)
    return best[needed]


def clear(sketch: Sketch, found: Survey, count: int, moved: Sequence[NodeUnit] = ()) -> NodeMask:
    """Take `count` nodes of the rack into the sketch, stopping as few jobs as will do; return them.

    Nodes that must be cleared are used first, which leaves those that are ready now for others.
    """
    freed = union([unit.frees for unit in moved])
    _, stopped = cheapest(found.stoppable, count - found.ready.bit_count() - freed.bit_count())
    for unit in (*moved, *stopped):
        freed |= unit.frees
        for name in unit.victims:
            sketch.victims[name] = sketch.books.jobs[name]
    nodes = NO_NODES
    for source in (freed, found.ready & holds.own(sketch.request, found.rack), found.ready):
        nodes |= lowest(source & ~nodes, count - nodes.bit_count())
    sketch.take(found.rack, nodes)
    return nodes
