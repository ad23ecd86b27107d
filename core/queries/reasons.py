"""One line on why a job is where it is.

A listing gives one for every job, so nothing here runs a search. It applies the policy's rules to the job's
own requests, and reads the counts by which the searches skip racks.
"""

from typing import Literal, NamedTuple

from msgspec.structs import replace

from keelrack.core.bits import highest, members, slots, union
from keelrack.core.books.jobs import Job
from keelrack.core.books.lifecycle import phase_of
from keelrack.core.books.state import Books
from keelrack.core.books.tickets import Ticket, ticket_of
from keelrack.core.policy.actions import start
from keelrack.core.policy.plan import Request
from keelrack.core.policy.rules import gate, teams, windows
from keelrack.core.policy.rules.demand import could_hold, least_gpus, pool_of, sound_racks
from keelrack.events.schema import Stop, format_time

Cause = Literal[
    "unplaceable", "paused", "dependency", "held", "back-off", "group", "quota", "maintenance",
    "queue", "fragmentation", "capacity",
]  # fmt: skip


class Reason(NamedTuple):
    """Why a job waits: `cause` for programs, and `reason` for people."""

    cause: Cause
    reason: str


def reason_for(books: Books, job: Job) -> str:
    command, phase = job.orders.command, phase_of(job)
    stopped = f"{command.reason}: {command.detail}".removesuffix(": ") if isinstance(command, Stop) else ""
    if phase in ("blocked", "queued", "clearing"):
        saving = "; racks are being saved up for it" if job.hold and phase == "queued" else ""
        return why_waiting(books, job).reason + saving + (f" (requeued after {stopped})" if stopped else "")
    if phase == "stopping":
        return f"{job.trouble.stop_due}; its stop waits for the cluster to resume" if job.layout else stopped
    if phase == "repairing":
        prospect = "room is being made" if job.hold else "no repair is in sight"
        if books.settings.paused:
            prospect = "the cluster is paused"
        return f"it lost {job.lost[0][0]}{_and_more(len(job.lost))}; {prospect}"
    if phase == "failing":
        return "it reported failure, and waits for word of a failed node"
    if job.leave_by_ms is not None and not gate.may_disturb(books, job, "closing"):
        down = list(gate.down(books, job))
        waits = f"until {down[0]}{_and_more(len(down))} of its group {job.spec.group} is up again"
        return f"its nodes are to close, and `max_disrupted` keeps it there {waits}"
    if job.leave_by_ms is not None:
        return _of_draining(books, job, job.leave_by_ms)
    return command.reason if command else ""


def _of_draining(books: Books, job: Job, by_ms: int) -> str:
    if windows.why_leaving(books, job) == "drain":
        return "it is on a draining node, and moves when room appears"
    by_ms += job.grace_ms
    prospect = "ends" if windows.gone_by_ms(job, books.now_ms) <= by_ms else "is moved, if there is room,"
    return f"it {prospect} before maintenance starts at {format_time(by_ms)}"


def why_waiting(books: Books, job: Job) -> Reason:
    """Of a job in the state "waiting"."""
    if job.imposed.held:
        return Reason("held", "it is held until an operator releases it")
    if job.spec.held:
        return Reason("held", "it is held until it is released")
    if awaits := job.wait.awaits:
        return Reason("dependency", f"it runs after {awaits[0][1]}{_and_more(len(awaits))}")
    if job.retry_ms is not None:
        return Reason("back-off", f"backing off until {format_time(job.retry_ms)}")
    if job.claim is not None and not books.settings.paused:
        return Reason("fragmentation" if job.claim.moves else "capacity", "room is being made for it")
    ticket = ticket_of(job)
    if (never := teams.unplaceable(books, ticket.line.demand)) is not None:
        return Reason("unplaceable", f"unplaceable: {never}")
    if books.settings.paused:
        return Reason("paused", "the cluster is paused")
    return limit_on(books, ticket) or _of_room(books, job, ticket)


