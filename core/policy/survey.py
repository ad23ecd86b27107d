"""What one rack could give a job, and the cheapest set of victims that would give enough."""

from collections.abc import Sequence

from msgspec import Struct

from keelrack.core.bits import lowest
from keelrack.core.books.racks import Rack, Stay
from keelrack.core.policy.costs import restart_cost
from keelrack.core.policy.seeker import Seeker


class Unit(Struct, frozen=True, gc=False):
    """Nodes that come free together: a slice's, or one shared node. `size` counts them."""

    nodes: int
    size: int
    cost: int
    victims: tuple[str, ...]
    movers: tuple[Stay, ...]


class Survey(Struct, frozen=True, gc=False):
    """`ready` nodes are idle or being left. Stopping clears a `soft` unit; a `hard` one needs a move."""

    rack: Rack
    ready: int
    soft: list[Unit]
    hard: list[Unit]
    clearable: int  # how many nodes are ready or soft
    spares: int  # how many of those other jobs need as spares

    def capacity(self, borrows: bool) -> int:
        """How many nodes can be had with no move."""
        return self.clearable - (0 if borrows else self.spares)


def survey(seeker: Seeker, rack: Rack, moves: bool = False) -> Survey:
    books = seeker.books
    nodes, spares = seeker.open_nodes(rack)
    reclaimed: dict[str, int] = {}
    if books.teams:
        for job in seeker.doomed.values():
            reclaimed[job.spec.team] = reclaimed.get(job.spec.team, 0) + job.gpus
    units: dict[int, Unit] = {}
    stuck = 0
    victims: tuple[str, ...] = ()
    movers: tuple[Stay, ...]
    for stay in rack.stays:
        here = stay.nodes & nodes
        if not here:
            continue
        if seeker.will_leave(stay):
            spares -= stay.spares
            continue
        # A job's slices lie side by side, and its GPUs count against its team's loan only once.
        if (books.teams and stay.job in victims) or seeker.may_stop(rack, stay, reclaimed):
            spares -= stay.spares
            victims, movers = (stay.job,), ()
        elif moves and seeker.may_move(stay):
            victims, movers = (), (stay,)
        else:
            stuck |= here
            continue
        cost = restart_cost(books.jobs[stay.job], books.now_ms)
        if (other := units.get(here)) is not None:  # jobs that share one node
            cost, victims, movers = cost + other.cost, other.victims + victims, other.movers + movers
        units[here] = Unit(here, here.bit_count(), cost, victims, movers)

    soft, hard, busy, softness = [], [], stuck, 0
    for unit in units.values():
        busy |= unit.nodes
        if unit.nodes & stuck:
            continue
        if unit.movers:
            hard.append(unit)
        else:
            soft.append(unit)
            softness += unit.size
    ready = nodes & ~busy
    if books.settings.lend_spares:
        spares -= (stuck & rack.loanable).bit_count()
    return Survey(rack, ready, soft, hard, ready.bit_count() + softness, max(0, spares))


def cheapest(units: Sequence[Unit], needed: int) -> tuple[int, tuple[Unit, ...]]:
    """The cost and members of the cheapest set that frees `needed` nodes. The caller owes that one exists."""
    if needed <= 0:
        return 0, ()
    if all(unit.size == 1 for unit in units):
        chosen = tuple(sorted(units, key=lambda unit: unit.cost)[:needed])
        return sum([unit.cost for unit in chosen]), chosen
    best: dict[int, tuple[int, tuple[Unit, ...]]] = {0: (0, ())}  # by nodes freed, counted up to `needed`
    for unit in units:
        for freed, (cost, chosen) in list(best.items()):
            reach = min(needed, freed + unit.size)
            if reach not in best or cost + unit.cost < best[reach][0]:
                best[reach] = cost + unit.cost, (*chosen, unit)
    return best[needed]


def clear(seeker: Seeker, found: Survey, count: int, moved: Sequence[Unit] = ()) -> int:
    """Take `count` nodes of the rack into the seeker's plan, stopping as few jobs as will do; return them.

    Nodes that must be cleared are used first, which leaves those that are ready now for others.
    """
    freed = sum([unit.nodes for unit in moved])
    _, stopped = cheapest(found.soft, count - found.ready.bit_count() - freed.bit_count())
    for unit in (*moved, *stopped):
        freed |= unit.nodes
        for name in unit.victims:
            seeker.doomed[name] = seeker.books.jobs[name]
    nodes = 0
    for source in (freed, found.ready & seeker.own(found.rack), found.ready):
        nodes |= lowest(source & ~nodes, count - nodes.bit_count())
    seeker.take(found.rack, nodes)
    return nodes
