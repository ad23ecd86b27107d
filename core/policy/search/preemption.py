"""Plans room by stopping preemptible jobs. Nobody is stopped unless the whole job will then fit."""

from collections.abc import Hashable
from itertools import chain, islice

from keelrack.core.bits import (
    NO_GPUS,
    NO_NODES,
    NO_RACKS,
    GpuMask,
    NodeMask,
    RackMask,
    ascending,
    at_least,
    bit,
    descending,
    lowest,
    members,
    select,
    union,
)
from keelrack.core.books.racks import PINNED, Rack, Stay, is_large, spares_wanted
from keelrack.core.books.state import Books
from keelrack.core.policy.budget import SEARCH_WORK
from keelrack.core.policy.plan import Plan, Refusal, Request, Sizes
from keelrack.core.policy.rules import victims
from keelrack.core.policy.rules.costs import restart_cost
from keelrack.core.policy.rules.demand import could_hold
from keelrack.core.policy.search.placement import gpu_slice, reserved_racks, unused_gpus
from keelrack.core.policy.search.regions import regions
from keelrack.core.policy.search.sketch import Sketch
from keelrack.core.policy.search.survey import Survey, Unit, cheapest, clear, may_stop, survey
from keelrack.events.schema import Slice

_CHOICES = 12  # racks compared beyond the number of slices
_GPU_CHOICES = 8

_Offers = dict[int, tuple[tuple[int, ...], Survey]]  # by rack, each with its merit


def search(books: Books, request: Request) -> Plan | Refusal:
    sketch, demand, sizes = Sketch(books, request), request.demand, request.sizes
    promising = victims.racks_to_clear(books, request) & request.racks
    if not promising:
        return Refusal()
    if demand.gpus is not None:
        return sketch.finish(_clear_gpus(sketch, demand.gpus, promising))
    counts = books.by_size if request.takes_spares else books.by_room
    promising |= request.racks & at_least(
        books.by_idle if request.takes_spares else books.by_free, sizes[-1][0]
    )
    if not (request.purpose.urgent or request.recalls or request.held_racks):
        promising &= at_least(books.by_unfixed, sizes[-1][0])
        counts = books.by_unfixed if request.takes_spares else counts
    if not could_hold(counts, promising, sizes, demand.spread):
        return Refusal()
    untouched: dict[int, Survey] = {}  # regions overlap, and each begins with the racks as they are
    for region in regions(sketch, sizes, promising, counts):
        sketch.start_over()
        if (layout := _clear_slices(sketch, sizes, region, untouched)) is not None or sketch.tired:
            return sketch.finish(layout)
    return sketch.finish(None)


def _clear_slices(
    sketch: Sketch, sizes: Sizes, racks: RackMask, untouched: dict[int, Survey]
) -> tuple[Slice, ...] | None:
    books, layout = sketch.books, list[Slice]()
    reserved = reserved_racks(sketch)
    for size, count in sizes:
        offers = {
            found.rack.number: (_merit(sketch, found, size, reserved), found)
            for found in _candidates(sketch, size, count, racks, {} if layout else untouched)
        }
        for _ in range(count):
            if (found := _best_offer(sketch, offers, size, reserved)) is None:
                return None
            rack, known = found.rack, len(sketch.victims)
            layout.append(Slice(rack.name, select(rack.nodes, clear(sketch, found, size))))
            if sketch.demand.spread:
                racks &= ~(bit(RackMask, rack.number))
            # A victim's other slices come free too, which makes their racks cheaper.
            changed = {
                stay.rack for job in islice(sketch.victims.values(), known, None) for stay in job.stays
            }
            for number in sorted(changed | {rack.number}):
                offers.pop(number, None)
                if (
                    racks & bit(RackMask, number)
                    and sum(len(part.nodes) for part in layout) < sketch.demand.nodes
                ):
                    _offer(sketch, offers, survey(sketch, books.racks[number]), size, reserved)
    return tuple(layout)


def _best_offer(sketch: Sketch, offers: _Offers, size: int, reserved: RackMask) -> Survey | None:
    """A victim's team has that much less to give back on every rack, so an offer may be stale."""
    while offers:
        _, found = min(offers.values(), key=lambda offer: offer[0])
        if not (sketch.books.teams and sketch.victims) or (fresh := survey(sketch, found.rack)) == found:
            return found
        _offer(sketch, offers, fresh, size, reserved)
    return None


def _offer(sketch: Sketch, offers: _Offers, found: Survey, size: int, reserved: RackMask) -> None:
    offers.pop(found.rack.number, None)
    if found.capacity(sketch.request.takes_spares) >= size:
        offers[found.rack.number] = _merit(sketch, found, size, reserved), found


def _candidates(
    sketch: Sketch, size: int, count: int, racks: RackMask, known: dict[int, Survey]
) -> list[Survey]:
    """Racks that could give a slice: its own held ones, then those with room for spares, tightest first."""
    books = sketch.books
    own = racks & sketch.request.held_racks
    racks &= ~own
    if sketch.request.takes_spares:
        order = descending(books.by_idle, racks)
    else:
        spares = sketch.demand.spares
        roomy = at_least(books.by_room, size + (books.settings.spares if spares is None else spares))
        roomy |= at_least(books.by_size, 2 * size) if spares is None else NO_RACKS
        damaged = racks & roomy & _damaged_racks(sketch, size)
        parts = damaged, racks & roomy & ~damaged, racks & ~roomy
        order = chain(*(ascending(books.by_room, part, size) for part in parts))
    likely = map(
        books.racks.__getitem__, islice(chain(members(own), order), max(0, SEARCH_WORK - sketch.work) + count)
    )
    surveys = (
        known.get(rack.number) or known.setdefault(rack.number, survey(sketch, rack))
        for rack in likely
        if (rack.usable & ~rack.pinned).bit_count() >= size
    )
    return list(
        islice(
            (each for each in surveys if each.capacity(sketch.request.takes_spares) >= size), _CHOICES + count
        )
    )


