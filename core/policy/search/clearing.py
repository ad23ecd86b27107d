"""The ways to clear one rack by moving jobs off it."""

from collections.abc import Iterator
from itertools import accumulate

from msgspec import Struct

from keelrack.core.books.racks import spares_wanted
from keelrack.core.policy.search.sketch import Sketch
from keelrack.core.policy.search.survey import NodeUnit, Survey, cheapest

_MOST_SUBSETS = 128  # of one rack's jobs
_OPTIONS_PER_RACK = 12


class Option(Struct, frozen=True):
    """One way to get `slices` slices of `size` from a rack, with `left` nodes to spare for moved jobs."""

    cost: int
    found: Survey
    size: int
    slices: int
    moved: tuple[NodeUnit, ...]
    left: int


def options(sketch: Sketch, found: Survey, size: int, most: int, barred: set[str]) -> list[Option]:
    """The cheapest ways to get up to `most` slices from one rack, best value first."""
    movable = [unit for unit in found.movable if not any(stay.job in barred for stay in unit.movers)]
    units, menu = sorted(movable, key=lambda unit: (-unit.size, unit.cost)), []
    # A slice that moves takes its need for spares along.
    spares = 0 if sketch.request.takes_spares else found.spares
    gains = [unit.size + (spares and min(spares, sum([s.spares for s in unit.movers]))) for unit in units]
    reach = found.capacity + sum(gains)
    own_spares = spares_wanted(sketch.demand.spares, size, found.rack, sketch.books.settings)
    for slices in range(1, min(most, reach // size) + 1):
        choices = []
        overshoot = most > slices and reach > slices * (size + own_spares)
        for moved in _covers(units, gains, slices * size - found.capacity, overshoot):
            freed = sum([unit.size for unit in moved])
            if found.clearable + freed < slices * size:
                continue
            cost = cheapest(found.stoppable, slices * size - found.ready.bit_count() - freed)[0]
            cost += sum([unit.cost for unit in moved])
            left = found.beyond_spares - max(0, slices * (size + own_spares) - freed)
            choices.append(Option(cost, found, size, slices, moved, max(0, left)))
        menu += sorted(choices, key=lambda option: option.cost)[:_OPTIONS_PER_RACK]
    return sorted(menu, key=lambda option: (option.cost // option.slices, -option.slices))


def _covers(
    units: list[NodeUnit], gains: list[int], needed: int, overshoot: bool
) -> Iterator[tuple[NodeUnit, ...]]:
    """Sets whose gains add up to `needed`. `units` come largest first, and the cheapest of one size first.

    With `overshoot`, sets go on beyond that: a small job that leaves may make way for a larger one.
    """
    beyond = [*accumulate(reversed(gains))][::-1]
    stack: list[tuple[int, int, tuple[NodeUnit, ...]]] = [(0, needed, ())]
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
