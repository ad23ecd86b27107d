"""Every rule about teams' quotas and caps.

Work within a quota is guaranteed. Preemptible work may borrow beyond it, up to the cap, and is stopped when
another team wants its own quota back.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from functools import cached_property
from heapq import merge
from itertools import islice
from typing import Literal, get_args

from msgspec import Struct

from keelrack.core.books.estimates import expected_end_ms
from keelrack.core.books.jobs import Job
from keelrack.core.books.racks import NEVER_MS
from keelrack.core.books.state import Books
from keelrack.core.books.tickets import Demand, Ticket
from keelrack.core.containers import NOTHING
from keelrack.core.policy.plan import Request
from keelrack.core.policy.rules.costs import restart_cost
from keelrack.core.policy.rules.demand import least_gpus, never_fits
from keelrack.core.policy.rules.gate import may_disturb
from keelrack.core.policy.rules.holds import Saving, lets_through
from keelrack.core.policy.rules.order import order_of

# How a job stands with the limits of its team and its group, best first. The last four keep it waiting.
Standing = Literal["within quota", "no quota", "borrows", "behind", "over quota", "over cap", "group full"]
ALLOWED: tuple[Standing, ...] = ("within quota", "no quota", "borrows")

# What a team can save up: its quota among regular jobs, what those leave of it, and its cap.
Limit = Literal["quota", "rest of quota", "cap"]
LIMITS: tuple[Limit, ...] = get_args(Limit)

_HEADS_LOOKED_AT = 64


class Allowance(Struct, dict=True):
    """A team's limits, and the GPUs of its two sorts of job, counting room that is being made for them.

    What takes longer to work out is left until a job needs it, and is then kept for the team's other jobs.
    """

    books: Books
    team: str
    quota: int | None
    cap: int | None
    pinned: int  # not preemptible
    preemptible: int
    savings: dict[Limit, Saving | None]

    def saving(self, limit: Limit) -> Saving | None:
        if limit not in self.savings:
            self.savings[limit] = _saving(self, limit)
        return self.savings[limit]

    @cached_property
    def running_by_urgency(self) -> Counter[int]:
        """The GPUs of its preemptible jobs."""
        gpus = Counter[int]()
        for job in _own(self.books, self.team):
            gpus[job.seniority[0]] += job.gpus
        return gpus


def allowance(books: Books, team: str, but: Job | None = None) -> Allowance | None:
    """None for a team with no limits. The job `but` has had its turn, and its claim is not counted."""
    if (limits := books.teams.get(team)) is None:
        return None
    pinned = books.team_gpus.get((team, False), 0) + books.claimed_gpus.get((team, False), 0)
    preemptible = books.team_gpus.get((team, True), 0) + books.claimed_gpus.get((team, True), 0)
    if but is not None and but.spec.preemptible:
        preemptible -= but.claimed_gpus
    elif but is not None:
        pinned -= but.claimed_gpus
    savings: dict[Limit, Saving | None] = dict.fromkeys(LIMITS) if but else {}
    return Allowance(books, team, limits.quota_gpus, limits.cap_gpus, pinned, preemptible, savings)


def _saving(team: Allowance, limit: Limit) -> Saving | None:
    """GPUs are saved up for the team's first job, by priority and age, that could have them."""
    books, most = team.books, team.cap if limit == "cap" else team.quota
    if most is None:
        return None
    heads: Iterable[Ticket] = books.team_heads.get((team.team, limit != "quota"), NOTHING)
    if team.quota is None:  # so its regular jobs share the cap with the preemptible ones
        heads = merge(heads, books.team_heads.get((team.team, False), NOTHING))
    for first in islice(heads, _HEADS_LOOKED_AT):
        gpus = least_gpus(books, first.line.demand)
        hopeless = first.line.unplaceable and never_fits(books, first.line.demand)
        within = gpus + team.pinned * (limit == "rest of quota") <= most
        if within and not (hopeless or throttled(books, first)):
            break
    else:
        return None

    def counts(job: Job) -> bool:
        """The first job can stop the others when its time comes."""
        kept = limit == "rest of quota" or (limit == "cap" and job.seniority[0] <= first.urgency)
        return kept or not job.spec.preemptible

    def enough_by(ends: Iterable[tuple[int, Job]]) -> tuple[int, int]:
        left, by_ms = spare, 0
        for by_ms, job in ends if left < 0 else ():  # noqa: B007
            if (left := left + job.gpus * counts(job)) >= 0:
                break
        return left, max(by_ms, hold.start_by_ms or 0 if hold else 0) if left >= 0 else NEVER_MS

    spare = most - gpus - team.pinned - (0 if limit == "quota" else team.preemptible)
    spare += _outranked_gpus(team, first.urgency) if limit == "cap" else 0
    if (hold := books.jobs[first.name].hold) is None and spare >= 0:
        return None
    placed = books.team_jobs.get(team.team, NOTHING)
    left, sure_ms = enough_by((until_ms, books.jobs[name]) for until_ms, name in placed)
    turn, due_ms = order_of(books)[first], sure_ms
    if sure_ms == NEVER_MS and turn.ripe:
        jobs = [(expected_end_ms(books.jobs[name], books.review.at_ms), name) for _, name in placed]
        due_ms = enough_by((until_ms, books.jobs[name]) for until_ms, name in sorted(jobs))[1]
    return Saving(turn, sure_ms, due_ms, spare_gpus=left)


