"""Starting one waiting job: what it may ask for, and carrying its claim through to a `place`."""

from collections.abc import Sequence

from msgspec.structs import replace

from keelrack.core.bits import NO_RACKS, RackMask, union
from keelrack.core.books.estimates import estimate_s
from keelrack.core.books.jobs import Job
from keelrack.core.books.safety import misfit
from keelrack.core.books.state import Books, Draft
from keelrack.core.books.tenancy import gpus_in
from keelrack.core.books.tickets import Demand, Ticket, demand_of, ticket_of
from keelrack.core.books.windows import NEAR_MS
from keelrack.core.policy import commit, orders
from keelrack.core.policy.plan import RESTART, START, Plan, Refusal, Request
from keelrack.core.policy.rules import holds, short_jobs, teams, windows
from keelrack.core.policy.rules.costs import better_moment
from keelrack.core.policy.rules.demand import (
    by_rack,
    could_ever_hold,
    never_fits,
    pool_of,
    sizes_of,
    sound_racks,
)
from keelrack.core.policy.rules.kinds import by_kind
from keelrack.core.policy.rules.order import order_of, work_gpu_s
from keelrack.core.policy.rules.saving import Saving
from keelrack.core.policy.rules.teams import Allowance
from keelrack.core.policy.search import diagnosis, ladder, placement
from keelrack.events.schema import Slice


def requests_for(
    books: Books,
    job: Job,
    team: Allowance | None,
    leaders: Sequence[Saving] | None = None,
    ticket: Ticket | None = None,
) -> list[Request]:
    """One request for each kind of node that the job's team has the GPUs for.

    A job that is taking its turn gives its ticket, and the `leaders` that came before it.
    """
    demand, requests = ticket.line.demand if ticket else demand_of(job), []
    for node_gpus, racks in by_kind(books, pool_of(books, demand)):
        gpus = demand.gpus or demand.nodes * node_gpus
        standing = "no quota" if team is None else teams.standing(books, team, ticket or ticket_of(job), gpus)
        if standing in teams.ALLOWED and (len(books.by_kind) == 1 or could_ever_hold(books, demand, racks)):
            within_quota = standing == "within quota"
            if leaders is not None and ticket is not None:
                place = holds.place_in_queue(books, leaders, order_of(books)[ticket], within_quota)
            else:
                place = holds.place_by_priority(books, job) if books.reservers else holds.FIRST
            sound = racks if job.claim else sound_racks(books, demand, racks, job.wait.since_ms)
            requests.append(request_on(books, job, demand, sound, within_quota, place))
    return requests


def request_on(
    books: Books, job: Job, demand: Demand, racks: RackMask, within_quota: bool, place: holds.Place
) -> Request:
    outranks_a_claim = (last := books.claimants.last()) is not None and last[0] > -demand.priority
    may_go_first = short_jobs.enabled(books) and not job.generation
    return Request(
        demand=demand,
        purpose=RESTART if demand.interrupted else START,
        sizes=sizes_of(books, demand, racks),
        racks=racks,
        name=job.name if job.hold or job.stays or job.wait.avoids else "",
        held_racks=job.held_racks,
        until_ms=windows.needs_until_ms(job, books.now_ms) if books.windows else 0,
        barred=by_rack(books, demand.exclude) if demand.exclude else (),
        within_quota=within_quota,
        behind=place[0],
        backfills=place[1],
        work_gpu_s=work_gpu_s(books, demand.nodes, demand.gpus, estimate_s(books, job))
        if may_go_first
        else None,
        takes_spares=demand.preemptible and books.settings.lend_spares,
        counts_leaving=job.hold is not None or demand.interrupted or outranks_a_claim,
    )


def find_start(books: Books, job: Job, requests: list[Request], moves: bool) -> Plan | Refusal:
    if job.spec.on_node is not None:
        return _on_named_node(books, requests[0], job.spec.on_node)
    if moves:
        requests = [replace(request, moves=True) for request in requests]
    if books.windows and job.spec.preemptible:  # on nodes that close soon it would only have to move again
        until_ms = min(windows.gone_by_ms(job, books.now_ms), books.now_ms + NEAR_MS + job.grace_ms + 1)
        requests = [*(replace(request, until_ms=until_ms) for request in requests), *requests]
    if job.wait.avoids:
        requests = [*_avoiding(books, job, requests), *requests]
    found = ladder.find_room(books, requests)
    if isinstance(found, Refusal) or not (found.stops or found.moves):
        return found
    if books.vacating_racks and not requests[0].counts_leaving:
        # Nodes that come free anyway go by the queue's order, unless claiming them spares somebody a stop.
        other = ladder.find_room(books, [replace(each, counts_leaving=True) for each in requests])
        found = replace(other if isinstance(other, Plan) else found, work=found.work + other.work)
    disturbed = [books.jobs[name] for name in found.disturbs]
    just_saved = (short_jobs.may_stop(books, requests[0], books.jobs[name]) for name in found.stops)
    if job.interrupted or any(just_saved):
        return found
    most_wait_ms = 1000 * books.settings.checkpoint_wait_s
    return replace(
        found,
        not_before_ms=better_moment(disturbed, gpus_in(books, found.slices), books.now_ms, most_wait_ms),
    )


