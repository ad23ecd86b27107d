"""Fits slices on nodes that are idle now. It packs tightly, so that whole racks stay free."""

from keelrack.core.bits import ascending, at_least, lowest, members, select, union
from keelrack.core.books.racks import Rack, gap_key, spares_wanted
from keelrack.core.policy.demand import Sizes
from keelrack.core.policy.regions import regions
from keelrack.core.policy.seeker import Seeker
from keelrack.events.schema import Slice


def fit(seeker: Seeker, sizes: Sizes, racks: int) -> tuple[Slice, ...] | None:
    """A layout within `racks`, or None. Racks that are being saved up for another job come last."""
    books = seeker.books
    if seeker.job.spec.nodes > books.idle_nodes and seeker.job.spec.gpus is None and not seeker.job.layout:
        return None
    reserved = reserved_racks(seeker) & racks
    for allowed in (racks & ~reserved, racks) if reserved else (racks,):
        if seeker.job.spec.gpus is not None:
            if (part := _fit_gpus(seeker, seeker.job.spec.gpus, allowed)) is not None:
                return (part,)
            continue
        for region in regions(seeker, sizes, allowed, books.by_idle if seeker.borrows else books.by_free):
            if (layout := _fit_nodes(seeker, sizes, region)) is not None:
                return layout
    return None


def reserved_racks(seeker: Seeker) -> int:
    books = seeker.books
    if not books.reservers:
        return 0
    return union(
        books.jobs[name].held_racks() for _, _, name, _ in books.reservers if name != seeker.job.name
    )


def _fit_nodes(seeker: Seeker, sizes: Sizes, racks: int) -> tuple[Slice, ...] | None:
    layout: list[Slice] = []
    used: dict[int, tuple[int, int]] = {}  # by rack: the nodes given to this job, and their spares
    for size, count in sizes:
        if not _add_slices(seeker, size, len(layout) + count, racks, layout, used):
            return None
    return tuple(layout)


def _add_slices(
    seeker: Seeker, size: int, total: int, racks: int, layout: list[Slice], used: dict[int, tuple[int, int]]
) -> bool:
    """Add slices until the layout has `total`: first where they get all their spares, then ever fewer."""
    books, spec = seeker.books, seeker.job.spec
    racks &= at_least(books.by_idle if seeker.borrows else books.by_free, size)
    if not racks:
        return False
    # A job that cannot be preempted packs as if those that can were not there.
    by_idle = spec.preemptible or seeker.borrows
    order = books.by_idle if by_idle else books.by_room
    most_spares = books.settings.spares if spec.spares is None else spec.spares
    need_none = at_least(books.by_size, 2 * size) if spec.spares is None else 0
    for spares in range(min(most_spares, len(order) - size), -2, -1):  # -1: even on its own spares
        for number in ascending(order, racks & (at_least(order, size + max(0, spares)) | need_none), size):
            rack = books.racks[number]
            given, promised = used.get(number, (0, 0))
            idle, takeable = seeker.vacancy(rack)
            wanted = spares_wanted(spec.spares, size, rack, books.settings)
            count = min((takeable - given) // size, total - len(layout))
            if count <= 0:
                racks &= ~(1 << number)  # asking for fewer spares will not help
                continue
            if spares >= 0:
                space = (rack.idle if by_idle else rack.room) - given - promised
                count = min(count, space // (size + min(spares, wanted)))
            if spec.spread:
                count = min(count, not given)
            if count > 0:
                nodes = _in_order(seeker, rack, idle)
                for first in range(given, given + count * size, size):
                    layout.append(Slice(rack.name, nodes[first : first + size]))
                if len(layout) == total and size * total == spec.nodes:
                    return True
                used[number] = given + count * size, promised + count * wanted
                if len(layout) == total:
                    return True
        if not racks:
            break
    return False


def _in_order(seeker: Seeker, rack: Rack, idle: int) -> tuple[str, ...]:
    """Its own held nodes first, and last those that others are saving up."""
    if not rack.holds:
        return select(rack.nodes, idle)
    own, held = seeker.own(rack) & idle, union(each.nodes for each in rack.holds) & idle
    return select(rack.nodes, own) + select(rack.nodes, idle & ~held) + select(rack.nodes, held & ~own)


def _fit_gpus(seeker: Seeker, gpus: int, racks: int) -> Slice | None:
    """The fullest shared node that has room, else an idle one. Firm work keeps to firm nodes if it can."""
    firm = not seeker.job.spec.preemptible
    if part := _in_gap(seeker, gpus, racks, (True,) if firm else (False, True)):
        return part
    if layout := _fit_nodes(seeker, ((1, 1),), racks):
        return Slice(layout[0].rack, layout[0].nodes, tuple(range(gpus)))
    return _in_gap(seeker, gpus, racks & at_least(seeker.books.by_room, 1), (False,)) if firm else None


def _in_gap(seeker: Seeker, gpus: int, racks: int, kinds: tuple[bool, ...]) -> Slice | None:
    books, job = seeker.books, seeker.job
    for free in range(gpus, len(books.by_gpus) - 1):
        for firm in kinds:
            for number in members(books.by_gap[gap_key(free, firm)] & racks):
                rack = books.racks[number]
                nodes = seeker.open_nodes(rack)[0] & (rack.firm if firm else ~rack.firm)
                for stay in job.stays:
                    nodes &= ~stay.nodes if stay.rack == number else -1
                for node, used in rack.shared:
                    if node & nodes and (unused := unused_gpus(rack, used)).bit_count() == free:
                        return gpu_slice(rack, node, lowest(unused, gpus))
    return None


def unused_gpus(rack: Rack, used: int) -> int:
    return ~used & ((1 << rack.gpus) - 1)


def gpu_slice(rack: Rack, node: int, gpus: int) -> Slice:
    return Slice(rack.name, select(rack.nodes, node), tuple(members(gpus)))