def throttled(books: Books, ticket: Ticket) -> bool:
    """Whether its group has its `max_running` placed, counting earlier jobs for which racks are reserved."""
    if ticket.line.throttle is None:
        return False
    group, most = ticket.line.throttle
    earlier = books.jobs_in(each for each in books.reservers if each[:2] < (ticket.urgency, ticket.number))
    return books.group_placed.get(group, 0) + sum(job.group == group for job in earlier) >= most


def standing(books: Books, team: Allowance | None, ticket: Ticket, gpus: int) -> Standing:
    """For a start with that many GPUs. Jobs that are not preemptible have first call on the quota."""
    if team is None:
        return "no quota"
    if team.quota is not None:
        if not ticket.line.size.preemptible:
            if team.pinned + gpus > team.quota:
                return "over quota"
            return "behind" if _saved_from(team, "quota", ticket, gpus) else "within quota"
        fits = team.pinned + team.preemptible + gpus <= team.quota
        if fits and not _saved_from(team, "rest of quota", ticket, gpus):
            return "within quota"
    if team.cap is not None:
        excess = team.pinned + team.preemptible + gpus - team.cap
        if excess > team.preemptible or (excess > 0 and excess > _outranked_gpus(team, ticket.urgency)):
            return "over cap"
        if _saved_from(team, "cap", ticket, gpus):
            return "behind"
    return "no quota" if team.quota is None else "borrows"


def standings(books: Books, team: Allowance | None, ticket: Ticket) -> tuple[Standing, ...]:
    """Of a queued job, for each kind of node."""
    if throttled(books, ticket):
        return ("group full",)
    if team is None:
        return ("no quota",)
    size = ticket.line.size
    return tuple([standing(books, team, ticket, size.gpus or size.nodes * n) for n, _ in books.by_kind])


def _saved_from(team: Allowance, limit: Limit, ticket: Ticket, gpus: int) -> bool:
    if (saving := team.saving(limit)) is None or gpus <= saving.spare_gpus:
        return False
    first, turn = saving.turn, order_of(team.books)[ticket]
    if (ticket.urgency, turn.at_ms, turn.number) <= (first.ticket.urgency, first.at_ms, first.number):
        return False
    if limit == "cap" and ticket.line.size.preemptible and ticket.urgency > first.ticket.urgency:
        return False  # the first job stops it when the time comes
    return not lets_through(team.books, saving, turn)


def _outranked_gpus(team: Allowance, urgency: int) -> int:
    return sum([gpus for other, gpus in team.running_by_urgency.items() if other > urgency])


def no_better(old: Allowance | None, new: Allowance | None, reviewed: bool) -> bool:
    """A quick test that none of the team's jobs stands better with it than before."""
    if old is None or new is None:
        return old is new
    if new.pinned < old.pinned or new.preemptible < old.preemptible:
        return False
    if new.cap is not None and new.running_by_urgency != old.running_by_urgency:
        return False
    return all(not (was := old.saving(each)) or (not reviewed and was == new.saving(each)) for each in LIMITS)


def quota_left(books: Books) -> tuple[dict[str, int], dict[str, int]]:
    """By team that has a quota: the most that is left of it for a regular job, and for a preemptible one."""
    used = books.team_gpus
    quotas = ((name, each.quota_gpus) for name, each in books.teams.items())
    regular = {name: quota - used.get((name, False), 0) for name, quota in quotas if quota is not None}
    return regular, {name: left - used.get((name, True), 0) for name, left in regular.items()}


