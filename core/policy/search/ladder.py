"""The one way to find room, for a start, a repair and a drain: idle nodes, then stops, then moves."""

from collections.abc import Sequence
from itertools import islice

from msgspec.structs import replace

from keelrack.core.bits import at_least
from keelrack.core.books.racks import is_large
from keelrack.core.books.state import Books
from keelrack.core.policy.budget import SEARCH_WORK
from keelrack.core.policy.plan import Refusal, Request, RoomPlan
from keelrack.core.policy.rules import gate, teams
from keelrack.core.policy.search import defrag, placement, preemption

_HEADS_LOOKED_AT = 16


def find_room(books: Books, requests: Sequence[Request]) -> RoomPlan | Refusal:
    """The gentlest plan for any of the requests, which are alternatives in order of preference."""
    work = 0
    for rung in (_on_idle_nodes, _by_stops, _by_moves):
        for request in requests:
            found = rung(books, request)
            work += found.work
            if isinstance(found, RoomPlan) and _is_allowed(books, request, found):
                return replace(found, work=work)
            if work > 2 * SEARCH_WORK:
                break
    return Refusal(work=work)


def _on_idle_nodes(books: Books, request: Request) -> RoomPlan | Refusal:
    found = placement.search(books, request)
    has_victims = books.by_lowest_priority and books.heads
    if has_victims and isinstance(found, RoomPlan) and breaks_rack(books, request, found):
        begun = ~at_least(books.by_room, books.rack_named(found.slices[0].rack).room)
        other = preemption.search(books, replace(request, racks=request.racks & begun))
        better = isinstance(other, RoomPlan) and books.rack_named(other.slices[0].rack).pinned
        return replace(other if better else found, work=found.work + other.work)
    return found


def breaks_rack(books: Books, request: Request, plan: RoomPlan) -> bool:
    """Whether a small job that cannot be preempted would be the first of that sort on a rack.

    While preemptible work waits that could use the rack, the job had better stop such work beside others
    of its own sort: no capacity is lost, and a rack stays whole.
    """
    if request.demand.preemptible or request.placed:
        return False
    rack = books.rack_named(plan.slices[0].rack)
    if rack.pinned or is_large(request.demand.nodes, len(rack.nodes)) or len(rack.nodes) == 1:
        return False
    waiting = (heads for sizes in books.heads.values() for size, heads in sizes.items() if size.preemptible)
    firsts = (ticket for heads in waiting for ticket in islice(heads, _HEADS_LOOKED_AT))
    return any(not teams.throttled(books, t) and not t.line.unplaceable for t in firsts)


def _by_stops(books: Books, request: Request) -> RoomPlan | Refusal:
    found = preemption.search(books, request)
    could_move = request.moves and not (request.purpose.urgent or request.placed)
    enough_idle = request.demand.nodes <= books.idle_nodes
    if isinstance(found, RoomPlan) and found.stops and could_move and enough_idle:
        gently = replace(request, purpose=replace(request.purpose, stops=False))
        other = _by_moves(books, gently)  # where moves will do, nobody loses a place
        return replace(other if isinstance(other, RoomPlan) else found, work=found.work + other.work)
    return found


def _by_moves(books: Books, request: Request) -> RoomPlan | Refusal:
    if not (request.moves and books.settings.defrag):
        return Refusal()
    return defrag.search(books, request.for_good)  # moved jobs would stay


def _is_allowed(books: Books, request: Request, plan: RoomPlan) -> bool:
    """Racks are looked at one by one, so what holds only of the whole plan is checked here."""
    if not (plan.stops or plan.moves):
        return True
    victims = [books.jobs[name] for name in plan.stops]
    if not request.recalls and teams.overreaches(books, request, victims):
        return False
    # The jobs that it stops stay down, which must not keep others of their group from their moves.
    down, movers = [job.group for job in victims], (books.jobs[move.job] for move in plan.moves)
    return all(gate.may_disturb(books, job, "defrag", down.count(job.group), at_once=True) for job in movers)
