"""Finds destinations for the slices that a defrag plan would move: bin packing, bounded in steps."""

from collections.abc import Sequence
from itertools import islice

from msgspec import Struct

from keelrack.core.bits import (
    NO_GPUS,
    NO_NODES,
    GpuMask,
    NodeMask,
    RackMask,
    at_least,
    bit,
    lowest,
    mask_of,
    members,
    select,
    union,
)
from keelrack.core.books.racks import PREEMPTIBLE, Rack, Stay
from keelrack.core.books.tenancy import by_rack
from keelrack.core.policy.rules import windows
from keelrack.core.policy.rules.demand import other_homes
from keelrack.core.policy.search.placement import gpu_slice
from keelrack.core.policy.search.sketch import Sketch
from keelrack.core.policy.search.survey import clear, survey
from keelrack.events.schema import Move, Slice

_RACKS_PER_COUNT = 32  # destinations looked at, of each amount of room
_MOST_STEPS = 400  # in one packing


class Parcel(Struct):
    """What needs `size` nodes in one of `racks`: a slice, or small jobs that will share one new node."""

    size: int
    racks: RackMask
    stays: list[Stay]


class Packing(Struct, frozen=True):
    in_gaps: list[Move]
    parcels: list[tuple[Parcel, int]]  # each with the number of its rack