def _damaged_racks(sketch: Sketch, size: int) -> RackMask:
    """For a small slice, the racks on which a large one would have no spare.

    Small jobs go there first. That leaves sound racks to large jobs, which lose most by a restart.
    """
    books = sketch.books
    if not books.settings.spares or sketch.demand.preemptible or is_large(size, len(books.by_size) - 1):
        return NO_RACKS
    return at_least(books.by_closed, books.settings.spares)


def _merit(sketch: Sketch, found: Survey, size: int, reserved: RackMask) -> tuple[int, ...]:
    """Lower is better. Pinned work packs together even where that stops more, so racks stay whole."""
    rack, demand = found.rack, sketch.demand
    cost, _ = cheapest(found.stoppable, size - found.ready.bit_count())
    wanted = spares_wanted(demand.spares, size, rack, sketch.books.settings)
    missing_spares = max(0, size + wanted - found.capacity(False)) if wanted else 0
    if demand.preemptible:
        return cost, missing_spares, rack.number
    opens_rack = not (rack.pinned or rack.holds or rack.number in sketch.taken)
    opened_room = rack.room if opens_rack and not wanted else 0  # a damaged rack is the least loss
    return (
        bool(reserved & bit(RackMask, rack.number)),
        missing_spares,
        not _damaged_racks(sketch, size) & bit(RackMask, rack.number),
        opens_rack,
        opened_room,
        cost,
        rack.room,
        rack.number,
    )


def _clear_gpus(sketch: Sketch, gpus: int, racks: RackMask) -> tuple[Slice, ...] | None:
    books = sketch.books
    order = islice(ascending(books.by_room, racks), SEARCH_WORK)
    offers = (_gpu_offer(sketch, books.racks[number], gpus) for number in order)
    best = min(islice(filter(None, offers), _GPU_CHOICES), key=lambda offer: offer[0], default=None)
    if best is None:
        return None
    _, part, names = best
    sketch.victims.update((name, books.jobs[name]) for name in names)
    rack = books.rack_named(part.rack)
    sketch.take(rack, rack.mask(part.nodes))
    return (part,)


def _gpu_offer(sketch: Sketch, rack: Rack, gpus: int) -> tuple[tuple[int, ...], Slice, list[str]] | None:
    """The node of this rack on which `gpus` GPUs are cheapest to clear."""
    books, everything = sketch.books, unused_gpus(rack, NO_GPUS)
    nodes, spares = sketch.opening(rack)
    nodes &= rack.occupied & ~_beyond_hope(rack, gpus)
    if spares and nodes & ~rack.pinned and not _can_give_a_node(sketch, rack):
        nodes &= rack.pinned  # the others are needed as spares
    if not nodes:
        return None
    sketch.work += 1
    tenants: dict[NodeMask, list[Stay]] = {}
    for stay in rack.stays:
        for position in members(stay.nodes & nodes):
            tenants.setdefault(bit(NodeMask, position), []).append(stay)
    best = None
    for node, stays in tenants.items():
        free, units, stopped = everything, list[Unit[GpuMask]](), dict[Hashable, int]()
        for stay in stays:
            if stay.job == sketch.request.name and sketch.request.placed:
                break
            if not sketch.will_leave(stay):
                used = stay.gpus & everything if stay.gpus else everything
                free &= ~used
                if may_stop(sketch, rack, stay, stopped):
                    cost = restart_cost(books.jobs[stay.job], books.now_ms)
                    units.append(Unit(used, used.bit_count(), cost, (stay.job,), ()))
        else:
            if free.bit_count() + sum(unit.size for unit in units) >= gpus:
                cost, chosen = cheapest(units, gpus - free.bit_count())
                merit = (not (rack.pinned or sketch.demand.preemptible), cost)
                if best is None or merit < best[0]:
                    part = gpu_slice(rack, node, lowest(free | union([unit.frees for unit in chosen]), gpus))
                    best = merit, part, [unit.victims[0] for unit in chosen]
    return best


def _can_give_a_node(sketch: Sketch, rack: Rack) -> bool:
    return (sketch.request.takes_spares or rack.room > 0) and survey(sketch, rack).capacity(
        sketch.request.takes_spares
    ) > 0


def _beyond_hope(rack: Rack, gpus: int) -> NodeMask:
    """The nodes on which pinned jobs leave fewer than `gpus` GPUs."""
    nodes, used = NO_NODES, dict[NodeMask, int]()
    for stay in rack.stays:
        if stay.kind == PINNED:
            used[stay.nodes] = count = used.get(stay.nodes, 0) + (stay.gpus.bit_count() or rack.gpus)
            if rack.gpus - count < gpus:
                nodes |= stay.nodes
    return nodes
