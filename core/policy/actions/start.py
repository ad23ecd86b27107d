"""Starting one waiting job: what it may ask for, and carrying its claim through to a `place`."""

from msgspec.structs import replace

from keelrack.core.bits import NO_NODES, NO_RACKS, NodeMask, RackMask, union
from keelrack.core.books.jobs import Job
from keelrack.core.books.safety import misfit
from keelrack.core.books.state import Books, Draft
from keelrack.core.books.tenancy import gpus_in
from keelrack.core.books.tickets import ticket_of
from keelrack.core.books.windows import NEAR_MS
from keelrack.core.policy import commit, orders
from keelrack.core.policy.plan import Plan, Refusal, Request
from keelrack.core.policy.rules import holds, teams, windows
from keelrack.core.policy.rules.costs import better_moment
from keelrack.core.policy.rules.demand import could_ever_hold, least_gpus, never_fits, pool_of, sizes_of
from keelrack.core.policy.rules.kinds import by_kind
from keelrack.core.policy.rules.teams import Allowance
from keelrack.core.policy.search import diagnosis, ladder, placement
from keelrack.events.schema import Slice


def requests_for(books: Books, job: Job, team: Allowance | None, passes: frozenset[str]) -> list[Request]:
    """One request for each kind of node that the job's team has the GPUs for."""
    spec, requests = job.spec, []
    for node_gpus, racks in by_kind(books, pool_of(books, spec)):
        gpus = spec.gpus or spec.nodes * node_gpus
        standing = "no quota" if team is None else teams.standing(books, team, ticket_of(job), gpus)
        if standing in teams.ALLOWED and (len(books.by_kind) == 1 or could_ever_hold(books, spec, racks)):
            requests.append(request_on(books, job, racks, standing == "within quota", passes))
    return requests


def request_on(
    books: Books, job: Job, racks: RackMask, within_quota: bool, passes: frozenset[str]
) -> Request:
    spec = job.spec
    return Request(
        job=job,
        sizes=sizes_of(books, spec, racks),
        racks=racks,
        priority=spec.priority,
        until_ms=windows.needs_until_ms(job, books.now_ms),
        within_quota=within_quota,
        passes=passes,
        takes_spares=spec.preemptible and books.settings.lend_spares,
        counts_leaving=job.hold is not None or job.interrupted,
        urgent=job.interrupted,
    )


def find_start(books: Books, requests: list[Request], moves: bool) -> Plan | Refusal:
    job = requests[0].job
    if job.spec.on_node is not None:
        return _on_named_node(books, job, job.spec.on_node)
    if moves:
        requests = [replace(request, moves=True) for request in requests]
    if books.windows and job.spec.preemptible:  # on nodes that close soon it would only have to move again
        until_ms = min(windows.gone_by_ms(job, books.now_ms), books.now_ms + NEAR_MS + 1)
        requests = [*(replace(request, until_ms=until_ms) for request in requests), *requests]
    if job.wait.avoids:
        requests = [*_avoiding(books, requests), *requests]
    found = ladder.find_room(books, requests)
    if isinstance(found, Plan) and found.disturbs and books.vacating_racks and not requests[0].counts_leaving:
        # Nodes that come free anyway go by the queue's order, unless claiming them spares somebody a stop.
        other = ladder.find_room(books, [replace(each, counts_leaving=True) for each in requests])
        found = replace(other if isinstance(other, Plan) else found, work=found.work + other.work)
    if isinstance(found, Plan) and (found.stops or found.moves) and not job.interrupted:
        disturbed = [books.jobs[name] for name in found.disturbs]
        most_wait_ms = 1000 * books.settings.checkpoint_wait_s
        at_ms = better_moment(disturbed, gpus_in(books, found.slices), books.now_ms, most_wait_ms)
        return replace(found, not_before_ms=at_ms)
    return found


def _avoiding(books: Books, requests: list[Request]) -> list[Request]:
    """Without the nodes on which a start of the job has failed, when nobody knows which was to blame."""
    barred: dict[int, NodeMask] = {}
    for name in requests[0].job.wait.avoids:
        if (node := books.nodes.get(name)) is not None:
            barred[node.rack] = barred.get(node.rack, NO_NODES) | books.racks[node.rack].bits[name]
    return [replace(request, barred=barred) for request in requests]


