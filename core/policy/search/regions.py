"""Which sets of racks to try for a job, so that it keeps to `same` and spans few of the `levels`."""

from collections.abc import Iterator

from keelrack.core.bits import NO_RACKS, Buckets, RackMask, slots
from keelrack.core.policy.plan import Sizes
from keelrack.core.policy.rules.demand import could_hold, domains, label_values
from keelrack.core.policy.search.sketch import Sketch


def regions(sketch: Sketch, sizes: Sizes, racks: RackMask, counts: Buckets) -> Iterator[RackMask]:
    """Subsets of `racks`, best first. `counts` bounds the nodes that each rack could give."""
    books, demand = sketch.books, sketch.demand
    if len(sizes) == sizes[0][1] == 1:
        yield racks  # one slice is within one of everything
        return
    size, wanted = sizes[0][0], sum(count for _, count in sizes)

    def capacity(region: RackMask) -> int:
        return slots(counts, region, size, demand.spread)

    def enough(region: RackMask) -> bool:
        return could_hold(counts, region, sizes, demand.spread)

    def narrowed(region: RackMask, levels: tuple[str, ...]) -> RackMask:
        """The fewest domains of each level that are enough, from the farthest level in."""
        for level in reversed(levels):
            fewest = NO_RACKS
            for part in sorted(domains(books, level, region), key=capacity, reverse=True):
                fewest |= part
                if capacity(fewest) >= wanted or enough(fewest):
                    region = fewest
                    break
        return region

    wholes = sorted(filter(enough, domains(books, demand.same, racks)), key=capacity)
    levels = books.settings.levels
    for nearer, level in enumerate(levels):
        parts = [part for whole in wholes for part in domains(books, level, whole) if enough(part)]
        sketch.work += len(label_values(books, level)) // 4
        for part in sorted(parts, key=capacity):
            yield from dict.fromkeys((narrowed(part, levels[:nearer]), part))
    for whole in wholes:
        yield from dict.fromkeys((narrowed(whole, levels), whole))
