"""Finds runs by their ids, and lists jobs by a filter. Only the rows that are returned get a status."""

import fnmatch
import re
from collections.abc import Callable, Iterable, Sequence
from heapq import nlargest
from operator import attrgetter

from keelrack.core.books.jobs import Ended, Job
from keelrack.core.books.state import Books
from keelrack.core.queries.views import job_state, status_of
from keelrack.events.schema.listing import JobFilter, JobPage
from keelrack.events.schema.reports import JobStatus

_id_of = attrgetter("number")


def look_up(state: Books, runs: Sequence[tuple[str | None, int | None]]) -> list[JobStatus | None]:
    """Each run is asked for by name, by id, or by both. With both, a search is seldom needed."""
    by_id: dict[int, Job | Ended] = {}
    found: list[JobStatus | None] = []
    for name, job_id in runs:
        job = None if name is None else state.jobs.get(name) or state.ended.get(name)
        if job_id is not None and (job is None or job.number != job_id):
            by_id = by_id or {each.number: each for each in known(state) if each.number}
            job = by_id.get(job_id)
        found.append(None if job is None else status_of(state, job))
    return found


def page(state: Books, wanted: JobFilter, before: int | None, limit: int, now_ms: int) -> JobPage:
    """The newest jobs with an id below `before`. Ids never change, so no job is on two pages."""
    jobs = _passing(state, wanted)
    left = jobs if before is None else [job for job in jobs if job.number < before]
    rows = sorted(left, key=_id_of, reverse=True)
    # Jobs that ended under the first release all have the id 0, so no page can end among them.
    if 0 < limit < len(rows) and rows[limit - 1].number:
        return _page_of(state, rows[:limit], len(jobs), now_ms, rows[limit - 1].number)
    return _page_of(state, rows if limit else (), len(jobs), now_ms)


def overview(state: Books, wanted: JobFilter, most: int, now_ms: int) -> JobPage:
    """The newest placed jobs, the newest waiting ones and the last to end: `most` of each.

    A long queue thus cannot hide what runs, nor a long job's end.
    """
    jobs = _passing(state, wanted)
    placed: list[Job] = []
    waiting: list[Job] = []
    ended: list[Ended] = []
    for job in jobs:
        if isinstance(job, Ended):
            ended.append(job)
        else:
            (waiting if job_state(job) == "waiting" else placed).append(job)
    live = nlargest(most, placed, _id_of) + nlargest(most, waiting, _id_of)
    return _page_of(state, [*live, *ended[::-1][:most]], len(jobs), now_ms)


def _page_of(
    state: Books, rows: Iterable[Job | Ended], total: int, now_ms: int, next_page: int | None = None
) -> JobPage:
    jobs = tuple(status_of(state, job) for job in rows)
    return JobPage(time_ms=now_ms, jobs=jobs, total=total, next=next_page)


def known(state: Books) -> list[Job | Ended]:
    """The live jobs, then the ended ones in the order of their ends."""
    # A snapshot of the first release holds a name's last run once for each run of that name.
    ended = {(name, job.number): job for name, job in state.ended.items()}
    return [*state.jobs.values(), *ended.values()]


def _passing(state: Books, wanted: JobFilter) -> list[Job | Ended]:
    jobs = known(state)
    if users := set(wanted.user):
        jobs = [job for job in jobs if job.spec.user in users]
    if teams := set(wanted.team):
        jobs = [job for job in jobs if job.spec.team in teams]
    if wanted.name:
        matches = _matcher(wanted.name)
        jobs = [job for job in jobs if matches(job.spec.job) or (job.spec.group and matches(job.spec.group))]
    if states := set(wanted.state):
        jobs = [job for job in jobs if not states.isdisjoint(_states_of(job))]
    return jobs


def _matcher(patterns: Sequence[str]) -> Callable[[str], object]:
    """A name such as `a[1]` also matches itself."""
    forms = (form for each in patterns for form in (fnmatch.translate(each), rf"{re.escape(each)}\Z"))
    return re.compile("|".join(forms)).match


def _states_of(job: Job | Ended) -> tuple[str, ...]:
    if isinstance(job, Ended):
        return "ended", job.outcome
    return (job_state(job), "held") if job.spec.held else (job_state(job),)
