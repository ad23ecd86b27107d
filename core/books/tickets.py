"""The queue's view of a waiting job. Jobs of one user that ask for the same wait in one line."""

from functools import lru_cache

from msgspec import Struct

from keelrack.core.books.jobs import Group, Job
from keelrack.core.books.racks import NEVER_MS


class Demand(Struct, frozen=True, gc=False, cache_hash=True):
    """All that a search may read of a job's submission, so jobs with equal demands fit in the same places.

    A rule that needs to know more of a job adds a field here, and lines and caches then follow.
    """

    nodes: int
    gpus: int | None
    slice_size: int | None
    preemptible: bool
    priority: int
    team: str
    spares: int | None
    spread: bool
    same: str | None
    selector: tuple[tuple[str, str], ...]
    on_node: str | None
    exclude: tuple[str, ...]
    interrupted: bool


def demand_of(job: Job) -> Demand:
    spec = job.spec
    selector = tuple(sorted(spec.selector.items())) if spec.selector else ()
    size = spec.nodes, spec.gpus, spec.slice_size, spec.preemptible, spec.priority, spec.team
    where = spec.spares, spec.spread, spec.same, selector, spec.on_node, spec.exclude, job.interrupted
    return Demand(*(size + where))


class Size(Struct, frozen=True, gc=False, cache_hash=True):
    """As much of a demand as tells whether some nodes are worth a closer look."""

    nodes: int
    gpus: int | None
    slice_size: int | None
    preemptible: bool
    privileged: bool  # it is interrupted or names its node, and so can have nodes that others cannot


class Line(Struct, frozen=True, gc=False, cache_hash=True):
    """What the jobs of one line have in common."""

    demand: Demand
    size: Size
    user: str | None
    throttle: tuple[Group, int] | None  # its group and `max_running`
    unplaceable: bool


class Ticket(Struct, frozen=True, order=True, gc=False, cache_hash=True):
    """Tickets sort by priority, then age. No two have the same `number`, so the rest never counts."""

    urgency: int  # the priority, negated
    number: int
    name: str
    team: str
    limit_s: int | None
    length_ms: int  # the longest that it can keep its nodes, with its stop grace; NEVER_MS with no limit
    line: Line
    since_ms: int


_size = lru_cache(maxsize=1024)(Size)  # a pass looks up every head's size, which is quickest by identity


def ticket_of(job: Job) -> Ticket:
    spec, demand = job.spec, demand_of(job)
    privileged = demand.interrupted or spec.on_node is not None
    size = _size(spec.nodes, spec.gpus, spec.slice_size, spec.preemptible, privileged)
    throttle = (group, spec.max_running) if spec.max_running and (group := job.group) else None
    line = Line(demand, size, spec.user, throttle, job.wait.unplaceable)
    length_ms = NEVER_MS if spec.time_limit_s is None else 1000 * spec.time_limit_s + job.grace_ms
    return Ticket(
        -spec.priority, job.number, job.name, spec.team, spec.time_limit_s, length_ms, line, job.wait.since_ms
    )
