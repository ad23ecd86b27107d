"""Why a job waits and what would help. It asks the policy's own searches, and changes nothing."""

from collections import Counter
from heapq import merge
from itertools import chain, islice, takewhile

from msgspec.structs import replace

from keelrack.core.bits import at_least, descending, members, select
from keelrack.core.books.estimates import estimate_s
from keelrack.core.books.job_ledger import mature
from keelrack.core.books.jobs import Job
from keelrack.core.books.lifecycle import phase_of
from keelrack.core.books.racks import NEVER_MS, Rack
from keelrack.core.books.state import Books, Draft, State, draft_of
from keelrack.core.books.tickets import Line, demand_of, ticket_of
from keelrack.core.policy import commit
from keelrack.core.policy.actions import free_racks, start
from keelrack.core.policy.plan import RoomPlan
from keelrack.core.policy.rules import holds, teams
from keelrack.core.policy.rules.costs import restart_cost
from keelrack.core.policy.rules.demand import constraints, pool_of
from keelrack.core.policy.search.sketch import Sketch
from keelrack.core.queries.forecast import Forecasts
from keelrack.core.queries.reasons import limit_on, why_waiting
from keelrack.core.queries.remedies import in_words, remedy
from keelrack.core.queries.views import job_status, node_masks, tickets_in_order
from keelrack.core.reducer import step
from keelrack.events.errors import BadInput
from keelrack.events.schema import Defrag, JobSubmitted, Move, Reject, Slice, Stop
from keelrack.events.schema.reports import Explanation, NearRack, Plan

_NEAREST = 5
_MOST_PLANS = 8
_NO_START = {"held": "it is held", "unplaceable": "it is unplaceable", "paused": "the cluster is paused"}


def explain(state: State, name: str, now_ms: int, forecasts: Forecasts | None = None) -> Explanation | None:
    """None if no such job is known or remembered. Whoever asks often should keep `forecasts` for that."""
    books = draft_of(state, now_ms)
    status = job_status(books, name)
    if status is None or status.state != "waiting":
        return None if status is None else Explanation(job=status)
    job, now_ms = books.jobs[name], books.now_ms
    cause, blocked = why_waiting(books, job).cause, phase_of(job) == "blocked"
    plan = None if blocked or cause == "group" else _plan_for(books, job)
    ahead = [] if blocked else _ahead(books, job)
    when = _NO_START.get(cause) or (forecasts or Forecasts()).about(state, name, now_ms).start_of(name)
    answer = Explanation(
        job=status,
        ahead=len(ahead),
        remedy=remedy(state, job, cause, plan, ahead, now_ms),
        plan=plan,
        estimate_s=estimate_s(books, job),
        expected_start_ms=None if isinstance(when, str) else max(now_ms, when.at_ms),
        start_is_estimated=not isinstance(when, str) and when.estimated,
        start_unknown=when if isinstance(when, str) else None,
    )
    return answer if blocked else _with_racks(answer, books, job)


def dry_run(state: State, event: JobSubmitted, now_ms: int) -> Explanation:
    """What `explain` would say just after this submission. Raises BadInput if it would be rejected."""
    after, decisions = step(state, replace(event, id=None), now_ms)
    if decisions and isinstance(decisions[0], Reject):
        raise BadInput(decisions[0].reason)
    answer = explain(after, event.job, now_ms)
    assert answer is not None
    if answer.plan is None or after.jobs[event.job].claim is None:
        return answer
    # The step has already given the plan's first orders, so they are read from its decisions.
    ordered = [each for each in decisions if isinstance(each, Defrag | Stop) and each.for_job == event.job]
    moves = [
        Move(command.job, index, part)
        for command in ordered
        for index, part in enumerate(command.slices)
        if part != state.jobs[command.job].layout[index]
    ]
    stops = [command.job for command in ordered if isinstance(command, Stop)] + list(answer.plan.stops)
    plan = _priced(draft_of(state, now_ms), event.job, answer.plan.frees, (*moves, *answer.plan.moves), stops)
    return replace(answer, plan=plan, remedy=in_words(plan))