def first_borrower(books: Books) -> int | None:
    """The urgency of the first waiting job that might borrow."""
    found, top = None, min(books.heads, default=None)
    for name, team in books.teams.items():
        heads = books.team_heads.get((name, True)) if team.quota_gpus is not None else None
        if heads and (first := heads.first()) and (found is None or first.urgency < found):
            found = first.urgency
            if found == top:
                break
    return found


def goes_last(ticket: Ticket, how: tuple[Standing, ...], first_borrower: int | None) -> bool:
    """A job that would borrow lets those within their quotas go first, since they would only stop it again.

    A job of a team with no quota has no right to pass the borrowers that are ahead of it, so it waits too.
    """
    if first_borrower is None or "within quota" in how:
        return False
    return "borrows" in how or ("no quota" in how and ticket.urgency >= first_borrower)


def unplaceable(books: Books, demand: Demand) -> str | None:
    return never_fits(books, demand) or never_allowed(books, demand)


def never_allowed(books: Books, demand: Demand) -> str | None:
    """Why the team's limits rule the job out, even with nothing else running."""
    if (team := books.teams.get(demand.team)) is None:
        return None
    gpus = least_gpus(books, demand)
    if team.quota_gpus is not None and gpus > team.quota_gpus and not demand.preemptible:
        return f"it needs {gpus} GPUs and is not preemptible; team {demand.team}'s quota is {team.quota_gpus}"
    if team.cap_gpus is not None and gpus > team.cap_gpus:
        return f"it needs {gpus} GPUs; team {demand.team}'s cap is {team.cap_gpus}"
    return None


def runs_within_quota(books: Books, job: Job) -> bool:
    """Of a placed job."""
    team = job.spec.team
    return books.has_quota(team) and (not job.spec.preemptible or books.borrowed_gpus(team) <= 0)


def right_to_stop(
    books: Books, request: Request, other: Job, node_gpus: int, stopped: Mapping[Hashable, int]
) -> Literal["any priority", "if outranked", "none"]:
    """Whether the request may stop that preemptible job. `stopped` has earlier victims' GPUs by team."""
    if not books.teams:
        return "if outranked"
    demand, team = request.demand, other.spec.team
    beyond = books.borrowed_gpus(team) - stopped.get(team, 0)
    if team == demand.team and not demand.preemptible:  # which has first call on the quota
        beyond += demand.gpus or demand.nodes * node_gpus
    if request.within_quota and beyond > 0:
        return "any priority"
    # A preemptible job must leave that team its whole quota, or the two would stop each other in turn.
    exposed = beyond >= other.gpus if demand.preemptible else beyond > 0 or request.within_quota
    return "if outranked" if exposed or team == demand.team else "none"


def overreaches(books: Books, request: Request, victims: Iterable[Job]) -> bool:
    """Whether a preemptible job's victims together hold more than their team has borrowed.

    A job within its own quota may also stop one that is only partly borrowed.
    """
    demand, sizes = request.demand, dict[str, list[int]]()
    for victim in victims if books.teams and demand.preemptible else ():
        if victim.spec.team != demand.team:
            sizes.setdefault(victim.spec.team, []).append(victim.gpus)
    return any(
        sum(gpus) - (max(gpus) - 1 if request.within_quota else 0) > books.borrowed_gpus(team)
        for team, gpus in sizes.items()
    )


def over_cap(books: Books, name: str, more_gpus: int = 0) -> list[Job]:
    """The preemptible jobs that must stop for the team to be under its cap, with that many GPUs more."""
    team = books.teams.get(name)
    if team is None or team.cap_gpus is None:
        return []
    if (excess := books.used_gpus(name) + more_gpus - team.cap_gpus) <= 0:
        return []
    own = sorted(_own(books, name), key=lambda job: (job.spec.priority, restart_cost(job, books.now_ms)))
    victims: list[Job] = []
    for job in own:
        if excess > 0:
            victims.append(job)
            excess -= job.gpus
    for job in victims[::-1]:  # a large victim may have made smaller ones needless
        if job.gpus <= -excess:
            victims.remove(job)
            excess += job.gpus
    return victims


def _own(books: Books, team: str) -> list[Job]:
    """Its running preemptible jobs. One that has reported failure is about to end, and is not run again."""
    jobs = books.jobs_in(books.team_jobs.get(team, NOTHING))
    return [job for job in jobs if may_disturb(books, job, "cap") and job.running and not job.failing]