class Destinations:
    """The room that other racks have for moved slices."""

    def __init__(self, sketch: Sketch, racks: RackMask) -> None:
        books = sketch.books
        self.sketch = sketch
        self.steps = 0
        self._kept: dict[int, NodeMask] = {}
        self.space: dict[int, int] = {}  # by rack
        for bucket in books.by_room[1:]:
            for number in islice(members(bucket & racks), _RACKS_PER_COUNT):
                rack = books.racks[number]
                if (space := self._staying_open(rack, survey(sketch, rack).beyond_spares)) > 0:
                    self.space[number] = space
        self._roomiest = sorted(self.space, key=self.space.__getitem__, reverse=True)[:2]
        self._gap_racks = list(islice(members(at_least(books.by_gap, 1) & racks), 8 * _RACKS_PER_COUNT))
        self._allowed: dict[Stay, RackMask] = {}

    def _closing(self, rack: Rack) -> NodeMask:
        """A job on a node with maintenance of its own would only have to move again."""
        return union([nodes for _, nodes in rack.closing if nodes.bit_count() < len(rack.nodes)])

    def _staying_open(self, rack: Rack, nodes: int) -> int:
        """How many of that many nodes of the rack are sure to have no maintenance planned."""
        if not (rack.closing and (closing := self._closing(rack))):
            return nodes
        return max(0, nodes - (self.sketch.opening(rack).nodes & ~rack.pinned & closing).bit_count())

    def widest(self, but: int) -> int:
        """The most space in one rack other than that one."""
        return next((self.space[number] for number in self._roomiest if number != but), 0)

    def pack(self, movers: Sequence[Stay], targets: list[tuple[Rack, int]]) -> Packing | None:
        """House the movers. Each of the `targets`, the racks being cleared, has only that much space left."""
        in_gaps, parcels = self._parcels(movers)
        parcels.sort(key=lambda parcel: -parcel.size)
        space = self.space | {rack.number: self._staying_open(rack, left) for rack, left in targets}
        if sum([parcel.size for parcel in parcels]) > sum(space.values()):
            return None
        homes = self._assign(parcels, space)
        return None if homes is None else Packing(in_gaps, list(zip(parcels, homes, strict=True)))

    def _assign(self, parcels: list[Parcel], space: dict[int, int]) -> list[int] | None:
        """Depth-first, tightest rack first; racks with equal space count as one choice."""
        homes: list[int] = []
        choices: list[list[int]] = []
        for _ in range(_MOST_STEPS + len(parcels)):
            if len(homes) == len(parcels):
                return homes
            if len(choices) == len(homes):
                self.steps += 1
                choices.append(self._choices(parcels, homes, space))
            if choices[-1]:
                homes.append(choices[-1].pop())
                space[homes[-1]] -= parcels[len(homes) - 1].size
            elif homes:
                choices.pop()
                space[homes[-1]] += parcels[len(homes) - 1].size
                homes.pop()
            else:
                break
        return homes if len(homes) == len(parcels) else None

    def _choices(self, parcels: list[Parcel], homes: list[int], space: dict[int, int]) -> list[int]:
        parcel = parcels[len(homes)]
        size, racks, job = parcel.size, parcel.racks, parcel.stays[0].job
        if self.sketch.books.jobs[job].spec.spread:
            taken = [home for each, home in zip(parcels, homes, strict=False) if each.stays[0].job == job]
            racks &= ~mask_of(RackMask, taken)
        fitting = [(left, n) for n, left in space.items() if left >= size and racks & bit(RackMask, n)]
        by_space = dict(reversed(fitting))
        return [by_space[left] for left in sorted(by_space, reverse=True)]

    def _parcels(self, movers: Sequence[Stay]) -> tuple[list[Move], list[Parcel]]:
        parcels = [Parcel(s.nodes.bit_count(), self._racks_for(s), [s]) for s in movers if not s.gpus]
        in_gaps: list[Move] = []
        filled: dict[tuple[int, NodeMask], GpuMask] = {}
        cleared: dict[int, NodeMask] = {}
        for stay in movers:
            cleared[stay.rack] = cleared.get(stay.rack, NO_NODES) | stay.nodes
        shared: list[Parcel] = []
        for stay in sorted((s for s in movers if s.gpus), key=lambda s: -s.gpus.bit_count()):
            if (part := self._gap_for(stay, cleared, filled)) is not None:
                in_gaps.append(Move(stay.job, stay.slice, part))
                continue
            for parcel in shared:
                gpus = sum(each.gpus.bit_count() for each in (*parcel.stays, stay))
                if racks := parcel.racks & self._racks_for(stay) & at_least(self.sketch.books.by_gpus, gpus):
                    parcel.racks, parcel.stays = racks, [*parcel.stays, stay]
                    break
            else:
                shared.append(Parcel(1, self._racks_for(stay), [stay]))
        return in_gaps, parcels + shared

    def _gap_for(
        self, stay: Stay, cleared: dict[int, NodeMask], filled: dict[tuple[int, NodeMask], GpuMask]
    ) -> Slice | None:
        books, wanted, allowed = self.sketch.books, stay.gpus.bit_count(), self._racks_for(stay)
        excluded = self._excluded(stay)
        for number in self._gap_racks:
            if not allowed & bit(RackMask, number):
                continue
            self.steps += 1
            rack = books.racks[number]
            nodes = self._lasting(rack) & ~cleared.get(number, NO_NODES)
            nodes &= ~excluded.get(number, NO_NODES)
            if stay.kind != PREEMPTIBLE:
                nodes &= rack.pinned
            for other in rack.stays:
                if other.job == stay.job:
                    nodes &= ~other.nodes
            for node, used in rack.shared:
                unused = rack.unused(used | filled.get((number, node), NO_GPUS))
                if node & nodes and unused.bit_count() >= wanted:
                    filled[number, node] = filled.get((number, node), NO_GPUS) | lowest(unused, wanted)
                    return gpu_slice(rack, node, lowest(unused, wanted))
        return None

    def _lasting(self, rack: Rack) -> NodeMask:
        """The nodes in use that the plan cannot come to clear by stops."""
        if rack.number not in self._kept:
            found = survey(self.sketch, rack)
            gone = found.ready | union([unit.frees for unit in found.stoppable])
            self._kept[rack.number] = self.sketch.opening(rack).nodes & ~gone & ~self._closing(rack)
        return self._kept[rack.number]

    def _excluded(self, stay: Stay) -> dict[int, NodeMask]:
        books = self.sketch.books
        return by_rack(books, books.jobs[stay.job].spec.exclude)

    def _racks_for(self, stay: Stay) -> RackMask:
        if stay not in self._allowed:
            books = self.sketch.books
            job = books.jobs[stay.job]
            racks = other_homes(books, job, stay.slice)
            for number, nodes in self._excluded(stay).items() if not stay.gpus else ():
                barred = nodes & books.racks[number].usable & ~books.racks[number].pinned
                if self.space.get(number, 0) - barred.bit_count() < stay.nodes.bit_count():
                    racks &= ~bit(RackMask, number)
            self._allowed[stay] = racks & ~windows.closing_sooner(books, job, stay.slice)
        return self._allowed[stay]

    def moves(self, packing: Packing) -> list[Move] | None:
        """Name the nodes, taking them into the sketch with any victims on them.

        None if that fails, as it does when the victims so far have used up what their team had borrowed.
        """
        books, moves = self.sketch.books, list(packing.in_gaps)
        for move in moves:
            rack = books.rack_named(move.to.rack)
            self.sketch.take(rack, rack.mask(move.to.nodes))
        for parcel, number in packing.parcels:
            rack = books.racks[number]
            excluded = union([self._excluded(stay).get(number, NO_NODES) for stay in parcel.stays])
            self.sketch.take(rack, self._closing(rack) | excluded)
            if (found := survey(self.sketch, rack)).clearable < parcel.size:
                return None
            nodes, at = clear(self.sketch, found, parcel.size), 0
            for stay in parcel.stays:
                gpus = tuple(range(at, at := at + stay.gpus.bit_count())) if stay.gpus else None
                moves.append(Move(stay.job, stay.slice, Slice(rack.name, select(rack.nodes, nodes), gpus)))
        return moves
