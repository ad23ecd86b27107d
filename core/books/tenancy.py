"""Enters jobs on racks. A job names its nodes; racks hold the same as bit masks, for speed."""

from collections.abc import Iterable

from msgspec.structs import replace

from keelrack.core.bits import NO_GPUS, NO_NODES, GpuMask, NodeMask, RackMask, bit, mask_of, select
from keelrack.core.books.jobs import Job
from keelrack.core.books.rack_ledger import put_rack
from keelrack.core.books.racks import (
    LEAVING,
    NEVER_MS,
    NO_SLICE,
    PINNED,
    PREEMPTIBLE,
    HoldPart,
    Stay,
    spares_wanted,
    summarised,
)
from keelrack.core.books.state import Books, Draft
from keelrack.events.schema import Slice


def locate(books: Books, part: Slice) -> list[tuple[int, NodeMask]]:
    """Racks and masks of a slice's nodes as they stand now: its own rack first, gone nodes nowhere."""
    rack = books.rack_named(part.rack)
    try:
        return [(rack.number, rack.mask(part.nodes))]
    except KeyError:
        return list(({rack.number: NO_NODES} | by_rack(books, part.nodes)).items())


def by_rack(books: Books, names: Iterable[str]) -> dict[int, NodeMask]:
    """Those of the nodes that are registered."""
    masks: dict[int, NodeMask] = {}
    for name in names:
        if (node := books.nodes.get(name)) is not None:
            masks[node.rack] = masks.get(node.rack, NO_NODES) | books.racks[node.rack].bits[name]
    return masks


def gpus_in(books: Books, layout: tuple[Slice, ...]) -> int:
    return sum([len(p.gpus) if p.gpus else len(p.nodes) * books.rack_named(p.rack).gpus for p in layout])


def stays_of(books: Books, job: Job, young: bool) -> tuple[Stay, ...]:
    name, spec, stays = job.name, job.spec, []
    kind, movable = PREEMPTIBLE if spec.preemptible else PINNED, job.movable(books.settings)
    terms = kind, spec.priority, job.limit_ms, young, movable, spec.team
    for index, part in enumerate(job.layout):
        gpus = mask_of(GpuMask, part.gpus) if part.gpus else NO_GPUS
        (home, nodes), *strays = locate(books, part)
        spares = spares_wanted(spec.spares, len(part.nodes), books.racks[home], books.settings)
        if nodes:
            stays.append(Stay(name, index, home, nodes, gpus, spares, *terms))
        for rack, nodes in strays:
            stays.append(Stay(name, NO_SLICE, rack, nodes, gpus, 0, *terms))
    for left in job.leaving:
        for part in left.slices:
            gpus = mask_of(GpuMask, part.gpus) if part.gpus else NO_GPUS
            stays += [Stay(name, NO_SLICE, rack, nodes, gpus) for rack, nodes in locate(books, part) if nodes]
    return tuple(stays)


def hold_parts_of(books: Books, job: Job) -> tuple[HoldPart, ...]:
    if job.hold is None:
        return ()
    claim, held = job.hold.kind == "claim", []
    for index, part in enumerate((*job.hold.slices, *(move.to for move in job.hold.moves))):
        rack, nodes = locate(books, part)[0]
        future_slice = claim and not job.layout and index < len(job.hold.slices)
        wanted = spares_wanted(job.spec.spares, len(part.nodes), books.racks[rack], books.settings)
        held.append(HoldPart(job.name, rack, nodes, claim, wanted if future_slice else 0))
    return tuple(held)


def exchange_stays(draft: Draft, name: str, old: tuple[Stay, ...], new: tuple[Stay, ...]) -> None:
    """Replace a job's stays on the racks where they differ."""
    changed = set(old).symmetric_difference(new) if old and new else old or new
    arriving: dict[int, list[Stay]] = {stay.rack: [] for stay in changed}
    for stay in new:
        if stay.rack in arriving:
            arriving[stay.rack].append(stay)
    for number, stays in arriving.items():  # in any order: each rack's update stands alone
        rack = draft.racks[number]
        stays += [stay for stay in rack.stays if stay.job != name] if old else rack.stays
        stays.sort()
        put_rack(draft, rack, summarised(rack, tuple(stays)))
        if old:
            draft.open(bit(RackMask, number))


def exchange_holds(draft: Draft, name: str, old: tuple[HoldPart, ...], new: tuple[HoldPart, ...]) -> None:
    arriving: dict[int, list[HoldPart]] = {held.rack: [] for held in old}
    for held in new:
        arriving.setdefault(held.rack, []).append(held)
    for number, holds in arriving.items():
        rack = draft.racks[number]
        holds += [held for held in rack.holds if held.job != name]
        draft.racks = draft.racks.set(number, replace(rack, holds=tuple(sorted(holds))))
        draft.touched_racks |= bit(RackMask, number)
    if old:
        draft.open(mask_of(RackMask, [held.rack for held in old]))


def leave_by_ms(books: Books, job: Job, stays: tuple[Stay, ...]) -> int | None:
    """When the job must be off its draining nodes: NEVER_MS with no deadline, and None if it has none."""
    deadlines: list[int | None] = []
    for stay in stays if job.spec.on_node is None else ():
        rack = books.racks[stay.rack]
        if stay.kind != LEAVING and (draining := stay.nodes & rack.to_drain()):
            for node in map(books.nodes.__getitem__, select(rack.nodes, draining)):
                deadlines += rack.drain_by_ms, node.drain_by_ms, NEVER_MS
                if node.closes_ms is not None and node.stage != "planned":
                    deadlines.append(node.closes_ms - job.grace_ms)
    return min([each for each in deadlines if each is not None]) if deadlines else None
