"""Plans room by stopping preemptible jobs. Nobody is stopped unless the whole job will then fit."""

from collections.abc import Hashable
from itertools import chain, islice
from operator import itemgetter
from typing import NamedTuple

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
from keelrack.core.policy.plan import Refusal, Request, RoomPlan, Sizes
from keelrack.core.policy.rules import victims
from keelrack.core.policy.rules.costs import restart_cost
from keelrack.core.policy.rules.demand import could_hold
from keelrack.core.policy.search.placement import gpu_slice, reserved_racks
from keelrack.core.policy.search.regions import regions
from keelrack.core.policy.search.sketch import Sketch
from keelrack.core.policy.search.survey import Survey, Unit, cheapest, clear, may_stop, survey
from keelrack.events.schema import Slice

_CHOICES = 12  # racks compared beyond the number of slices
_GPU_CHOICES = 8


class _Merit(NamedTuple):
    """How good a rack is for one slice. The fields are the rules, in order, and lower is better.

    Pinned work packs together even where that stops more, so that racks stay whole.
    """

    reserved: bool = False  # for another job
    missing_spares: int = 0
    sound: bool = False  # a small job had better take a damaged rack
    opens_rack: bool = False  # to pinned work
    opened_room: int = 0  # of such racks, a damaged one is the least loss
    cost: int = 0
    left_over: int = 0  # the rack's room, or the spares that a preemptible job would lack
    rack: int = 0


def search(books: Books, request: Request) -> RoomPlan | Refusal:
    sketch, demand, sizes = Sketch(books, request), request.demand, request.sizes
    promising = victims.racks_to_clear(books, request) & request.racks
    if not promising:
        return Refusal()
    if demand.gpus is not None:
        return sketch.finish(_clear_gpus(sketch, demand.gpus, promising))
    counts = books.by_size if request.takes_spares else books.by_room
    promising |= request.racks & at_least(sketch.counts, sizes[-1][0])
    if not (request.purpose.urgent or request.recalls or request.hold_racks):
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
    books, layout, reserved = sketch.books, list[Slice](), reserved_racks(sketch)
    offers: dict[int, tuple[_Merit, Survey]] = {}  # by rack

    def offer(found: Survey, size: int) -> None:
        offers.pop(found.rack.number, None)
        if found.capacity >= size:
            offers[found.rack.number] = _merit(sketch, found, size, reserved), found

    for size, count in sizes:
        offers.clear()
        for found in _candidates(sketch, size, count, racks, {} if layout else untouched):
            offer(found, size)
        while count:
            if not offers:
                return None
            found = min(offers.values(), key=itemgetter(0))[1]
            rack, known = found.rack, len(sketch.victims)
            # A victim's team has that much less to give back on every rack, so an offer may be stale.
            if books.teams and known and (fresh := survey(sketch, rack)) != found:
                offer(fresh, size)
                continue
            layout.append(Slice(rack.name, select(rack.nodes, clear(sketch, found, size))))
            count, more = count - 1, sum(len(part.nodes) for part in layout) < sketch.demand.nodes
            if sketch.demand.spread:
                racks &= ~bit(RackMask, rack.number)
            # A victim's other slices come free too, which makes their racks cheaper.
            changed = union([job.racks for job in islice(sketch.victims.values(), known, None)])
            for number in members(changed | bit(RackMask, rack.number)):
                offers.pop(number, None)
                if more and racks & bit(RackMask, number):
                    offer(survey(sketch, books.racks[number]), size)
    return tuple(layout)


def _candidates(
    sketch: Sketch, size: int, count: int, racks: RackMask, known: dict[int, Survey]
) -> list[Survey]:
    """Racks that could give a slice: its own held ones, then those with room for spares, tightest first."""
    books = sketch.books
    own = racks & sketch.request.hold_racks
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
    likely = islice(chain(members(own), order), max(0, SEARCH_WORK - sketch.work) + count)
    surveys = (
        known.get(rack.number) or known.setdefault(rack.number, survey(sketch, rack))
        for rack in map(books.racks.__getitem__, likely)
        if (rack.usable & ~rack.pinned).bit_count() >= size
    )
    return list(islice((each for each in surveys if each.capacity >= size), _CHOICES + count))


def _damaged_racks(sketch: Sketch, size: int) -> RackMask:
    """For a small slice, the racks on which a large one would have no spare.

    Small jobs go there first. That leaves sound racks to large jobs, which lose most by a restart.
    """
    books = sketch.books
    if not books.settings.spares or sketch.demand.preemptible or is_large(size, books.largest_rack):
        return NO_RACKS
    return at_least(books.by_closed, books.settings.spares)


def _merit(sketch: Sketch, found: Survey, size: int, reserved: RackMask) -> _Merit:
    rack, demand = found.rack, sketch.demand
    cost, _ = cheapest(found.stoppable, size - found.ready.bit_count())
    wanted = spares_wanted(demand.spares, size, rack, sketch.books.settings)
    missing_spares = max(0, size + wanted - found.beyond_spares) if wanted else 0
    if demand.preemptible:
        return _Merit(cost=cost, left_over=missing_spares, rack=rack.number)
    here = bit(RackMask, rack.number)
    opens = not (rack.pinned or rack.holds or rack.number in sketch.taken)
    sound, opened_room = not _damaged_racks(sketch, size) & here, rack.room if opens and not wanted else 0
    is_reserved = bool(reserved & here)
    return _Merit(is_reserved, missing_spares, sound, opens, opened_room, cost, rack.room, rack.number)


def _clear_gpus(sketch: Sketch, gpus: int, racks: RackMask) -> tuple[Slice, ...] | None:
    books = sketch.books
    order = islice(ascending(books.by_room, racks), SEARCH_WORK)
    offers = (_gpu_offer(sketch, books.racks[number], gpus) for number in order)
    best = min(islice(filter(None, offers), _GPU_CHOICES), key=itemgetter(0), default=None)
    if best is None:
        return None
    _, part, names = best
    sketch.victims.update((name, books.jobs[name]) for name in names)
    rack = books.rack_named(part.rack)
    sketch.take(rack, rack.mask(part.nodes))
    return (part,)


def _gpu_offer(sketch: Sketch, rack: Rack, gpus: int) -> tuple[tuple[int, ...], Slice, list[str]] | None:
    """The node of this rack on which `gpus` GPUs are cheapest to clear."""
    books, everything = sketch.books, rack.unused(NO_GPUS)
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
                if stay.kind != PINNED and may_stop(sketch, rack, stay, stopped):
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
    return (sketch.request.takes_spares or rack.room > 0) and survey(sketch, rack).capacity > 0


def _beyond_hope(rack: Rack, gpus: int) -> NodeMask:
    """The nodes on which pinned jobs leave fewer than `gpus` GPUs."""
    nodes, used = NO_NODES, dict[NodeMask, int]()
    for stay in rack.stays:
        if stay.kind == PINNED:
            used[stay.nodes] = count = used.get(stay.nodes, 0) + (stay.gpus.bit_count() or rack.gpus)
            if rack.gpus - count < gpus:
                nodes |= stay.nodes
    return nodes
