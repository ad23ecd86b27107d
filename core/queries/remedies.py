"""What would let a waiting job start. A remedy is offered only if it works when tried on a copy."""

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from keelrack.core.bits import members, select
from keelrack.core.books.jobs import Job
from keelrack.core.books.state import State
from keelrack.core.books.tickets import demand_of, ticket_of
from keelrack.core.containers import NOTHING
from keelrack.core.policy import commit
from keelrack.core.policy.actions import start
from keelrack.core.policy.rules import teams
from keelrack.core.policy.rules.demand import never_fits, pool_of
from keelrack.core.policy.search import timeline
from keelrack.core.queries.forecast import Future
from keelrack.core.queries.reasons import Cause
from keelrack.events import schema
from keelrack.events.schema import limits
from keelrack.events.schema.reports import Plan
from keelrack.events.words import duration

_NAMED = 5
_MOST_CORDONS = 64  # each takes a step to lift
_MOST_STEPS = 200  # for trying one remedy
_DEFRAG_ON = schema.PolicyChanged(settings=schema.SettingsChange(defrag=True))
_ALL_MOVABLE = schema.PolicyChanged(settings=schema.SettingsChange(movable_by_default=True))
_BY_CAUSE: dict[Cause, str] = {
    "paused": "resume the cluster",
    "held": "release it",
    "group": "none is needed: it joins the queue when another job of its group has ended",
    "back-off": "none is needed: it is tried again after its back-off",
}


def remedy(state: State, job: Job, cause: Cause, plan: Plan | None, ahead: Sequence[str], now_ms: int) -> str:
    """`plan` is the room that could be made for it, and `ahead` has the first jobs before it in the queue."""
    if cause in _BY_CAUSE:
        return _BY_CAUSE[cause]
    if cause == "unplaceable":
        return _for_unplaceable(state, job)
    if cause == "dependency":
        held = [name for _, name in job.wait.awaits if name in state.jobs and state.jobs[name].spec.held]
        first = f"release {listed(held)}" if held else "none is needed"
        done = "succeeded" if job.spec.after else "ended"
        return f"{first}: it joins the queue when the jobs before it have {done}"
    if (node := job.spec.on_node) is not None and state.nodes[node].faults:
        return f"repair {node}: it waits until the node has no fault"
    if plan is not None and job.claim is not None:
        return in_words(plan)
    settings = state.settings
    soon_ms = now_ms + 1000 * (settings.defrag_after_s + settings.min_run_s + settings.checkpoint_wait_s)

    def works(*events: schema.Event, by_ms: int = soon_ms) -> str | None:
        """If the job would soon start after these events: what would be done for it on the way."""
        done: dict[str, list[str]] = {"move": [], "stop": []}
        for command in Future(state, now_ms, events).commands(_MOST_STEPS, by_ms):
            if isinstance(command, schema.Place) and command.job == job.name:
                return f"; then: {_actions(done)}" if any(done.values()) else ""
            if isinstance(command, schema.Defrag | schema.Stop) and command.for_job == job.name:
                done["stop" if isinstance(command, schema.Stop) else "move"].append(command.job)
        return None

    if cause == "maintenance":
        if works(schema.JobUpdated(job=job.name, time_limit_s=1), by_ms=now_ms) is not None:
            return "give it a time limit that ends before the maintenance, or wait until that is over"
        return "wait until the maintenance is over, or cancel it"
    if works() is not None:
        delays = ", once `defrag_after_s` and `min_run_s` allow"
        return "none is needed: it is about to start" if plan is None else in_words(plan) + delays
    harmless = _shorter_limit(state, job, now_ms) or _uncordoning(state, job, now_ms)
    if plan is not None and works(_DEFRAG_ON) is not None:
        forceful: str | None = f"{in_words(plan)}, once `defrag` is on"
    else:
        forceful = _at_others_cost(state, job, cause, ahead, works)
    nodes = "recover or uncordon nodes: the usable ones would not hold it even if they were idle"
    return "; or ".join(filter(None, (harmless, forceful))) or nodes


def _for_unplaceable(state: State, job: Job) -> str:
    if never_fits(state, demand := demand_of(job)):
        return "register racks that can hold it, or ask for less"
    may_borrow = teams.never_allowed(state, replace(demand, preemptible=True)) is None
    return f"raise its team's limits, {'submit it as preemptible, ' * may_borrow}or ask for less"


def _placed_after(state: State, job: Job, events: Sequence[schema.Event], now_ms: int) -> schema.Place | None:
    """Its start, if that would follow these events at once."""
    commands = Future(state, now_ms, events).commands(_MOST_STEPS, now_ms)
    return next((each for each in commands if isinstance(each, schema.Place) and each.job == job.name), None)


