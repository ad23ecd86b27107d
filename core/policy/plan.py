"""What goes into a search, and what comes out."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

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


START = Purpose("start", stops=True)
RESTART = Purpose("start", stops=True, urgent=True)  # of a job that a fault or a drain put back
FREE_RACK = Purpose("start")
# For a regular job, and for a preemptible one.
REPAIR = Purpose("fault", stops=True, urgent=True), Purpose("fault", stops=True)
DRAIN = Purpose("drain", stops=True, outranks_equals=True), Purpose("drain")


class Request(Struct, frozen=True, kw_only=True, gc=False):
    """A question to the searches. Equal requests get equal answers, so a refusal holds for all of them."""

    demand: Demand
    purpose: Purpose
    sizes: Sizes
    racks: RackMask  # where it may go; all of one kind of node
    name: str = ""  # the job's, only if it has nodes or a hold, or has had a start fail
    hold_racks: RackMask = NO_RACKS
    until_ms: int = 0  # nodes that close for maintenance before then are of no use to it
    barred: dict[int, NodeMask] = {}  # by rack: nodes that it must not be given
    within_quota: bool = False  # so it may stop work that other teams run beyond theirs
    behind: frozenset[str] = frozenset()  # the jobs whose reservations come before it
    kept_off: frozenset[str] = frozenset()  # those of them that do not let it through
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
    def for_good(self) -> "Request":
        """For nodes that would not be given back in time, so that no reservation lets it through."""
        return replace(self, kept_off=self.behind)

    @property
    def recalls(self) -> bool:
        """It may stop a job that has borrowed a spare."""
        return self.swaps and self.purpose.stops


class RoomPlan(Struct, frozen=True, gc=False):
    """`slices` are free once the `stops` and `moves` are done, and jobs that are leaving them have left."""

    slices: tuple[Slice, ...]
    stops: tuple[str, ...] = ()
    moves: tuple[Move, ...] = ()
    not_before_ms: int | None = None  # the jobs in the way may reach a checkpoint first
    work: int = 0  # what the search took, in the units of `budget`

    @property
    def disturbs(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys([*self.stops, *(move.job for move in self.moves)]))


class Refusal(Struct, frozen=True, gc=False):
    """There is no plan. `queries/reasons.py` tells a user why."""

    work: int = 0