def defrag_plans(state: State, now_ms: int) -> list[Plan]:
    """What would be moved for each of the first waiting jobs, delays aside; else to empty one more rack."""
    books = draft_of(state, now_ms)
    by_size = (tickets for sizes in books.heads.values() for tickets in sizes.values())
    heads = (ticket.name for ticket in merge(*by_size))
    waiting = islice(chain((name for _, _, name in books.claimants), heads), _MOST_PLANS)
    plans = [plan for name in waiting if (plan := _plan_for(books, books.jobs[name])) and plan.moves]
    if not plans and isinstance(found := free_racks.find_moves(_without_delays(books)), RoomPlan):
        return [_priced(books, None, found.slices, found.moves, [])] if found.moves else []
    return plans


def _ahead(books: Books, job: Job) -> list[str]:
    """The jobs that go before it. One that a limit keeps out counts only if the same limit binds both."""
    names = list(takewhile(job.name.__ne__, (name for _, _, name in books.claimants)))
    if job.claim is not None:
        return names
    own, counts = ticket_of(job).line, dict[Line, bool]()
    for ticket in takewhile(lambda each: each.name != job.name, tickets_in_order(books)):
        if (line := ticket.line) not in counts:
            limit = None if line.unplaceable else limit_on(books, ticket)
            shared = {"group": line.throttle == own.throttle, "quota": line.demand.team == own.demand.team}
            counts[line] = not line.unplaceable and (limit is None or shared[limit.cause])
        if counts[line]:
            names.append(ticket.name)
    return names


def _without_delays(books: Draft) -> Draft:
    eager = replace(books, settings=replace(books.settings, defrag=True, defrag_after_s=0, min_run_s=0))
    mature(eager, NEVER_MS)
    return eager


def _plan_for(books: Draft, job: Job) -> Plan | None:
    if (claim := job.claim) is not None and (stops := commit.yet_to_stop(books, claim)) is not None:
        return _priced(books, job.name, claim.slices, claim.moves, stops)
    eager = _without_delays(books)
    requests = start.requests_for(eager, job, teams.allowance(eager, job.spec.team))
    found = start.find_start(eager, job, requests, moves=True)
    if not isinstance(found, RoomPlan) or commit.is_ready(books, found):
        return None
    return _priced(books, job.name, found.slices, found.moves, list(found.stops))


def _priced(
    books: Books, name: str | None, frees: tuple[Slice, ...], moves: tuple[Move, ...], stops: list[str]
) -> Plan:
    restarted = {move.job for move in moves} | set(stops)
    cost = sum(restart_cost(books.jobs[each], books.now_ms) // 1000 for each in restarted)
    return Plan(for_job=name, frees=frees, moves=moves, stops=tuple(stops), cost_gpu_s=cost)


def _with_racks(answer: Explanation, books: Books, job: Job) -> Explanation:
    """Each rack is counted under the first constraint that it fails."""
    pool = pool_of(books, demand := demand_of(job))
    request = start.request_on(books, job, demand, pool, False, holds.place_by_priority(books, job))
    sketch, size = Sketch(books, request), request.sizes[0][0]
    counts, left = Counter[str](), at_least(books.by_size, 1)
    tests = [(label, passing) for _, label, passing in constraints(books, demand)]
    for label, passing in (*tests, ("too small", at_least(books.by_size, size))):
        counts[label], left = (left & ~passing).bit_count(), left & passing
    counts.update(sketch.what_removes(books.racks[number], size) or "" for number in members(left))
    with_room = counts.pop("", 0)
    nearest = [_near(sketch, books.racks[n], size) for n in islice(descending(books.by_idle, left), _NEAREST)]
    return replace(answer, racks=dict(+counts), racks_with_room=with_room, nearest=tuple(nearest))


def _near(sketch: Sketch, rack: Rack, size: int) -> NearRack:
    masks = node_masks(sketch.books, rack)
    jobs: Counter[str] = Counter()
    for stay in rack.stays:
        jobs[stay.job] += stay.nodes.bit_count()
    return NearRack(
        rack=rack.name,
        free=max(0, sketch.vacancy(rack)[1]),
        needed=size,
        jobs=dict(jobs.most_common()),
        spares=masks["spare"].bit_count(),
        held_for=tuple(dict.fromkeys(held.job for held in rack.holds)),
        down=select(rack.nodes, rack.down),
        closed=select(rack.nodes, masks["cordoned"] | masks["quarantined"]),
    )
