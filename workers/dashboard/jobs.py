"""Jobs for the page: the list, the front of the queue, expected starts, and the teams that they are of."""

from collections import defaultdict
from itertools import islice

from msgspec import Struct
from msgspec.structs import replace

from keelrack.core import State
from keelrack.core.books.jobs import Ended, Job
from keelrack.core.queries import forecast, listing, views
from keelrack.core.queries.explain import explain
from keelrack.events.schema.reports import JobStatus, TeamStatus
from keelrack.replay.stories.timeline import Moment
from keelrack.workers.dashboard.links import Linker, Text
from keelrack.workers.dashboard.search import Row, Search, page_of

_MOST_NAMES = 12


class JobRow(Struct, frozen=True):
    """`status` has no `metadata`, nor its slices, which may be thousands. A `place` counts from 1."""

    status: JobStatus
    why: Text
    racks: list[str]
    place: int | None = None


def stage_of(job: Job | Ended) -> str:
    if isinstance(job, Ended):
        return "ended"
    return "waiting" if views.job_state(job) == "waiting" else "placed"


def find_jobs(state: State, search: Search) -> list[Job | Ended]:
    def is_found(job: Job | Ended) -> bool:
        spec = job.spec
        return search.finds(f"{spec.job} {spec.group or ''}", team=spec.team, user=spec.user or "")

    return list(filter(is_found if search else None, listing.known(state)))


def forgotten_before_ms(state: State) -> int | None:
    """The list lacks the jobs that ended before this time, once the books have begun to forget."""
    ended = state.ended.items()
    return ended[0][1].ended_ms if len(ended) == state.ended.capacity else None


def job_page(moment: Moment, found: list[Job | Ended], only: str, number: int) -> Row:
    """Waiting jobs in the queue's order, then placed ones and then ended ones, the newest first."""
    state, link = moment.state, Linker(moment.state)
    places = {name: at for at, name in enumerate(views.in_queue_order(state), 1)}

    def place(job: Job | Ended) -> int | None:
        return None if isinstance(job, Ended) else places.get(job.name)

    def order(job: Job | Ended) -> tuple[bool, int, int]:
        ended_ms = job.ended_ms or 0 if isinstance(job, Ended) else 0
        return isinstance(job, Ended), place(job) or len(places) + 1, -(ended_ms or job.number)

    jobs = sorted((job for job in found if only in ("all", stage_of(job), job.outcome)), key=order)
    return page_of(jobs, number, lambda job: _row(views.status_of(state, job), link, place(job)))


def front_of_queue(moment: Moment, most: int) -> list[JobRow]:
    state, link = moment.state, Linker(moment.state)
    names = islice(views.in_queue_order(state), most)
    return [_row(views.status_of(state, state.jobs[name]), link, at) for at, name in enumerate(names, 1)]


def job_facts(state: State, name: str, job_id: int | None) -> JobRow | None:
    """With no id, the run that has the name or last had it."""
    (status,) = listing.look_up(state, [(name, job_id)])
    return None if status is None else _row(status, Linker(state))


def starts(moment: Moment) -> Row:
    """Times by job id, for the jobs up to record `seq`. Slow: it runs the scheduler ahead, once for all."""
    jobs = moment.state.jobs
    waiting = {name for name, job in jobs.items() if not job.layout}
    coming = forecast.starts(moment.state, moment.time_ms)
    times = {}
    while waiting and (placed := next(coming, None)):
        name, start = placed
        if name in waiting:  # a job that is preempted on the way starts a second time
            waiting.remove(name)
            times[jobs[name].number] = start
    return {"seq": moment.seq, "times": times}


def advice(moment: Moment, name: str) -> Row | None:
    """Slow: it tries remedies out."""
    found = explain(moment.state, name, moment.time_ms)
    if found is None or found.job.state != "waiting":
        return None
    remedy = Linker(moment.state)(found.remedy or "")
    ahead = found.ahead if found.racks or found.racks_with_room else None  # or it is not in the queue
    return {"ahead": ahead, "racks": found.racks, "nearest": found.nearest, "remedy": remedy}


def find_teams(moment: Moment, search: Search) -> dict[str, Row]:
    """By name. A team is also found by the name of a member. Of its jobs, the oldest are named."""
    statuses = {each.team: each for each in views.teams(moment.state, moment.time_ms)}
    jobs = defaultdict[tuple[str, str], list[str]](list)
    for job in sorted(moment.state.jobs.values(), key=lambda job: job.number):
        jobs[job.spec.team, stage_of(job)].append(job.name)
    found: dict[str, Row] = {}
    for team in sorted({*statuses, *(team for team, _ in jobs)}):
        status = statuses.get(team) or TeamStatus(team, None, None, 0)  # its jobs have only ever waited
        if any(search.finds("", team=team, user=user) for user in status.members or ("",)):
            found[team] = {"status": status}
            for stage in "placed", "waiting":
                found[team][stage] = {
                    "total": len(jobs[team, stage]),
                    "names": jobs[team, stage][:_MOST_NAMES],
                }
    return found


def _row(status: JobStatus, link: Linker, place: int | None = None) -> JobRow:
    racks = list(dict.fromkeys(part.rack for part in status.slices))
    return JobRow(replace(status, slices=(), metadata=None), link(status.reason), racks, place)
