"""Plans room by moving jobs: branch and bound over which racks to clear and whom to move off each."""

from itertools import accumulate, chain, islice

from msgspec.structs import replace

from keelrack.core.bits import EVERYWHERE, Buckets, RackMask, at_least, descending, members, select, slots
from keelrack.core.books.racks import Stay
from keelrack.core.books.safety import misfit
from keelrack.core.books.state import Books
from keelrack.core.policy.budget import SEARCH_WORK
from keelrack.core.policy.plan import Refusal, Request, RoomPlan, Sizes
from keelrack.core.policy.rules import victims
from keelrack.core.policy.rules.demand import could_hold
from keelrack.core.policy.search.clearing import Option, options
from keelrack.core.policy.search.placement import fit
from keelrack.core.policy.search.regions import regions
from keelrack.core.policy.search.rehousing import Destinations, Packing
from keelrack.core.policy.search.sketch import Sketch
from keelrack.core.policy.search.survey import clear, survey
from keelrack.events.schema import Move, Slice

_CHOICES = 32  # racks compared beyond the number of slices
_MOST_STEPS = 3_000
_STEPS_ONCE_FOUND = 1_000
_MOST_REGIONS = 4
_MOST_RACKS = 256  # in one plan; also bounds the depth of the search

Room = tuple[tuple[Slice, ...], tuple[Move, ...]]


def search(books: Books, request: Request) -> RoomPlan | Refusal:
    if not conceivable(books, request):
        return Refusal()
    sketch, gpus = Sketch(books, request), request.demand.gpus
    ways = regions(sketch, request.sizes, request.racks, _reach(books, request))
    for region in islice(ways, _MOST_REGIONS):
        sketch.start_over()
        if (room := _plan_within(sketch, request.sizes, region)) is not None:
            layout, moves = room
            # A job smaller than a node has a whole one cleared, and takes its first GPUs.
            return sketch.finish((replace(layout[0], gpus=tuple(range(gpus))),) if gpus else layout, moves)
        if sketch.tired:
            break
    return sketch.finish(None)


def conceivable(books: Books, request: Request) -> bool:
    """A quick test that passes wherever a plan exists."""
    demand, nodes = request.demand, sum([size * count for size, count in request.sizes])
    if not books.movable_jobs or demand.on_node or (demand.gpus and (request.placed or not books.gap_nodes)):
        return False
    if nodes > books.room_nodes + books.gap_nodes:
        return False
    if nodes > (at_hand := books.gap_nodes + books.free_nodes):
        # Every moved job needs as many nodes as it leaves, so the rest must come from stops.
        racks = victims.racks_to_clear(books, request)
        if nodes > at_hand + slots(books.by_room, racks, 1) - slots(books.by_free, racks, 1):
            return False
    return could_hold(_reach(books, request), request.racks, request.sizes, demand.spread)


def _reach(books: Books, request: Request) -> Buckets:
    return books.by_size if request.purpose.urgent else books.by_reach


def _plan_within(sketch: Sketch, sizes: Sizes, racks: RackMask) -> Room | None:
    books, spread = sketch.books, sketch.demand.spread
    layout: list[Slice] = []
    moves: list[Move] = []
    for size, count in sizes:
        if layout and spread:
            racks &= ~books.racks_of(layout)
        if layout and (rest := fit(sketch, ((size, count),), racks)) is not None:
            return (*layout, *rest), tuple(moves)
        own = racks & sketch.request.hold_racks
        others = descending(books.by_room, racks & ~own & at_least(_reach(books, sketch.request), size))
        order = islice(chain(members(own), others), SEARCH_WORK // 4 + count)
        moving = {move.job for move in moves}  # each job moves once, under one budget
        surveys = (survey(sketch, books.racks[number], moves=True) for number in order)
        menus = (options(sketch, found, size, 1 if spread else count, moving) for found in surveys)
        room = best(sketch, list(islice(filter(None, menus), _CHOICES + count)), count, EVERYWHERE)
        if room is None:
            return None
        layout += room[0]
        moves += room[1]
    return tuple(layout), tuple(moves)


def best(sketch: Sketch, menus: list[list[Option]], count: int, racks: RackMask) -> Room | None:
    """The cheapest options that give `count` slices and whose movers all find a home in `racks`."""
    if _most_slices(menus) < count:
        return None
    destinations = Destinations(sketch, racks)
    menus = [[option for option in menu if _feasible(sketch.books, option, destinations)] for menu in menus]
    if _most_slices(menus := list(filter(None, menus))) < count:
        return None
    branches = _Branches(sketch.books, menus, destinations)
    branches.extend(0, count, 0, sum(destinations.space.values()), [])
    sketch.work += destinations.steps // 8
    if branches.winner is None:
        return None
    chosen, packing = branches.winner
    layout = []
    for option in chosen:
        rack = option.found.rack
        nodes = select(rack.nodes, clear(sketch, option.found, option.size * option.slices, option.moved))
        layout += [Slice(rack.name, nodes[at : at + option.size]) for at in range(0, len(nodes), option.size)]
    if (moves := destinations.moves(packing)) is None:
        return None
    return tuple(layout), tuple(move for move in moves if move.job not in sketch.victims)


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


class _Branches:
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
        return self.destinations.pack(movers, [(option.found.rack, option.left) for option in chosen])