def limit_on(books: Books, ticket: Ticket) -> Reason | None:
    """Why the limits of its group or its team keep a queued job waiting, if they do."""
    demand, throttle = ticket.line.demand, ticket.line.throttle
    if throttle is not None and teams.throttled(books, ticket):
        return Reason("group", f"its group {throttle[0][2]} is at its `max_running` of {throttle[1]}")
    if (team := teams.allowance(books, demand.team)) is None:
        return None
    gpus, limit = least_gpus(books, demand), "cap" if team.quota is None or demand.preemptible else "quota"
    match teams.standing(books, team, ticket, gpus):
        case "behind" if saving := team.savings["cap" if limit == "cap" else "quota"]:
            saved = f"is being saved up for {saving.turn.ticket.name}, which is ahead of it"
            return Reason("quota", f"the {limit} of team {team.team} {saved}")
        case "over quota":
            used, most = team.pinned, team.quota
        case "over cap":
            used, most = team.pinned + team.preemptible, team.cap
        case _:
            return None
    uses = f"team {team.team} uses {used} of its {limit} of {most} GPUs"
    return Reason("quota", f"{uses}, and it needs {gpus}")


def _of_room(books: Books, job: Job, ticket: Ticket) -> Reason:
    if (node := job.spec.on_node) is not None:
        return Reason("capacity", f"{node} is {'down' if books.nodes[node].faults else 'in use'}")
    request, *others = start.requests_for(books, job, teams.allowance(books, job.spec.team), ticket=ticket)
    if request.sizes[0][0] == job.spec.nodes:  # one slice may go to a rack of any kind
        request = replace(request, racks=union([each.racks for each in (request, *others)]))
    cause, reason = _no_room(books, request)
    pool = pool_of(books, request.demand)
    if sound_racks(books, request.demand, pool, ticket.since_ms) != pool:
        reason += "; for now it keeps off racks that have no spare for it"
    return Reason(cause, reason)


def _no_room(books: Books, request: Request) -> Reason:
    demand, sizes, racks = request.demand, request.sizes, request.racks
    counts = books.by_idle if request.takes_spares else books.by_free
    if (window := _in_the_way(books, request)) is not None:
        return Reason("maintenance", f"it would fit but for the maintenance {window}")
    if could_hold(counts, racks, sizes, demand.spread):
        holders = books.jobs_in((*books.claimants, *books.reservers))
        if others := [job.name for job in holders if job.name != request.name and job.hold_racks & racks]:
            return Reason("queue", f"the free nodes are held for {others[0]}{_and_more(len(others))}")
        if demand.exclude:
            return Reason("capacity", "it excludes nodes that are free")
        if demand.same:
            return Reason("fragmentation", f"no one {demand.same} has room for it")
        return Reason("capacity", "the free nodes are spares")
    if could_hold(books.by_idle, racks, sizes, demand.spread):
        return Reason("capacity", "the idle nodes are kept as spares")
    size, wanted = sizes[0][0], sum(count for _, count in sizes)
    if demand.gpus is not None:
        return Reason("capacity", f"no node open to it has {demand.gpus} of its GPUs free")
    if wanted > 1:
        reason = f"{slots(counts, racks, size, demand.spread)} of its {wanted} slices would fit now"
    elif size > 1:
        reason = f"it needs {size} nodes in one rack, and the most free is {highest(counts, racks)}"
    else:
        reason = "no node is free"
    return Reason("fragmentation" if slots(counts, racks, 1) >= demand.nodes else "capacity", reason)


def _and_more(count: int) -> str:
    return f" and {count - 1} more" if count > 1 else ""


def _in_the_way(books: Books, request: Request) -> str | None:
    """A window of maintenance, if the job would fit on idle nodes without those that are closed to it."""
    if not books.windows:
        return None
    first, fits, fits_now = None, 0, 0
    for rack in map(books.racks.__getitem__, members(request.racks)):
        closed = (rack.serviced | windows.closing(rack, request.until_ms)) & ~rack.occupied & ~rack.down
        idle, size = rack.usable & ~rack.occupied, request.sizes[0][0]
        with_them, without = (idle | closed).bit_count() // size, (idle & ~closed).bit_count() // size
        fits, fits_now = fits + with_them, fits_now + without
        if first is None and with_them > without:
            names = books.nodes[rack.nodes[next(members(closed))]].windows
            first = min(names, key=lambda name: books.windows[name].starts_ms)
    return first if fits >= sum(count for _, count in request.sizes) > fits_now else None