def _avoiding(books: Books, job: Job, requests: list[Request]) -> list[Request]:
    """Without the nodes on which a start of the job has failed, when nobody knows which was to blame."""
    return [replace(each, barred=each.barred + by_rack(books, job.wait.avoids)) for each in requests]


def _on_named_node(books: Books, request: Request, name: str) -> Plan | Refusal:
    """An operator's test of one node, which may be closed to everybody else."""
    rack = books.racks[books.nodes[name].rack]
    kept_off = request.behind - request.backfills
    claimed = union([held.nodes for held in rack.holds if held.claim or held.job in kept_off])
    taken = rack.bits[name] & (rack.down | rack.occupied | claimed)
    return Refusal() if taken else Plan((Slice(rack.name, (name,)),))


def defrag_due_ms(books: Books, job: Job) -> int:
    return job.wait.queued_ms + (0 if job.interrupted else 1000 * books.settings.defrag_after_s)


def unplaceable(books: Books, demand: Demand) -> str | None:
    return never_fits(books, demand) or teams.never_allowed(books, demand)


def refusal_of(books: Books, job: Job) -> Refusal:
    """Why a queued job has no nodes, by the same rules and requests that the queue applies to it."""
    ticket = ticket_of(job)
    if (never := unplaceable(books, ticket.line.demand)) is not None:
        return Refusal("unplaceable", f"unplaceable: {never}")
    if books.settings.paused:
        return Refusal("paused", "the cluster is paused")
    if (refusal := teams.refusal(books, ticket)) is not None:
        return refusal
    requests = requests_for(books, job, teams.allowance(books, job.spec.team), ticket=ticket)
    if job.spec.on_node is not None:
        down = books.nodes[job.spec.on_node].faults
        return Refusal("capacity", f"{job.spec.on_node} is {'down' if down else 'in use'}")
    racks = (
        union([request.racks for request in requests])
        if requests[0].sizes[0][0] == job.spec.nodes
        else NO_RACKS
    )
    found = diagnosis.no_room(books, replace(requests[0], racks=racks or requests[0].racks))
    pool = pool_of(books, ticket.line.demand)
    if sound_racks(books, ticket.line.demand, pool, ticket.since_ms) != pool:
        return replace(found, reason=f"{found.reason}; for now it keeps off racks that have no spare for it")
    return found


def advance_claim(draft: Draft, job: Job, look_elsewhere: bool) -> None:
    """Start a waiting job in its claim or wherever room has appeared, or else work on the claim."""
    assert job.hold is not None
    layout = job.hold.slices
    requests = requests_for(draft, job, teams.allowance(draft, job.spec.team, job))
    if not _still_suits(draft, job, requests, layout):
        orders.hold(draft, job.name, None)
    elif all(commit.vacant(draft, part) for part in layout):
        if job.paid_for_room:
            commit.start(draft, job, Plan(layout), "room was made for it")
        else:  # nobody was disturbed for this room, so it goes by the order of the queue
            orders.hold(draft, job.name, None)
    elif look_elsewhere and (plan := _elsewhere(draft, job, requests)) is not None:
        commit.start(draft, job, plan, "room appeared while other room was being made")
    else:
        commit.pursue(draft, job)


def _still_suits(books: Books, job: Job, requests: list[Request], layout: tuple[Slice, ...]) -> bool:
    """Quotas, labels, maintenance and its own limit can all change while a claim is being cleared."""
    request = next((each for each in requests if not books.racks_of(layout) & ~each.racks), None)
    if request is None or misfit(books, job.spec, layout):
        return False
    held = ((books.racks[each.rack], each.nodes) for each in job.held[: len(layout)])
    return not any(
        nodes & (windows.closing(rack, request.until_ms) | holds.strictly_kept(books, request, rack))
        for rack, nodes in held
    )


def _elsewhere(draft: Draft, job: Job, requests: list[Request]) -> Plan | None:
    for request in _avoiding(draft, job, requests):
        found = placement.search(draft, request)
        draft.work += found.work
        if isinstance(found, Plan):
            return None if ladder.breaks_rack(draft, request, found) else found
    return None
