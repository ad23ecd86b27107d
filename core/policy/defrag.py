"""Plans room by moving jobs: branch and bound over which racks to clear and whom to move off each."""

from itertools import accumulate, chain, islice

from keelrack.core.bits import at_least, descending, members, select, slots
from keelrack.core.books.racks import Stay
from keelrack.core.books.safety import misfit
from keelrack.core.books.state import Books
from keelrack.core.policy.clearing import Option, options
from keelrack.core.policy.demand import Sizes, could_hold
from keelrack.core.policy.placement import fit
from keelrack.core.policy.regions import regions
from keelrack.core.policy.rehousing import Destinations, Packing
from keelrack.core.policy.seeker import Seeker
from keelrack.core.policy.survey import clear, survey
from keelrack.events.schema import Move, Slice

_CHOICES = 32  # racks compared beyond the number of slices
_MOST_SURVEYS = 512
_MOST_STEPS = 3_000
_STEPS_ONCE_FOUND = 1_000
_MOST_REGIONS = 4
_MOST_RACKS = 256  # in one plan; also bounds the depth of the search

Room = tuple[tuple[Slice, ...], tuple[Move, ...]]


def plan(seeker: Seeker, sizes: Sizes, racks: int) -> Room | None:
    """A layout within `racks`, and the moves that free it once `seeker.doomed` have stopped; or None."""
    books = seeker.books
    if not conceivable(seeker, sizes, racks):
        return None
    taken, doomed = seeker.taken, seeker.doomed
    for region in islice(regions(seeker, sizes, racks, books.by_reach), _MOST_REGIONS):
        seeker.taken, seeker.doomed = dict(taken), dict(doomed)
        if (room := _plan_within(seeker, sizes, region)) is not None:
            return room
    seeker.taken, seeker.doomed = taken, doomed
    return None


def conceivable(seeker: Seeker, sizes: Sizes, racks: int) -> bool:
    """A quick test that passes wherever a plan exists."""
    books, spec, nodes = seeker.books, seeker.job.spec, sum([size * count for size, count in sizes])
    if spec.gpus is not None or nodes > books.room_nodes + books.gap_nodes:
        return False
    enough = nodes <= most_to_gain(books, seeker.racks_with_victims())
    return enough and could_hold(books.by_reach, racks, sizes, spec.spread)


def most_to_gain(books: Books, with_victims: int) -> int:
    """No rearrangement frees more nodes than this, since every moved job needs as many as it leaves."""
    stoppable = slots(books.by_room, with_victims, 1) - slots(books.by_free, with_victims, 1)
    return books.gap_nodes + books.free_nodes + stoppable


def has_more_to_gain(seeker: Seeker, before: Books) -> bool:
    with_victims = seeker.racks_with_victims()
    return most_to_gain(seeker.books, with_victims) > most_to_gain(before, with_victims)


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
        order = chain(members(own), descending(books.by_room, racks & ~own & at_least(books.by_reach, size)))
        moving = {move.job for move in moves}  # each job moves once, under one budget
        surveys = (survey(seeker, books.racks[n], moves=True) for n in islice(order, _MOST_SURVEYS + count))
        menus = (options(seeker, found, size, 1 if spread else count, moving) for found in surveys)
        room = best(seeker, list(islice(filter(None, menus), _CHOICES + count)), count, -1)
        if room is None:
            return None
        layout += room[0]
        moves += room[1]
    return tuple(layout), tuple(moves)


def best(seeker: Seeker, menus: list[list[Option]], count: int, racks: int) -> Room | None:
    """The cheapest options that give `count` slices and whose movers all find a home in `racks`."""
    if _most_slices(menus) < count:
        return None
    destinations = Destinations(seeker, racks)
    menus = [[option for option in menu if _feasible(seeker.books, option, destinations)] for menu in menus]
    if _most_slices(menus := list(filter(None, menus))) < count:
        return None
    search = _Search(seeker.books, menus, destinations)
    search.extend(0, count, 0, sum(destinations.space.values()), [])
    if search.winner is None:
        return None
    chosen, packing = search.winner
    layout = []
    for option in chosen:
        rack = option.found.rack
        nodes = select(rack.nodes, clear(seeker, option.found, option.size * option.slices, option.moved))
        layout += [Slice(rack.name, nodes[at : at + option.size]) for at in range(0, len(nodes), option.size)]
    moves = destinations.moves(packing)
    return tuple(layout), tuple(move for move in moves if move.job not in seeker.doomed)


def _most_slices(menus: list[list[Option]]) -> int:
    return sum([max([option.slices for option in menu]) for menu in menus])


def _movers(options: list[Option]) -> list[Stay]:
    return [stay for option in options for unit in option.moved for stay in unit.movers]


def _feasible(books: Books, option: Option, destinations: Destinations) -> bool:
    """Whether each of its movers, taken alone, has somewhere to go."""
    for stay in _movers([option]):
        job = books.jobs[stay.job]
        too_large = not stay.gpus and stay.nodes.bit_count() > destinations.widest(stay.rack)
        if too_large or misfit(books, job.spec, job.layout):
            return False
    return True


class _Search:
    def __init__(self, books: Books, menus: list[list[Option]], destinations: Destinations) -> None:
        self.books, self.destinations = books, destinations
        self.menus = sorted(menus, key=lambda menu: menu[0].cost // menu[0].slices)
        # Running totals of the lowest price per slice, from which `_floor` bounds what the rest will cost.
        most = [_most_slices([menu]) for menu in self.menus]
        self.starts = [0, *accumulate(most)]
        prices = ([menu[0].cost // menu[0].slices] * n for menu, n in zip(self.menus, most, strict=True))
        self.floors = [0, *accumulate(chain.from_iterable(prices))]
        self.least_space = min(self._space_used(each) // each.slices for menu in menus for each in menu)
        self.winner: tuple[list[Option], Packing] | None = None
        self.cost = float("inf")
        self.most_steps = _MOST_STEPS

    def extend(self, first: int, missing: int, cost: int, space: int, chosen: list[Option]) -> None:
        """Try every way to get the `missing` slices from the menus at `first` and after."""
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
                if (space_left := space - self._space_used(option)) < rest * self.least_space:
                    continue
                # With more racks yet to be cleared this is only a test, but it prunes early.
                packing = self._pack([*chosen, option])
                if packing is not None and rest == 0:
                    self.winner, self.cost = ([*chosen, option], packing), total
                    self.most_steps = min(self.most_steps, self.destinations.steps + _STEPS_ONCE_FOUND)
                elif packing is not None and len(chosen) < _MOST_RACKS:
                    self.extend(at + 1, rest, total, space_left, [*chosen, option])

    def _floor(self, at: int, slices: int) -> float:
        start = self.starts[at]
        enough = start + slices < len(self.floors)
        return self.floors[start + slices] - self.floors[start] if enough else float("inf")

    def _space_used(self, option: Option) -> int:
        """By how many nodes the option lessens the space at all destinations together."""
        moving = sum([unit.size for unit in option.moved if not unit.movers[0].gpus])
        return self.destinations.space.get(option.found.rack.number, 0) - option.left + moving

    def _pack(self, chosen: list[Option]) -> Packing | None:
        movers, nodes = _movers(chosen), dict[str, int]()
        for stay in movers:
            nodes[stay.job] = nodes.get(stay.job, 0) + stay.nodes.bit_count()
        if max(nodes.values(), default=0) > self.books.settings.defrag_max_nodes:
            return None  # all of one job's slices move in one command
        self.destinations.steps += len(movers)
        return self.destinations.pack(movers, {option.found.rack.number: option.left for option in chosen})
