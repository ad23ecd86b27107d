"""Puts into words why the ladder found no room. It reads counts only, so it is cheap."""

from keelrack.core.bits import highest, members, slots
from keelrack.core.books.state import Books
from keelrack.core.policy.plan import Refusal, Request
from keelrack.core.policy.rules import windows
from keelrack.core.policy.rules.demand import could_hold


def no_room(books: Books, request: Request) -> Refusal:
    demand, sizes, racks = request.demand, request.sizes, request.racks
    counts = books.by_idle if request.takes_spares else books.by_free
    if (window := _in_the_way(books, request)) is not None:
        return Refusal("maintenance", f"it would fit but for the maintenance {window}")
    if could_hold(counts, racks, sizes, demand.spread):
        others = [rank[2] for rank in (*books.claimants, *books.reservers) if rank[2] != request.name]
        if others:
            return Refusal("queue", f"the free nodes are held for {others[0]}{and_more(len(others))}")
        if demand.exclude:
            return Refusal("capacity", "it excludes nodes that are free")
        if demand.same:
            return Refusal("fragmentation", f"no one {demand.same} has room for it")
        return Refusal("capacity", "the free nodes are spares")
    if could_hold(books.by_idle, racks, sizes, demand.spread):
        return Refusal("capacity", "the idle nodes are kept as spares")
    size, wanted = sizes[0][0], sum(count for _, count in sizes)
    if demand.gpus is not None:
        return Refusal("capacity", f"no node open to it has {demand.gpus} of its GPUs free")
    if wanted > 1:
        reason = f"{slots(counts, racks, size, demand.spread)} of its {wanted} slices would fit now"
    elif size > 1:
        reason = f"it needs {size} nodes in one rack, and the most free is {highest(counts, racks)}"
    else:
        reason = "no node is free"
    return Refusal("fragmentation" if slots(counts, racks, 1) >= demand.nodes else "capacity", reason)


def and_more(count: int) -> str:
    return f" and {count - 1} more" if count > 1 else ""


def _in_the_way(books: Books, request: Request) -> str | None:
    """A window of maintenance, if the job would fit on idle nodes without those that are closed to it."""
    if not books.windows:
        return None
    first, fits, fits_now = None, 0, 0
    for rack in map(books.racks.__getitem__, members(request.racks)):
        closed = (rack.serviced | windows.closing(rack, request.until_ms)) & ~rack.occupied & ~rack.down
        idle, size = rack.usable & ~rack.occupied, request.sizes[0][0]
        with_them, without = (idle | closed).bit_count() // size, (idle & ~closed).bit_count() // size
        fits, fits_now = fits + with_them, fits_now + without
        if first is None and with_them > without:
            names = books.nodes[rack.nodes[next(members(closed))]].windows
            first = min(names, key=lambda name: books.windows[name].starts_ms)
    return first if fits >= sum(count for _, count in request.sizes) > fits_now else None
