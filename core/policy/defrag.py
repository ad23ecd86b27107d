"""Plans room by moving jobs: branch and bound over which racks to clear and whom to move off each."""

from collections import Counter
from collections.abc import Iterator
from itertools import accumulate, chain, islice

from msgspec import Struct

from keelrack.core.bits import at_least, descending, members, select
from keelrack.core.books.racks import Stay, spares_wanted
from keelrack.core.books.safety import misfit
from keelrack.core.books.state import Books
from keelrack.core.policy.demand import Sizes
from keelrack.core.policy.placement import fit
from keelrack.core.policy.regions import regions
from keelrack.core.policy.rehousing import Destinations, Packing
from keelrack.core.policy.seeker import Seeker
from keelrack.core.policy.survey import Survey, Unit, cheapest, clear, survey
from keelrack.events.schema import Move, Slice

_CHOICES = 32  # racks compared beyond the number of slices
_MOST_SURVEYS = 512
_MOST_SUBSETS = 128  # of one rack's jobs
_OPTIONS_PER_RACK = 12
_MOST_STEPS = 12_000
_STEPS_ONCE_FOUND = 2_000
_MOST_REGIONS = 4
_MOST_RACKS = 256  # in one plan; also bounds the depth of the search

Room = tuple[tuple[Slice, ...], tuple[Move, ...]]


class Option(Struct, frozen=True):
    """One way to get `slices` slices of `size` from a rack, with `left` nodes to spare for moved jobs."""

    cost: int
    found: Survey
    size: int
    slices: int
    moved: tuple[Unit, ...]
    left: int


def plan(seeker: Seeker, sizes: Sizes, racks: int) -> Room | None:
    """A layout within `racks`, and the moves that free it once `seeker.doomed` have stopped; or None."""
    books, spec = seeker.books, seeker.job.spec
    if spec.gpus is not None or sum(size * count for size, count in sizes) > most_to_gain(seeker):
        return None
    taken, doomed = seeker.taken, seeker.doomed
    for region in islice(regions(seeker, sizes, racks, books.by_size), _MOST_REGIONS):
        seeker.taken, seeker.doomed = dict(taken), dict(doomed)
        if (room := _plan_within(seeker, sizes, region)) is not None:
            return room
    seeker.taken, seeker.doomed = taken, doomed
    return None


def most_to_gain(seeker: Seeker) -> int:
    """No rearrangement frees more nodes than this, since every moved job needs as many as it leaves."""
    books = seeker.books
    return books.gap_nodes + (books.room_nodes if seeker.racks_with_victims() else books.free_nodes)


def has_more_to_gain(seeker: Seeker, before: Books) -> bool:
    earlier = before.room_nodes if seeker.racks_with_victims() else before.free_nodes
    return most_to_gain(seeker) > before.gap_nodes + earlier


def _plan_within(seeker: Seeker, sizes: Sizes, racks: int) -> Room | None:
    books, spread = seeker.books, seeker.job.spec.spread
    layout: list[Slice] = []
    moves: list[Move] = []
    for size, count in sizes:
        if layout and spread:
            racks &= ~books.racks_of(layout)
        if layout and (rest := fit(seeker, ((size, count),), racks)) is not None:
            return (*layout, *rest), tuple(moves)
        own = racks & seeker.job.held_racks()
        order = chain(members(own), descending(books.by_room, racks & ~own & at_least(books.by_size, size)))
        moving = {move.job for move in moves}  # each job moves once, under one budget
        surveys = (survey(seeker, books.racks[n], moves=True) for n in islice(order, _MOST_SURVEYS + count))
        menus = (options(seeker, found, size, 1 if spread else count, moving) for found in surveys)
        room = best(seeker, list(islice(filter(None, menus), _CHOICES + count)), count, -1)
        if room is None:
            return None
        layout += room[0]
        moves += room[1]
    return tuple(layout), tuple(moves)


