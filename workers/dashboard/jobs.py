"""Jobs for the page: the list, the front of the queue, and when waiting jobs are expected to start."""

from itertools import islice

from msgspec import Struct
from msgspec.structs import replace

from keelrack.core import State
from keelrack.core.books.jobs import Ended, Job
from keelrack.core.books.lifecycle import phase_of
from keelrack.core.queries import forecast, listing, views
from keelrack.core.queries.explain import explain
from keelrack.events.schema.reports import JobStatus, NearRack
from keelrack.replay.stories.timeline import Moment
from keelrack.workers.dashboard.links import Linker, Text
from keelrack.workers.dashboard.search import Page, Search, page_of


class JobRow(Struct, frozen=True):
    """`status` has no `metadata`, nor its slices, which may be thousands. A `place` counts from 1."""

    status: JobStatus
    why: Text
    racks: list[str]
    place: int | None = None


class Starts(Struct, frozen=True):
    """Times by job id. The forecast knows nothing of a job that was submitted after record `seq`."""

    seq: int
    times: dict[int, forecast.Start]


class Advice(Struct, frozen=True):
    ahead: int | None
    racks: dict[str, int]
    nearest: tuple[NearRack, ...]
    remedy: Text


def stage_of(job: Job | Ended) -> str:
    if isinstance(job, Ended):
        return "ended"
    return "waiting" if views.job_state(job) == "waiting" else "placed"


def find_jobs(state: State, search: Search) -> list[Job | Ended]:
    jobs = listing.known(state)
    if not search:
        return jobs
    return [
        job
        for job in jobs
        if search.finds(
            f"{job.spec.job} {job.spec.group or ''}", team=job.spec.team, user=job.spec.user or ""
        )
    ]


def forgotten_before_ms(state: State) -> int | None:
    """The list lacks the jobs that ended before this time, once the books have begun to forget."""
    ended = state.ended.items()
    return ended[0][1].ended_ms if len(ended) == state.ended.capacity else None


def job_page(moment: Moment, found: list[Job | Ended], only: str, number: int) -> Page[JobRow]:
    """Waiting jobs in the queue's order, then placed ones and then ended ones, the newest first."""
    state, link = moment.state, Linker(moment.state)
    places = {name: at for at, name in enumerate(views.in_queue_order(state, moment.time_ms), 1)}

    def place(job: Job | Ended) -> int | None:
        return None if isinstance(job, Ended) else places.get(job.name)

    def order(job: Job | Ended) -> tuple[bool, int, int]:
        ended_ms = job.ended_ms or 0 if isinstance(job, Ended) else 0
        return isinstance(job, Ended), place(job) or len(places) + 1, -(ended_ms or job.number)

    jobs = sorted((job for job in found if only in ("all", stage_of(job), job.outcome)), key=order)
    return page_of(jobs, number, lambda job: _row(views.status_of(state, job), link, place(job)))


def front_of_queue(moment: Moment, most: int) -> list[JobRow]:
    state, link = moment.state, Linker(moment.state)
    names = islice(views.in_queue_order(state, moment.time_ms), most)
    return [_row(views.status_of(state, state.jobs[name]), link, at) for at, name in enumerate(names, 1)]


def job_facts(state: State, name: str, job_id: int | None) -> JobRow | None:
    """With no id, the run that has the name or last had it."""
    (status,) = listing.look_up(state, [(name, job_id)])
    return None if status is None else _row(status, Linker(state))


def starts(moment: Moment) -> Starts:
    """Slow: it runs the scheduler ahead, once for all jobs."""
    jobs = moment.state.jobs
    waiting = {name for name, job in jobs.items() if not job.layout}
    coming = forecast.starts(moment.state, moment.time_ms)
    times = {}
    while waiting and (placed := next(coming, None)):
        name, start = placed
        if name in waiting:  # a job that is preempted on the way starts a second time
            waiting.remove(name)
            times[jobs[name].number] = start
    return Starts(moment.seq, times)


def advice(moment: Moment, name: str) -> Advice | None:
    """Slow: it tries remedies out."""
    found = explain(moment.state, name, moment.time_ms)
    if found is None or found.job.state != "waiting":
        return None
    remedy = Linker(moment.state)(found.remedy or "")
    if phase_of(moment.state.jobs[name]) == "blocked":  # it is not in the queue, so no rack is to blame
        return Advice(None, {}, (), remedy)
    return Advice(found.ahead, found.racks, found.nearest, remedy)


def _row(status: JobStatus, link: Linker, place: int | None = None) -> JobRow:
    racks = list(dict.fromkeys(part.rack for part in status.slices))
    return JobRow(replace(status, slices=(), metadata=None), link(status.reason), racks, place)