def _on_named_node(books: Books, job: Job, name: str) -> Plan | Refusal:
    """An operator's test of one node, which may be closed to everybody else."""
    rack = books.racks[books.nodes[name].rack]
    claimed = union([held.nodes for held in rack.holds if held.claim])
    taken = rack.bits[name] & (rack.down | rack.occupied | claimed)
    return Refusal() if taken else Plan((Slice(rack.name, (name,)),))


def defrag_due_ms(books: Books, job: Job) -> int:
    return job.wait.queued_ms + (0 if job.interrupted else 1000 * books.settings.defrag_after_s)


def unplaceable(books: Books, job: Job) -> str | None:
    return never_fits(books, job.spec) or teams.never_allowed(books, job.spec)


def flag_if_unplaceable(draft: Draft, job: Job) -> bool:
    """Tell the job, once, if it can never fit. True if it was told now."""
    if job.wait.unplaceable or (reason := unplaceable(draft, job)) is None:
        return False
    orders.hold(draft, job.name, None)
    orders.unplaceable(draft, job, reason)
    return True


def refusal_of(books: Books, job: Job) -> Refusal:
    """Why a queued job has no nodes, by the same requests that the queue makes for it."""
    if (never := unplaceable(books, job)) is not None:
        return Refusal("unplaceable", f"unplaceable: {never}")
    if books.settings.paused:
        return Refusal("paused", "the cluster is paused")
    team = teams.allowance(books, job.spec.team)
    requests = requests_for(books, job, team, holds.behind(books, job))
    if not requests and team is not None:
        gpus = least_gpus(books, job.spec)
        return Refusal("quota", teams.in_words(team, teams.standing(books, team, ticket_of(job), gpus), gpus))
    if job.spec.on_node is not None:
        down = books.nodes[job.spec.on_node].faults
        return Refusal("capacity", f"{job.spec.on_node} is {'down' if down else 'in use'}")
    racks = (
        union([request.racks for request in requests])
        if requests[0].sizes[0][0] == job.spec.nodes
        else NO_RACKS
    )
    return diagnosis.no_room(books, replace(requests[0], racks=racks or requests[0].racks))


def advance_claim(draft: Draft, job: Job, look_elsewhere: bool) -> None:
    """Start a waiting job in its claim or wherever room has appeared, or else work on the claim."""
    assert job.hold is not None
    layout = job.hold.slices
    outranked = frozenset([rank[2] for rank in draft.reservers if rank[0] > job.rank[0]])
    requests = requests_for(draft, job, teams.allowance(draft, job.spec.team, job), outranked)
    if not _still_suits(draft, requests, layout):
        orders.hold(draft, job.name, None)
    elif all(commit.vacant(draft, part) for part in layout):
        if job.paid_for_room:
            commit.start(draft, job, Plan(layout), "room was made for it")
        else:  # nobody was disturbed for this room, so it goes by the order of the queue
            orders.hold(draft, job.name, None)
    elif look_elsewhere and (plan := _elsewhere(draft, requests)) is not None:
        commit.start(draft, job, plan, "room appeared while other room was being made")
    else:
        commit.pursue(draft, job)


def _still_suits(books: Books, requests: list[Request], layout: tuple[Slice, ...]) -> bool:
    """Quotas, labels and maintenance can all change while a claim is being cleared."""
    request = next((each for each in requests if not books.racks_of(layout) & ~each.racks), None)
    if request is None or misfit(books, request.job.spec, layout):
        return False
    held = ((books.racks[each.rack], each.nodes) for each in request.job.held[: len(layout)])
    return not any(nodes & windows.closing(rack, request.until_ms) for rack, nodes in held)


def _elsewhere(draft: Draft, requests: list[Request]) -> Plan | None:
    for request in _avoiding(draft, requests):
        found = placement.search(draft, request)
        draft.work += found.work
        if isinstance(found, Plan):
            return None if ladder.breaks_rack(draft, request, found) else found
    return None
