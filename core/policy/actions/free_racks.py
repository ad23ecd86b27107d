"""Empties racks ahead of demand, up to `keep_free_racks`. It only moves jobs, and only to idle nodes."""

from itertools import islice

from keelrack.core.bits import at_least, descending, members
from keelrack.core.books.jobs import Job, Wait
from keelrack.core.books.racks import Rack, is_large
from keelrack.core.books.state import Books, Draft
from keelrack.core.books.tickets import demand_of
from keelrack.core.policy import commit
from keelrack.core.policy.plan import FREE_RACK, Refusal, Request, RoomPlan
from keelrack.core.policy.search import defrag
from keelrack.core.policy.search.clearing import options
from keelrack.core.policy.search.sketch import Sketch
from keelrack.core.policy.search.survey import survey
from keelrack.events.schema import JobSubmitted

_CHOICES = 32
_YET_TO_COME = demand_of(Job("", 0, JobSubmitted(job="", priority=-(2**31), spares=0), 0, Wait(0, 0, 0)))


def prepare(draft: Draft) -> None:
    """One rack at a time, and only while no waiting job has a better claim on moves and nodes."""
    settings = draft.settings
    if not settings.defrag or draft.moving_nodes or draft.claimants or draft.reservers:
        return
    free = (number for number in members(draft.empty_racks) if _mostly_usable(draft.racks[number]))
    too_few = len(list(islice(free, settings.keep_free_racks))) < settings.keep_free_racks
    if too_few and isinstance(plan := find_moves(draft), RoomPlan):
        commit.move(draft, plan.moves, None)


def find_moves(books: Books) -> RoomPlan | Refusal:
    """The cheapest moves that leave one more rack empty."""
    in_use = at_least(books.by_size, 1) & ~books.empty_racks
    everyone = frozenset([name for _, _, name in books.reservers])
    request = Request(demand=_YET_TO_COME, purpose=FREE_RACK, sizes=(), racks=in_use, behind=everyone)
    sketch, menus = Sketch(books, request.for_good), []
    for number in islice(descending(books.by_idle, in_use), _CHOICES):
        rack = books.racks[number]
        if _mostly_usable(rack) and not rack.holds and not rack.occupied & ~rack.usable:
            menus.append(options(sketch, survey(sketch, rack, moves=True), rack.usable.bit_count(), 1, set()))
    return sketch.finish(*(defrag.best(sketch, list(filter(None, menus)), 1, in_use) or (None, ())))


def _mostly_usable(rack: Rack) -> bool:
    usable, size = rack.usable.bit_count(), len(rack.nodes)
    return is_large(usable, size) or usable == size == 1
