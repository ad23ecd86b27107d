"""What goes into a search, and what comes out."""

from typing import Literal

from msgspec import Struct

from keelrack.core.bits import NO_RACKS, NodeMask, RackMask
from keelrack.core.books.tickets import Demand
from keelrack.events.schema import Move, Slice

Sizes = tuple[tuple[int, int], ...]
"""Slices in rank order, as pairs of a size and how many have it."""


class Purpose(Struct, frozen=True, gc=False, cache_hash=True):
    """Why room is wanted, and the rights that come with that."""

    need: Literal["start", "fault", "drain"]
    stops: bool = False  # may stop the preemptible jobs that it outranks, and for a swap those on a spare
    outranks_equals: bool = False
    urgent: bool = False  # need not leave smaller jobs their `min_run_s`


# fmt: off
START              = Purpose("start", stops=True)
RESTART            = Purpose("start", stops=True, urgent=True)  # of a job that a fault or a drain put back
REPAIR             = Purpose("fault", stops=True, urgent=True)
REPAIR_PREEMPTIBLE = Purpose("fault", stops=True)
DRAIN              = Purpose("drain", stops=True, outranks_equals=True)
DRAIN_PREEMPTIBLE  = Purpose("drain")
FREE_RACK          = Purpose("start")
# fmt: on


class Request(Struct, frozen=True, kw_only=True, gc=False):
    """A question to the searches. Equal requests get equal answers, so a refusal holds for all of them."""

    demand: Demand
    purpose: Purpose
    sizes: Sizes
    racks: RackMask  # where it may go; all of one kind of node
    name: str = ""  # the job's, only if it has nodes or a hold, or has had a start fail
    held_racks: RackMask = NO_RACKS
    until_ms: int = 0  # nodes that close for maintenance before then are of no use to it
    barred: tuple[tuple[int, NodeMask], ...] = ()  # by rack: nodes that it must not be given
    within_quota: bool = False  # so it may stop work that other teams run beyond theirs
    behind: frozenset[str] = frozenset()  # the jobs whose reservations come before it
    backfills: frozenset[str] = frozenset()  # those of them that let it through
    work_gpu_s: int | None = None  # its estimated work, if it may stop far longer jobs

    # How far this attempt goes.
    swaps: bool = False  # it is for a slice that stays in its rack
    takes_spares: bool = False
    counts_leaving: bool = True  # may count on nodes that other jobs have been ordered off
    moves: bool = False  # may have movable jobs moved
    overrides_holds: bool = False  # may take whatever is held for waiting jobs

    @property
    def placed(self) -> bool:
        return self.purpose.need != "start"

    @property
    def recalls(self) -> bool:
        """It may stop a job that has borrowed a spare."""
        return self.swaps and self.purpose.stops


class Plan(Struct, frozen=True, gc=False):
    """`slices` are free once the `stops` and `moves` are done, and jobs that are leaving them have left."""

    slices: tuple[Slice, ...]
    stops: tuple[str, ...] = ()
    moves: tuple[Move, ...] = ()
    not_before_ms: int | None = None  # the jobs in the way may reach a checkpoint first
    work: int = 0  # what the search took, in the units of `budget`

    @property
    def disturbs(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys([*self.stops, *(move.job for move in self.moves)]))


Cause = Literal[
    "unplaceable", "paused", "dependency", "held", "back-off", "group", "quota", "maintenance",
    "queue", "fragmentation", "capacity",
]  # fmt: skip


class Refusal(Struct, frozen=True, gc=False):
    """Why there is no plan: `cause` for programs, and `reason` for people."""

    cause: Cause = "capacity"
    reason: str = ""
    work: int = 0