def options(seeker: Seeker, found: Survey, size: int, most: int, barred: set[str]) -> list[Option]:
    """The cheapest ways to get up to `most` slices from one rack, best value first."""
    hard = [unit for unit in found.hard if not any(stay.job in barred for stay in unit.movers)]
    capacity, menu = found.capacity(seeker.borrows), []
    reach = capacity + sum([_gain(found, unit, seeker.borrows) for unit in hard])
    own_spares = spares_wanted(seeker.job.spec.spares, size, found.rack, seeker.books.settings)
    for slices in range(1, min(most, reach // size) + 1):
        choices = []
        overshoot = most > slices and reach > slices * (size + own_spares)
        for moved in _covers(found, hard, slices * size - capacity, seeker.borrows, overshoot):
            freed = sum([unit.size for unit in moved])
            if found.clearable + freed < slices * size:
                continue
            cost = cheapest(found.soft, slices * size - found.ready.bit_count() - freed)[0]
            cost += sum([unit.cost for unit in moved])
            left = found.capacity(False) - max(0, slices * (size + own_spares) - freed)
            choices.append(Option(cost, found, size, slices, moved, max(0, left)))
        menu += sorted(choices, key=lambda option: option.cost)[:_OPTIONS_PER_RACK]
    return sorted(menu, key=lambda option: (option.cost // option.slices, -option.slices))


def _gain(found: Survey, unit: Unit, borrows: bool) -> int:
    """A slice that moves takes its need for spares along."""
    return unit.size + (0 if borrows else min(found.spares, sum([stay.spares for stay in unit.movers])))


def _covers(
    found: Survey, hard: list[Unit], needed: int, borrows: bool, overshoot: bool
) -> Iterator[tuple[Unit, ...]]:
    """Sets that free `needed` nodes. Of units of one size, the cheapest go first.

    With `overshoot`, sets go on beyond that: a small job that leaves may make way for a larger one.
    """
    units = sorted(hard, key=lambda unit: (-unit.size, unit.cost))
    gains = [_gain(found, unit, borrows) for unit in units]
    beyond = [*accumulate(reversed(gains))][::-1]
    stack: list[tuple[int, int, tuple[Unit, ...]]] = [(0, needed, ())]
    for _ in range(_MOST_SUBSETS + len(units) ** 2):
        if not stack:
            return
        start, missing, chosen = stack.pop()
        if missing <= 0:
            yield chosen
            if not overshoot:
                continue
        for at in range(start, len(units)):
            if beyond[at] < missing:
                break
            if at == start or units[at].size != units[at - 1].size:
                stack.append((at + 1, missing - gains[at], (*chosen, units[at])))


def best(seeker: Seeker, menus: list[list[Option]], count: int, destinations: int) -> Room | None:
    """The cheapest choice of options that gives `count` slices and whose movers all find a home."""
    if sum([max(option.slices for option in menu) for menu in menus]) < count:
        return None
    search = _Search(seeker, menus, Destinations(seeker, destinations))
    search.extend(0, count, 0, [])
    if search.winner is None:
        return None
    chosen, packing = search.winner
    layout = []
    for option in chosen:
        rack = option.found.rack
        nodes = select(rack.nodes, clear(seeker, option.found, option.size * option.slices, option.moved))
        layout += [Slice(rack.name, nodes[at : at + option.size]) for at in range(0, len(nodes), option.size)]
    moves = search.destinations.moves(packing)
    return tuple(layout), tuple(move for move in moves if move.job not in seeker.doomed)


class _Search:
    def __init__(self, seeker: Seeker, menus: list[list[Option]], destinations: Destinations) -> None:
        self.seeker, self.destinations = seeker, destinations
        self.menus = sorted(menus, key=lambda menu: menu[0].cost // menu[0].slices)
        # Running totals of the lowest price per slice, from which `_floor` bounds what the rest will cost.
        most = [max(option.slices for option in menu) for menu in self.menus]
        self.starts = [0, *accumulate(most)]
        prices = ([menu[0].cost // menu[0].slices] * n for menu, n in zip(self.menus, most, strict=True))
        self.floors = [0, *accumulate(chain.from_iterable(prices))]
        self.winner: tuple[list[Option], Packing] | None = None
        self.cost = float("inf")
        self.most_steps = _MOST_STEPS

    def extend(self, first: int, missing: int, cost: int, chosen: list[Option]) -> None:
        for at in range(first, len(self.menus)):
            if cost + self._floor(at, missing) >= self.cost:
                return
            for option in self.menus[at]:
                self.destinations.steps += 1
                if self.destinations.steps > self.most_steps:
                    return
                rest, total = missing - option.slices, cost + option.cost
                if rest < 0 or total + self._floor(at + 1, rest) >= self.cost:
                    continue
                # With more racks yet to be cleared this is only a test, but it prunes early.
                packing = self._pack([*chosen, option])
                if packing is not None and rest == 0:
                    self.winner, self.cost = ([*chosen, option], packing), total
                    self.most_steps = min(self.most_steps, self.destinations.steps + _STEPS_ONCE_FOUND)
                elif packing is not None and len(chosen) < _MOST_RACKS:
                    self.extend(at + 1, rest, total, [*chosen, option])

    def _floor(self, at: int, slices: int) -> float:
        start = self.starts[at]
        enough = start + slices < len(self.floors)
        return self.floors[start + slices] - self.floors[start] if enough else float("inf")

    def _pack(self, chosen: list[Option]) -> Packing | None:
        books = self.seeker.books
        movers: list[Stay] = [stay for option in chosen for unit in option.moved for stay in unit.movers]
        nodes: Counter[str] = Counter()
        for stay in movers:
            nodes[stay.job] += stay.nodes.bit_count()
        for name, count in nodes.items():
            job = books.jobs[name]
            if count > books.settings.defrag_max_nodes or misfit(books, job.spec, job.layout):
                return None
        return self.destinations.pack(movers, {option.found.rack.number: option.left for option in chosen})
