"""What a job asks of the cluster: which racks it may use, and the sizes of its slices."""

from immutables import Map

from keelrack.core.bits import at_least, highest, slots, union
from keelrack.core.books.state import Books
from keelrack.core.policy import quotas
from keelrack.events.schema import JobSubmitted

Sizes = tuple[tuple[int, int], ...]
"""A job's slices in rank order, as pairs of a size and how many have it."""

_NO_VALUES: Map[str, int] = Map()


def label_values(books: Books, key: str) -> Map[str, int]:
    """The racks that have each value of a label."""
    return books.by_label.get(key, _NO_VALUES)


def pool_of(books: Books, spec: JobSubmitted) -> int:
    """The racks that the job may use, whatever is on them."""
    pool = (1 << len(books.racks)) - 1 if spec.gpus is None else at_least(books.by_gpus, spec.gpus)
    for key, value in spec.selector.items():
        pool &= label_values(books, key).get(value, 0)
    if spec.same is not None:
        pool &= union(label_values(books, spec.same).values())
    return pool


def domains(books: Books, key: str | None, racks: int) -> list[int]:
    """`racks`, split by their value of the label, in order of value. Without a label they stay whole."""
    if key is None:
        return [racks]
    return [part for _, members in sorted(label_values(books, key).items()) if (part := members & racks)]


def sizes_of(books: Books, spec: JobSubmitted, pool: int) -> Sizes:
    nodes = spec.nodes
    if spec.slice_size is not None:
        size = min(spec.slice_size, nodes)
        return ((size, nodes // size),)
    size = books.settings.slice_size
    if nodes <= size or at_least(books.by_size, nodes) & pool:
        return ((nodes, 1),)
    count, rest = divmod(nodes, size)
    return ((size, count), (rest, 1)) if rest else ((size, count),)


def least_gpus(books: Books, spec: JobSubmitted, pool: int) -> int:
    """The job's GPUs if it lands on the racks that have the fewest per node."""
    pool &= at_least(books.by_size, 1)
    return spec.gpus or spec.nodes * next((n for n, racks in enumerate(books.by_gpus) if racks & pool), 0)


def could_hold(counts: tuple[int, ...], racks: int, sizes: Sizes, spread: bool) -> bool:
    """Whether `racks` would hold the slices if each had as many nodes to give as `counts` says."""
    size, count = sizes[0]
    whole = slots(counts, racks, size, spread)
    if whole != count or len(sizes) == 1:
        return whole >= count
    rest = sizes[1][0]
    if spread:
        return slots(counts, racks, rest, True) > count
    return any(bucket & racks for nodes, bucket in enumerate(counts) if nodes % size >= rest)


def never_fits(books: Books, spec: JobSubmitted) -> str | None:
    """Why the registered racks, all healthy and empty, or the team's limits could not hold the job."""
    pool = pool_of(books, spec)
    sizes = sizes_of(books, spec, pool)
    if any(could_hold(books.by_size, racks, sizes, spec.spread) for racks in domains(books, spec.same, pool)):
        return quotas.never_allowed(books, spec, least_gpus(books, spec, pool)) if books.teams else None
    if not books.nodes:
        return "no rack is registered"
    if not pool:
        wants = [f"{key}={value}" for key, value in sorted(spec.selector.items())]
        wants += [f"a label {spec.same}"] if spec.same else []
        wants += [f"{spec.gpus} GPUs in a node"] if spec.gpus else []
        return f"no rack has {' and '.join(wants)}"
    size, largest = sizes[0][0], highest(books.by_size, pool)
    if size > largest:
        return f"a slice needs {size} nodes, and the largest rack that it may use has {largest}"
    within = f" within one {spec.same}" if spec.same else ""
    return f"the racks that it may use cannot hold {spec.nodes} nodes in slices of {size}{within}"
