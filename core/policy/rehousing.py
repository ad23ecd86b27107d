"""Finds destinations for the slices that a defrag plan would move: bin packing, bounded in steps."""

from collections.abc import Sequence
from itertools import islice

from msgspec import Struct

from keelrack.core.bits import at_least, lowest, mask_of, members, select
from keelrack.core.books.jobs import Job
from keelrack.core.books.racks import SOFT, Stay
from keelrack.core.books.state import Books
from keelrack.core.policy.demand import label_values, pool_of
from keelrack.core.policy.placement import gpu_slice, unused_gpus
from keelrack.core.policy.seeker import Seeker
from keelrack.core.policy.survey import Survey, clear, survey
from keelrack.events.schema import Move, Slice

_RACKS_PER_COUNT = 32  # destinations looked at, of each amount of room
_MOST_STEPS = 400  # in one packing


class Parcel(Struct):
    """What needs `size` nodes in one of `racks`: a slice, or small jobs that will share one new node."""

    size: int
    racks: int
    stays: list[Stay]


class Packing(Struct, frozen=True):
    in_gaps: list[Move]
    parcels: list[tuple[Parcel, int]]  # each with the number of its rack


class Destinations:
    """The room that other racks have for moved slices."""

    def __init__(self, seeker: Seeker, racks: int) -> None:
        books = seeker.books
        self.seeker = seeker
        self.steps = 0
        self.surveys: dict[int, Survey] = {}
        for bucket in books.by_room[1:]:
            for number in islice(members(bucket & racks), _RACKS_PER_COUNT):
                self.surveys[number] = survey(seeker, books.racks[number])
        self.space = {n: space for n, found in self.surveys.items() if (space := found.capacity(False)) > 0}
        self._roomiest = sorted(self.space, key=self.space.__getitem__, reverse=True)[:2]
        self._gap_racks = list(islice(members(at_least(books.by_gap, 1) & racks), 8 * _RACKS_PER_COUNT))
        self._allowed: dict[Stay, int] = {}

    def widest(self, but: int) -> int:
        """The most space in one rack other than that one."""
        return next((self.space[number] for number in self._roomiest if number != but), 0)

    def pack(self, movers: Sequence[Stay], targets: dict[int, int]) -> Packing | None:
        """House the movers. Each of the `targets`, the racks being cleared, has only that much space left."""
        in_gaps, parcels = self._parcels(movers, targets)
        parcels.sort(key=lambda parcel: -parcel.size)
        space = self.space | targets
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
        if self.seeker.books.jobs[job].spec.spread:
            racks &= ~mask_of(at for p, at in zip(parcels, homes, strict=False) if p.stays[0].job == job)
        by_space = {left: n for n, left in reversed(space.items()) if left >= size and racks >> n & 1}
        return [by_space[left] for left in sorted(by_space, reverse=True)]

    def _parcels(self, movers: Sequence[Stay], targets: dict[int, int]) -> tuple[list[Move], list[Parcel]]:
        parcels = [Parcel(s.nodes.bit_count(), self._racks_for(s), [s]) for s in movers if not s.gpus]
        in_gaps: list[Move] = []
        filled: dict[tuple[int, int], int] = {}
        shared: list[Parcel] = []
        for stay in sorted((s for s in movers if s.gpus), key=lambda s: -s.gpus.bit_count()):
            if (part := self._gap_for(stay, targets, filled)) is not None:
                in_gaps.append(Move(stay.job, stay.slice, part))
                continue
            for parcel in shared:
                gpus = sum(each.gpus.bit_count() for each in (*parcel.stays, stay))
                if racks := parcel.racks & self._racks_for(stay) & at_least(self.seeker.books.by_gpus, gpus):
                    parcel.racks, parcel.stays = racks, [*parcel.stays, stay]
                    break
            else:
                shared.append(Parcel(1, self._racks_for(stay), [stay]))
        return in_gaps, parcels + shared

    def _gap_for(
        self, stay: Stay, targets: dict[int, int], filled: dict[tuple[int, int], int]
    ) -> Slice | None:
        books, wanted, allowed = self.seeker.books, stay.gpus.bit_count(), self._racks_for(stay)
        for number in self._gap_racks:
            if number in targets or not allowed >> number & 1:
                continue
            self.steps += 1
            rack = books.racks[number]
            nodes = self.seeker.open_nodes(rack)[0] & rack.firm  # others may be cleared for a parcel
            for other in rack.stays:
                if other.kind == SOFT or other.job == stay.job:
                    nodes &= ~other.nodes
            for node, used in rack.shared:
                unused = unused_gpus(rack, used | filled.get((number, node), 0))
                if node & nodes and unused.bit_count() >= wanted:
                    filled[number, node] = filled.get((number, node), 0) | lowest(unused, wanted)
                    return gpu_slice(rack, node, lowest(unused, wanted))
        return None

    def _racks_for(self, stay: Stay) -> int:
        if stay not in self._allowed:
            books = self.seeker.books
            self._allowed[stay] = other_homes(books, books.jobs[stay.job], stay.slice)
        return self._allowed[stay]

    def moves(self, packing: Packing) -> list[Move]:
        """Name the nodes, taking them into the seeker's plan with any victims on them."""
        books, moves = self.seeker.books, list(packing.in_gaps)
        for move in moves:
            rack = books.rack_named(move.to.rack)
            self.seeker.take(rack, rack.mask(move.to.nodes))
        for parcel, number in packing.parcels:
            rack = books.racks[number]
            nodes, first = clear(self.seeker, survey(self.seeker, rack), parcel.size), 0
            for stay in parcel.stays:
                gpus = tuple(range(first, first := first + stay.gpus.bit_count())) if stay.gpus else None
                moves.append(Move(stay.job, stay.slice, Slice(rack.name, select(rack.nodes, nodes), gpus)))
        return moves


def other_homes(books: Books, job: Job, index: int) -> int:
    """The other racks to which one slice of a placed job may go, given where the rest of it is."""
    spec, here = job.spec, books.rack_named(job.layout[index].rack)
    racks = pool_of(books, spec) & ~(1 << here.number)
    if spec.gpus is None:
        racks &= books.by_gpus[here.gpus]  # its ranks keep their number of GPUs
    if spec.same is not None and len(job.layout) > 1:
        racks &= label_values(books, spec.same).get(here.labels.get(spec.same, ""), 0)
    if spec.spread:
        racks &= ~books.racks_of(job.layout)
    return racks
