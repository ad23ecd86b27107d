"""Which sets of racks to try for a job, so that it keeps to `same` and spans few of the `levels`."""

from collections.abc import Iterator

from keelrack.core.bits import Buckets, slots
from keelrack.core.policy.demand import Sizes, could_hold, domains
from keelrack.core.policy.seeker import Seeker


def regions(seeker: Seeker, sizes: Sizes, racks: int, counts: Buckets) -> Iterator[int]:
    """Subsets of `racks`, best first. `counts` bounds the nodes that each rack could give."""
    books, spec = seeker.books, seeker.job.spec
    if len(sizes) == sizes[0][1] == 1:
        yield racks  # one slice is within one of everything
        return
    size, wanted = sizes[0][0], sum(count for _, count in sizes)

    def capacity(region: int) -> int:
        return slots(counts, region, size, spec.spread)

    def enough(region: int) -> bool:
        return could_hold(counts, region, sizes, spec.spread)

    def narrowed(region: int, levels: tuple[str, ...]) -> int:
        """The fewest domains of each level that are enough, from the farthest level in."""
        for level in reversed(levels):
            fewest = 0
            for part in sorted(domains(books, level, region), key=capacity, reverse=True):
                fewest |= part
                if capacity(fewest) >= wanted or enough(fewest):
                    region = fewest
                    break
        return region

    wholes = sorted(filter(enough, domains(books, spec.same, racks)), key=capacity)
    levels = books.settings.levels
    for nearer, level in enumerate(levels):
        parts = [part for whole in wholes for part in domains(books, level, whole) if enough(part)]
        for part in sorted(parts, key=capacity):
            yield from dict.fromkeys((narrowed(part, levels[:nearer]), part))
    for whole in wholes:
        yield from dict.fromkeys((narrowed(whole, levels), whole))
