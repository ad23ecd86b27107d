"""Plans room by stopping preemptible jobs. Nobody is stopped unless the whole job will then fit."""

from itertools import chain, islice

from keelrack.core.bits import ascending, at_least, descending, lowest, members, select
from keelrack.core.books.racks import FIRM, Rack, Stay, spares_wanted
from keelrack.core.policy.costs import restart_cost
from keelrack.core.policy.demand import Sizes, could_hold
from keelrack.core.policy.placement import gpu_slice, reserved_racks, unused_gpus
from keelrack.core.policy.prospects import could_clear
from keelrack.core.policy.regions import regions
from keelrack.core.policy.seeker import Seeker
from keelrack.core.policy.survey import Survey, Unit, cheapest, clear, survey
from keelrack.events.schema import Slice

# Racks compared beyond the number of slices, and racks looked at in search of those.
_CHOICES = 24
_MOST_SURVEYS = 512
_GPU_CHOICES = 8

_Offers = dict[int, tuple[tuple[int, ...], Survey]]  # by rack, each with its merit


def make_room(seeker: Seeker, sizes: Sizes, racks: int) -> tuple[Slice, ...] | None:
    """A layout within `racks` that is free once `seeker.doomed` have stopped, or None."""
    books, spec = seeker.books, seeker.job.spec
    promising = seeker.racks_with_victims() & racks
    if not promising:
        return None
    promising |= books.vacating_racks & racks  # nodes that come free anyway are the cheapest of all
    if spec.gpus is not None:
        return make_gpus(seeker, spec.gpus, promising)
    counts = books.by_reach if seeker.borrows else books.by_room
    promising |= racks & at_least(books.by_idle if seeker.borrows else books.by_free, sizes[-1][0])
    if not could_hold(counts, promising, sizes, spec.spread):
        return None
    taken, doomed = seeker.taken, seeker.doomed
    for region in regions(seeker, sizes, racks, counts):
        seeker.taken, seeker.doomed = dict(taken), dict(doomed)
        if (layout := _clear_slices(seeker, sizes, region & promising)) is not None:
            return layout
    seeker.taken, seeker.doomed = taken, doomed
    return None


def _clear_slices(seeker: Seeker, sizes: Sizes, racks: int) -> tuple[Slice, ...] | None:
    books, layout = seeker.books, list[Slice]()
    reserved = reserved_racks(seeker)
    for size, count in sizes:
        offers = {
            found.rack.number: (_merit(seeker, found, size, reserved), found)
            for found in _candidates(seeker, size, count, racks)
        }
        for _ in range(count):
            if (found := _best_offer(seeker, offers, size, reserved)) is None:
                return None
            rack, known = found.rack, len(seeker.doomed)
            layout.append(Slice(rack.name, select(rack.nodes, clear(seeker, found, size))))
            if seeker.job.spec.spread:
                racks &= ~(1 << rack.number)
            # A victim's other slices come free too, which makes their racks cheaper.
            changed = {stay.rack for job in islice(seeker.doomed.values(), known, None) for stay in job.stays}
            for number in sorted(changed | {rack.number}):
                offers.pop(number, None)
                if racks >> number & 1 and sum(len(part.nodes) for part in layout) < seeker.job.spec.nodes:
                    _offer(seeker, offers, survey(seeker, books.racks[number]), size, reserved)
    return tuple(layout)


def _best_offer(seeker: Seeker, offers: _Offers, size: int, reserved: int) -> Survey | None:
    """A victim's team has that much less to give back on every rack, so an offer may be stale."""
    while offers:
        _, found = min(offers.values(), key=lambda offer: offer[0])
        if not (seeker.books.teams and seeker.doomed) or (fresh := survey(seeker, found.rack)) == found:
            return found
        _offer(seeker, offers, fresh, size, reserved)
    return None


def _offer(seeker: Seeker, offers: _Offers, found: Survey, size: int, reserved: int) -> None:
    offers.pop(found.rack.number, None)
    if found.capacity(seeker.borrows) >= size:
        offers[found.rack.number] = _merit(seeker, found, size, reserved), found


