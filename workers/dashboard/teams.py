"""Teams for the page: their limits, their use and their jobs."""

from collections import defaultdict

from msgspec import Struct

from keelrack.core.books.jobs import Job
from keelrack.core.queries import views
from keelrack.events.schema.reports import TeamStatus
from keelrack.replay.stories.timeline import Moment
from keelrack.workers.dashboard.jobs import stage_of
from keelrack.workers.dashboard.search import Search

_MOST_NAMES = 12


class Jobs(Struct, frozen=True):
    """`names` are of the oldest."""

    total: int
    names: list[str]


class TeamRow(Struct, frozen=True):
    """`status.share` is 0 for a team that was never configured and has not used the cluster yet."""

    status: TeamStatus
    placed: Jobs
    waiting: Jobs


def find_teams(moment: Moment, search: Search) -> list[TeamRow]:
    """A team is also found by the name of a member."""
    statuses = {each.team: each for each in views.teams(moment.state, moment.time_ms)}
    jobs: defaultdict[tuple[str, str], list[Job]] = defaultdict(list)
    for job in moment.state.jobs.values():
        jobs[job.spec.team, stage_of(job)].append(job)
    names = sorted({*statuses, *(team for team, _ in jobs)})
    return [
        TeamRow(status, _some(jobs[status.team, "placed"]), _some(jobs[status.team, "waiting"]))
        for status in (statuses.get(name) or TeamStatus(name, None, None, 0) for name in names)
        if any(search.finds("", team=status.team, user=user) for user in status.members or ("",))
    ]


def _some(jobs: list[Job]) -> Jobs:
    return Jobs(len(jobs), [job.name for job in sorted(jobs, key=lambda job: job.number)[:_MOST_NAMES]])
