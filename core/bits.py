"""Integers as sets: of racks by their number, or of one rack's nodes by their position.

Set operations on a few thousand members then take well under a microsecond, and the order of
iteration is fixed.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from itertools import compress
from operator import or_

Buckets = tuple[int, ...]
"""Racks by some count of theirs: item `n` is the set of racks where it is `n`."""

_DIGITS = bytes.maketrans(b"01", b"\0\1")


def members(mask: int) -> Iterator[int]:
    """The positions of the set bits, lowest first."""
    while mask:
        bit = mask & -mask
        yield bit.bit_length() - 1
        mask ^= bit


def select(names: Sequence[str], mask: int) -> tuple[str, ...]:
    """The names at the set positions."""
    return tuple(compress(names, bin(mask)[:1:-1].encode().translate(_DIGITS)))


def lowest(mask: int, count: int) -> int:
    """The `count` lowest members, or all if there are fewer."""
    rest = mask
    for _ in range(min(count, mask.bit_count())):
        rest &= rest - 1
    return mask ^ rest


def union(masks: Iterable[int]) -> int:
    return reduce(or_, masks, 0)


def mask_of(positions: Iterable[int]) -> int:
    return union([1 << position for position in positions])


def at_least(buckets: Buckets, count: int) -> int:
    """The racks whose count is `count` or more."""
    return reduce(or_, buckets[count:], 0)


def highest(buckets: Buckets, racks: int) -> int:
    """The largest count among `racks`, or 0."""
    for count in range(len(buckets) - 1, 0, -1):
        if buckets[count] & racks:
            return count
    return 0


def ascending(buckets: Buckets, racks: int, start: int = 0) -> Iterator[int]:
    """`racks` from the count `start` up."""
    for bucket in buckets[start:]:
        if bucket and (found := bucket & racks):
            yield from members(found)


def descending(buckets: Buckets, racks: int) -> Iterator[int]:
    """`racks` from the largest count down."""
    return ascending(buckets[::-1], racks)


def slots(buckets: Buckets, racks: int, size: int, one_per_rack: bool = False) -> int:
    """How many slices of `size` those counts would hold."""
    if one_per_rack:
        return (at_least(buckets, size) & racks).bit_count()
    return sum(
        (bucket & racks).bit_count() * (count // size)
        for count, bucket in enumerate(buckets[size:], size)
        if bucket
    )


def moved(buckets: Buckets, rack: int, old: int | None, new: int) -> Buckets:
    """The buckets with the rack, given as its bit, taken from one count to another."""
    edited = list(buckets)
    if new >= len(edited):
        edited += [0] * (new + 1 - len(edited))
    if old is not None:
        edited[old] ^= rack
    edited[new] |= rack
    while not edited[-1]:
        edited.pop()
    return tuple(edited)
