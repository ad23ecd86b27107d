"""What a job asks of the cluster: which racks it may use, one kind of node, and the sizes of its slices."""

from collections.abc import Iterator

from immutables import Map

from keelrack.core.bits import NO_RACKS, Buckets, RackMask, at_least, bit, first, highest, moved, slots, union
from keelrack.core.books.jobs import Job
from keelrack.core.books.racks import Rack, is_large, kind_of
from keelrack.core.books.state import Books
from keelrack.core.books.tenancy import by_rack
from keelrack.core.books.tickets import Demand, demand_of
from keelrack.core.policy.plan import Sizes

_NO_VALUES: Map[str, RackMask] = Map()
_MANY_SLICES = 4
_PATIENCE_MS = 12 * 3_600_000


def label_values(books: Books, key: str) -> Map[str, RackMask]:
    """The racks that have each value of a label."""
    return books.by_label.get(key, _NO_VALUES)


def constraints(books: Books, demand: Demand) -> Iterator[tuple[str, str, RackMask]]:
    """Every rule on which racks a job may use: what it wants, what other racks are, and those that pass."""
    for key, value in demand.selector:
        yield f"{key}={value}", f"not {key}={value}", label_values(books, key).get(value, NO_RACKS)
    if (level := demand.same) is not None:
        yield f"a label {level}", f"no label {level}", union(label_values(books, level).values())
    if (gpus := demand.gpus) is not None:
        yield f"{gpus} GPUs in a node", "too few GPUs in a node", at_least(books.by_gpus, gpus)
    if (name := demand.on_node) is not None:
        known = name in books.nodes and name not in demand.exclude
        home = bit(RackMask, books.nodes[name].rack) if known else NO_RACKS
        yield f"a node {name}", f"no node {name}", home


def pool_of(books: Books, demand: Demand) -> RackMask:
    """The racks that the job may use, whatever is on them."""
    pool = first(RackMask, len(books.racks))
    for _, _, passing in constraints(books, demand):
        pool &= passing
    return pool


def by_kind(books: Books, racks: RackMask) -> list[tuple[int, RackMask]]:
    """`racks`, split by kind, each part with its GPUs per node. Those with the fewest come first."""
    return [(kind[0], part) for kind, members in sorted(books.by_kind.items()) if (part := members & racks)]


def like(books: Books, rack: Rack) -> RackMask:
    """The racks of the same kind as this one."""
    return books.by_kind.get(kind_of(rack), NO_RACKS)


def domains(books: Books, key: str | None, racks: RackMask) -> list[RackMask]:
    """`racks`, split by their value of the label, in order of value. Without a label they stay whole."""
    if key is None:
        return [racks]
    return [part for _, members in sorted(label_values(books, key).items()) if (part := members & racks)]


def sizes_of(books: Books, demand: Demand, pool: RackMask) -> Sizes:
    nodes = demand.nodes
    if demand.slice_size is not None:
        size = min(demand.slice_size, nodes)
        return ((size, nodes // size),)
    size = books.settings.slice_size
    if nodes <= size or at_least(books.by_size, nodes) & pool:
        return ((nodes, 1),)
    count, rest = divmod(nodes, size)
    return ((size, count), (rest, 1)) if rest else ((size, count),)


def least_gpus(books: Books, demand: Demand) -> int:
    """The job's GPUs on the kind of node that has the fewest and could hold it."""
    if demand.gpus is not None:
        return demand.gpus
    if len(books.by_kind) == 1:
        return demand.nodes * next(iter(books.by_kind))[0]
    kinds = by_kind(books, pool_of(books, demand))
    fitting = (gpus for gpus, racks in kinds if len(kinds) == 1 or could_ever_hold(books, demand, racks))
    return demand.nodes * next(fitting, 0)


def could_ever_hold(books: Books, demand: Demand, racks: RackMask) -> bool:
    sizes, counts = sizes_of(books, demand, racks), books.by_size
    for number, nodes in by_rack(books, demand.exclude).items():
        size = len(books.racks[number].nodes)
        counts = moved(counts, bit(RackMask, number), size, size - nodes.bit_count())
    return any(could_hold(counts, part, sizes, demand.spread) for part in domains(books, demand.same, racks))


def sound_racks(books: Books, demand: Demand, racks: RackMask, since_ms: int) -> RackMask:
    """`racks`, less those that are too damaged to give a slice a spare, if the job waits for better ones.

    One failure there would restart all of a job of many slices, and smaller jobs can have those racks.
    """
    settings = books.settings
    if demand.nodes < _MANY_SLICES * settings.slice_size or demand.spares is not None or not settings.spares:
        return racks
    patient = settings.order == "fair" and books.review.at_ms - since_ms < _PATIENCE_MS
    sizes = sizes_of(books, demand, racks)
    size, count = sizes[0]
    wants_spares = count >= _MANY_SLICES and is_large(size, books.largest_rack)
    if not (patient and wants_spares) or demand.interrupted or demand.same:
        return racks
    sound = racks & (at_least(books.by_usable, size + 1) | ~at_least(books.by_closed, 1))
    return sound if could_hold(books.by_usable, sound, sizes, demand.spread) else racks


def other_homes(books: Books, job: Job, index: int) -> RackMask:
    """The racks to which one slice of a placed job may move, given where the rest of it is."""
    demand, here = demand_of(job), books.rack_named(job.layout[index].rack)
    racks = pool_of(books, demand) & like(books, here)
    if demand.same is not None and len(job.layout) > 1:
        racks &= label_values(books, demand.same).get(here.labels.get(demand.same, ""), NO_RACKS)
    if demand.spread:
        racks &= ~books.racks_of(job.layout)
    return racks if demand.gpus else racks & ~bit(RackMask, here.number)


def could_hold(counts: Buckets, racks: RackMask, sizes: Sizes, spread: bool) -> bool:
    """Whether `racks` would hold the slices if each had as many nodes to give as `counts` says."""
    size, count = sizes[0]
    whole = slots(counts, racks, size, spread)
    if whole != count or len(sizes) == 1:
        return whole >= count
    rest = sizes[1][0]
    if spread:
        return slots(counts, racks, rest, True) > count
    return any(bucket & racks for nodes, bucket in enumerate(counts) if nodes % size >= rest)


def never_fits(books: Books, demand: Demand) -> str | None:
    """Why the registered racks, all healthy and empty, could not hold the job."""
    pool = pool_of(books, demand)
    sizes = sizes_of(books, demand, pool)
    if any(could_ever_hold(books, demand, racks) for _, racks in by_kind(books, pool)):
        return None
    if not books.nodes:
        return "no rack is registered"
    if not pool:
        return f"no rack has {' and '.join(wanted for wanted, _, _ in constraints(books, demand))}"
    size, largest = sizes[0][0], highest(books.by_size, pool)
    if size > largest:
        return f"a slice needs {size} nodes, and the largest rack that it may use has {largest}"
    within = f" within one {demand.same}" if demand.same else ""
    within += " without the nodes that it excludes" if demand.exclude else ""
    wanted = f"{demand.nodes} nodes in slices of {size}{within}"
    if could_ever_hold(books, demand, pool):
        return f"a job gets one kind of node, and no kind has {wanted}"
    return f"the racks that it may use cannot hold {wanted}"
