"""Teams' limits. Work within a quota is guaranteed; preemptible work may borrow beyond it, up to a cap."""

from collections.abc import Iterable

from keelrack.core.books.decisions import gpus_in
from keelrack.core.books.jobs import Job
from keelrack.core.books.state import Books, Draft
from keelrack.core.policy.costs import restart_cost
from keelrack.events.schema import JobSubmitted


def usage(books: Books, team: str, but: str | None = None) -> tuple[int, int]:
    """GPUs of the team's firm and preemptible jobs, counting room that is being made for them."""
    used = [books.team_gpus.get((team, preemptible), 0) for preemptible in (False, True)]
    for _, _, name, _ in books.claimants:
        job = books.jobs[name]
        if job.spec.team == team and name != but and job.hold is not None:
            used[job.spec.preemptible] += gpus_in(books, job.hold.slices)
    return used[False], used[True]


def eased(draft: Draft, team: str) -> bool:
    """Whether this step may have brought the team further below its limits."""
    before = draft.previous
    fell = any(draft.team_gpus.get((team, s), 0) < before.team_gpus.get((team, s), 0) for s in (False, True))
    return fell or len(draft.claimants) < len(before.claimants)


def guaranteed(books: Books, job: Job, gpus: int) -> bool:
    """Whether `gpus` more for this job lie within its team's quota. Firm work has first call on it."""
    team = books.teams.get(job.spec.team)
    if team is None or team.quota_gpus is None:
        return False
    firm, soft = usage(books, job.spec.team, job.name)
    return firm + soft * job.spec.preemptible + gpus <= team.quota_gpus


def borrowed(books: Books, team_name: str) -> int:
    """GPUs that the team uses beyond its quota. All the work of a team without one is borrowed."""
    team = books.teams.get(team_name)
    used = books.team_gpus.get((team_name, False), 0) + books.team_gpus.get((team_name, True), 0)
    return used - (team.quota_gpus or 0 if team else 0)


def overreaches(books: Books, job: Job, victims: Iterable[Job], within_quota: bool) -> bool:
    """Whether these stops take more from some other team than it has borrowed.

    A job within its own quota may also stop one that is only partly borrowed.
    """
    sizes: dict[str, list[int]] = {}
    for victim in victims:
        if victim.spec.team != job.spec.team:
            sizes.setdefault(victim.spec.team, []).append(victim.gpus)
    return any(
        sum(gpus) - (max(gpus) - 1 if within_quota else 0) > borrowed(books, team)
        for team, gpus in sizes.items()
    )


def never_allowed(books: Books, spec: JobSubmitted, gpus: int) -> str | None:
    """Why the team's limits rule the job out, even with nothing else running."""
    team = books.teams.get(spec.team)
    if team is None:
        return None
    if team.quota_gpus is not None and gpus > team.quota_gpus and not spec.preemptible:
        return f"it needs {gpus} GPUs and is not preemptible; team {spec.team}'s quota is {team.quota_gpus}"
    if team.cap_gpus is not None and gpus > team.cap_gpus:
        return f"it needs {gpus} GPUs; team {spec.team}'s cap is {team.cap_gpus}"
    return None


def obstacle(books: Books, job: Job, gpus: int) -> str | None:
    """Why the team's limits keep the job from starting now."""
    spec, team = job.spec, books.teams.get(job.spec.team)
    if team is None or guaranteed(books, job, gpus):
        return None
    firm, soft = usage(books, spec.team, job.name)
    if team.quota_gpus is not None and not spec.preemptible:
        return f"team {spec.team} uses {firm} of its quota of {team.quota_gpus} GPUs, and it needs {gpus}"
    if team.cap_gpus is not None and firm + soft + gpus > team.cap_gpus:
        return f"team {spec.team} uses {firm + soft} of its cap of {team.cap_gpus} GPUs, and it needs {gpus}"
    return None


def over_cap(books: Books, job: Job, gpus: int, stopping: tuple[str, ...]) -> list[Job]:
    """The team's own preemptible jobs that must also stop for a guaranteed one to start under the cap."""
    name = job.spec.team
    team = books.teams.get(name)
    if team is None or team.cap_gpus is None:
        return []
    excess = sum(usage(books, name, job.name)) + gpus - team.cap_gpus
    excess -= sum(each.gpus for each in map(books.jobs.__getitem__, stopping) if each.spec.team == name)
    if excess <= 0:
        return []
    racks = (rack for rack in books.racks.values() if rack.soft)
    tenants = (books.jobs[n] for n in sorted({s.job for rack in racks for s in rack.stays} - set(stopping)))
    own = [each for each in tenants if each.spec.team == name and each.spec.preemptible and each.layout]
    victims = []
    for each in sorted(own, key=lambda each: restart_cost(each, books.now_ms)):
        if excess > 0:
            victims.append(each)
            excess -= each.gpus
    return victims
