"""Starting one waiting job: what it may ask for, and carrying its claim through to a `place`."""

from collections.abc import Sequence

from msgspec.structs import replace

from keelrack.core.bits import RackMask, union
from keelrack.core.books.estimates import estimate_s
from keelrack.core.books.jobs import Job
from keelrack.core.books.safety import misfit
from keelrack.core.books.state import Books, Draft
from keelrack.core.books.tenancy import by_rack, gpus_in
from keelrack.core.books.tickets import Demand, Ticket, demand_of, ticket_of
from keelrack.core.books.windows import NEAR_MS
from keelrack.core.policy import commit, orders
from keelrack.core.policy.plan import RESTART, START, Refusal, Request, RoomPlan
from keelrack.core.policy.rules import holds, short_jobs, teams, windows
from keelrack.core.policy.rules.costs import better_moment
from keelrack.core.policy.rules.demand import by_kind, could_ever_hold, pool_of, sizes_of, sound_racks
from keelrack.core.policy.rules.order import order_of, work_gpu_s
from keelrack.core.policy.search import ladder, placement
from keelrack.events.schema import Slice


def requests_for(
    books: Books,
    job: Job,
    team: teams.Allowance | None,
    leaders: Sequence[holds.Saving] | None = None,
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
    books: Books, job: Job, demand: Demand, racks: RackMask, within_quota: bool, place: holds.Precedence
) -> Request:
    outranks_a_claim = (last := books.claimants.last()) is not None and last[0] > -demand.priority
    may_go_first = short_jobs.enabled(books) and not job.generation
    work = work_gpu_s(books, demand.nodes, demand.gpus, estimate_s(books, job)) if may_go_first else None
    return Request(
        demand=demand,
        purpose=RESTART if demand.interrupted else START,
        sizes=sizes_of(books, demand, racks),
        racks=racks,
        name=job.name if job.hold or job.stays or job.wait.avoids else "",
        hold_racks=job.hold_racks,
        until_ms=windows.needs_until_ms(job, books.now_ms) if books.windows else 0,
        barred=by_rack(books, demand.exclude),
        within_quota=within_quota,
        behind=place.behind,
        kept_off=place.kept_off,
        work_gpu_s=work,
        takes_spares=demand.preemptible and books.settings.lend_spares,
        counts_leaving=job.hold is not None or demand.interrupted or outranks_a_claim,
    )


def find_start(books: Books, job: Job, requests: list[Request], moves: bool) -> RoomPlan | Refusal:
    if not requests:
        return Refusal()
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
        found = replace(other if isinstance(other, RoomPlan) else found, work=found.work + other.work)
    disturbed = [books.jobs[name] for name in found.disturbs]
    just_saved = (short_jobs.may_stop(books, requests[0], books.jobs[name]) for name in found.stops)
    if job.interrupted or any(just_saved):
        return found
    gpus, most_wait_ms = gpus_in(books, found.slices), 1000 * books.settings.checkpoint_wait_s
    return replace(found, not_before_ms=better_moment(disturbed, gpus, books.now_ms, most_wait_ms))


def _avoiding(books: Books, job: Job, requests: list[Request]) -> list[Request]:
    """Without the nodes on which a start of the job has failed, when nobody knows which was to blame."""
    barred = by_rack(books, job.spec.exclude + job.wait.avoids)
    return [replace(each, barred=barred) for each in requests]


def _on_named_node(books: Books, request: Request, name: str) -> RoomPlan | Refusal:
    """An operator's test of one node, which may be closed to everybody else."""
    rack = books.racks[books.nodes[name].rack]
    claimed = union([held.nodes for held in rack.holds if held.claim or held.job in request.kept_off])
    taken = rack.bits[name] & (rack.down | rack.occupied | claimed)
    return Refusal() if taken else RoomPlan((Slice(rack.name, (name,)),))


def defrag_due_ms(books: Books, job: Job) -> int:
    return job.wait.queued_ms + (0 if job.interrupted else 1000 * books.settings.defrag_after_s)


def advance_claim(draft: Draft, job: Job, look_elsewhere: bool) -> None:
    """Start a waiting job in its claim or wherever room has appeared, or else work on the claim."""
    assert job.hold is not None
    layout = job.hold.slices
    requests = requests_for(draft, job, teams.allowance(draft, job.spec.team, job))
    if not _still_suits(draft, job, requests, layout):
        orders.hold(draft, job.name, None)
    elif all(commit.vacant(draft, part) for part in layout):
        if job.paid_for_room:
            commit.start(draft, job, RoomPlan(layout), "room was made for it")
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
    held = ((books.racks[each.rack], each.nodes) for each in job.hold_parts[: len(layout)])
    return not any(
        nodes & (windows.closing(rack, request.until_ms) | holds.strictly_kept(books, request, rack))
        for rack, nodes in held
    )


def _elsewhere(draft: Draft, job: Job, requests: list[Request]) -> RoomPlan | None:
    for request in _avoiding(draft, job, requests):
        found = placement.search(draft, request)
        draft.work += found.work
        if isinstance(found, RoomPlan):
            return None if ladder.breaks_rack(draft, request, found) else found
    return None