def _shorter_limit(state: State, job: Job, now_ms: int) -> str | None:
    """A time limit with which it would end before a reservation is due, and so could use its nodes."""
    holds = (each.hold for each in state.jobs_in(state.reservers) if each.name != job.name)
    for due_ms in sorted((hold.start_by_ms for hold in holds if hold and hold.start_by_ms), reverse=True):
        if (limit_s := (due_ms - now_ms - job.grace_ms) // 60_000 * 60) <= 0:
            return None
        if _placed_after(state, job, [schema.JobUpdated(job=job.name, time_limit_s=limit_s)], now_ms):
            return f"give it a time limit of less than {duration(limit_s)}"
    return None


def _uncordoning(state: State, job: Job, now_ms: int) -> str | None:
    """All cordons on its racks are lifted on a copy, and those on the nodes that it then gets are named."""
    cordons: list[tuple[schema.NodeUncordoned, str]] = []
    for rack in map(state.racks.__getitem__, members(pool_of(state, demand_of(job)))):
        if rack.cordon:
            cordons.append((schema.NodeUncordoned(rack=rack.name), rack.cordon_reason))
        for name in select(rack.nodes, rack.cordoned & ~rack.down & ~rack.occupied):
            cordons.append((schema.NodeUncordoned(node=name), state.nodes[name].cordon_reason))
    del cordons[_MOST_CORDONS:]
    if not cordons or not (place := _placed_after(state, job, [event for event, _ in cordons], now_ms)):
        return None
    racks, nodes = {part.rack for part in place.slices}, {n for part in place.slices for n in part.nodes}
    needed = [(event, why) for event, why in cordons if event.rack in racks or event.node in nodes]
    if not needed or not _placed_after(state, job, [event for event, _ in needed], now_ms):
        return None
    names = [f"{event.rack or event.node}{f' ({why})' if why else ''}" for event, why in needed]
    return f"uncordon {listed(names)}"


def _at_others_cost(
    state: State, job: Job, cause: Cause, ahead: Sequence[str], works: Callable[..., str | None]
) -> str | None:
    """None if the usable nodes would not hold the job even if they were idle."""
    roster = state.rosters.get(job.spec.team)
    top = limits.PRIORITY if roster is None or roster.max_priority is None else roster.max_priority
    promotion = schema.JobUpdated(job=job.name, priority=max(top, job.spec.priority))
    if (then := works(promotion)) is not None:
        return "raise its priority" + (f" above that of {listed(ahead)}" if ahead else "") + then
    if (then := works(_ALL_MOVABLE)) is not None:
        return f"set `movable_by_default`{then}"
    if (blockers := _in_the_way(state, job)) is None:
        return None
    cancellations = [schema.JobCancelled(job=name) for name in blockers]
    or_limits = ", or raise its team's limits" if cause == "quota" else ""
    if blockers and works(*cancellations) is not None:
        return f"wait for, or cancel, {listed(blockers)}{or_limits}"
    behind = f"wait for the jobs ahead of it, {listed(ahead)}" if ahead else "wait for running jobs to end"
    if blockers and works(promotion, *cancellations) is not None:
        return f"{behind}; or raise its priority, and then wait for, or cancel, {listed(blockers)}"
    return behind + or_limits


def _in_the_way(state: State, job: Job) -> list[str] | None:
    """Its team's jobs if it lacks quota, or else those on the racks that it could have soonest."""
    ticket = ticket_of(job)
    if not (requests := start.requests_for(state, job, teams.allowance(state, job.spec.team), (), ticket)):
        own = state.jobs_in(state.team_jobs.get(job.spec.team, NOTHING))
        return [each.name for each in own if job.spec.preemptible or not each.spec.preemptible][:_NAMED]
    if job.spec.on_node is not None:
        rack = state.racks[state.nodes[job.spec.on_node].rack]
        return [stay.job for stay in commit.tenants(state, schema.Slice(rack.name, (job.spec.on_node,)))]
    found = (0, job.hold.slices) if job.hold else timeline.soonest(state, requests, ticket.length_ms, False)
    if found is None:
        return None
    return list(dict.fromkeys(stay.job for part in found[1] for stay in commit.tenants(state, part)))


def in_words(plan: Plan) -> str:
    if not (plan.moves or plan.stops):
        return "wait until the jobs that were ordered off its nodes have left"
    actions = _actions({"move": [move.job for move in plan.moves], "stop": list(plan.stops)})
    return f"{actions}, which costs about {plan.cost_gpu_s / 3600:.1f} GPU-hours"


def _actions(jobs: dict[str, list[str]]) -> str:
    actions = (f"{verb} {listed(list(dict.fromkeys(names)))}" for verb, names in jobs.items() if names)
    return " and ".join(actions)


def listed(names: Sequence[str]) -> str:
    return ", ".join(names[:_NAMED]) + (f" and {len(names) - _NAMED} more" if names[_NAMED:] else "")