def _candidates(seeker: Seeker, size: int, count: int, racks: int) -> list[Survey]:
    """Racks that could give a slice: its own held ones, then those with room for spares, tightest first."""
    books = seeker.books
    own = racks & seeker.job.held_racks()
    racks &= ~own
    if seeker.borrows:
        order = descending(books.by_idle, racks)
    else:
        spares = seeker.job.spec.spares
        roomy = at_least(books.by_room, size + (books.settings.spares if spares is None else spares))
        roomy |= at_least(books.by_size, 2 * size) if spares is None else 0
        order = chain(*(ascending(books.by_room, part, size) for part in (racks & roomy, racks & ~roomy)))
    likely = map(books.racks.__getitem__, islice(chain(members(own), order), _MOST_SURVEYS + count))
    surveys = (survey(seeker, rack) for rack in likely if could_clear(seeker, rack, size))
    return list(islice((each for each in surveys if each.capacity(seeker.borrows) >= size), _CHOICES + count))


def _merit(seeker: Seeker, found: Survey, size: int, reserved: int) -> tuple[int, ...]:
    """Lower is better. Firm work packs with firm work even where that stops more, so racks stay whole."""
    rack, spec = found.rack, seeker.job.spec
    cost, _ = cheapest(found.soft, size - found.ready.bit_count())
    wanted = spares_wanted(spec.spares, size, rack, seeker.books.settings)
    missing_spares = max(0, size + wanted - found.capacity(False)) if wanted else 0
    if spec.preemptible:
        return cost, missing_spares, rack.number
    opens_rack = not (rack.firm or rack.holds or rack.number in seeker.taken)
    opened_room = rack.room if opens_rack and not wanted else 0  # a damaged rack is the least loss
    return reserved >> rack.number & 1, missing_spares, opens_rack, opened_room, cost, rack.room, rack.number


def make_gpus(seeker: Seeker, gpus: int, racks: int) -> tuple[Slice, ...] | None:
    books = seeker.books
    order = islice(ascending(books.by_room, racks), _MOST_SURVEYS)
    offers = (_gpu_offer(seeker, books.racks[number], gpus) for number in order)
    best = min(islice(filter(None, offers), _GPU_CHOICES), key=lambda offer: offer[0], default=None)
    if best is None:
        return None
    _, part, victims = best
    seeker.doomed.update((name, books.jobs[name]) for name in victims)
    rack = books.rack_named(part.rack)
    seeker.take(rack, rack.mask(part.nodes))
    return (part,)


def _gpu_offer(seeker: Seeker, rack: Rack, gpus: int) -> tuple[tuple[int, ...], Slice, list[str]] | None:
    """The node of this rack on which `gpus` GPUs are cheapest to clear."""
    books, everything = seeker.books, unused_gpus(rack, 0)
    nodes, spares = seeker.open_nodes(rack)
    nodes &= rack.occupied & ~_beyond_hope(rack, gpus)
    if spares and nodes & ~rack.firm and not _can_give_a_node(seeker, rack):
        nodes &= rack.firm  # the others are needed as spares
    if not nodes:
        return None
    tenants: dict[int, list[Stay]] = {}
    for stay in rack.stays:
        for position in members(stay.nodes & nodes):
            tenants.setdefault(1 << position, []).append(stay)
    best = None
    for node, stays in tenants.items():
        free, units, reclaimed = everything, [], dict[str, int]()
        for stay in stays:
            if stay.job == seeker.job.name:
                break
            if not seeker.will_leave(stay):
                used = stay.gpus & everything if stay.gpus else everything
                free &= ~used
                if seeker.may_stop(rack, stay, reclaimed):
                    cost = restart_cost(books.jobs[stay.job], books.now_ms)
                    units.append(Unit(used, used.bit_count(), cost, (stay.job,), ()))
        else:
            if free.bit_count() + sum(unit.size for unit in units) >= gpus:
                cost, chosen = cheapest(units, gpus - free.bit_count())
                merit = (not (rack.firm or seeker.job.spec.preemptible), cost)
                if best is None or merit < best[0]:
                    part = gpu_slice(rack, node, lowest(free | sum(unit.nodes for unit in chosen), gpus))
                    best = merit, part, [unit.victims[0] for unit in chosen]
    return best


def _can_give_a_node(seeker: Seeker, rack: Rack) -> bool:
    return (seeker.borrows or rack.room > 0) and survey(seeker, rack).capacity(seeker.borrows) > 0


def _beyond_hope(rack: Rack, gpus: int) -> int:
    """The nodes on which firm jobs leave fewer than `gpus` GPUs."""
    nodes, used = 0, dict[int, int]()
    for stay in rack.stays:
        if stay.kind == FIRM:
            used[stay.nodes] = count = used.get(stay.nodes, 0) + (stay.gpus.bit_count() or rack.gpus)
            if rack.gpus - count < gpus:
                nodes |= stay.nodes
    return nodes
